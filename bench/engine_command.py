"""From a deployment to the command that serves it."""

import os
import re
import secrets
import shlex
import shutil
import sys
from pathlib import Path

from sweepfit.bench import cpu_engine, engine_install, telemetry
from sweepfit.bench.engine import Launch, StartFailed, free_port
from sweepfit.configs.campaign import Deployment

WEIGHT_FLAGS = {"bf16": "--dtype bfloat16", "fp16": "--dtype float16", "fp8": "--quantization fp8"}
CONTAINER_TOOLS = ("docker", "podman", "nerdctl")


def settings_flags(deployment: Deployment) -> list[str]:
    """The flags that bear on speed."""
    flags = WEIGHT_FLAGS.get(deployment.weight_dtype, "").split()
    if deployment.kv_dtype != "auto":
        flags += ["--kv-cache-dtype", deployment.kv_dtype]
    if (deployment.tp or 1) > 1:
        flags += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.random_weights:
        flags += ["--load-format", "dummy"]
    return flags + shlex.split(deployment.flags)


def launch_for(deployment: Deployment, deadline: float | None = None) -> Launch:
    """Installs vLLM first, where that is needed."""
    model, flags, env = str(deployment.model), settings_flags(deployment), dict(deployment.env)
    if deployment.command:
        words = shlex.split(deployment.command)
    else:
        if deployment.on_cpu_engine:
            program, folder = cpu_engine.install(deadline)
            model, flags, env = str(folder), cpu_engine.FLAGS.split() + flags, cpu_engine.ENV | env
        else:
            program = _find_vllm(deployment.vllm_version, deadline)
        words = [str(program), "serve"]
    if os.sep in words[0]:
        # vLLM runs tools of its own environment, such as ninja, by name.
        words[0] = os.path.expanduser(words[0])  # noqa: PTH111 (never raises)
        env.setdefault("PATH", os.pathsep.join([str(Path(words[0]).parent), *os.get_exec_path()]))

    port = free_port(deployment.port or 0)
    arguments = [model, "--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details", *flags]
    fields = {"model": model, "port": str(port), "name": f"sweepfit-{secrets.token_hex(4)}"}
    words = [_fill(word, fields) for word in words]
    if "{args}" in words:
        at = words.index("{args}")
        words[at : at + 1] = arguments
    else:
        words += flags if "{port}" in deployment.command else arguments
    stop = [_fill(word, fields) for word in shlex.split(deployment.stop_command)]
    return Launch(words, port, env, stop or _name_container(words, fields["name"]))


def _find_vllm(version: str | None, deadline: float | None) -> Path:
    beside_us_first = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not version and (found := shutil.which("vllm", path=beside_us_first)):
        return Path(found)
    if not telemetry.gpu_names():
        raise StartFailed(
            "there is no NVIDIA GPU to install vLLM for. Use --host or --url, or give the deployment a command."
        )
    return engine_install.gpu_vllm(version or engine_install.DEFAULT_VERSION, deadline)


def _fill(word: str, fields: dict[str, str]) -> str:
    return re.sub(r"\{(model|port|name)\}", lambda match: fields[match[1]], word)


def _name_container(words: list[str], name: str) -> list[str]:
    """A container outlives the client that ran it. This names it in `words`, and gives the command that removes it."""
    tool = next((at for at, word in enumerate(words) if Path(word).name in CONTAINER_TOOLS), None)
    if tool is None or "run" not in words[tool:]:
        return []
    run = words.index("run", tool)
    # A name of the user's is replaced: removing by that name could remove a container that we never started.
    words[:] = [f"--name={name}" if word.startswith("--name=") else word for word in words]
    if "--name" in words[run:-1]:
        words[words.index("--name", run) + 1] = name
    elif f"--name={name}" not in words:
        words.insert(run + 1, f"--name={name}")
    return [*words[:run], "rm", "--force", name]
