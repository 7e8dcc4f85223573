"""What vLLM takes for the settings that are not given, by its release and the device."""

from sweepfit.configs.engine import CURRENT_RELEASE, Release
from sweepfit.predict.deployment import Deployment

_UNKNOWN_RELEASE = (0, 11)  # of someone else's result with neither version nor date. Other engines' pools are like its.
_VERSION1_RELEASE = (0, 26)
_TPU_TOKENS = {"TPU v6e": 1024, "TPU v5e": 512}


def assumed_release(deployment: Deployment) -> Release:
    """The vLLM whose defaults and use of memory apply."""
    engine = deployment.engine
    if deployment.model_version == 1:
        return engine.numbers or (_UNKNOWN_RELEASE if deployment.foreign and not engine.version else _VERSION1_RELEASE)
    unstated = _UNKNOWN_RELEASE if deployment.foreign or engine.name != "vllm" else CURRENT_RELEASE
    return min(engine.release or unstated, CURRENT_RELEASE)


def grows_its_pool(deployment: Deployment) -> bool:
    """From 0.34, CUDA and ROCm size the KV cache from measured memory, and keep only a margin free."""
    return assumed_release(deployment) >= (0, 34) and deployment.gpu.vendor in ("NVIDIA", "AMD", "")


def stated_utilization(deployment: Deployment) -> float | None:
    in_flags = deployment.engine.gpu_memory_utilization if deployment.model_version > 1 else None
    return deployment.gpu_memory_utilization or in_flags


def memory_utilization(deployment: Deployment) -> float:
    default = 1.0 if grows_its_pool(deployment) else 0.92 if assumed_release(deployment) >= (0, 20) else 0.9
    return stated_utilization(deployment) or default


def scheduler_limits(deployment: Deployment) -> tuple[int, int]:
    """max_num_seqs and max_num_batched_tokens, as given, or as vllm/engine/arg_utils.py sets them for a server."""
    gpu, engine, name = deployment.gpu, deployment.engine, deployment.gpu.name.lower()
    by_release = deployment.model_version > 1 and engine.name == "vllm"
    release = assumed_release(deployment) if by_release else (0, 28)
    small = gpu.memory_gib < 70 or ("a100" in name and release >= (0, 9)) or ("gb10" in name and release >= (0, 33))
    seqs, tokens = (256, 2048) if small else (1024, 16384 if gpu.memory_gib >= 160 and release >= (0, 28) else 8192)
    if (engine.release or release) < (0, 8):
        seqs = 256
    if by_release and gpu.family == "tpu":
        # Up to 0.32, the last TPU plugin, arg_utils.py looks for "V6E" where the platform says "TPU V6E".
        seqs, tokens = 256, _TPU_TOKENS.get(gpu.name, 2048) if release > (0, 32) else 2048
    tokens = deployment.max_num_batched_tokens or tokens
    return deployment.max_num_seqs or (min(seqs, tokens) if by_release else seqs), tokens
