"""Conversations through a real prefix cache, which the closed form is held to: our scheduler's, or vLLM's own.

`python -m tests.support.conversing PEERS` reads `[seed, users]` pairs as JSON, and runs them in vLLM's Python.
"""

import itertools
import random
from dataclasses import replace

import numpy as np

from sweepfit.configs.conversations import Conversations
from sweepfit.configs.labels import Labels
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import SPREADS, Load
from sweepfit.predict.memory.budget import kv_pool_tokens
from sweepfit.predict.model.batch import outside_ms
from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.scheduler import Request, Scheduler, run
from sweepfit.predict.model.simulation import timer
from sweepfit.predict.model.step import as_run
from tests.support.real_scheduler import COEF

DEPLOYMENTS = [
    *(("Llama-3.1-8B", "H100", 1), ("Llama-3.1-8B", "L40S", 1), ("Qwen3-30B-A3B-Instruct-2507", "H200", 1)),
    ("Llama-3.1-70B", "H100", 4),
]


class Scene:
    """A workload on a deployment whose cache holds from 5 to 400 of its average requests."""

    def __init__(self, seed):
        rng = random.Random(seed)

        def between(low, high):
            return round(low * (high / low) ** rng.random())

        talk = Conversations(
            between(2, 48), rng.choice([0, 500, 2000, 8000]), between(100, 2500), between(60, 600), between(1, 40)
        )
        self.talk = talk._replace(think_s=0) if seed % 10 == 9 else talk
        self.pool = talk.system_tokens + round(
            between(5, 400) * (talk.prompt_tokens + talk.output_tokens - talk.system_tokens)
        )
        model, gpu, tp = rng.choice(DEPLOYMENTS)
        if not seed:  # the example in the manual
            self.talk, self.pool, (model, gpu, tp) = Conversations(6, 2000, 1000, 200, 5), 200_000, DEPLOYMENTS[0]
        self.limits = {"max_num_seqs": 1024, "max_num_batched_tokens": 2048 if gpu == "L40S" else 8192}
        labels = Labels(model=model, gpu=gpu, tp=tp, kv_dtype="auto", kv_cache_tokens=self.pool, **self.limits)
        self.pool = min(self.pool, kv_pool_tokens(deployment_of(replace(labels, kv_cache_tokens=None))))
        self.talk = self.talk.within(min((self.pool + self.talk.system_tokens) // 2, 128_000))
        self.deployment, self.seed = deployment_of(replace(labels, kv_cache_tokens=self.pool)), seed

    def case(self, users=None, **more):
        load = Load(
            self.talk.prompt_tokens,
            self.talk.output_tokens,
            users,
            conversations=self.talk,
            spread=SPREADS["jitter"].output,
        )
        return as_run(case_of(self.deployment, replace(load, **more)), COEF)

    def turns(self, rng):
        """A user's pause, turn and answer's length for each request, from where one would be found at a random time."""
        talk = self.talk
        [turn] = rng.choices(range(talk.max_turns), talk.reach())
        while True:
            for number in range(turn, min(rng.randint(turn + 1, 2 * talk.turns - 1), talk.max_turns)):
                yield (
                    1000 * talk.think_s * rng.expovariate(1),
                    number,
                    round(talk.output_tokens * rng.uniform(0.9, 1.1)),
                )
            turn = 0

    def figures(self, users, rows):
        """From each request's times and its prompt and cached tokens, less those before the cache had filled."""
        rows = np.array(sorted(rows))
        sent, first, last, prompt, cached = rows[max(len(rows) // 5, 3 * users) : -users].T
        return {
            "hit": cached.sum() / prompt.sum(),
            "req_s": 1000 * len(sent) / np.ptp(sent),
            "ttft": (first - sent).mean(),
            "ttft_p95": np.percentile(first - sent, 95),
            "tpot": (last - first).mean() / (self.talk.output_tokens - 1),
        }

    def simulated(self, users, requests):
        talk, rng, case = self.talk, random.Random(self.seed), self.case(users)
        prefix = (Piece("system", talk.system_tokens),)

        def user():
            last = None
            for pause_ms, turn, answer in self.turns(rng):
                known = (
                    last.input_tokens + last.output_tokens
                    if last and turn
                    else talk.system_tokens + turn * talk.growth_tokens
                )
                name = last.conversation if last and turn else object()
                yield (
                    last := Request(
                        known + talk.turn_tokens, answer, pause_ms=pause_ms, prefix=prefix, conversation=name
                    )
                )

        scheduler = Scheduler(BlockPool(self.pool), **self.limits)
        ended = run(scheduler, [user() for _ in range(users)], timer(case, COEF), outside_ms(case, COEF, 1))
        rows = [
            (one.sent_ms, one.first_token_ms, one.last_token_ms, one.input_tokens, one.cached_tokens)
            for one in itertools.islice(ended, requests)
        ]
        return self.figures(users, rows)
