"""Servers for `tune` to search, on a virtual clock. Their step times have features that the predictor's lacks."""

import itertools
import json
import math
import random
from dataclasses import dataclass
from functools import cache

import numpy as np

from sweepfit.bench.campaign.levels import levels_of
from sweepfit.bench.campaign.machines import Machine
from sweepfit.configs.campaign import Campaign
from sweepfit.configs.server import ServerSpec
from sweepfit.configs.tuning import TAIL_WINDOW_S, Setting, Tuning
from sweepfit.configs.workload import Workload
from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.scheduler import Request, Scheduler, run
from sweepfit.predict.model.simulation import latencies_ms
from sweepfit.results.point import Point
from sweepfit.tuning.search import Search
from tests.support.fake_vllm import FAKE_VLLM, QUICK

CARDS = {"H100": (1024, 8192, 1.0), "A100 80GB": (256, 2048, 2.0)}  # vLLM's limits, and how slow it is
LOADS = [
    {"input_tokens": 200, "output_tokens": 200},
    {"input_tokens": 1000, "output_tokens": 100, "lengths": "lognormal"},
    {"input_tokens": 4000, "output_tokens": 100, "lengths": "uniform"},
    {"input_tokens": 2000, "output_tokens": 400, "lengths": "lognormal"},
    {"input_tokens": 8000, "output_tokens": 200},
    {"turns": 4, "system_tokens": 512, "turn_tokens": 800, "output_tokens": 100, "think_s": 2},
]


@dataclass(frozen=True, eq=False)
class Server:
    model: str  # `unknown` has no description
    gpu: str
    gpus: int
    load: Workload
    percentile: int
    weights_ms: float
    token_ms: float
    cached_ms: float
    tile_tokens: int  # a step's tokens are padded to a multiple
    graph_tokens: int  # a larger step runs outside a CUDA graph, and takes `eager_ms` more
    eager_ms: float
    scaling: float  # the power of a step's tokens in its time: large ones may be more efficient, or less
    link_share: float  # what tensor parallelism adds
    pool_tokens: int

    def step_ms(self, work, tp):
        tokens = math.ceil((work.sequences + work.prompt_tokens) / self.tile_tokens) * self.tile_tokens
        math_ms = self.token_ms * (1024 * (tokens / 1024) ** self.scaling + work.prompt_pairs / 25_000)
        gpu_ms = max(self.weights_ms, math_ms) + self.cached_ms * work.context_tokens
        return gpu_ms / tp * (1 + self.link_share * (tp > 1)) + self.eager_ms * (tokens > self.graph_tokens)

    def limits(self, setting):
        seqs, tokens, _ = CARDS[self.gpu]
        tokens = setting.max_num_batched_tokens or tokens
        return setting.max_num_seqs or min(seqs, tokens), tokens

    def starts(self, setting):
        seqs, tokens = self.limits(setting)
        return seqs <= tokens

    def pool(self, setting):
        return int(self.pool_tokens * setting.tp**1.1 - 1.5 * self.limits(setting)[1])

    def measure(self, setting, users, count=0, seed=0, slowdown=1.0):
        """For `count` requests, or else the window that `tune` takes. The replicas are alike, so one is run."""
        replicas, (seqs, tokens) = self.gpus // setting.tp, self.limits(setting)
        each = math.ceil(users / replicas)
        figures = _level(self, setting.tp, min(seqs, each), tokens, self.pool(setting), each, count, seed, slowdown)
        point = Point(**figures, concurrency=users, tp=setting.tp, dp=replicas, kv_cache_tokens=self.pool(setting))
        point.output_tok_s *= users / each
        return point

    def requests(self, rng):
        """One user's, the first of them part-way through."""
        load, talk, share = self.load, self.load.conversations, rng.random()
        while talk:
            name, known = object(), talk.system_tokens
            for _ in range(rng.randint(1, 2 * talk.turns - 1)):
                known, answer = known + talk.turn_tokens, round(talk.output_tokens * rng.uniform(0.9, 1.1))
                prefix, pause_ms = (Piece("system", talk.system_tokens),), rng.expovariate(1e-3 / talk.think_s)
                yield Request(known, answer, pause_ms=pause_ms, prefix=prefix, conversation=name)
                known += answer
        while True:
            prompt, answer = {
                "jitter": (1, rng.uniform(0.9, 1.1)),
                "uniform": (rng.uniform(0.5, 1.5), rng.uniform(0.5, 1.5)),
                "lognormal": (rng.lognormvariate(-0.18, 0.6), rng.lognormvariate(-0.18, 0.6)),
            }[load.lengths]
            prompt = max(round(load.input_tokens * prompt), 2)
            answer = max(round(load.output_tokens * answer * share), 2)
            yield Request(prompt, answer, computed=(prompt - 1) * (share < 1))
            share = 1


class CountingScheduler(Scheduler):
    output_tokens = 0

    def postprocess(self, now_ms, steps=1):
        self.output_tokens += self.work().sequences * steps
        return super().postprocess(now_ms, steps)


@cache
def _level(server, tp, seqs, tokens, pool, users, count, seed, slowdown):
    rng, scheduler = random.Random(seed), CountingScheduler(BlockPool(pool), seqs, tokens)
    senders = [server.requests(rng) for _ in range(users)]
    ends = run(scheduler, senders, lambda work: slowdown * server.step_ms(work, tp), 3)
    began_ms = next(itertools.islice(ends, users * (5 if server.load.conversations else 2), None)).last_token_ms
    scheduler.output_tokens, until_ms = 0, began_ms + 1e3 * TAIL_WINDOW_S[server.percentile]
    ended = [next(ends)]
    while len(ended) < count or (not count and ended[-1].last_token_ms < until_ms):
        ended.append(next(ends))
    figures = {"output_tok_s": 1e3 * (scheduler.output_tokens + len(ended)) / (ended[-1].last_token_ms - began_ms)}
    for name, times in latencies_ms(ended).items():
        figures[f"{name}_mean_ms"] = float(times.mean())
        figures[f"{name}_p{server.percentile}_ms"] = float(np.percentile(times, server.percentile))
    return figures


def draw(seed):
    """A server, and a campaign whose targets are near the defaults' latencies at some load."""
    rng = random.Random(seed)
    gpu, load = rng.choice(list(CARDS)), rng.choice(LOADS)
    costs = [usual * CARDS[gpu][2] * rng.uniform(0.7, 1.5) for usual in (6, 0.027, 4.9e-5)]
    quirks = rng.choice([8, 64, 128]), rng.choice([256, 512, 1024]), rng.uniform(0, 12), rng.uniform(0.85, 1.1)
    named = rng.choice(["Qwen/Qwen3-8B", "Qwen/Qwen3-8B", "unknown"]), gpu, rng.choice([1, 1, 1, 2])
    server = Server(*named, Workload(**load), rng.choice([95, 99]), *costs, *quirks, rng.uniform(0.1, 0.7), 380_000)
    users = round(rng.uniform(0.1, 0.8) * server.pool_tokens / (load.get("input_tokens", 3000) + 600))
    point = server.measure(Setting(server.gpus), users, 1500)
    ttft_ms, tpot_ms = (getattr(point, f"{name}_p{server.percentile}_ms") for name in ("ttft", "tpot"))
    targets = {"ttft_target_ms": round(ttft_ms * rng.choice([0.7, 1.5, 4])), "tpot_target_ms": round(tpot_ms, 1)}
    defaults = ServerSpec(model=server.model, gpu=gpu, tp=server.gpus if server.gpus > 1 else None)
    tuning = Tuning(server.percentile, 5, False)
    return server, Campaign("tune", (defaults,), (Workload(**load, **targets),), tuning=tuning)


def searched(server, campaign, seed=0, noise=0.02):
    """Each start is slower or faster by `noise`, and each level has requests of its own."""
    search, points, rng = Search(Machine(campaign)), [], random.Random(seed)
    load, talk = server.load, server.load.conversations
    labels = Point(valid=True, source="sweepfit", load_mode="steady", workload=load.model_dump_json(), kv_dtype="auto")
    labels |= Point(input_tokens=talk.prompt_tokens if talk else load.input_tokens, output_tokens=load.output_tokens)
    labels |= Point(**{name: getattr(load, name) for name in ("turns", "system_tokens", "turn_tokens", "think_s")})
    while chosen := search.next_start():
        (start, users), slowdown = chosen, rng.lognormvariate(0, noise)
        deployment = search.deployments[start.setting]
        own = labels | search.machine.labels_of(deployment) | Point(repeat=start.repeat)
        own.sweep_id = levels_of(campaign, deployment)[0].sweep.sweep_id
        own.max_num_batched_tokens = server.limits(start.setting)[1]  # as vLLM logs it
        while users:
            point = server.measure(start.setting, users, 0, rng.randrange(10**6), slowdown)
            points.append(own | point | Point(point_id=str(len(points))))
            search.take(points)
            users = search.next_users(start)
    return search


def true_tok_s(server, setting, targets_ms, count=3000):
    """The most within the targets, with no noise between starts: up a ladder of users, and then by bisection."""
    speeds, low, high = [0.0], 0, 24

    def meets(users):
        point = server.measure(setting, users, count)
        if met := all(getattr(point, column) <= ms for column, ms in targets_ms.items()):
            speeds.append(point.output_tok_s)
        return met

    while meets(high):
        low, high = high, 2 * high
    while high - low > max(0.01 * low, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if meets(middle) else (low, middle)
    return max(speeds)


def seated(folder, **seats):
    """The options that tune a mock engine, which serves so many users at once: see `--seats` in fake_vllm.py."""
    command = f"{FAKE_VLLM} --pids '{folder}/pids' --seats '{json.dumps(seats)}'"
    load = QUICK | {"output_tokens": 6, "duration_s": 0.5, "tpot_target_ms": 30}
    return {"model": "fake", "command": command, "out": folder / "out", "starts": 2, "budget_minutes": 10, **load}
