"""Load generators side by side, at 512 users against tests/support/timed_server.py. Run it on an idle machine.

usage: python benchmarks/clients.py [--rounds 3] [--vllm-rs PATH] [--vllm PATH] [--aiperf PATH] ...

Install each peer in an environment of its own, and give the path of its command.
"""

import argparse
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import psutil

HERE = Path(__file__).resolve().parent
USERS, INPUT, OUTPUT, REQUESTS, SECONDS = 512, 128, 200, 3072, 24
MODEL = "openai-community/gpt2"
LIMIT_S = 300
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "NO_GCE_CHECK": "true"}
QUIET |= {"AWS_EC2_METADATA_DISABLED": "true"}

OURS = (
    "{exe} -m sweepfit bench --url {url} --endpoint chat --concurrency {users} --input-tokens {input} "
    "--output-tokens {output} --warmup 0 --out out --format json --duration "
)
# The mean prompt is 100,000 tokens.
HISTORY_TOKENS = 100_000
TALK = OURS.replace("--input-tokens {input}", "--system-tokens 80000 --turns 30 --turn-tokens 800") + f"{SECONDS}"
VLLM = (
    " --backend openai-chat --endpoint /v1/chat/completions --base-url {url} --model {model} "
    "--tokenizer {tokenizer} --dataset-name random "
    "--random-input-len {input} --random-output-len {output} --num-prompts {requests} --max-concurrency {users} "
    "--ignore-eos --save-result --result-filename result.json"
)
INFERENCE_PERF = """
load: {{type: concurrent, interval: 0, stages: [{{num_requests: {requests}, concurrency_level: {users}}}]}}
api: {{type: completion, streaming: true}}
server: {{type: vllm, model_name: {model}, base_url: "{url}", ignore_eos: true}}
tokenizer: {{pretrained_model_name_or_path: {model}}}
data:
  type: random
  input_distribution: {{min: {input}, max: {input}, mean: {input}, std_dev: 0}}
  output_distribution: {{min: {output}, max: {output}, mean: {output}, std_dev: 0}}
storage: {{local_storage: {{path: out}}}}
"""
# A command, then the file that holds its mean TTFT, the keys that lead to it, and its unit in ms.
CLIENTS = {
    "bare socket": (
        "{exe} {here}/floor_client.py {port} {users} {requests} {output}",
        ("stdout", ["ttft_mean_ms"], 1),
    ),
    "sweepfit": (OURS + f"{SECONDS}", ("stdout", [0, "ttft_mean_ms"], 1)),
    "sweepfit, together": (OURS + f"{SECONDS} --start together --lengths fixed", ("stdout", [0, "ttft_mean_ms"], 1)),
    "bare socket, long": (
        f"{{exe}} {{here}}/floor_client.py {{port}} {{users}} {{requests}} {{output}} {HISTORY_TOKENS}",
        ("stdout", ["ttft_mean_ms"], 1),
    ),
    "conversations, long": (TALK, ("stdout", [0, "ttft_mean_ms"], 1)),
    "conversations, together, long": (
        TALK.replace("80000", f"{HISTORY_TOKENS}") + " --start together --lengths fixed",
        ("stdout", [0, "ttft_mean_ms"], 1),
    ),
    "conversations of ids, long": (TALK.replace("chat", "completions"), ("stdout", [0, "ttft_mean_ms"], 1)),
    "sweepfit, ten times longer": (OURS + f"{10 * SECONDS}", ("stdout", [0, "ttft_mean_ms"], 1)),
    "vllm-rs": ("{exe} bench serve" + VLLM, ("result.json", ["mean_ttft_ms"], 1)),
    "vllm": ("{exe} bench serve" + VLLM, ("result.json", ["mean_ttft_ms"], 1)),
    "inference-perf": (
        "{exe} --config_file config.yaml",
        ("out/summary_lifecycle_metrics.json", ["successes", "latency", "time_to_first_token", "mean"], 1e3),
    ),
    "aiperf": (
        "{exe} profile --model {model} --url {url} --endpoint-type chat --streaming --concurrency {users} "
        "--request-count {requests} --isl {input} --osl {output} --no-gpu-telemetry --no-server-metrics --ui None "
        "--artifact-dir out",
        ("out/profile_export_aiperf.json", ["time_to_first_token", "avg"], 1),
    ),
    "guidellm": (
        "{exe} run --backend kind=openai_http,target={url},model={model} --profile kind=concurrent,streams={users} "
        "--constraint kind=max_requests,count={requests} --data kind=synthetic_text,prompt_tokens={input},"
        "output_tokens={output} --output kind=json,path=result.json --disable-console",
        ("result.json", ["benchmarks", 0, "metrics", "time_to_first_token_ms", "successful", "mean"], 1),
    ),
}
PEERS = ("vllm-rs", "vllm", "inference-perf", "aiperf", "guidellm")


@cache
def tokenizer_folder():
    from huggingface_hub import snapshot_download  # once QUIET is set

    return snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json"])


def children_cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def watch(command, folder):
    """Runs the command. Gives its launch time, its CPU seconds over time, and the peak RSS of its processes."""
    before_s, launched_s, cpu_s, history, peak_bytes = children_cpu_s(), time.monotonic(), {}, [], 0
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = psutil.Popen(command, cwd=folder, stdout=stdout, stderr=stderr)
    while process.poll() is None:
        rss_bytes, family = 0, [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.Error):
                cpu_s[member.pid] = sum(member.cpu_times()[:2])
                rss_bytes += member.memory_info().rss
                if time.monotonic() > launched_s + LIMIT_S:
                    member.kill()
        peak_bytes = max(peak_bytes, rss_bytes)
        history.append((time.monotonic(), sum(cpu_s.values())))
        time.sleep(0.2)
    if process.returncode not in (0, 3):
        sys.exit(f"{shlex.join(command)} failed:\n{(folder / 'stderr').read_text()[-2000:]}")
    history.append((time.monotonic(), max(history[-1][1], children_cpu_s() - before_s)))
    return launched_s, np.array(history), peak_bytes


def measure(name, exe):
    template, (file, keys, unit_ms) = CLIENTS[name]
    serve = [sys.executable, HERE.parent / "tests/support/timed_server.py", "--port", "0"]
    serve += ["--prompt-tokens", "0"] * name.endswith(", long")  # a false count would have the client correct for it
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server, tempfile.TemporaryDirectory() as scratch:
        try:
            url, folder = server.stdout.readline().split()[-1], Path(scratch)
            values = {"exe": shlex.quote(exe), "here": shlex.quote(str(HERE)), "url": url, "port": url.split(":")[-1]}
            values |= {"users": USERS, "input": INPUT, "output": OUTPUT, "requests": REQUESTS, "model": MODEL}
            values["tokenizer"] = tokenizer_folder()
            (folder / "config.yaml").write_text(INFERENCE_PERF.format(**values))
            launched_s, history, peak_bytes = watch(shlex.split(template.format(**values)), folder)
            with urllib.request.urlopen(f"{url}/stats") as response:
                truth = json.load(response)
        finally:
            server.kill()
        ttft = json.loads((folder / file).read_text())
    for key in keys:
        ttft = ttft[key]
    # From the first request to the exit, so that storing and reporting count and importing does not.
    cpu_s = history[-1, 1] - np.interp(truth["first"], *history.T)
    return {
        "CPU µs a token": 1e6 * cpu_s / truth["tokens"],
        "TTFT error, ms": ttft * unit_ms - truth["ttft_ms"]["mean"],
        "tokens/s, thousands": truth["tokens"] / truth["span_s"] / 1e3,
        "peak RSS, MB": peak_bytes / 1e6,
        "first request, s": truth["first"] - launched_s,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="also run sweepfit once for ten times as long")
    for peer in PEERS:
        parser.add_argument(f"--{peer}", dest=peer, metavar="PATH")
    options = vars(parser.parse_args())
    os.environ.update(QUIET)
    commands = dict.fromkeys(list(CLIENTS)[:7], sys.executable) | {
        peer: options[peer] for peer in PEERS if options[peer]
    }
    runs = {}
    long = [("sweepfit, ten times longer", sys.executable)] * options["long"]
    for name, exe in list(commands.items()) * options["rounds"] + long:
        runs.setdefault(name, []).append(figures := measure(name, exe))
        print(name, {key: round(float(value), 2) for key, value in figures.items()}, file=sys.stderr, flush=True)
    print("| client | " + " | ".join(figures) + " | CPU over the bare socket's |\n" + "|---" * (len(figures) + 2) + "|")
    for name, rounds in runs.items():
        floor_us = median(run["CPU µs a token"] for run in runs["bare socket" + ", long" * name.endswith(", long")])
        medians = [median(run[key] for run in rounds) for key in figures]
        print(f"| {name} | " + " | ".join(f"{value:,.1f}" for value in medians) + f" | {medians[0] / floor_us:.2f} |")


if __name__ == "__main__":
    main()
