"""Where a campaign is measured: on this machine, on another through ssh, or on those that SkyPilot rents."""

import logging
import math
import re
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sweepfit.bench.campaign import plan
from sweepfit.bench.campaign.runner import DeploymentRun, finished, missing_steps, steps_of, turns
from sweepfit.bench.engine import telemetry
from sweepfit.bench.remote import skypilot
from sweepfit.bench.remote import ssh as remote
from sweepfit.bench.remote.bundle import write_bundle
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import write_error
from sweepfit.configs.campaign import CPU, Campaign, Deployment, gpu_name, same_gpu
from sweepfit.results import store
from sweepfit.results.audit import audit
from sweepfit.results.schema import Point

log = logging.getLogger(__name__)


@dataclass
class Machine:
    """The part of a campaign that one machine can run. `gpus` names its cards, as far as they are known."""

    campaign: Campaign
    gpus: list[str] = field(default_factory=list)

    def gpu_of(self, deployment: Deployment) -> str | None:
        if self.gpus and _needs_gpu(deployment):
            return self.gpus[0]
        return deployment.gpu and gpu_name(deployment.gpu)

    @property
    def usd_per_hour(self) -> float | None:
        deployments = self.campaign.deployments
        count = max([len(self.gpus), *(deployment.gpu_count for deployment in deployments if not deployment.url)])
        return max((plan.usd_per_hour(d, self.gpu_of(d), count) or 0 for d in deployments), default=0) or None

    def price_note(self) -> str | None:
        """Dollars rest on a price, and ours may be below the user's."""
        if self.usd_per_hour and not all(deployment.usd_per_gpu_hour for deployment in self.campaign.deployments):
            gpu = self.gpu_of(self.campaign.deployments[0])
            return f"{gpu}: ${self.usd_per_hour:.2f} an hour, from the shipped prices. usd_per_gpu_hour gives yours."
        return None

    def only(self, deployments: list[Deployment]) -> "Machine":
        return replace(self, campaign=replace(self.campaign, deployments=tuple(deployments)))


def _needs_gpu(deployment: Deployment) -> bool:
    return not deployment.url and deployment.gpu != CPU


def this_machine(campaign: Campaign) -> tuple[Machine, list[str]]:
    """With a note for each deployment that asks for another GPU: its points would carry the wrong name."""
    gpus = [gpu_name(name) for name in telemetry.gpu_names()]
    named = [deployment for deployment in campaign.deployments if _needs_gpu(deployment) and deployment.gpu]
    kinds = ", ".join(names := dict.fromkeys(gpu_name(str(deployment.gpu)) for deployment in named))
    if not gpus and len(names) > 1:
        raise InputError(f"no NVIDIA GPU is seen here, and the campaign names {kinds}. Give --gpu, --host or --sky.")
    others = [deployment for deployment in named if gpus and not same_gpu(str(deployment.gpu), gpus[0])]
    if len(others) == len(campaign.deployments):
        raise InputError(f"this machine has {gpus[0]}, and the campaign is for {kinds}. Change gpu, or use --host.")
    notes = [f"{deployment}: left out, as this machine has {gpus[0]}." for deployment in others]
    # Their GPUs would count in the machine's price. A command may reach beyond this machine.
    large = [d for d in campaign.deployments if d not in others and _needs_gpu(d) and d.gpu_count > len(gpus) > 0]
    large = [d for d in large if not (d.command or d.env or re.search("ray|nnodes", d.flags))]
    notes += [f"{d}: left out, as it needs {d.gpu_count} GPUs and this machine has {len(gpus)}." for d in large]
    if not (kept := [d for d in campaign.deployments if d not in others + large]):
        raise InputError(f"{notes[-1]} Lower tp, or use --host.")
    return Machine(campaign, gpus).only(kept), notes


def machines_by_gpu(campaign: Campaign) -> list[Machine]:
    """A machine for each kind of GPU. They work side by side, and share the dollars by their expected cost."""
    whole = Machine(campaign)
    kinds = dict.fromkeys(map(whole.gpu_of, campaign.deployments))
    machines = [whole.only([d for d in campaign.deployments if whole.gpu_of(d) == kind]) for kind in kinds]
    if campaign.budget_usd:
        for machine in machines:
            plan.budget_s(campaign, machine.usd_per_hour)
        costs = [(machine.usd_per_hour or 0) * len(machine.campaign.deployments) for machine in machines]
        for machine, cost in zip(machines, costs, strict=True):
            machine.campaign = replace(machine.campaign, budget_usd=campaign.budget_usd * cost / sum(costs))
    return machines


def _sweep_ids(campaign: Campaign) -> set[str]:
    return {step.sweep.sweep_id for deployment in campaign.deployments for step in steps_of(campaign, deployment)}


def check_unmixed(campaign: Campaign, folder: Path) -> None:
    """A campaign may grow by levels, workloads and deployments. Any other change needs a new folder."""
    ours = _sweep_ids(replace(campaign, deployments=campaign.deployments + campaign.on_other_gpus))
    if foreign := [point for point in store.read_points(folder) if point.get("sweep_id") not in ours]:
        raise InputError(
            f"{folder} holds {len(foreign)} points of other settings than this campaign's, the first on "
            f"{foreign[0].get('model')}. Give another --out, or undo the change.",
            "out",
        )


@dataclass
class Session:
    """One run's work in a folder that the caller has locked."""

    folder: Path
    began: float  # a time.monotonic(), from which the budget counts
    progress: bool = False
    errors: list[SweepfitError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _stopping: threading.Event = field(default_factory=threading.Event)
    _writing: threading.Lock = field(default_factory=threading.Lock)

    def measure_here(self, machine: Machine) -> None:
        deadline = self.began + plan.budget_s(machine.campaign, machine.usd_per_hour)
        ours = _sweep_ids(machine.only(list(filter(_needs_gpu, machine.campaign.deployments))).campaign)
        before = {point["gpu"] for point in store.read_points(self.folder) if point["sweep_id"] in ours}
        if machine.gpus and (others := before - {machine.gpus[0], None}):
            raise InputError(
                f"this machine has {machine.gpus[0]}, and {self.folder} is of {min(others)}. Give another --out."
            )
        campaign = self._with_work(machine).campaign
        runs = [
            DeploymentRun(
                campaign, deployment, self.folder, plan.rank, deadline, self.progress, self.errors, self.notes
            )
            for deployment in campaign.deployments
        ]
        for run, until in turns(runs, time.monotonic, deadline):
            run.measure(until)
        if left := sum(run.left()[1] for run in runs):
            self.notes.append(f"The budget ran out with {left} levels left. The same command measures them.")

    def measure_on_host(self, campaign: Campaign, host: str) -> None:
        def job(link: remote.Remote, part: Machine) -> remote.Outcome:
            link.start(remote.secret_names(part.campaign), self.began)
            return link.follow(self.began + 60 * (campaign.budget_minutes or math.inf))

        self._run_jobs({host: Machine(campaign)}, job)

    def measure_on_sky(self, machines: list[Machine], infra: str) -> None:
        def job(link: remote.Remote, part: Machine) -> remote.Outcome:
            resources = skypilot.resources(part.campaign, str(part.gpu_of(part.campaign.deployments[0])), infra)
            task = skypilot.task(link, resources, remote.secret_names(part.campaign), self.began)
            return skypilot.run_task(link, task, self.began + plan.budget_s(part.campaign, part.usd_per_hour))

        def cluster(machine: Machine) -> str:
            gpu = re.sub(r"[^a-z0-9]+", "-", str(machine.gpu_of(machine.campaign.deployments[0])).lower())
            return f"sweepfit-{gpu.strip('-')}-{remote.job_name(self.folder, gpu)}"

        hopeless = [d for machine in machines for d in machine.campaign.deployments if skypilot.cannot_run(d, infra)]
        advice = "Remove its command, and give skypilot an image_id that has vLLM."
        self.errors += [InputError(f"{d}: {infra} cannot start a container. {advice}") for d in hopeless]
        kept = {cluster(m): m.only([d for d in m.campaign.deployments if d not in hopeless]) for m in machines}
        self._run_jobs(kept, job)

    def _with_work(self, machine: Machine) -> Machine:
        """Without the deployments that are done, or that cannot fit: neither is worth a machine or a download."""
        campaign, points, wanted = machine.campaign, store.read_points(self.folder), []
        if campaign.budget_usd and (note := machine.price_note()):
            log.info(note)
        for deployment in campaign.deployments:
            if reason := plan.weights_overflow(deployment, machine.gpu_of(deployment)):
                self.errors.append(SweepfitError(f"{deployment}: it {reason}."))
            elif missing_steps(campaign, steps_of(campaign, deployment), points)[1]:
                wanted.append(deployment)
            else:
                log.info(f"{deployment}: every level is in {self.folder} already. Another --out starts afresh.")
        return machine.only(wanted)

    def _run_jobs(self, machines: dict[str, Machine], job: Callable[[remote.Remote, Machine], remote.Outcome]) -> None:
        """Side by side. Ctrl-C ends each job in good order, and waits for that."""
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(machines)) as pool:
            jobs = {}
            for index, (host, machine) in enumerate(machines.items()):
                if (part := self._with_work(machine)).campaign.deployments:
                    link = self._link(host, machine.campaign, part.campaign, Path(scratch, str(index)))
                    jobs[host] = partial(job, link, part)
            try:
                futures = {host: pool.submit(work) for host, work in jobs.items()}
                wait(futures.values())
            except KeyboardInterrupt:
                log.info("Stopping the work there, and fetching what is finished.")
                self._stopping.set()
                raise
        for host, future in futures.items():
            outcome = future.result()
            self.errors += [SweepfitError(f"{host}: {error}") for error in outcome["errors"]]
            self.notes += [f"{host}: {note}" for note in outcome["notes"]]

    def _link(self, host: str, whole: Campaign, part: Campaign, bundle: Path) -> remote.Remote:
        ours = _sweep_ids(part)
        done = [point for point in finished(store.read_points(self.folder)) if point["sweep_id"] in ours]
        try:
            bundle.mkdir()
            write_bundle(bundle, part, done, identity=whole)
        except OSError as error:
            raise write_error(bundle, error) from error

        def keep(points: list[Point]) -> None:
            with self._writing:
                merge_points(self.folder, [point for point in points if point["sweep_id"] in ours])

        return remote.Remote(host, remote.job_name(self.folder, host), bundle, self.folder, keep, self._stopping)


def merge_points(folder: Path, points: list[Point]) -> None:
    if points:
        merged = {point["point_id"]: point for point in [*store.read_points(folder), *points]}
        store.write_points(folder, audit(list(merged.values())))
