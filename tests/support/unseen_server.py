"""Half an hour of light traffic on a server whose step time the fit is not told, and then that server at full load.

`python -m tests.support.unseen_server PEERS NAME` runs one of CASES on vLLM's scheduler, in vLLM's Python.
"""

import itertools
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.scheduler import Request, Scheduler, Work, run

SCRAPE_S, OUTSIDE_MS, SIGMA = 15, 5, 0.6
EDGES = [first * 10**power for power in range(6) for first in (1, 2, 5)]  # of vLLM's histograms of lengths
# The offered rate as a share of the capacity, over a share of the time.
SHAPES = {
    "ramp": lambda at: 0.1 + 0.4 * at,
    "wave": lambda at: 0.33 + 0.17 * np.sin(4 * np.pi * at),
    "flat": lambda at: 0.35 + 0 * at,
}


class Server(NamedTuple):
    model: str
    gpu: str
    pool_tokens: int
    max_num_seqs: int  # this and the next are vLLM's defaults on that card, as no metric reveals them
    max_num_batched_tokens: int
    step_ms: Callable[[Work], float]


class Case(NamedTuple):
    server: Server
    shape: str
    input_tokens: int
    output_tokens: int
    seed: int
    duration_s: int = 1800
    shared_tokens: int = 0  # of every prompt, which the prefix cache then holds

    @property
    def users(self):
        """Full load: as many as run at once, with a fifth of the cache left for chance."""
        context = self.input_tokens + self.output_tokens * math.exp(SIGMA**2) / 2
        return min(self.server.max_num_seqs, round(0.8 * self.server.pool_tokens / context))


def linear(fixed, sequence, prompt, cached):
    return lambda w: fixed + sequence * w.sequences + prompt * w.prompt_tokens + cached * w.context_tokens


def padded(floor, token, cached, pair, to):
    """A sharp roofline, over batches that are padded as for CUDA graphs."""
    return lambda w: (
        max(floor, token * to * math.ceil((w.sequences + w.prompt_tokens) / to))
        + cached * w.context_tokens
        + pair * w.prompt_pairs
    )


def concave(fixed, scale, power, prompt, cached):
    """As when a larger batch touches more experts."""
    return lambda w: fixed + scale * w.sequences**power + prompt * w.prompt_tokens + cached * w.context_tokens


_SERVERS = {
    "linear": Server("Llama-3.1-8B", "H100", 200_000, 1024, 8192, linear(9, 0.03, 0.03, 6e-5)),
    "padded": Server("Llama-3.1-8B", "L40S", 180_000, 256, 2048, padded(25, 0.085, 2.1e-4, 4e-6, 16)),
    "concave": Server("Qwen3-30B-A3B", "A100", 160_000, 256, 2048, concave(8, 1.6, 0.6, 0.05, 7e-5)),
    "undescribed": Server("ours", "NPU", 120_000, 128, 2048, linear(30, 0.25, 0.11, 1.5e-4)),
}
_TRAFFIC = [("ramp", 1000, 250), ("wave", 3000, 150), ("flat", 500, 500)]
# The fit was developed on our own scheduler, with other step times and seeds.
CASES = {
    f"{name}, {traffic[0]}, {traffic[1]} in, {traffic[2]} out": Case(server, *traffic, seed)
    for seed, ((name, server), traffic) in enumerate(itertools.product(_SERVERS.items(), _TRAFFIC), 100)
}
CASES |= {
    f"{name}, ramp, 2000 in, 70% cached, 300 out": Case(_SERVERS[name], "ramp", 2000, 300, seed, shared_tokens=1408)
    for seed, name in enumerate(["padded", "undescribed"], 200)
}


def on_ours(server, users, shared):
    """Each request's times and lengths, and the output tokens up to each time."""
    steps = []

    class Counting(Scheduler):
        def postprocess(self, now_ms, repeats=1):
            steps.append((now_ms, repeats * self.work().sequences))
            return super().postprocess(now_ms, repeats)

    scheduler = Counting(BlockPool(server.pool_tokens), server.max_num_seqs, server.max_num_batched_tokens)
    prefix = (Piece("system", shared),) if shared else ()
    senders = [(Request(prompt, output, at_ms, prefix=prefix) for at_ms, prompt, output in user) for user in users]
    ended = list(run(scheduler, senders, server.step_ms, OUTSIDE_MS))
    names = ("sent_ms", "first_token_ms", "last_token_ms", "input_tokens", "output_tokens", "cached_tokens")
    rows = [[getattr(one, name) for name in names] for one in ended]
    return np.array(rows), np.array(sorted(steps + [(one.first_token_ms, 1) for one in ended]))


def on_vllm(server, users, shared):
    import real_scheduler

    def step_ms(work):
        contexts, prompts = [before + 1 for now, before in work if now == 1], [one for one in work if one[0] > 1]
        pairs = sum(now * (before + now / 2) for now, before in prompts)
        return server.step_ms(Work(len(contexts), sum(contexts), sum(now for now, _ in prompts), pairs))

    def prompt(size):
        return [999] * shared + rng.integers(1000, 10_000, size - shared).tolist()

    rng = np.random.default_rng(0)
    senders = [((at, prompt(size), output) for at, size, output in user) for user in users]
    limits = {name: getattr(server, name) for name in ("max_num_seqs", "max_num_batched_tokens")}
    ended, steps = real_scheduler.serve(senders, step_ms, kv_tokens=server.pool_tokens, outside_ms=OUTSIDE_MS, **limits)
    rows = [(r.sent_ms, r.first_ms, r.last_ms, r.input_tokens, r.output_tokens, r.cached_tokens) for r in ended]
    return np.array(rows), np.array(steps)


def observe(case, serve=on_ours):
    """The figures at full load, and the server's metrics at each scrape of the light traffic."""
    rng = np.random.default_rng(case.seed)

    def lengths(count):
        draws = rng.lognormal(0, SIGMA, (count, 2))
        own = draws / draws.mean(axis=0) * (case.input_tokens - case.shared_tokens, case.output_tokens)
        return (own.round().clip(2).astype(int) + np.array([case.shared_tokens, 0])).tolist()

    requests = iter([(0, *pair) for pair in lengths(max(2500, 12 * case.users))])
    rows, steps = serve(case.server, [requests] * case.users, case.shared_tokens)
    begin_ms, end_ms = np.sort(rows[:, 0])[[3 * case.users, -1]]
    tok_s = 1000 * steps[(begin_ms < steps[:, 0]) & (steps[:, 0] <= end_ms), 1].sum() / (end_ms - begin_ms)
    _, first, last, _, output, _ = rows[(begin_ms < rows[:, 2]) & (rows[:, 2] <= end_ms)].T
    truth = {"output_tok_s": tok_s, "tpot_mean_ms": ((last - first) / (output - 1)).mean()}

    # Poisson arrivals at a rate that varies, by thinning.
    shares = rng.uniform(size=rng.poisson(tok_s / case.output_tokens * case.duration_s))
    sent_ms = 1000 * case.duration_s * np.sort(shares[rng.uniform(size=len(shares)) < SHAPES[case.shape](shares)])
    users = [[(at, *pair)] for at, pair in zip(sent_ms, lengths(len(sent_ms)), strict=True)]
    rows, steps = serve(case.server, users, case.shared_tokens)
    return truth, [_metrics(rows, steps, 1000 * at_s) for at_s in range(0, case.duration_s + 1, SCRAPE_S)]


def _metrics(rows, steps, at_ms):
    sent, first, last, prompt, output, cached = rows.T
    started, ended, tokens = first <= at_ms, last <= at_ms, steps[steps[:, 0] <= at_ms, 1].sum()
    found = {
        "num_requests_running": (sent <= at_ms).sum() - ended.sum(),
        "request_success_total": ended.sum(),
        "prompt_tokens_total": prompt[started].sum(),
        "generation_tokens_total": tokens,
        "prefix_cache_queries_total": prompt[started].sum(),
        "prefix_cache_hits_total": cached[started].sum(),
        "time_to_first_token_seconds_count": started.sum(),
        "time_to_first_token_seconds_sum": (first - sent)[started].sum() / 1000,
        "inter_token_latency_seconds_count": tokens - started.sum(),
        "inter_token_latency_seconds_sum": (np.minimum(last, at_ms) - first)[started].sum() / 1000,
    }
    for name, sizes in (("prompt", prompt[ended]), ("generation", output[ended])):
        for edge in [*EDGES, "+Inf"]:
            found[f'request_{name}_tokens_bucket{{le="{edge}"}}'] = (sizes <= float(edge)).sum()
    return {name: float(value) for name, value in found.items()}


def observed_on_vllm(peers, name):
    from sweepfit.bench.engine.cpu import install_cpu_vllm

    command = [install_cpu_vllm()[0].with_name("python"), "-m", __name__, peers, name]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def imported(case, scrapes, folder):
    """The scrapes as saved pages of /metrics, and those as a results folder, whose path this returns."""
    from sweepfit import api

    (folder / "pod").mkdir(parents=True)
    config = {f'cache_config_info{{kv_cache_size_tokens="{case.server.pool_tokens}"}}': 1}
    for number, metrics in enumerate(scrapes):
        page = "".join(f"vllm:{name} {value}\n" for name, value in (metrics | config).items())
        (folder / "pod" / f"{1_797_206_400 + number * SCRAPE_S}.prom").write_text(page)
    api.import_results(folder / "pod", out=folder / "results", model=case.server.model, gpu=case.server.gpu)
    return folder / "results"


def at_full_load(case, calibration):
    from sweepfit import api

    lengths = {"input_tokens": case.input_tokens, "output_tokens": case.output_tokens, "lengths": "lognormal"}
    names = {"model": case.server.model, "gpu": case.server.gpu, "cache_hit": case.shared_tokens / case.input_tokens}
    return api.predict(calibration=calibration, concurrency=case.users, tails=False, **names, **lengths)[0]


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(json.dumps(observe(CASES[sys.argv[2]], on_vllm)))
