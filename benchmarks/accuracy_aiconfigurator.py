"""Writes the vLLM rows of sweeps.csv as input for NVIDIA's AIConfigurator. docs/accuracy.md has the commands."""

import csv
import sys
from pathlib import Path

GEMM_QUANT = {"fp8": "fp8", "fp4": "nvfp4", "nvfp4": "nvfp4"}
# Names that AIConfigurator has no config for, and a model of the same shape that it has.
SAME_SHAPE = {
    "meta-llama/Meta-Llama-3-8B": "meta-llama/Llama-3.1-8B",
    "meta-llama/Meta-Llama-3-70B": "meta-llama/Llama-3.1-70B",
    "Qwen/Qwen2-7B": "Qwen/Qwen2.5-7B-Instruct",
}


def question(number, row):
    # A quantised checkpoint's own config tells the precision. A base model's name needs it said.
    quant = None if "FP" in row["model"] else GEMM_QUANT.get(row["weight_dtype"])
    return {
        "row": number,
        "model": SAME_SHAPE.get(row["model"], row["model"]),
        "gpu": row["gpu"],
        "tp": int(float(row["tp"] or row["gpu_count"])),
        "input_tokens": row["input_tokens"] or row["nominal_input"],
        "output_tokens": row["output_tokens"] or row["nominal_output"],
        "concurrency": row["concurrency"],
        "moe_ep": row["ep"],
        "gemm_quant": quant,
        # Such deployments mostly run an FP8 cache, which the rows do not record.
        "kv_quant": "fp8" if quant else None,
    }


if __name__ == "__main__":
    with Path(sys.argv[1]).open(newline="") as file:
        rows = list(enumerate(csv.DictReader(file)))
    asked = [question(n, row) for n, row in rows if row["engine"] == "vllm" and row["concurrency"]]
    writer = csv.DictWriter(sys.stdout, asked[0])
    writer.writeheader()
    writer.writerows(asked)
