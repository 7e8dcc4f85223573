"""A machine rented through SkyPilot's `sky` command: one task runs the campaign, and ssh brings the results back."""

import logging
import math
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import yaml

from sweepfit.bench.campaign.doctor import shipped_weight_bytes
from sweepfit.bench.campaign.machines import Machine
from sweepfit.bench.engine.command import container_run
from sweepfit.bench.engine.probe import find_program
from sweepfit.bench.engine.vllm_log import read_log
from sweepfit.bench.remote.agent import Outcome
from sweepfit.bench.remote.ssh import RemoteJob
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import write_text
from sweepfit.configs.campaign import gpu_name
from sweepfit.configs.server import ServerSpec

log = logging.getLogger(__name__)

# If we die, the machine tears itself down this long after its job ends.
IDLE_MINUTES = 15
DISK_GB = 256
DOWN_TRIES = 3
DOWN_PAUSE_S = 10.0
LAUNCH_LIMIT_S = 3600.0
CONTAINER_CLOUDS = ("runpod", "vast", "k8s", "kubernetes")
# SkyPilot's names, where they are not ours without spaces, sizes and sockets. Each cloud's catalog has its own.
NAMES = {
    "A100 SXM 80GB": "A100-80GB",
    "A100 PCIe 80GB": "A100-80GB",
    "H100 NVL": "H100-NVL",
    "H200 NVL": "H200-NVL",
    "V100 SXM2 32GB": "V100-32GB",
    "V100 SXM2 16GB": "V100",
    "RTX 6000 Ada": "RTX6000-Ada",
    "RTX 5000 Ada": "RTX5000-Ada",
    "RTX 3080 Ti": "RTX3080-Ti",
    "RTX 4080 Super": "RTX4080-SUPER",
    "RTX PRO 6000 Blackwell Server": "RTXPRO6000",
    "RTX PRO 6000 Blackwell Workstation": "RTXPRO6000-WK",
    "RTX PRO 6000 Blackwell Max-Q": "RTXPRO6000-MaxQ",
    "TPU v5e": "tpu-v5litepod",
    "TPU v6e": "tpu-v6e",
}
CLOUD_NAMES = {
    "runpod": {
        "H100 SXM": "H100-SXM",
        "H200 SXM": "H200-SXM",
        "A100 SXM 80GB": "A100-80GB-SXM",
        "V100 SXM2 32GB": "V100-SXM2-32GB",
        "V100 SXM2 16GB": "V100-SXM2",
    },
    "lambda": {"RTX A6000": "A6000"},
    "k8s": {"RTX A6000": "A6000", "RTX A5000": "A5000", "RTX A4000": "A4000"},
}
# These share their name with another card, so `any` is held to the clouds where the right one can be asked for.
ONLY_ON = {
    "H100 SXM": ("runpod", "lambda", "aws", "gcp", "nebius"),
    "H100 PCIe": ("runpod", "lambda"),
    "A100 SXM 80GB": ("runpod", "lambda", "aws", "gcp"),
    "A100 PCIe 80GB": ("runpod", "azure"),
}


def find_sky() -> str:
    if sky := find_program("sky"):
        return sky
    raise InputError("--sky needs SkyPilot's `sky` command. Install the skypilot extra, then run `sky check`.", "sky")


def _cloud(infra: str) -> str:
    return infra.lower().partition("/")[0].replace("kubernetes", "k8s")


def cannot_run(deployment: ServerSpec, infra: str) -> str | None:
    """Why no machine is worth renting for it."""
    if _cloud(infra) in CONTAINER_CLOUDS and container_run(shlex.split(deployment.command)):
        return f"{infra} cannot start a container. Remove its command, and give skypilot that image as image_id."
    installable = deployment.engine == "vllm" and not re.match(r"TPU|MI\d|Gaudi", gpu_name(str(deployment.gpu)))
    if not (installable or deployment.command or "image_id" in deployment.skypilot):
        return "sweepfit installs only vLLM, for NVIDIA GPUs. Give a command, or give skypilot an image_id."
    return None


def resources(machine: Machine, infra: str) -> dict[str, object]:
    """That section of SkyPilot's task file."""
    gpu, deployments = str(machine.gpu), machine.campaign.deployments
    count = max(deployment.gpu_count for deployment in deployments)
    own = {key: value for deployment in deployments for key, value in deployment.skypilot.items()}
    chosen = _offer(gpu, count, infra)
    if own.keys() & {"accelerators", "instance_type"}:
        chosen = {key: value for key, value in chosen.items() if key == "infra"}
    elif infra == "any" and not own.keys() & {"infra", "cloud", "any_of", "ordered"}:
        offers = [_offer(gpu, count, cloud) for cloud in ONLY_ON.get(gpu, ())]
        offers = offers or [
            chosen,
            *(_offer(gpu, count, cloud) for cloud, names in CLOUD_NAMES.items() if gpu in names),
        ]
        chosen = {"any_of": offers} if len(offers) > 1 else chosen
    disk_gb = max(DISK_GB, round(1.2 * shipped_weight_bytes(machine) / 1e9) + 100)
    return chosen | {"disk_size": disk_gb} | own | {"autostop": {"idle_minutes": IDLE_MINUTES, "down": True}}


def _offer(gpu: str, count: int, infra: str) -> dict[str, object]:
    cloud, plain = _cloud(infra), re.sub(r" (SXM|PCIe)\b.*| \d+GB| \(.*| ", "", gpu)
    name = CLOUD_NAMES.get(cloud, {}).get(gpu) or NAMES.get(gpu, plain)
    if cloud == "vast":  # its catalog drops all that tells one version of a card from another
        name = re.sub(r"-?(\d+GB|NVL|Ti|SUPER)$", "", name)
    offer: dict[str, object] = {"accelerators": f"{name}-{count}:1" if name.startswith("tpu") else f"{name}:{count}"}
    if (cloud, name) == ("lambda", "H100"):  # by that name it gives the cheaper, PCIe card
        offer["instance_type"] = f"gpu_{count}x_h100_{'pcie' if 'PCIe' in gpu else 'sxm5'}"
    return offer if infra == "any" else offer | {"infra": infra}


def run_task(job: RemoteJob, machine: Machine, infra: str, logs: Path, began: float) -> Outcome:
    """Launches, follows, and tears down whatever happens. The cluster is named after the job's host."""
    cluster, wanted, deadline = job.host, resources(machine, infra), began + machine.budget_s()
    task = {
        "name": cluster,
        "resources": wanted,
        "file_mounts": {job.bundle_there: str(job.bundle)},
        # Names only: `sky launch --secret NAME` reads each value from its environment.
        "secrets": dict.fromkeys(job.env),
        "run": f"python3 {job.bundle_there}/agent.py work {time.time() - (time.monotonic() - began):.0f}",
    }
    path, sky_log = logs / f"{cluster}.yaml", logs / f"{cluster}.log"
    write_text(path, yaml.safe_dump(task, sort_keys=False))
    outcome, launch_by = Outcome([], []), time.monotonic() + LAUNCH_LIMIT_S

    def give_up() -> bool:
        return job.stopping.is_set() or time.monotonic() > min(deadline, launch_by)

    try:
        log.info(f"Launching {cluster} ({machine.gpu}). SkyPilot's log: {sky_log}")
        secrets = [word for name in job.env for word in ("--secret", name)]
        launch = ["launch", "--yes", "--detach-run", "--cluster", cluster, *secrets, str(path.absolute())]
        _launch(launch, job.env, sky_log, give_up)
        launch_by = math.inf
        outcome = job.follow(deadline)
    except SweepfitError as error:
        outcome.errors.append(str(error))
    finally:
        if not _tear_down(cluster, cut_short=give_up()):
            log.info(warning := f"{cluster} MAY STILL BE UP and billing. Run: sky down {cluster}")
            outcome.errors.append(warning)
    return outcome


def _launch(arguments: list[str], secrets: dict[str, str], sky_log: Path, give_up: Callable[[], bool]) -> None:
    write_text(sky_log, "")
    with sky_log.open("a") as output:
        sky = subprocess.Popen(
            [find_sky(), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | secrets,
            start_new_session=True,
        )
    while sky.poll() is None and not give_up():
        time.sleep(0.2)
    if sky.poll() is None:
        sky.kill()
        sky.wait()
        raise SweepfitError("the run was stopped, or its time ran out, before the machine was up.")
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
