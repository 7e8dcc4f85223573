"""How near the simulated scheduler and the closed form are to vLLM. Errors are signed: ours over theirs, less one.

    python -m benchmarks.scheduler ../shared [replay] [grid] [vllm]

`replay` takes seconds, `grid` a minute, and `vllm` about six.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import SPREADS, Load, Spread
from sweepfit.predict.model.batch import ENDLESS
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.scheduler import Request, run
from sweepfit.predict.model.serving import capacity_per_ms, serve
from sweepfit.predict.model.simulation import latencies_ms, scheduler_of, simulate, timer
from sweepfit.predict.model.step import as_run
from tests.support.real_scheduler import COEF, TARGETS, figures, predicted, predicted_for, real, simulated

GPUS = {"RTX4090": "RTX 4090", "RTXPRO6000": "RTX PRO 6000"}
DEPLOYMENTS = [
    *(("Llama-3.1-8B", "H100", 1), ("Llama-3.1-8B", "L40S", 1), ("Qwen3-30B-A3B", "H200", 1)),
    *(("Llama-3.1-70B", "H100", 4), ("Qwen3-32B", "H200", 1)),
]
KINDS = ("steady", "closed, 2 to 10 rounds", "burst", "open", "open, finite, up to 5 x capacity", "open, capped")
# The closed form was set on loads of these kinds, drawn with other seeds.
GRID_SEEDS = range(10_000, 10_600)


def table(header, rows):
    print("\n" + "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]))


def errors(found, truth):
    return [f"{found[name] / truth[name] - 1:+.0%}" for name in TARGETS]


def against_vllm(shared):
    truths = real(shared / "peers")
    for title, ours in (("the scheduler", simulated), ("`predict`", predicted)):
        table([title, *TARGETS], [[name, *errors(ours(name), truth)] for name, truth in truths.items()])


def replay(shared):
    """Real runs, with the shipped calibration. Their times are the engine's own, so the API process is left out."""
    rows = []
    for path in sorted((shared / "data/public/per-request").glob("*_meta.json")):
        meta, gpu = json.loads(path.read_text()), GPUS[path.name.split("_")[1]]
        flags, lines = meta["engine_kwargs"], Path(str(path).replace("meta.json", "requests.jsonl")).read_text()
        labels = Labels(
            **{name: flags[name] for name in ("max_num_seqs", "max_num_batched_tokens")},
            **{"model": meta["model"].removesuffix("-Instruct-2507"), "gpu": gpu, "kv_dtype": "auto"},
            **{"tp": flags["tensor_parallel_size"], "dp": (dp := flags["data_parallel_size"])},
            ep=dp if flags["enable_expert_parallel"] else 1,
            engine_version=meta["vllm_version"],
            kv_cache_tokens=16 * meta.get("kv_cache", {}).get("num_gpu_blocks", 0),
        )
        names = ("queued_ts", "first_token_ts", "last_token_ts", "output_toks", "input_toks")
        measured = np.array(sorted([json.loads(line)[name] for name in names] for line in lines.splitlines()))
        measured[:, :3] = 1000 * (measured[:, :3] - measured[0, 0])
        sent_ms, _, _, outputs, inputs = measured.T
        load = Load(inputs.mean(), outputs.mean(), rate=1000 * len(sent_ms) / sent_ms[-1], num_requests=len(sent_ms))
        load = replace(load, spread=outputs.std() / outputs.mean(), input_spread=inputs.std() / inputs.mean())
        case, coef = load_calibration().case(deployment_of(labels), load)
        requests = [Request(int(prompt), int(answer), at_ms) for at_ms, _, _, answer, prompt in measured.tolist()]
        for replica in range(dp):
            list(run(scheduler_of(case, coef), [iter([one]) for one in requests[replica::dp]], timer(case, coef)))
        ours = [(one.sent_ms, one.first_token_ms, one.last_token_ms, one.output_tokens) for one in requests]
        truth, title = figures(measured[:, :4]), f"{labels.model.split('/')[-1]}, {dp * labels.tp} x {gpu}"
        rows += [[title, "replayed", *errors(figures(np.array(ours)), truth)]]
        rows += [["", "`predict`", *errors(predicted_for(case, coef), truth)]]
    table(["real run", "", *TARGETS], rows)


def random_case(seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    (model, gpu, tp), prompt, answer = one_of(*DEPLOYMENTS), round(between(128, 8000)), round(between(64, 2000))
    limits = {"max_num_seqs": one_of(128, 256, 1024), "max_num_batched_tokens": one_of(2048, 8192, 8192)}
    pool = round(max(between(4e4, 8e5), 12 * (prompt + answer)))
    deployment = deployment_of(Labels(model=model, gpu=gpu, tp=tp, kv_dtype="auto", kv_cache_tokens=pool, **limits))
    spread = one_of(*SPREADS.values(), SPREADS["fixed"], Spread(0.064, 0.064), Spread(1, 1))
    load = Load(
        prompt, answer, spread=spread.output, input_spread=spread.input, burstiness=one_of(1, 1, 1, 1, 0.25, np.inf)
    )
    most = 1000 * capacity_per_ms(as_run(case_of(deployment, replace(load, rate=1)), COEF), COEF)
    users, burst, cap = round(between(2, 300)), round(between(8, 1500)), round(between(2, 128))
    traffic = [
        {"concurrency": round(between(2, 512))},
        {"concurrency": users, "mode": "closed", "num_requests": users * one_of(2, 3, 4, 5, 10, 10)},
        {"concurrency": burst, "mode": "closed", "num_requests": burst},
        {"rate": most * rng.uniform(0.1, 0.88)},
        {"rate": most * between(0.3, 5), "num_requests": round(between(60, 1500))},
        {"rate": most * between(0.3, 5), "num_requests": cap * int(rng.integers(2, 12)), "concurrency": cap},
    ]
    return kind, as_run(case_of(deployment, replace(load, **traffic[KINDS.index(kind)])), COEF)


def simulated_means(case, seed):
    ended = simulate(case, COEF, int(max(2000 if case.requests_per_ms else 700, 6 * case.users)), seed)
    ms, tokens = latencies_ms(ended), np.array([one.output_tokens for one in ended])
    if case.requests < ENDLESS:
        per_ms = tokens.sum() / max(one.last_token_ms for one in ended)
    else:
        per_ms = case.requests_per_ms * case.output_tokens or case.users * tokens.mean() / ms["e2e"].mean()
    return 1000 * per_ms, ms["tpot"].mean(), ms["ttft"].mean()


def grid(_shared):
    """The closed form against the simulated scheduler. A short run is the mean of several."""
    found = {kind: [] for kind in (*KINDS, "all")}
    for kind, case in map(random_case, GRID_SEEDS):
        truth = np.mean([simulated_means(case, seed) for seed in range(int(min(12, 1 + 900 // case.requests)))], axis=0)
        tok_s, ttft, tpot, *_ = serve(case, COEF)
        for key in (kind, "all"):
            found[key].append(abs([tok_s, tpot, ttft] / truth - 1))
    cells = {kind: np.percentile(rows, (50, 90), axis=0).T for kind, rows in found.items()}
    rows = [[kind, *(f"{median:.1%} ({p90:.0%})" for median, p90 in cell)] for kind, cell in cells.items()]
    table(["the closed form: median error (P90)", "tokens/s", "TPOT", "TTFT"], rows)


if __name__ == "__main__":
    parts = {"replay": replay, "grid": grid, "vllm": against_vllm}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]).resolve())
