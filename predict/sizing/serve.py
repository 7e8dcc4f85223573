"""The `vllm serve` command that starts a deployment."""

import json
import shlex
from pathlib import Path

from sweepfit.configs.models.spec import BITS, ModelSpec
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import longest_context, max_num_seqs_to_start
from sweepfit.predict.memory.draft import MTP

USUAL_MAX_CONTEXT = 131_072
# What vLLM makes of a 16-bit checkpoint as it loads it.
_ON_LOAD = {
    "fp8": "--quantization fp8",
    "fp16": "--dtype float16",
    "bf16": "--dtype bfloat16",
    "fp32": "--dtype float32",
}


def serve_command(deployment: Deployment, checkpoint: ModelSpec, context: int, kv_offload_gib: float = 0) -> str:
    """`checkpoint` is the model as it was named, which may be in another format."""
    model, draft = deployment.model, deployment.draft
    flags: dict[str, object] = {
        "--tensor-parallel-size": deployment.tp > 1 and deployment.tp,
        "--pipeline-parallel-size": deployment.pp > 1 and deployment.pp,
        "--kv-cache-dtype": str(deployment.kv_dtype).startswith("fp8") and deployment.kv_dtype,
        "--max-num-seqs": deployment.max_num_seqs or max_num_seqs_to_start(deployment),
        "--kv-offloading-size": kv_offload_gib and f"{kv_offload_gib:g}",
    }
    # vLLM refuses to start unless one sequence of the longest context fits. A tenth is kept in hand.
    if (longest := max(context, int(0.9 * longest_context(deployment)))) < (model.max_context or USUAL_MAX_CONTEXT):
        # A figure beyond the model's own limit is refused too, so where that is unknown, vLLM chooses.
        flags["--max-model-len"] = longest if model.max_context else "auto"
    if deployment.speculation:
        how = {"method": "<your method>"}
        if draft:
            how = {"method": "mtp"} if draft.model.name == MTP else {"model": draft.model.name}
        flags["--speculative-config"] = json.dumps(how | {"num_speculative_tokens": deployment.speculation.tokens})
    words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return shlex.join(["vllm", "serve", *_weights(model, checkpoint), *words])


def _weights(model: ModelSpec, checkpoint: ModelSpec) -> list[str]:
    name, dtype = model.name, model.weight_dtype
    converted = name == checkpoint.name and dtype != checkpoint.weight_dtype
    if name.endswith(".json"):
        name = str(Path(name).parent)
    elif "/" not in name or name.endswith("(edited)"):
        name = "<your model>"
    if converted and dtype in _ON_LOAD and BITS[checkpoint.weight_dtype] == 16:
        return [name, *_ON_LOAD[dtype].split()]
    return [f"<a {dtype} checkpoint of {name}>" if converted else name]
