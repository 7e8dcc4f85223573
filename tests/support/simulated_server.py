"""A batching server like vLLM, simulated on a clock of its own, under the real users, window and metrics.

Only the socket is replaced, so a quarter of an hour of load takes seconds, and the true timing is known.
"""

import asyncio
import math
import selectors
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass

from sweepfit.bench.client.server import Server
from sweepfit.bench.sweep import Sweep
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Workload


class SkippingLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it. It serves as the sweep's Clock."""

    def __init__(self):
        self.time_s = 1.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, seconds):
        self.time_s += seconds or 0
        return []

    def time(self):
        return self.time_s

    now_s = time
    run = asyncio.SelectorEventLoop.run_until_complete

    def cpu_s(self):
        return 0.0


@dataclass(eq=False)
class Sequence:
    request: object
    done: asyncio.Future
    known: int
    computed: int = 0


@dataclass
class Engine:
    """First come first served, chunked prefill, and preemption by recomputing. The default is about an 8B model.

    It serves as the sweep's Transport.
    """

    weights_ms: float = 6.0
    token_ms: float = 0.027
    kv_token_ms: float = 4.9e-5
    kv_cache_tokens: int = 450_000
    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 8192
    freeze: object = None  # from the time, the seconds for which this step hangs

    def __post_init__(self):
        self.waiting, self.running, self.stepping = deque(), [], None
        self.output_tokens = self.preemptions = 0

    async def aclose(self):
        pass

    async def send(self, _url, request):
        loop = asyncio.get_running_loop()
        request.sent_s, request.http_status = loop.time(), 200
        self.waiting.append(sequence := Sequence(request, loop.create_future(), request.input_tokens))
        if not self.stepping or self.stepping.done():
            self.stepping = asyncio.create_task(self._run(loop))
        try:
            await sequence.done
        finally:
            request.end_s = loop.time()

    async def page(self, _url, _timeout_s, body=None):
        if body:
            return '{"choices": []}'
        values = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": len(self.waiting),
            "generation_tokens_total": self.output_tokens,
            "num_preemptions_total": self.preemptions,
        }
        return "".join(f"vllm:{name} {value}\n" for name, value in values.items())

    async def _run(self, loop):
        while work := self._schedule():
            tokens, cached = sum(count for _, count in work), sum(sequence.computed for sequence, _ in work)
            step_ms = (self.weights_ms**3 + (self.token_ms * tokens) ** 3) ** (1 / 3) + self.kv_token_ms * cached
            await asyncio.sleep(step_ms / 1e3 + (self.freeze(loop.time()) if self.freeze else 0))
            now_s = loop.time()
            for sequence, count in work:
                sequence.computed += count
                if sequence.computed == sequence.known and not sequence.done.done():
                    self._emit(sequence, now_s)

    def _emit(self, sequence, now_s):
        stream = sequence.request.stream
        sequence.known += 1
        self.output_tokens += 1
        stream.tokens += 1
        stream.times_s.append(now_s)
        stream.totals.append(stream.tokens)
        if stream.tokens == stream.asked_tokens:
            stream.finish_reason, stream.done_s = "length", now_s
            sequence.done.set_result(None)

    def _schedule(self):
        running = self.running = [sequence for sequence in self.running if not sequence.done.done()]
        used, preempted = sum(sequence.known for sequence in running), False
        while used > self.kv_cache_tokens:
            self.waiting.appendleft(victim := running.pop())
            used, victim.computed, preempted = used - victim.known, 0, True
            self.preemptions += 1
        budget, work = self.max_num_batched_tokens, []
        for sequence in running:
            count = min(sequence.known - sequence.computed, budget)
            budget -= count
            work.append((sequence, count))
        while self.waiting and budget and not preempted and len(running) < self.max_num_seqs:
            if not self.waiting[0].done.done() and used + self.waiting[0].known > self.kv_cache_tokens:
                break
            if not (sequence := self.waiting.popleft()).done.done():
                running.append(sequence)
                work.append((sequence, count := min(sequence.known, budget)))
                used, budget = used + sequence.known, budget - count
        return work


@contextmanager
def serving(engine):
    """The engine as a Server."""
    with closing(SkippingLoop()) as loop:
        labels = Labels(model="simulated", kv_cache_tokens=engine.kv_cache_tokens)
        try:
            yield Server("http://simulated.invalid", "simulated", None, labels, clock=loop, transport=lambda: engine)
        finally:
            loop.run(engine.stepping or asyncio.sleep(0))


def simulate(engine, folder, deadline=math.inf, **settings):
    """The points of a workload. Each has `spent_s` among its extras: the simulated time that it took."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep, points = Sweep(Workload(**settings), Labels(model="simulated")), []
    with serving(engine) as server:
        sweep.prepare(server)
        for level in sweep.workload.levels():
            began_s = server.clock.now_s()
            points.append(point := sweep.measure(level, folder, deadline))
            point.extra["spent_s"] = server.clock.now_s() - began_s
    return points
