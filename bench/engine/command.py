"""From a deployment to the command that serves it."""

import math
import os
import re
import secrets
import shlex
from pathlib import Path

from sweepfit.bench.engine import cpu, telemetry
from sweepfit.bench.engine.install import install_gpu_vllm, version_for
from sweepfit.bench.engine.probe import find_program
from sweepfit.bench.engine.process import ENV, Launch, StartFailed, free_port, hub_token
from sweepfit.configs.server import SGLANG_FLAGS, ServerSpec

WEIGHT_FLAGS = {"bf16": "--dtype bfloat16", "fp16": "--dtype float16", "fp8": "--quantization fp8"}
CONTAINER_TOOLS = ("docker", "podman", "nerdctl")


def settings_flags(deployment: ServerSpec) -> list[str]:
    """The flags that bear on speed."""
    sglang = deployment.engine_name == "sglang"
    flags = WEIGHT_FLAGS.get(deployment.weight_dtype, "").split()
    if deployment.kv_dtype != "auto":
        flags += ["--kv-cache-dtype", "fp8_e4m3" if sglang else deployment.kv_dtype]
    if (deployment.tp or 1) > 1:
        flags += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.random_weights:
        flags += ["--load-format", "dummy"]
    for word in shlex.split(deployment.flags):
        name, equals, value = word.partition("=")
        flags.append(SGLANG_FLAGS.get(name.replace("_", "-"), name) + equals + value if sglang else word)
    return flags


def launch_for(deployment: ServerSpec, deadline: float = math.inf) -> Launch:
    """Installs vLLM first, where that is needed."""
    model, flags, env = str(deployment.model), settings_flags(deployment), dict(deployment.env)
    if deployment.command:
        words = split_command(deployment.command)
        if re.search(r"(^|/)lmsysorg/sglang\b", words[-1]):  # its image starts no server by itself
            words += ["python3", "-m", "sglang.launch_server"]
    else:
        if deployment.on_cpu_engine:
            program, folder = cpu.install_cpu_vllm(deadline)
            model, flags, env = str(folder), cpu.FLAGS.split() + flags, cpu.ENV | env
        elif not deployment.vllm_version and (found := find_program(deployment.engine, env.get("PATH"))):
            program = Path(found)
        else:
            # RunPod's images turn on a downloader that the install lacks.
            program, env = _install(deployment, deadline), {"HF_HUB_ENABLE_HF_TRANSFER": "0"} | env
        words = [str(program), "serve"]
    if os.sep in words[0]:
        # vLLM runs tools of its own environment, such as ninja, by name.
        env.setdefault("PATH", os.pathsep.join([str(Path(words[0]).parent), *os.get_exec_path()]))

    port = free_port(deployment.port or 0)
    before, after = _own_flags(deployment, words)
    arguments = [*before, model, "--host", "127.0.0.1", "--port", str(port), *after, *flags]
    fields = {"model": model, "port": str(port), "name": f"sweepfit-{secrets.token_hex(4)}"}
    words = [_fill(word, fields) for word in words]
    takes_arguments = "{args}" in words or "{port}" not in deployment.command
    stop = [_fill(word, fields) for word in split_command(deployment.stop_command)]
    remove = _prepare_container(words, None if stop else fields["name"], ENV | deployment.env, takes_arguments)
    at = words.index("{args}") if "{args}" in words else len(words)
    words[at : at + 1] = arguments if takes_arguments else flags
    return Launch(words, port, env | (hub_token() if container_run(words) else {}), stop or remove)


def _own_flags(deployment: ServerSpec, words: list[str]) -> tuple[list[str], list[str]]:
    """What goes before the model, and what has the engine report its counters and cached tokens."""
    if deployment.engine_name == "sglang":
        return ["--model-path"], ["--enable-metrics", "--enable-cache-report"]
    # This module, which older images run, ignores a positional model and serves a default. Newer images take either.
    named = "serve" not in words and re.search(r"vllm\.entrypoints\.openai\.api_server|vllm-openai", deployment.command)
    return ["--model"] if named else [], ["--enable-prompt-tokens-details"]


def split_command(command: str) -> list[str]:
    """As a shell would split it. The home folder is all that is filled in."""
    home = re.compile(r"^(~|\$HOME|\$\{HOME\})(?=/)")
    return [home.sub(lambda _: str(Path.home()), word) for word in shlex.split(command)]


def _install(deployment: ServerSpec, deadline: float) -> Path:
    if deployment.engine != "vllm":
        raise StartFailed("there is no program sglang. Install it, or give the deployment a command.")
    if not (gpus := telemetry.gpu_names()):
        raise StartFailed(
            "there is no NVIDIA GPU to install vLLM for. Use --host or --url, or give the deployment a command."
        )
    return install_gpu_vllm(deployment.vllm_version or version_for(gpus[0], telemetry.driver_version() or ""), deadline)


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
