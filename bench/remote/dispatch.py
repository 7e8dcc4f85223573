"""Hands a campaign to other machines, side by side: one through ssh, or those that SkyPilot rents."""

import logging
import math
import re
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from sweepfit.bench.campaign.doctor import Findings, examine, refusal
from sweepfit.bench.campaign.levels import sweep_ids
from sweepfit.bench.campaign.machines import Machine
from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.remote import skypilot
from sweepfit.bench.remote.agent import Outcome
from sweepfit.bench.remote.bundle import write_bundle, write_scripts
from sweepfit.bench.remote.inbox import Inbox
from sweepfit.bench.remote.ssh import RemoteJob, check_host, job_name, secrets_for
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import write_error
from sweepfit.configs.campaign import Campaign
from sweepfit.configs.models.lookup import HUB_ID
from sweepfit.configs.server import CPU

log = logging.getLogger(__name__)


def check_place(campaign: Campaign, host: str | None, sky: str | None) -> None:
    if host is not None and sky is not None:
        raise InputError("--host and --sky are two ways to reach a machine. Give one.", "host")
    if host is not None:
        check_host(host)
    if sky is not None and not re.fullmatch(r"\w[\w./:@*-]*", sky):
        raise InputError("--sky takes SkyPilot's name for a cloud, such as runpod, lambda, aws or k8s, or any.", "sky")
    if sky and any(deployment.url or deployment.gpu in (None, CPU) for deployment in campaign.deployments):
        raise InputError("--sky rents a GPU for each deployment, so each needs a gpu and no url. Give --gpu.", "gpu")


def examine_host(campaign: Campaign, host: str) -> Findings:
    check_host(host)
    with tempfile.TemporaryDirectory() as scratch:
        write_scripts(Path(scratch))
        job = RemoteJob(host, "doctor", Path(scratch), secrets_for(campaign), print, threading.Event(), "scripts")
        job.send_bundle()
        return examine(campaign, job.probe)


def measure_on_host(run: CampaignRun, campaign: Campaign, host: str) -> None:
    def work(job: RemoteJob, part: Machine) -> Outcome:
        if not job.send_bundle():
            # The job checks too. This spares even our own install where nothing can run.
            ready, error = refusal(part.campaign, examine(part.campaign, job.probe))
            if not ready:
                return Outcome([str(error)], [])
            if job.stopping.is_set():
                return Outcome([], [])
            job.start(run.began)
        return job.follow(run.began + 60 * (campaign.budget_minutes or math.inf))

    _run_jobs(run, {host: Machine(campaign)}, work)


def measure_on_sky(run: CampaignRun, machines: list[Machine], infra: str) -> None:
    def work(job: RemoteJob, part: Machine) -> Outcome:
        # Only the Hub can be asked before renting. An image or a volume may hold its own models.
        asked = part.campaign.deployments
        access = {found: stopped for found, stopped in examine(part.campaign).items() if found.check == "access"}
        ready, error = refusal(part.campaign, access)
        if not ready and all(HUB_ID.fullmatch(str(each.model)) and "image_id" not in each.skypilot for each in asked):
            return Outcome([str(error)], [])
        return skypilot.run_task(job, part, infra, run.folder / "logs", run.began)

    clusters = {}
    for machine in machines:
        gpu = re.sub(r"[^a-z0-9]+", "-", str(machine.gpu).lower())
        hopeless = []
        for deployment in machine.campaign.deployments:
            if reason := skypilot.cannot_run(deployment, infra):
                hopeless.append(deployment)
                run.errors.append(InputError(f"{deployment}: {reason}"))
        clusters[f"sweepfit-{gpu.strip('-')}-{job_name(run.folder, gpu)}"] = machine.without(hopeless)
    _run_jobs(run, clusters, work)


def _run_jobs(run: CampaignRun, machines: dict[str, Machine], work: Callable[[RemoteJob, Machine], Outcome]) -> None:
    """`machines` are by host. Ctrl-C ends each job in good order, and waits for that."""
    stopping, jobs = threading.Event(), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(machines)) as pool:
        for index, (host, machine) in enumerate(machines.items()):
            part = run.work_left(machine)
            if not part.campaign.deployments:
                continue
            bundle = Path(scratch, f"bundle-{index}")
            ours = sweep_ids(part.campaign, part.campaign.deployments + part.campaign.alternatives)
            inbox = Inbox(run, Path(scratch, f"inbox-{index}"), ours)
            done = [point for point in run.finished if point.sweep_id in inbox.sweep_ids]
            try:
                bundle.mkdir()
                write_bundle(bundle, part.campaign, done, identity=machine.campaign)
            except OSError as error:
                raise write_error(bundle, error) from error
            job = RemoteJob(host, job_name(run.folder, host), bundle, secrets_for(part.campaign), inbox.keep, stopping)
            jobs.append((job, part, inbox))
        futures: list[Future[Outcome]] = []
        try:
            futures += (pool.submit(work, job, part) for job, part, _ in jobs)
            wait(futures)
        except KeyboardInterrupt:
            log.info("Stopping the work there, and fetching what is finished.")
            stopping.set()
            for failure in filter(None, map(Future.exception, futures)):
                log.info(failure)
            raise
    for (job, _, inbox), future in zip(jobs, futures, strict=True):
        outcome = future.result()
        run.errors += [SweepfitError(f"{job.host}: {error}") for error in outcome.errors + inbox.refused]
        run.notes += [f"{job.host}: {note}" for note in outcome.notes]
