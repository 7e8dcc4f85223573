"""Writes the scored rows as input for NVIDIA's AIConfigurator. docs/accuracy.md has the commands.

It takes a number of users and no rate, so open loads are not asked.
"""

import csv
import sys
from pathlib import Path

from benchmarks.reference import is_scored, reference_points

GEMM_QUANT = {"fp8": "fp8", "nvfp4": "nvfp4"}
SYSTEMS = {"H100 SXM": "h100", "H200 SXM": "h200", "B200 SXM": "b200", "L40S": "l40s", "A100 SXM 80GB": "a100"}
# Names that AIConfigurator has no config for, and a model of the same shape that it has.
SAME_SHAPE = {
    "Qwen/Qwen2-7B": "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen3-235B-A22B-Instruct-2507": "Qwen/Qwen3-235B-A22B",
    "Qwen/Qwen3-235B-A22B-Instruct-2507-FP8": "Qwen/Qwen3-235B-A22B-FP8",
    "meta-llama/Llama-3.3-70B-Instruct": "meta-llama/Llama-3.1-70B",
}


def question(point, deployment, load):
    model = point.model
    # A quantised checkpoint's own config tells the precision. A base model's name needs it said.
    quant = None if "FP" in model else GEMM_QUANT.get(deployment.model.weight_dtype)
    return {
        "point_id": point.point_id,
        "model": SAME_SHAPE.get(model, model),
        "gpu": SYSTEMS.get(deployment.gpu.name, point.gpu),
        "tp": deployment.tp,
        "input_tokens": load.input_tokens,
        "output_tokens": load.output_tokens,
        "concurrency": load.concurrency,
        "prefix": min(round(load.cache_hit * load.input_tokens), round(load.input_tokens) - 1),
        "moe_ep": deployment.ep,
        "gemm_quant": quant,
        # Such deployments mostly run an FP8 cache, which the rows seldom record.
        "kv_quant": "fp8" if (deployment.kv_dtype or quant or "").startswith(("fp8", "nvfp4")) else None,
    }


if __name__ == "__main__":
    scored = filter(is_scored, reference_points(Path(sys.argv[1])).described)
    asked = [question(*one[:3]) for one in scored if one.load.concurrency and one.deployment.gpus == one.deployment.tp]
    writer = csv.DictWriter(sys.stdout, asked[0])
    writer.writeheader()
    writer.writerows(asked)
