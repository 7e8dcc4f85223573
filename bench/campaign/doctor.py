"""Whether a campaign can run on a machine, judged from its facts before anything is downloaded."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from sweepfit.bench.campaign.machines import Machine, needs_gpu, this_machine
from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.engine import probe
from sweepfit.bench.engine.command import split_command
from sweepfit.bench.engine.install import DEFAULT_VERSION, FIRST_DRIVERS, cuda_of, newest_cuda, version_for
from sweepfit.bench.engine.probe import Facts, Question
from sweepfit.bench.engine.process import hub_token
from sweepfit.bench.engine.telemetry import IN_USE_GIB
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.campaign import Campaign, Check
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.server import ServerSpec
from sweepfit.predict.memory.vllm import weight_bytes

log = logging.getLogger(__name__)

# An estimate for vLLM with PyTorch, CUDA's libraries and FlashInfer's kernels.
INSTALL_BYTES = 12e9
USUAL_SHARE = 0.9  # of a GPU's memory: the least that a release of vLLM takes by default


@dataclass(frozen=True)
class Finding:
    check: Check
    status: Literal["ok", "note", "unknown", "problem", "overruled"]
    message: str  # with the remedy


Probe = Callable[[list[Question]], list[Facts]]
Findings = dict[Finding, list[ServerSpec]]  # with the deployments that each bears on


def probe_here(questions: list[Question]) -> list[Facts]:
    return probe.gather(questions, hub_token())


def examine(campaign: Campaign, ask: Probe = probe_here) -> Findings:
    """Of the deployments that the machine behind `ask` would start on its GPUs."""
    deployments = list(filter(needs_gpu, campaign.deployments))
    if not deployments:
        return {}
    if not (answers := ask([Question("", "", None, None, {}), *map(_question, deployments)])):
        return {Finding("engine", "unknown", "the checks could not be run on that machine."): []}
    findings: Findings = {}
    kept, gpus, taken = campaign.deployments, answers.pop(0).gpus, dict[tuple[int, str], float]()
    try:
        if gpus:
            kept = this_machine(campaign, [gpu.name for gpu in gpus]).campaign.deployments
    except InputError as error:
        findings[Finding("gpus", "problem", str(error))] = deployments
    for deployment, facts in zip(deployments, answers, strict=True):
        if deployment not in kept:
            continue
        own = [check(deployment, facts) for check in (_driver, _gpus, _compiler, _access)]
        own += _disks(deployment, facts, taken)
        if not facts.program and not _installs(deployment, facts):
            problem = f"there is no program {_program(deployment)}. Install it, or correct the command."
            own.append(Finding("engine", "problem", problem))
        for finding in own:
            # A container, a script or a scheduler may bring its own software, token, disks and choice of GPUs.
            if finding.status == "problem" and deployment.command and (not facts.program or facts.headers is None):
                finding = Finding(finding.check, "unknown", f"its command may see otherwise, but {finding.message}")
            if finding.status == "problem" and finding.check in campaign.skip_checks:
                finding = replace(finding, status="overruled")
            findings.setdefault(finding, []).append(deployment)
    return findings


def refusal(campaign: Campaign, findings: Findings) -> tuple[list[ServerSpec], SweepfitError]:
    """The deployments that can go ahead, and every problem of the others at once."""
    problems = [finding for finding in findings if finding.status == "problem"]
    stopped = [each for each in campaign.deployments if any(each in findings[problem] for problem in problems)]
    ready = [each for each in campaign.deployments if each not in stopped]
    which = f" for {'; '.join(map(str, stopped))}" if ready else ""
    lines = "".join(f"\n- {problem.check}: {problem.message}" for problem in problems)
    checks = ",".join(dict.fromkeys(problem.check for problem in problems))
    return ready, SweepfitError(f"the machine is not ready{which}:{lines}\nTo try anyway, give --skip-check {checks}.")


def ready_here(run: CampaignRun, campaign: Campaign) -> list[ServerSpec]:
    """As with a failed start, a problem stops only the deployments that it bears on."""
    ready, error = refusal(campaign, findings := examine(campaign))
    for finding in findings:
        if finding.status in ("note", "unknown", "overruled"):
            log.info(f"Check of {finding.check} ({finding.status}): {finding.message}")
    if len(ready) < len(campaign.deployments):
        if not ready:
            raise error
        log.info(error)
        run.errors.append(error)
    run.notes += [finding.message for finding in findings if finding.status == "note"]
    return ready


def shipped_weight_bytes(machine: Machine) -> float:
    """Of all its models, as far as they are known without asking the Hub."""
    return sum(map(_shipped_bytes, {each.model for each in machine.campaign.deployments if not each.random_weights}))


def _shipped_bytes(model: str | None) -> float:
    with suppress(InputError):
        return weight_bytes(load_model(str(model), offline=True, files=False)).total
    return 0


def _program(deployment: ServerSpec) -> str | None:
    if deployment.command:
        return split_command(deployment.command)[0]
    return None if deployment.vllm_version else deployment.engine_name


def _question(deployment: ServerSpec) -> Question:
    revision, folder = deployment.flag("--revision") or "main", deployment.flag("--download-dir")
    return Question(str(deployment.model), revision, folder, _program(deployment), deployment.env)


def _installs(deployment: ServerSpec, facts: Facts) -> str | None:
    """The release of vLLM that we provide, if we do."""
    if deployment.command or facts.program or deployment.engine_name != "vllm":
        return None
    return deployment.vllm_version or (version_for(*facts.gpus[0][:2]) if facts.gpus else DEFAULT_VERSION)


def _driver(deployment: ServerSpec, facts: Facts) -> Finding:
    version = _installs(deployment, facts)
    status: Literal["problem", "unknown"] = "problem" if version else "unknown"  # another build may need no NVIDIA GPU
    if facts.driver_error:
        status = "problem" if facts.cuda else status
        return Finding("driver", status, f"nvidia-smi fails ({facts.driver_error}). Reboot, or reinstall the driver.")
    if facts.gpus is None:
        return Finding("driver", "unknown", "nvidia-smi gave no list of GPUs.")
    if not facts.gpus:
        advice = "Check CUDA_VISIBLE_DEVICES, use --host or --url, or give the deployment a command."
        return Finding("driver", status, f"no NVIDIA GPU is seen. {advice if status == 'problem' else ''}".strip())
    name, driver = facts.gpus[0][:2]
    needed = cuda_of(version) if version else int((re.findall(r"^\d+", facts.cuda or "") or [0])[0])
    if not needed:
        return Finding("driver", "unknown", f"driver {driver} runs CUDA up to {newest_cuda(name, driver)}.x.")
    engine = f"vLLM {version}" if version else facts.program
    if needed > newest_cuda(name, driver):
        if facts.cuda_compat:
            return Finding("driver", "unknown", f"{engine} needs CUDA {needed}, which cuda-compat may give {driver}.")
        advice = f"Use a machine with driver {FIRST_DRIVERS.get(needed, 'newer than that')} or later"
        if (older := version_for(name, driver)) != DEFAULT_VERSION and deployment.engine_name == "vllm":
            advice += f", or set vllm_version: {older}, which is the choice where no vllm is on PATH"
        return Finding("driver", "problem", f"{engine} needs CUDA {needed}, beyond {name} with {driver}. {advice}.")
    if version not in (None, DEFAULT_VERSION, deployment.vllm_version):
        why = f"{name} with driver {driver} cannot run the CUDA 13 of vLLM {DEFAULT_VERSION}"
        return Finding("driver", "note", f"{why}, so {engine} is used. It lacks newer models, and its speed differs.")
    return Finding("driver", "ok", f"driver {driver} runs the CUDA {needed} of {engine}.")


def _gpus(deployment: ServerSpec, facts: Facts) -> Finding:
    gpus = (facts.gpus or [])[: deployment.gpu_count]  # an engine takes the first
    if not gpus or any(gpu.used_gib is None for gpu in gpus):
        return Finding("gpus", "unknown", "whether the GPUs are in use cannot be read.")
    busiest = max(gpus, key=lambda gpu: gpu.used_gib or 0)
    if (used_gib := busiest.used_gib or 0) < IN_USE_GIB:
        return Finding("gpus", "ok", f"{len(gpus)} x {busiest.name}: idle.")
    held = f"something holds {used_gib:.0f} GiB of {busiest.name}"
    with suppress(ValueError):
        share = float(deployment.flag("--gpu-memory-utilization") or USUAL_SHARE)
        if share <= 1 - used_gib / (busiest.total_gib or 1):
            return Finding("gpus", "note", f"{held}. The engine's share is free, but other work there slows it.")
    return Finding("gpus", "problem", f"{held}. Stop it (see nvidia-smi), or name idle GPUs in CUDA_VISIBLE_DEVICES.")


def _compiler(deployment: ServerSpec, facts: Facts) -> Finding:
    """Triton compiles a C module against Python as the engine starts."""
    if not (_installs(deployment, facts) or (facts.gpus and (facts.cuda or not deployment.command))):
        return Finding("compiler", "unknown", "whether this engine compiles anything is not known.")
    version = re.search(r"python3\.\d+", os.path.realpath(facts.python))
    lacks = {"build-essential": "C compiler"} if not facts.compiler else {}
    if facts.headers is False:
        lacks[f"{version[0] if version else 'python3'}-dev"] = f"Python.h for {facts.python}"
    if lacks:
        advice = f"On Ubuntu: apt-get install {' '.join(lacks)}"
        return Finding("compiler", "problem", f"there is no {' and no '.join(lacks.values())}, for Triton. {advice}")
    if facts.headers is None:
        return Finding("compiler", "unknown", f"the Python behind {facts.program} is not known, nor its headers.")
    return Finding("compiler", "ok", f"{facts.compiler}, and Python.h for {facts.python}.")


def _access(deployment: ServerSpec, facts: Facts) -> Finding:
    model, token = deployment.model, "use a token that may read it" if facts.has_token else "set HF_TOKEN"
    if facts.access in ("ok", "folder"):
        known = facts.access == "ok"
        return Finding("access", "ok" if known else "unknown", f"{model} {'can be read' if known else 'is no Hub id'}.")
    refusals = {
        "GatedRepo": f"{model} is gated. Accept its licence on Hugging Face, and {token}.",
        "RepoNotFound": f"Hugging Face shows no {model}. Check the name. If it is private, {token}.",
        "NoFolder": f"that machine has no {model}. Copy it there, or give a Hub id.",
        "RevisionNotFound": f"{model} has no such revision. Correct --revision.",
    }
    if facts.access not in refusals:
        return Finding("access", "unknown", f"Hugging Face told nothing of {model}: {facts.access[:40]}.")
    # A command may know the name as its own, and the cache may hold the whole model.
    may_work = facts.cached_bytes > 1e8 or (deployment.command and facts.access in ("RepoNotFound", "NoFolder"))
    return Finding("access", "unknown" if may_work else "problem", refusals[facts.access])


def _disks(deployment: ServerSpec, facts: Facts, taken: dict[tuple[int, str], float]) -> Iterator[Finding]:
    """`taken` has the bytes of the earlier downloads that fit, by file system and name. It adds to that."""
    version, model, wanted = _installs(deployment, facts), str(deployment.model), []
    if version and not any(name.startswith(f"vllm-{version}-") for name in facts.installed):
        wanted.append((f"vLLM {version}", facts.install_disk, INSTALL_BYTES, "XDG_CACHE_HOME"))
        if facts.uv_disk.device != facts.install_disk.device:  # on one file system uv links the files of its cache
            wanted.append((f"uv's copy of vLLM {version}", facts.uv_disk, INSTALL_BYTES, "UV_CACHE_DIR"))
    if not deployment.random_weights and facts.access not in ("folder", "NoFolder", "offline"):
        if not (size := facts.weight_bytes or _shipped_bytes(model)):
            yield Finding("disk", "unknown", f"the size of {model} is not known.")
        elif size - facts.cached_bytes > 0.02 * size:
            wanted.append((model, facts.weights_disk, size - facts.cached_bytes, "HF_HOME"))
    for what, disk, size, variable in wanted:
        if (disk.device, what) in taken:
            continue
        before = {name: used for (device, name), used in taken.items() if device == disk.device}
        free = disk.free_bytes * disk.writable - sum(before.values())
        after = f" after {', '.join(before)}" if before else ""
        message = f"{what} ({size / 1e9:,.1f} GB, in {disk.path}) has {max(free, 0) / 1e9:,.1f} GB of room{after}."
        if size <= free:
            taken[disk.device, what] = size
            yield Finding("disk", "ok", message)
        else:
            yield Finding("disk", "problem", f"{message} Free some, or export {variable} to a larger disk.")
