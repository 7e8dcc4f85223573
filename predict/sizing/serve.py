"""The `vllm serve` command that starts a deployment."""

import json
import math
import shlex
from dataclasses import replace
from pathlib import Path

from sweepfit.configs.models.spec import BITS, ModelSpec
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import longest_context, max_num_seqs_to_start
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.memory.draft import MTP
from sweepfit.predict.model.traffic import lockstep

USUAL_MAX_CONTEXT = 131_072
_RACK_GPUS, _TRAY_GPUS = 72, 4  # an NVL72 links all its GPUs, but each four have a host of their own
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# What vLLM makes of a 16-bit checkpoint as it loads it.
_ON_LOAD = {
    "fp8": "--quantization fp8",
    "fp16": "--dtype float16",
    "bf16": "--dtype bfloat16",
    "fp32": "--dtype float32",
}


def serve_command(deployment: Deployment, checkpoint: ModelSpec, context: int, kv_offload_gib: float = 0) -> str:
    """One line, or several with comments. `checkpoint` is the model as it was named, which may be in another format."""
    pools = {"": deployment}
    if prefill := deployment.prefill_pool:
        pools = {"prefill": prefill, "decode": replace(deployment, prefill_gpus=0)}
    # Both pools must take the same requests.
    longest = min(_longest(pool, context) for pool in pools.values())
    lines = []
    for role, pool in pools.items():
        gpus = pool.pp * (pool.tp if lockstep(pool) == 1 else pool.ep)
        each = _TRAY_GPUS if pool.machine_gpus == _RACK_GPUS else pool.machine_gpus
        together = math.gcd(gpus, pool.tp) if pool.tp <= each else 1  # ranks that must share a machine
        machines = next(count for count in range(math.ceil(gpus / each), gpus + 1) if gpus % (count * together) == 0)
        words = [*_weights(pool.model, checkpoint), *_flags(pool, longest, kv_offload_gib, role)]
        line = ("VLLM_NIXL_SIDE_CHANNEL_HOST=$THIS_MACHINE " if role else "") + shlex.join(["vllm", "serve", *words])
        if role or pool.gpus > gpus:
            lines.append(f"# {pool.gpus // gpus} x {role or 'this'} server, each on {gpus} of the GPUs:")
        if machines > 1:
            line += f" --nnodes {machines} --master-addr $FIRST_MACHINE --node-rank"
            lines += [f"{line} 0", f"{line} $RANK --headless  # on each other machine, with RANK 1 to {machines - 1}"]
        else:
            lines.append(line)
    if prefill:
        lines.append("# Servers that share a machine need their own CUDA_VISIBLE_DEVICES, --port and")
        lines.append("# VLLM_NIXL_SIDE_CHANNEL_PORT. In front goes a router that calls prefill and then decode.")
    return "\n".join(lines)


def _longest(deployment: Deployment, context: int) -> float:
    """vLLM refuses to start unless one sequence of the longest context fits. Infinite where the model's own does."""
    fits = max(context, int(0.9 * longest_context(deployment)))  # a tenth is kept in hand
    if fits >= (deployment.model.max_context or USUAL_MAX_CONTEXT):
        return math.inf
    return min(fits, max(USUAL_MAX_CONTEXT, 2 * context))


def _flags(deployment: Deployment, longest: float, kv_offload_gib: float, role: str) -> list[str]:
    model, draft, sharing = deployment.model, deployment.draft, round(lockstep(deployment))
    # vLLM's default sends every token to every rank, which a network cannot bear.
    far = sharing > 1 and deployment.ep > deployment.machine_gpus
    # Its kernels for decoding would cut a step to 256 tokens, and with it the batch.
    verified = 1 + (deployment.speculation.tokens if deployment.speculation else 0)
    decoded = far and role == "decode" and scheduler_limits(deployment)[0] * verified
    flags: dict[str, object] = {
        "--tensor-parallel-size": deployment.tp > 1 and deployment.tp,
        "--pipeline-parallel-size": deployment.pp > 1 and deployment.pp,
        "--data-parallel-size": sharing > 1 and sharing,
        "--enable-expert-parallel": bool(model.experts) and deployment.ep > 1,
        "--all2all-backend": far and ("deepep_high_throughput" if role == "prefill" else "deepep_low_latency"),
        "--kv-cache-dtype": str(deployment.kv_dtype).startswith("fp8") and deployment.kv_dtype,
        "--max-num-seqs": deployment.max_num_seqs or max_num_seqs_to_start(deployment),
        "--max-num-batched-tokens": deployment.max_num_batched_tokens or decoded,
        "--kv-offloading-size": kv_offload_gib and f"{kv_offload_gib:g}",
        "--kv-transfer-config": role and json.dumps({"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[role]}),
        # A figure beyond the model's own limit is refused too, so where that is unknown, vLLM chooses.
        "--max-model-len": longest < math.inf and (longest if model.max_context else "auto"),
    }
    if deployment.speculation:
        how = {"method": "<your method>"}
        if draft:
            how = {"method": "mtp"} if draft.model.name == MTP else {"model": draft.model.name}
        flags["--speculative-config"] = json.dumps(how | {"num_speculative_tokens": deployment.speculation.tokens})
    return [
        word for flag, value in flags.items() if value for word in ([flag] if value is True else [flag, str(value)])
    ]


def _weights(model: ModelSpec, checkpoint: ModelSpec) -> list[str]:
    name, dtype = model.name, model.weight_dtype
    converted = name == checkpoint.name and dtype != checkpoint.weight_dtype
    if Path(name).name == "config.json":
        name = str(Path(name).parent)
    elif "/" not in name or name.endswith(("(edited)", ".json")):
        name = "<your model>"
    if converted and dtype in _ON_LOAD and BITS[checkpoint.weight_dtype] == 16:
        return [name, *_ON_LOAD[dtype].split()]
    return [f"<a {dtype} checkpoint of {name}>" if converted else name]
