"""Whether a campaign can run on a machine, judged from its facts before anything is downloaded."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from sweepfit.bench.campaign.machines import Machine, needs_gpu, this_machine
from sweepfit.bench.engine import probe
from sweepfit.bench.engine.command import container_run, split_command
from sweepfit.bench.engine.install import DEFAULT_VERSION, FIRST_DRIVERS, cuda_of, newest_cuda, version_for
from sweepfit.bench.engine.probe import Disk, Facts, Question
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


@dataclass(frozen=True)
class Finding:
    check: Check
    status: Literal["ok", "note", "unknown", "problem", "overruled"]
    message: str  # with the remedy


Probe = Callable[[list[Question]], list[Facts]]


def probe_here(questions: list[Question]) -> list[Facts]:
    return probe.gather(questions, hub_token())


def examine(campaign: Campaign, ask: Probe = probe_here) -> list[Finding]:
    """Of the deployments that the machine behind `ask` would start on its GPUs."""
    deployments = list(filter(needs_gpu, campaign.deployments))
    if not deployments:
        return []
    if not (answers := ask([Question("", "", None, None, {}), *map(_question, deployments)])):
        return [Finding("engine", "unknown", "the checks could not be run on that machine.")]
    findings, kept, machine = [], campaign.deployments, answers.pop(0)
    try:
        if machine.gpus:
            kept = this_machine(campaign, [gpu.name for gpu in machine.gpus]).campaign.deployments
    except InputError as error:
        findings.append(Finding("gpus", "problem", str(error)))
    cases = [(each, facts) for each, facts in zip(deployments, answers, strict=True) if each in kept]
    for deployment, facts in cases:
        for finding in (check(deployment, facts) for check in (_driver, _gpus, _compiler, _access)):
            # A container brings its own software, token, volumes and choice of GPUs, which cannot be seen from here.
            if finding.status == "problem" and _in_container(deployment):
                finding = Finding(finding.check, "unknown", f"the container may differ, but here {finding.message}")
            findings.append(finding)
        if not facts.program and not _installs(deployment, facts):
            problem = f"there is no program {_program(deployment)}. Install it, or correct the command."
            findings.append(Finding("engine", "unknown" if deployment.command else "problem", problem))
    return [
        Finding(each.check, "overruled", each.message)
        if each.status == "problem" and each.check in campaign.skip_checks
        else each
        for each in dict.fromkeys([*findings, *_disks(cases)])
    ]


def insist(findings: list[Finding]) -> list[str]:
    """Raises every problem at once. Otherwise it gives the notes that are worth keeping."""
    for finding in findings:
        if finding.status in ("note", "unknown", "overruled"):
            log.info(f"Check of {finding.check} ({finding.status}): {finding.message}")
    if problems := [finding for finding in findings if finding.status == "problem"]:
        lines = "".join(f"\n- {problem.check}: {problem.message}" for problem in problems)
        checks = ",".join(dict.fromkeys(problem.check for problem in problems))
        advice = f"To try anyway, give `run` --skip-check {checks}."
        raise SweepfitError(f"the machine is not ready:{lines}\n{advice}")
    return [finding.message for finding in findings if finding.status == "note"]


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


def _in_container(deployment: ServerSpec) -> bool:
    return container_run(shlex.split(deployment.command)) is not None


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
        if float(deployment.flag("--gpu-memory-utilization") or 1) <= 1 - used_gib / (busiest.total_gib or 1):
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
        "RevisionNotFound": f"{model} has no such revision. Correct --revision.",
    }
    if facts.access not in refusals:
        return Finding("access", "unknown", f"Hugging Face told nothing of {model}: {facts.access[:40]}.")
    # A command may know the name as its own, and the cache may hold the whole model.
    may_work = facts.cached_bytes > 1e8 or (deployment.command and facts.access == "RepoNotFound")
    return Finding("access", "unknown" if may_work else "problem", refusals[facts.access])


def _disks(cases: list[tuple[ServerSpec, Facts]]) -> Iterator[Finding]:
    """What is yet to be downloaded, summed over each file system."""
    needs: dict[int, dict[str, tuple[Disk, float, str]]] = {}
    for deployment, facts in cases:
        version, model = _installs(deployment, facts), str(deployment.model)
        wanted = []
        if version and not any(name.startswith(f"vllm-{version}-") for name in facts.installed):
            # On one file system uv links the files of its cache, and elsewhere it copies them.
            wanted.append((f"vLLM {version}", facts.install_disk, INSTALL_BYTES, "XDG_CACHE_HOME"))
            if facts.uv_disk.device != facts.install_disk.device:
                wanted.append((f"uv's copy of vLLM {version}", facts.uv_disk, INSTALL_BYTES, "UV_CACHE_DIR"))
        if not deployment.random_weights and facts.access not in ("folder", "offline"):
            size = facts.weight_bytes or _shipped_bytes(model)
            if _in_container(deployment) or not size:
                yield Finding("disk", "unknown", f"the room for {model}: its size or its volume is not known.")
            elif size - facts.cached_bytes > 0.02 * size:
                wanted.append((model, facts.weights_disk, size - facts.cached_bytes, "HF_HOME"))
        for what, disk, size, variable in wanted:
            needs.setdefault(disk.device, {})[what] = disk, size, variable
    for parts in needs.values():
        disks, sizes, variables = zip(*parts.values(), strict=True)
        listed = " and ".join(
            f"{what} ({size / 1e9:,.1f} GB, in {disk.path})" for what, (disk, size, _) in parts.items()
        )
        free = disks[0].free_bytes if all(disk.writable for disk in disks) else 0
        message = f"{free / 1e9:,.1f} GB can be written, for {listed}."
        if sum(sizes) <= free:
            yield Finding("disk", "ok", message)
        else:
            advice = f"Free some, or export {' and '.join(dict.fromkeys(variables))} to a larger disk."
            yield Finding("disk", "problem", f"only {message} {advice}")
