"""Scores the memory model: against figures worked out from configs, and against real start-ups, held out by model.

python benchmarks/memory.py ../shared/data
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from sweepfit.common.values import GIB
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.engine import Engine
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import Overheads, counted_budgets, kv_pool_bytes
from sweepfit.predict.memory.vllm import kv_layout, weight_bytes


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def expected(data):
    checks = {
        "computed_text_total_b": lambda model: model.params / 1e9,
        "computed_text_active_b": lambda model: model.active_params / 1e9,
        "kv_bytes_per_seq_at_32768": lambda model: kv_layout(model).at(32768),
        "checkpoint_gb": lambda model: weight_bytes(model).total / 1e9,
    }
    for column, ours in checks.items():
        known = [row for row in rows(data / "models" / "expected.csv") if row[column]]
        errors = {row["model"]: ours(load_model(row["model"])) / float(row[column]) - 1 for row in known}
        missed = ", ".join(f"{name} {error:+.1%}" for name, error in errors.items() if abs(error) > 0.03)
        print(f"{column}: {len(errors)} models, worst {max(map(abs, errors.values())):.2%}. {missed}")


def start_up(row):
    dtype = "fp32" if row["dtype"] == "float32" else "fp8" if row["quantization"] == "fp8" else None
    counts = {key: int(row[key]) for key in ("tp", "pp", "max_num_seqs", "max_num_batched_tokens") if row[key]}
    deployment = Deployment(
        load_model(row["model"], weight_dtype=dtype),
        load_accelerator(row["gpu"]),
        kv_dtype=row["kv_dtype"] or "auto",
        gpu_memory_utilization=float(row["gpu_memory_utilization"] or 0) or None,
        engine=Engine(version=row["vllm_version"]),
        **counts,
    )
    return row | {"deployment": deployment}


def token_errors(logs, overheads):
    def tokens(deployment):
        layout = kv_layout(deployment.model, deployment.kv_dtype, deployment.tp, paged=True)
        return kv_pool_bytes(counted_budgets(deployment, overheads)) / layout.at(1)

    return np.array([tokens(row["deployment"]) / float(row["kv_tokens"]) - 1 for row in logs])


def fit(logs):
    """From round numbers, so that nothing of the held-out model comes in through the start."""
    found = least_squares(lambda x: token_errors(logs, Overheads(*x)), [0.5, 10, 1, 1], loss="soft_l1", f_scale=0.005)
    return Overheads(*found.x.round(2).tolist())


def start_ups(data):
    logs = [start_up(row) for row in rows(data / "public" / "kv_logs.csv")]

    def shape(row):  # a model's quantised copies and fine-tunes are held out with it
        model = row["deployment"].model
        return model.layers, model.hidden, model.heads

    scored = []
    for held in {shape(row) for row in logs}:
        unseen = [row for row in logs if shape(row) == held]
        errors = token_errors(unseen, fit([row for row in logs if shape(row) != held]))
        scored += zip(np.abs(errors), unseen, strict=True)
    for gpu in ("", *sorted({row["gpu"] for row in logs})):
        errors = [error for error, row in scored if gpu in row["gpu"]]
        middle, tail = np.quantile(errors, [0.5, 0.9])
        print(f"KV tokens, {gpu or 'all'}: {len(errors)} start-ups, median {middle:.2%}, P90 {tail:.1%}")
    for error, row in sorted(scored, key=lambda pair: -pair[0])[:5]:
        print(f"  {error:.0%}: {row['model']} on {row['tp']} x {row['gpu']}, a pool of {row['kv_gib_per_gpu']} GiB")
    weights = [
        counted_budgets(row["deployment"])[0].weights / GIB / float(row["weights_gib_per_gpu"]) - 1 for row in logs
    ]
    print(f"weights on a GPU: median {np.median(np.abs(weights)):.2%}, worst {np.abs(weights).max():.1%}")
    print("fitted on all:", fit(logs))


if __name__ == "__main__":
    expected(Path(sys.argv[1]))
    start_ups(Path(sys.argv[1]))
