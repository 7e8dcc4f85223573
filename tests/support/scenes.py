"""Conversations through a real prefix cache, which the closed form is held to: our scheduler's, or vLLM's own.

`python -m tests.support.scenes PEERS RUNS` takes runs as JSON in vLLM's Python, through PEERS/real_scheduler.py.
"""

import itertools
import json
import random
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from sweepfit.configs.conversations import Conversations
from sweepfit.configs.labels import Labels
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import SPREADS, Load
from sweepfit.predict.memory.budget import kv_pool_tokens, stored_layout
from sweepfit.predict.model.batch import outside_ms
from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.conversations import cache_hit, limits
from sweepfit.predict.model.scheduler import Request, Scheduler, run
from sweepfit.predict.model.serving import serve
from sweepfit.predict.model.simulation import tails_of, timer
from sweepfit.predict.model.step import as_run
from tests.support.real_scheduler import COEF, in_vllm, peer_timer

FULL = [("Llama-3.1-8B", "H100", 1), ("Llama-3.1-8B", "L40S", 1), ("Qwen3-30B-A3B-Instruct-2507", "H200", 1)]
FULL.append(("Llama-3.1-70B", "H100", 4))
WINDOWED = [("gemma-3-12b-it", "H100", 1), ("gpt-oss-20b", "H100", 1)]


class Scene:
    """A random workload, on a cache that holds from 5 to `largest` of its mean requests. Seed 0 is a plain chat."""

    def __init__(self, seed, largest=400, windowed=False, replicas=1):
        rng, self.seed, self.replicas = random.Random(seed), seed, replicas

        def between(low, high):
            return round(low * (high / low) ** rng.random())

        turns, system = between(2, 48), rng.choice([0, 500, 2000, 8000])
        talk = Conversations(turns, system, between(100, 2500), between(60, 600), between(1, 40) * (seed % 10 < 9))
        pool = system + round(between(5, largest) * (talk.prompt_tokens + talk.output_tokens - system))
        model, gpu, tp = rng.choice(WINDOWED if windowed else FULL)
        if not seed:
            talk, pool, (model, gpu, tp) = Conversations(6, 2000, 1000, 200, 5), 200_000, FULL[0]
        self.limits = {"max_num_seqs": 1024, "max_num_batched_tokens": 2048 if gpu == "L40S" or windowed else 8192}
        deployment = deployment_of(Labels(model=model, gpu=gpu, tp=tp, kv_dtype="auto", **self.limits))
        self.pool = min(max(pool, 20_000 * windowed), kv_pool_tokens(deployment))
        self.deployment = replace(deployment, kv_cache_tokens=self.pool)
        self.talk = talk.within(min((self.pool + talk.system_tokens) // 2, 128_000))

    def case(self, users=None, **more):
        """Of one replica, with so many users for each."""
        load = Load(self.talk.prompt_tokens, self.talk.output_tokens, users, spread=SPREADS["jitter"].output)
        load = replace(load, conversations=self.talk, scattered_over=self.replicas, **more)
        return as_run(case_of(self.deployment, load), COEF)

    def cliff_users(self):
        return limits(self.case(1), COEF).cliff_users

    def predicted(self, users):
        outcome = serve(case := self.case(users), COEF)
        speeds = outcome.output_tok_s, outcome.tpot_ms, outcome.ttft_ms
        p95 = outcome.ttft_ms * tails_of(case, COEF, [95])["ttft_p95"]
        return _figures(cache_hit(case, outcome), *speeds, p95)

    def requests(self, rng, users):
        """Those of one user that reach this replica: the pause, the conversation, and the tokens in and out."""
        talk, outcome = self.talk, serve(self.case(users), COEF)
        [first], pause_ms = rng.choices(range(talk.max_turns), talk.reach()), 0  # as found at a random time
        while True:
            name, tokens = rng.getrandbits(60), talk.system_tokens + first * talk.growth_tokens
            for _ in range(first, min(rng.randint(first + 1, 2 * talk.turns - 1), talk.max_turns)):
                pause_ms += 1000 * talk.think_s * rng.expovariate(1)
                prompt, answer = tokens + talk.turn_tokens, round(talk.output_tokens * rng.uniform(0.9, 1.1))
                if here := not rng.randrange(self.replicas):
                    yield pause_ms, name, prompt, answer
                tokens, pause_ms = prompt + answer, 0 if here else pause_ms + outcome.ttft_ms + answer * outcome.tpot_ms
            first = 0

    def simulated(self, users, count):
        rng, case, prefix = random.Random(self.seed), self.case(users), (Piece("system", self.talk.system_tokens),)
        sending = [
            (
                Request(prompt, answer, pause_ms=pause_ms, prefix=prefix, conversation=name)
                for pause_ms, name, prompt, answer in self.requests(rng, users)
            )
            for _ in range(users * self.replicas)
        ]
        ended = run(
            Scheduler(BlockPool(self.pool), **self.limits), sending, timer(case, COEF), outside_ms(case, COEF, 1)
        )
        ended = itertools.islice(ended, count)
        return self._measured(
            users, [(r.sent_ms, r.first_token_ms, r.last_token_ms, r.input_tokens, r.cached_tokens) for r in ended]
        )

    def in_peer(self, peer, users, count):
        rng, case, talk = random.Random(self.seed), self.case(users), self.talk
        sent = itertools.count()

        def user():
            history, last = [], None
            for pause_ms, name, prompt, answer in self.requests(rng, users):
                history = history if name == last else [1000] * talk.system_tokens
                history, last = history + [1000 + name % 10**9] * (prompt - len(history)), name
                if next(sent) > count:
                    return
                yield pause_ms, history, answer
                history = history + [peer.GENERATED] * answer

        sending = [user() for _ in range(users * self.replicas)]
        with patch.object(peer, "KVCacheConfig", self._with_windows(peer)):
            step_ms, outside = peer_timer(timer(case, COEF)), outside_ms(case, COEF, 1)
            records, _ = peer.serve(sending, step_ms, kv_tokens=self.pool, outside_ms=outside, **self.limits)
        return self._measured(
            users, [(r.sent_ms, r.first_ms, r.last_ms, r.input_tokens, r.cached_tokens) for r in records]
        )

    def _with_windows(self, peer):
        """The peer has one group of full layers. This adds the model's groups of windowed ones, as vLLM would."""
        from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

        config, layout = peer.KVCacheConfig, stored_layout(self.deployment)
        spec = peer.AttentionSpec(block_size=peer.BLOCK, num_kv_heads=1, head_size=1, dtype=peer.torch.float32)

        def with_windows(blocks, tensors, groups, **more):
            for number in range(round(layout.window_per_token / layout.full_per_token)):
                layer = SlidingWindowManager.layer_config(spec, sliding_window=layout.window)
                groups.append(peer.KVCacheGroup.from_layers({f"window {number}": layer}))
            return config(blocks * len(groups), tensors, groups, prefix_cache_retention_interval=0, **more)

        return with_windows

    def _measured(self, users, rows):
        """Without the start, before the cache has filled, and the end."""
        users *= self.replicas
        sent, first, last, prompt, cached = np.array(sorted(rows))[max(len(rows) // 5, 3 * users) : -users].T
        tok_s, tokens = 1000 * len(sent) / np.ptp(sent) * self.talk.output_tokens, self.talk.output_tokens - 1
        ttft = first - sent
        return _figures(
            cached.sum() / prompt.sum(), tok_s, (last - first).mean() / tokens, ttft.mean(), np.percentile(ttft, 95)
        )


def _figures(*values):
    return dict(zip(("hit", "tokens/s", "TPOT", "TTFT", "TTFT P95"), map(float, values), strict=True))


def real(peers, runs):
    """Each run is a scene's arguments, its users and a number of requests."""
    return in_vllm(__name__, peers, json.dumps(runs))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    runs, peer = json.loads(sys.argv[2]), __import__("real_scheduler")
    print(json.dumps([Scene(*scene).in_peer(peer, users, count) for scene, users, count in runs]))
