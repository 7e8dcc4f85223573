"""What release 0.1 answered, through the API and the commands.

`python -m tests.support.released` records the answers of whichever sweepfit it imports. They were recorded
at commit 8cec0f8, and are never recorded again.
"""

import contextlib
import csv
import gzip
import io
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sweepfit import api
from tests.support import SAMPLES
from tests.support.tool_samples import SAMPLES as TOOL_FILES
from tests.support.tool_samples import save

ANSWERS = SAMPLES / "release-0.1" / "answers.jsonl"
# The wording of messages is private: only whether there is one is compared.
PROSE = {"error", "notes", "working", "basis_note", "assumed", "obstacle", "reason", "evidence", "cause", "advice"}

LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100"}
CHAT = {"input_tokens": 2500, "output_tokens": 300}
CALLS = [
    ("predict", [], LLAMA | {"concurrency": [1, 32, 512]}),
    ("predict", [], LLAMA | CHAT | {"rate": "2,50", "cache_hit": "70%", "tails": False}),
    ("predict", [], LLAMA | {"concurrency": 64, "load_mode": "closed", "num_requests": 200, "engine": "sglang"}),
    ("predict", [], LLAMA | {"concurrency": 16, "spec_decode": "tokens=2,acceptance=0.6", "engine_version": "0.7.3"}),
    ("predict", [], {"model": "DeepSeek-R1", "gpu": "B200", "tp": 8, "ep": 8, "kv_dtype": "fp8", "concurrency": 128}),
    ("predict", [], {"model": "30B-A3B", "gpu": {"base": "rtx4090", "memory_gib": 96}, "dp": 2, "concurrency": 8}),
    ("predict", [], {"model": "gemma-3-27b-it", "gpu": "L40S", "pp": 2, "max_num_seqs": 8, "concurrency": 16}),
    ("predict", [], {"points": "asked.csv"}),
    ("predict", [], LLAMA | {"gpu": "H200", "concurrency": [1, 48, 256], "calibration": "calibration.json"}),
    ("predict", [], LLAMA | CHAT | {"gpu": "H200", "rate": 5, "calibration": "calibration.json"}),
    ("predict", [], {"model": "gpt-oss-20b", "gpu": "H200", "concurrency": 32, "calibration": "calibration.json"}),
    (
        "predict",
        [],
        {"model": "Qwen3-32B", "gpu": "H100", "tp": 2, "concurrency": 8, "calibration": "calibration.json"},
    ),
    ("predict", [], {"points": "h200.csv", "calibration": "calibration.json"}),
    ("predict", [], {"model": "tiny", "concurrency": 20, "calibration": "calibration-v1.json"}),
    ("predict", [], LLAMA),
    ("predict", [], LLAMA | {"concurrency": 8, "tp": 3}),
    ("predict", [], LLAMA | {"concurrency": 0}),
    ("predict", [], LLAMA | {"concurrency": 1, "model": "Llama-3.1-405B"}),
    ("size", [], CHAT | {"model": "Llama-3.3-70B", "rate": 25, "tpot_target_ms": 50}),
    ("size", [], LLAMA | CHAT | {"concurrency": "2K", "ttft_target_ms": 800, "percentile": 95, "spares": 1}),
    ("size", [], LLAMA | {"trace": "trace.csv", "peak_to_mean": 3, "utilization": "80%", "usd_per_gpu_hour": 2}),
    ("size", [], LLAMA | CHAT | {"gpu": "H200", "tokens_per_day": "5B", "calibration": "calibration.json"}),
    ("size", [], CHAT | {"model": "DeepSeek-R1", "gpu": "B200", "rate": 40, "draft_model": "mtp", "kv_dtype": "fp8"}),
    ("size", [], {"tokens_per_month": "1T", "tokens_per_gpu_s": 2500, "usd_per_gpu_hour": 2}),
    ("size", [], LLAMA | CHAT | {"rate": 1, "tpot_target_ms": 0.1}),
    ("size", [], LLAMA | {"rate": 1}),
    ("memory", [], LLAMA | {"context": "32K", "sequences": 4, "engine_version": "0.35.0"}),
    ("memory", [], {"model": "Llama-3.3-70B", "gpu": "H100", "tp": 2, "pp": 2, "draft_model": "Llama-3.1-8B"}),
    ("memory", [], {"model": "Qwen3-32B", "gpu": ["4090", "3090"], "weight_dtype": "Q8_0", "ram_gib": 64}),
    ("memory", [], {"model": "gpt-oss-120b"}),
    ("memory", [], LLAMA | {"gpu": "no such card"}),
    ("check", ["results-v1"], {}),
    ("check", ["h200.csv"], {}),
    *(("check", [f"tools/{name}"], {"gpu": "H100"}) for name in TOOL_FILES),
    ("check", ["missing.csv"], {}),
    ("import_results", [["points.csv", "tools/vllm.json"]], {"out": "imported", "tp": 1}),
    ("compare", ["points.csv", "points.csv"], {"threshold": 0.1}),
    ("fit", ["points.csv"], {"out": "points.json"}),
    ("fit", [], {"paths": ["undescribed.csv"], "out": "curves.json"}),
    ("report", ["points.csv", "results-v1"], {"out": "report.html", "tpot_target_ms": 6}),
    ("run", ["campaign-v1.yaml"], {"dry_run": True, "gpu": "H200"}),
    ("run", ["calibration"], LLAMA | {"dry_run": True, "budget_minutes": 8}),
]
COMMANDS = [
    "predict --model llama-3.1-8b --gpu H100 --concurrency 4,8 --input-tokens 500 --no-tails --format csv",
    "predict --points asked.csv --tails --format json",
    "size --model Qwen3-32B --gpu H100 --tokens-per-day 2B --tokens output --percentile 99 --format csv",
    "size --rate 25 --input-tokens 2500 --output-tokens 300 --tokens-per-gpu-s 2K --cache-hit 70% --format json",
    "memory --model Qwen3-32B --gpu 4090 --gpu 4090 --weight-dtype Q4_K_M --context 16K --format json",
    "check points.csv --weight-dtype bf16 --format csv",
    "import undescribed.csv --out more --format csv",
    "compare h200.csv h200.csv --format csv",
    "fit points.csv --format csv",
    "report points.csv --format csv",
    "run gemma-3 --gpu H100 --dry-run --format csv",
    "predict --model llama-3.1-8b --gpu H100 --concurrency x",
    "bench --url http://127.0.0.1:1 --duration 0",
    "bench",
]


def lay_out(folder):
    """The files that the questions name."""
    shutil.copytree(ANSWERS.parent, folder, dirs_exist_ok=True)
    shutil.copytree(SAMPLES / "results-v1", folder / "results-v1")
    for name in ("campaign-v1.yaml", "calibration-v1.json"):
        shutil.copy(SAMPLES / name, folder)
    (folder / "calibration.json").write_bytes(gzip.decompress((folder / "calibration.json.gz").read_bytes()))
    for name, (content, _) in TOOL_FILES.items():
        save(folder / "tools", name, content)


def call(name, args, keywords):
    try:
        return figures(getattr(api, name)(*args, **keywords))
    except api.InputError as error:
        return {"refused": error.field}


def in_a_process(*words):
    return subprocess.run([sys.executable, "-m", "sweepfit", *words], capture_output=True, text=True)


def command(run, line):
    done = run(*shlex.split(line))
    if line.endswith("csv"):
        header, *rows = csv.reader(io.StringIO(done.stdout))
        printed = {"header": header, "rows": [dict(zip(header, map(parsed, row), strict=True)) for row in rows]}
    else:
        printed = parsed(done.stdout)
    return {"status": done.returncode, "printed": figures(printed)}


def parsed(text):
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text or None


def figures(value):
    if isinstance(value, dict):
        return {key: bool(item) if key in PROSE else figures(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(figures, value))
    return float(f"{value:.7g}") if isinstance(value, float) else value


def questions(run=in_a_process):
    """Each one's name, and the function that answers it. `run` runs a command line."""
    asked = {f"{name}({args}, {keywords})": (call, name, args, keywords) for name, args, keywords in CALLS}
    return asked | {line: (command, run, line) for line in COMMANDS}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lay_out(Path(scratch))
        answers = [[name, ask(*arguments)] for name, (ask, *arguments) in questions().items()]
    ANSWERS.write_text("".join(json.dumps(answer, separators=(",", ":")) + "\n" for answer in answers))
