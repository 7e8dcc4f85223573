"""A machine rented through SkyPilot's `sky` command: one task runs the campaign, and ssh brings the results back."""

import logging
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import yaml

from sweepfit.bench.campaign.machines import Machine
from sweepfit.bench.engine.command import container_run, find_program
from sweepfit.bench.engine.vllm_log import read_log
from sweepfit.bench.remote.agent import Outcome
from sweepfit.bench.remote.ssh import RemoteJob
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import write_text
from sweepfit.configs.server import ServerSpec

log = logging.getLogger(__name__)

# If we die, the machine tears itself down this long after its job ends.
IDLE_MINUTES = 15
DISK_GB = 256
DOWN_TRIES = 3
DOWN_PAUSE_S = 10.0
# RunPod spells out the SXM cards, and means PCIe by the bare name. The other clouds mean SXM by it.
RUNPOD_NAMES = {"H100 SXM": "H100-SXM", "H200 SXM": "H200-SXM", "A100 SXM 80GB": "A100-80GB-SXM"}
NAMES = {
    "A100 SXM 80GB": "A100-80GB",
    "A100 PCIe 80GB": "A100-80GB",
    "H100 NVL": "H100-NVL",
    "RTX 6000 Ada": "RTX6000-Ada",
}


def find_sky() -> str:
    if sky := find_program("sky"):
        return sky
    raise InputError("--sky needs SkyPilot's `sky` command. Install the skypilot extra, then run `sky check`.", "sky")


def cannot_run(deployment: ServerSpec, infra: str) -> bool:
    """These clouds rent containers, in which no other can be started."""
    in_container = infra.lower().startswith(("runpod", "k8s", "kubernetes"))
    return in_container and container_run(shlex.split(deployment.command)) is not None


def resources(machine: Machine, infra: str) -> dict[str, object]:
    """That section of SkyPilot's task file."""
    gpu, deployments = str(machine.gpu), machine.campaign.deployments
    names = NAMES | RUNPOD_NAMES if infra.lower().startswith("runpod") else NAMES
    name = names.get(gpu) or re.sub(r" (SXM|PCIe)\b.*| \d+GB| \(.*| ", "", gpu)
    count = max(deployment.gpu_count for deployment in deployments)
    chosen = {"accelerators": f"{name}:{count}", "disk_size": DISK_GB} | ({} if infra == "any" else {"infra": infra})
    for deployment in deployments:
        chosen |= deployment.skypilot
    return chosen | {"autostop": {"idle_minutes": IDLE_MINUTES, "down": True}}


def run_task(job: RemoteJob, machine: Machine, infra: str, logs: Path, began: float) -> Outcome:
    """Launches, follows, and tears down whatever happens. The cluster is named after the job's host."""
    cluster, wanted, deadline = job.host, resources(machine, infra), began + machine.budget_s()
    task = {
        "name": cluster,
        "resources": wanted,
        "file_mounts": {job.bundle_there: str(job.bundle)},
        # Names only: `sky launch --secret NAME` reads each value from its environment.
        "secrets": dict.fromkeys(job.secret_names),
        "run": f"python3 {job.bundle_there}/agent.py work {time.time() - (time.monotonic() - began):.0f}",
    }
    path, sky_log = logs / f"{cluster}.yaml", logs / f"{cluster}.log"
    write_text(path, yaml.safe_dump(task, sort_keys=False))
    outcome = Outcome([], [])

    def give_up() -> bool:
        return job.stopping.is_set() or time.monotonic() > deadline

    try:
        log.info(f"Launching {cluster} ({wanted['accelerators']}). SkyPilot's log: {sky_log}")
        secrets = [word for name in job.secret_names for word in ("--secret", name)]
        launch = ["launch", "--yes", "--detach-run", "--cluster", cluster, *secrets, str(path.absolute())]
        _launch(launch, sky_log, give_up)
        outcome = job.follow(deadline)
    except SweepfitError as error:
        outcome.errors.append(str(error))
    finally:
        if not _tear_down(cluster, cut_short=give_up()):
            log.info(warning := f"{cluster} MAY STILL BE UP and billing. Run: sky down {cluster}")
            outcome.errors.append(warning)
    return outcome


def _launch(arguments: list[str], sky_log: Path, give_up: Callable[[], bool]) -> None:
    write_text(sky_log, "")
    with sky_log.open("a") as output:
        sky = subprocess.Popen(
            [find_sky(), *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    while sky.poll() is None and not give_up():
        time.sleep(0.2)
    if sky.poll() is None:
        sky.kill()
        sky.wait()
        raise SweepfitError("the run was stopped, or its budget spent, before the machine was up.")
    if sky.returncode:
        said = (read_log(sky_log).strip().splitlines() or ["nothing"])[-1][:300].rstrip(".")
        raise SweepfitError(f"sky launch failed: {said}. Its log: {sky_log}")


def _tear_down(cluster: str, cut_short: bool) -> bool:
    """`sky down` exits 0 even when it fails, so only its words count.

    SkyPilot's server carries on with a launch that was cut short, so a cluster that is not found may yet appear.
    """
    for attempt in range(DOWN_TRIES):
        time.sleep(attempt * DOWN_PAUSE_S)
        with suppress(OSError, subprocess.TimeoutExpired):
            # In a session of its own, out of the reach of a second Ctrl-C.
            said = subprocess.run(
                [find_sky(), "down", "--yes", cluster],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=900,
                start_new_session=True,
            ).stdout
            if f"{cluster}...done" in said or ("Cluster(s) not found" in said and not cut_short):
                log.info(f"{cluster} is down.")
                return True
    return False
