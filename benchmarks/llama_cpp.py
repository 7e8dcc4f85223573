"""Fits llama.cpp's efficiencies on public measurements, and scores them with each model held out.

python benchmarks/llama_cpp.py ../shared/data/public/local.csv
"""

import csv
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.memory.llama_cpp import EFFICIENCIES, Efficiency, backend, layers_time

# Rows that name an Ollama tag give no format: Ollama's default is assumed.
MODELS = {
    "gpt-oss-20b": "gpt-oss-20b-GGUF", "gpt-oss 20b": "gpt-oss-20b-GGUF", "gpt-oss-120b": "gpt-oss-120b-GGUF",
    "Qwen3-Coder": "Qwen3-Coder-30B-A3B-Q8_0", "Qwen2.5-Coder": "Qwen2.5-Coder-7B-Q8_0", "gemma-3": "gemma-3-4b-Q4_0",
    "GLM-4.7": "GLM-4.7-Flash-Q8_0", "R1 14b": "DeepSeek-R1-Distill-Qwen-14B-Q4_K_M", "R1 671b": "DeepSeek-R1-Q4_K_M",
    "3.2:3b": "Llama-3.2-3B-Q4_K_M", "3.1:70b": "Llama-3.1-70B-Q4_K_M", "3.1:405b": "Llama-3.1-405B-Q4_K_M",
    "llama-2-7b": "Llama-2-7b-Q4_0",
}  # fmt: skip
# GB/s and TFLOP/s, recalled.
CPUS = {"EPYC 9274F": (461, 3.1), "AmpereOne": (333, 9.8), "AI 5 340": (90, 0.7), "Pi 5": (17, 0.3), "N150": (26, 0.2)}
SYSTEMS = {
    "GB10": "GB10", "M2 Ultra": "M2 Ultra", "M3 Ultra": "M3 Ultra", "M1 Ultra": "M1 Ultra", "M1 Max": "M1 Max",
    "M4 Mac": "M4", "Framework Mainboard (128GB)": "Strix Halo", "AI Pro R9700": "R9700",
}  # fmt: skip
PRIOR = np.log(Efficiency(0.85, 0.75, 0.7, 0.4, 0.3, 30, 20))
CEILING = np.log(Efficiency(1, 1, 1, 1, 1, 2000, 2000))
BACKENDS = list(EFFICIENCIES)
UNSTATED_DEPTH = 256


def device(row):
    name = row["hardware"]
    if row["backend"] == "CPU":
        peaks = next((peaks for part, peaks in CPUS.items() if part in name), None)
        return peaks and Accelerator("CPU", 512, *peaks, family="cpu")
    card = re.search(r"\((.*?)\)", name)
    try:
        return load_accelerator(next((known for part, known in SYSTEMS.items() if part in name), card and card[1]))
    except InputError:
        return None


def read(path):
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["test"] != "pp"]
    for row in rows:
        row["device"] = row["backend"] != "GPU/CPU" and device(row)
        row["spec"] = load_model(next(name for part, name in MODELS.items() if part in row["model"]), offline=True)
        row["sequences"] = int(row["batch"] or 1)
        row["context"] = int(row["depth"] or UNSTATED_DEPTH) + int(row["tokens"] or 0) / 2
    print(f"{sum(bool(row['device']) for row in rows)} of {len(rows)} generation rows are on hardware that has figures")
    return [row for row in rows if row["device"]]


def log_errors(rows, efficiencies):
    def speed(row):
        model, sequences = row["spec"], row["sequences"]
        stage = layers_time(
            model, row["device"], range(model.layers), row["context"], sequences, efficiencies=efficiencies
        )
        return 1000 * sequences / stage.total_ms

    return np.log([speed(row) / float(row["tok_s"]) for row in rows])


def fit(rows):
    """Each backend's efficiencies, shrunk towards their common mean."""

    def unpack(x):
        return {
            name: Efficiency(*np.exp(logs)) for name, logs in zip(BACKENDS, x.reshape(len(BACKENDS), -1), strict=True)
        }

    def residuals(x):
        logs = x.reshape(len(BACKENDS), -1)
        priors = [0.2 * (logs - logs.mean(0)).ravel(), 0.1 * (logs.mean(0) - PRIOR)]
        return np.concatenate([weights * log_errors(rows, unpack(x)), *priors])

    # Two machines have most of the rows, and most of theirs are batches. A desktop mostly serves one user.
    weights = np.array([1 if row["sequences"] == 1 else 0.5 for row in rows])
    start, bounds = np.tile(PRIOR, len(BACKENDS)), (-np.inf, np.tile(CEILING, len(BACKENDS)))
    return unpack(least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.1, ftol=1e-4).x)


def main(path):
    rows, groups = read(path), defaultdict(list)
    for held in sorted({row["spec"].params for row in rows}):
        unseen = [row for row in rows if row["spec"].params == held]
        errors = log_errors(unseen, fit([row for row in rows if row["spec"].params != held]))
        for row, error in zip(unseen, errors, strict=True):
            kind = "one sequence" if row["sequences"] == 1 else "2 to 32 sequences"
            for group in ("all", kind, f"backend {backend(row['device'])}", f"model {row['spec'].name}"):
                groups[group].append(error)
    print(f"{'model held out':48}{'rows':>5}{'median':>8}{'P90':>6}")
    for group, errors in sorted(groups.items()):
        middle, tail = np.quantile(np.abs(np.expm1(errors)), [0.5, 0.9])
        print(f"{group:48}{len(errors):5}{middle:8.1%}{tail:6.0%}")
    print("INTERVAL =", tuple(np.exp(-np.quantile(groups["all"], [0.9, 0.1])).round(2).tolist()))
    for name, efficiency in fit(rows).items():
        print(f'"{name}": Efficiency({", ".join(f"{value:.3g}" for value in efficiency)}),')


if __name__ == "__main__":
    main(Path(sys.argv[1]))
