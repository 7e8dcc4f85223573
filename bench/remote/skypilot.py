"""A machine rented through SkyPilot's `sky` command: one task runs the campaign, and ssh brings the results back."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sweepfit.bench.engine import log as engine_log
from sweepfit.bench.engine.command import container_run
from sweepfit.bench.remote.ssh import Outcome, Remote
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import write_text
from sweepfit.configs.campaign import Campaign, Deployment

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
    if sky := shutil.which("sky", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])):
        return sky
    raise InputError("--sky needs SkyPilot's `sky` command. Install the skypilot extra, then run `sky check`.", "sky")


def cannot_run(deployment: Deployment, infra: str) -> bool:
    """These clouds rent containers, in which no other can be started."""
    return infra.lower().startswith(("runpod", "k8s", "kubernetes")) and bool(
        container_run(shlex.split(deployment.command))
    )


def resources(campaign: Campaign, gpu: str, infra: str) -> dict[str, Any]:
    """For a campaign whose deployments are all on `gpu`, a name from our catalog."""
    count = max(deployment.gpu_count for deployment in campaign.deployments)
    names = NAMES | RUNPOD_NAMES if infra.lower().startswith("runpod") else NAMES
    name = names.get(gpu) or re.sub(r" (SXM|PCIe)\b.*| \d+GB| \(.*| ", "", gpu)
    chosen = {"accelerators": f"{name}:{count}", "disk_size": DISK_GB} | ({} if infra == "any" else {"infra": infra})
    for deployment in campaign.deployments:
        chosen |= deployment.skypilot
    return chosen | {"autostop": {"idle_minutes": IDLE_MINUTES, "down": True}}


def task(remote: Remote, resources: dict[str, Any], secret_names: list[str], began: float) -> dict[str, Any]:
    began_at = time.time() - (time.monotonic() - began)
    return {
        "name": remote.host,
        "resources": resources,
        "file_mounts": {remote.bundle_there: str(remote.bundle)},
        # Names only: `sky launch --secret NAME` reads each value from its environment.
        "secrets": dict.fromkeys(secret_names),
        "run": f"python3 {remote.bundle_there}/agent.py work {began_at:.0f}",
    }


def run_task(remote: Remote, task: dict[str, Any], deadline: float) -> Outcome:
    """Launches, follows, and tears down whatever happens."""
    path, sky_log = (remote.folder / "logs" / f"{remote.host}.{suffix}" for suffix in ("yaml", "log"))
    write_text(path, yaml.safe_dump(task, sort_keys=False))
    outcome: Outcome = {"errors": [], "notes": []}

    def give_up() -> bool:
        return remote.stopping.is_set() or time.monotonic() > deadline

    try:
        log.info(f"Launching {remote.host} ({task['resources']['accelerators']}). SkyPilot's log: {sky_log}")
        secrets = [word for name in task["secrets"] for word in ("--secret", name)]
        launch = ["launch", "--yes", "--detach-run", "--cluster", remote.host, *secrets, str(path.absolute())]
        _launch(launch, sky_log, give_up)
        outcome = remote.follow(deadline)
    except SweepfitError as error:
        outcome["errors"].append(str(error))
    finally:
        if not _tear_down(remote.host, cut_short=give_up()):
            log.info(warning := f"{remote.host} MAY STILL BE UP and billing. Run: sky down {remote.host}")
            outcome["errors"].append(warning)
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
        said = (engine_log.read(sky_log).strip().splitlines() or ["nothing"])[-1][:300].rstrip(".")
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
