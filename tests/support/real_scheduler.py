"""Loads on which our scheduler, and what `predict` answers, are held to vLLM's own scheduler on the same step time.

`python -m tests.support.real_scheduler PEERS EFFORT` runs them in vLLM's Python, through PEERS/real_scheduler.py.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.coefficients import PRIORS, Coefficients
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import SPREADS, Load
from sweepfit.predict.model.batch import outside_ms
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.scheduler import Work, run
from sweepfit.predict.model.serving import capacity_per_ms, serve
from sweepfit.predict.model.simulation import requests_of, scheduler_of, tails_of, timer
from sweepfit.predict.model.step import as_run

POOL_TOKENS, MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS = 200_000, 1024, 8192
TARGETS = {"tokens/s": 0.05, "TPOT": 0.05, "TTFT": 0.15, "TPOT P99": 0.25, "TTFT P99": 0.25}
# The coefficients before any fit, less the API process and the cold start, which are no part of a scheduler.
COEF = replace(Coefficients(*(prior.usual for prior in PRIORS.values())), api_token_us=1e-3, cold_start_ms=0, kv_pool=1)
_JITTER = {"spread": SPREADS["jitter"].output}
_LOGNORMAL = {"spread": SPREADS["lognormal"].output, "input_spread": SPREADS["lognormal"].input}
# A rate is a share of the capacity.
LOADS = {
    "4 users, 1,000 in, 200 out": Load(1000, 200, 4, **_JITTER),
    "32 users, 4,000 in, 200 out": Load(4000, 200, 32, **_JITTER),
    "120 users, 1,000 in, 1,000 out": Load(1000, 1000, 120, **_JITTER),
    "64 closed users, 1,000 in, 200 out": Load(1000, 200, 64, mode="closed"),
    "a burst of 128, 1,000 in, 200 out": Load(1000, 200, 128, mode="closed", num_requests=128),
    "open at 50%, 1,000 in, 200 out": Load(1000, 200, rate=0.5, **_JITTER),
    "open at 85%, 1,000 in, 200 out": Load(1000, 200, rate=0.85, **_JITTER),
    "192 users, 500 in, 1,500 out: preemption": Load(500, 1500, 192, **_JITTER),
    "128 closed users, 1,000 in, 500 out, lognormal": Load(1000, 500, 128, mode="closed", **_LOGNORMAL),
    "open at 85%, 4,000 in, 200 out, lognormal": Load(4000, 200, rate=0.85, **_LOGNORMAL),
    "a burst of 1,000, 500 in, 500 out, as conversations": Load(
        500, 500, 1000, mode="closed", num_requests=1000, spread=1, input_spread=1
    ),
}


@cache
def case_for(name):
    limits = {"max_num_seqs": MAX_NUM_SEQS, "max_num_batched_tokens": MAX_NUM_BATCHED_TOKENS}
    labels = Labels(model="Llama-3.1-8B", gpu="H100", kv_dtype="auto", kv_cache_tokens=POOL_TOKENS, **limits)
    case = as_run(case_of(deployment_of(labels), LOADS[name]), COEF)
    return case._replace(requests_per_ms=(LOADS[name].rate or 0) * capacity_per_ms(case, COEF))


def _users(name, effort):
    """The same for both schedulers. Steady users begin with answers of any length, which puts them out of step."""
    load, case = LOADS[name], case_for(name)
    count = load.requests or round(effort * (6000 if load.rate else max(600, 12 * load.concurrency)))
    requests = list(requests_of(case, np.random.default_rng(1), count))
    if load.rate:
        return [iter([request]) for request in requests]
    for index, request in enumerate(requests[: load.concurrency] if load.mode == "steady" else [], 1):
        request.output_tokens = max(request.output_tokens * index // load.concurrency, 2)
    return [iter(requests)] * load.concurrency


def _figures(name, rows):
    return figures(np.array(sorted(rows)), endless=LOADS[name].requests is None)


def figures(rows, endless=False):
    """From each request's times and output tokens. An endless load is judged without its start and its end."""
    sent, first, last, tokens = (rows[len(rows) // 4 : -len(rows) // 6] if endless else rows).T
    ttft, tpot = first - sent, ((last - first) / np.maximum(tokens - 1, 1))[tokens > 1]
    tok_s = 1000 * tokens.sum() / ((sent if endless else last).max() - sent.min())
    found = tok_s, tpot.mean(), ttft.mean(), np.percentile(tpot, 99), np.percentile(ttft, 99)
    return dict(zip(TARGETS, found, strict=True))


def _outside_ms(case):
    return outside_ms(case, COEF, 1)


def simulated(name, effort=1):
    """`effort` scales the length of an endless load."""
    case = case_for(name)
    ended = run(scheduler_of(case, COEF), _users(name, effort), timer(case, COEF), _outside_ms(case))
    return _figures(name, [(r.sent_ms, r.first_token_ms, r.last_token_ms, r.output_tokens) for r in ended])


def predicted(name):
    return predicted_for(case_for(name), COEF)


def predicted_for(case, coef):
    """As `predict` answers: the closed form's means, and the shape of a short simulation."""
    (tok_s, ttft, tpot, *_), ratios = serve(case, coef), tails_of(case, coef)
    return dict(zip(TARGETS, (tok_s, tpot, ttft, tpot * ratios["tpot_p99"], ttft * ratios["ttft_p99"]), strict=True))


def peer_timer(step_ms):
    """Our step time, as the peer asks for it."""

    def real_step_ms(work):
        contexts, prompts = [before + 1 for now, before in work if now == 1], [one for one in work if one[0] > 1]
        pairs = sum(now * (before + now / 2) for now, before in prompts)
        return step_ms(Work(len(contexts), sum(contexts), sum(now for now, _ in prompts), pairs))

    return real_step_ms


def _real(name, peer, effort):
    case, rng = case_for(name), np.random.default_rng(0)
    step_ms = timer(case, COEF)

    def user(requests):
        for request in requests:
            yield request.sent_ms, rng.integers(1000, 10_000, request.input_tokens).tolist(), request.output_tokens

    limits = {"max_num_seqs": MAX_NUM_SEQS, "max_num_batched_tokens": MAX_NUM_BATCHED_TOKENS}
    users = map(user, _users(name, effort))
    records, _ = peer.serve(users, peer_timer(step_ms), kv_tokens=POOL_TOKENS, outside_ms=_outside_ms(case), **limits)
    return _figures(name, [(r.sent_ms, r.first_ms, r.last_ms, r.output_tokens) for r in records])


def real(peers, effort=1):
    """The figures of each load, by vLLM's scheduler."""
    return in_vllm(__name__, peers, effort)


def in_vllm(module, *arguments):
    """What a module prints last, as JSON, when it is run in vLLM's Python."""
    from sweepfit.bench.engine.cpu import install_cpu_vllm

    python = install_cpu_vllm()[0].with_name("python")
    root = Path(__file__).parents[2]
    command = [python, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(root)}, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(json.dumps({name: _real(name, __import__("real_scheduler"), float(sys.argv[2])) for name in LOADS}))
