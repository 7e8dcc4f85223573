"""Prints the worked example of docs/sizing.md, and times the search and the calls that the web page makes.

python benchmarks/sizing.py
"""

import subprocess
import sys
import time
from statistics import median

from sweepfit.api import memory, size

EXAMPLE = {"tokens_per_month": "1T", "model": "Llama-3.3-70B", "gpu": "h100", "weight_dtype": "fp8", "utilization": 0.7}
EXAMPLE |= {"input_tokens": 1000, "output_tokens": 1000, "ttft_target_ms": 2000, "tpot_target_ms": 50}
CHAT = {"input_tokens": 2500, "output_tokens": 300}
CHANGES = {
    "none": {},
    "`--tokens output`": {"tokens": "output"},
    "500 in, 4,000 out (reasoning)": {"input_tokens": 500, "output_tokens": 4000},
    "2,500 in, 300 out (chat)": CHAT,
    "chat, `--cache-hit 0.7`": CHAT | {"cache_hit": 0.7},
    "chat, `--cache-hit 0.9`": CHAT | {"cache_hit": 0.9},
    "`--tpot-target-ms 25`": {"tpot_target_ms": 25},
    "`--tpot-target-ms 25 --percentile 99`": {"tpot_target_ms": 25, "percentile": 99},
    "`--tpot-target-ms 15`": {"tpot_target_ms": 15},
    "`--weight-dtype bf16`": {"weight_dtype": "bf16"},
    "`--peak-to-mean 2`": {"peak_to_mean": 2},
}
SEARCH = "size --model Llama-3.3-70B --tokens-per-month 1T --ttft-target-ms 2000 --tpot-target-ms 50"


def command(words):
    subprocess.run([sys.executable, "-m", "sweepfit", *words.split()], check=True, capture_output=True)


TIMED = {
    "size, one GPU, in process": lambda: size(**EXAMPLE),
    "size, one GPU, P99, in process": lambda: size(**EXAMPLE, percentile=99),
    "memory, vLLM, in process": lambda: memory(model="Llama-3.3-70B", gpu="h100", tp=4),
    "memory, desk, in process": lambda: memory(model="Llama-3.3-70B-Q4_K_M", gpu=["4090", "3060"], ram_gib=64),
    "the search, as a command": lambda: command(SEARCH),
    "the search at P99, as a command": lambda: command(f"{SEARCH} --percentile 99"),
}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    print("| change | H100s | 80% range | tp | $ a million tokens |\n|---|--:|--:|--:|--:|")
    for label, change in CHANGES.items():
        a = size(**EXAMPLE | change)
        spread = f"{a['gpus_lo']:,} to {a['gpus_hi']:,}" if a["gpus_hi"] else f"{a['gpus_lo']:,} or more"
        print(f"| {label} | {a['gpus']:,} | {spread} | {a['tp']} | {a['usd_per_million_tokens']:.2f} |")
    for label, call in TIMED.items():
        print(f"{label}: {1000 * median(seconds(call) for _ in range(5)):.0f} ms")
