"""From a deployment to the command that serves it."""

import math
import os
import re
import secrets
import shlex
import shutil
import sys
from pathlib import Path

from sweepfit.bench.engine import cpu, telemetry
from sweepfit.bench.engine.install import DEFAULT_VERSION, install_gpu_vllm
from sweepfit.bench.engine.process import ENV, Launch, StartFailed, free_port
from sweepfit.configs.server import ServerSpec

WEIGHT_FLAGS = {"bf16": "--dtype bfloat16", "fp16": "--dtype float16", "fp8": "--quantization fp8"}
CONTAINER_TOOLS = ("docker", "podman", "nerdctl")


def settings_flags(deployment: ServerSpec) -> list[str]:
    """The flags that bear on speed."""
    flags = WEIGHT_FLAGS.get(deployment.weight_dtype, "").split()
    if deployment.kv_dtype != "auto":
        flags += ["--kv-cache-dtype", deployment.kv_dtype]
    if (deployment.tp or 1) > 1:
        flags += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.random_weights:
        flags += ["--load-format", "dummy"]
    return flags + shlex.split(deployment.flags)


def launch_for(deployment: ServerSpec, deadline: float = math.inf) -> Launch:
    """Installs vLLM first, where that is needed."""
    model, flags, env = str(deployment.model), settings_flags(deployment), dict(deployment.env)
    if deployment.command:
        words = _words(deployment.command)
    else:
        if deployment.on_cpu_engine:
            program, folder = cpu.install_cpu_vllm(deadline)
            model, flags, env = str(folder), cpu.FLAGS.split() + flags, cpu.ENV | env
        else:
            program = _find_vllm(deployment.vllm_version, deadline)
        words = [str(program), "serve"]
    if os.sep in words[0]:
        # vLLM runs tools of its own environment, such as ninja, by name.
        env.setdefault("PATH", os.pathsep.join([str(Path(words[0]).parent), *os.get_exec_path()]))

    port = free_port(deployment.port or 0)
    arguments = [model, "--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details", *flags]
    fields = {"model": model, "port": str(port), "name": f"sweepfit-{secrets.token_hex(4)}"}
    words = [_fill(word, fields) for word in words]
    takes_arguments = "{args}" in words or "{port}" not in deployment.command
    stop = [_fill(word, fields) for word in _words(deployment.stop_command)]
    remove = _prepare_container(words, None if stop else fields["name"], ENV | deployment.env, takes_arguments)
    at = words.index("{args}") if "{args}" in words else len(words)
    words[at : at + 1] = arguments if takes_arguments else flags
    return Launch(words, port, env, stop or remove)


def _words(command: str) -> list[str]:
    """As a shell would split it. The home folder is all that is filled in."""
    home = re.compile(r"^(~|\$HOME|\$\{HOME\})(?=/)")
    return [home.sub(lambda _: str(Path.home()), word) for word in shlex.split(command)]


def find_program(name: str) -> str | None:
    """First beside our Python, where an extra installs it, and then on PATH."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def _find_vllm(version: str | None, deadline: float) -> Path:
    if not version and (found := find_program("vllm")):
        return Path(found)
    if not telemetry.gpu_names():
        raise StartFailed(
            "there is no NVIDIA GPU to install vLLM for. Use --host or --url, or give the deployment a command."
        )
    return install_gpu_vllm(version or DEFAULT_VERSION, deadline)


def _fill(word: str, fields: dict[str, str]) -> str:
    return re.sub(r"\{(model|port|name)\}", lambda match: fields[match[1]], word)


def container_run(words: list[str]) -> int | None:
    """Where the `run` of a `docker run` is."""
    tool = next((at for at, word in enumerate(words) if Path(word).name in CONTAINER_TOOLS), len(words))
    return words.index("run", tool) if "run" in words[tool:] else None


def _prepare_container(words: list[str], name: str | None, env: dict[str, str], on_loopback: bool) -> list[str]:
    """Completes a `docker run` in `words`, and gives the command that removes the container, which outlives it.

    With no `name`, the user's own stop command does that.
    """
    if not (run := container_run(words)):
        return []
    for at in range(run + 1, len(words)):
        # A name of the user's is replaced: removing by that name could remove a container that we never started.
        if name and (words[at - 1] == "--name" or words[at].startswith("--name=")):
            words[at] = name if words[at - 1] == "--name" else f"--name={name}"
        # No shell fills in `--env A=$A`, and the bare name means the same.
        words[at] = re.sub(r"^(--env=)?(\w+)=\$\{?\2\}?$", r"\1\2", words[at])
    options = {word.partition("=")[0] for word in words[run:]}
    added = [f"--env={key}={value}" for key, value in env.items()]
    if name and "--name" not in options:
        added.append(f"--name={name}")
    if on_loopback and not options & {"--network", "--net"}:
        added.append("--network=host")  # nothing could reach the container's own loopback
    words[run + 1 : run + 1] = added
    return [*words[:run], "rm", "--force", name] if name else []
