"""A batching server like vLLM, simulated on a clock of its own, under the real users, window and metrics.

Only the socket is replaced, so a quarter of an hour of load takes seconds, and the true timing is known.
"""

import asyncio
import math
import selectors
from contextlib import closing, contextmanager
from dataclasses import dataclass

import orjson

from sweepfit.bench.client.server import Server
from sweepfit.bench.sweep import Sweep
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Workload
from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.scheduler import Request, Scheduler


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


@dataclass
class Engine:
    """The predictor's scheduler, a step at a time, as the sweep's Transport. The default is about an 8B model."""

    weights_ms: float = 6.0
    token_ms: float = 0.027
    kv_token_ms: float = 4.9e-5
    kv_cache_tokens: int = 450_000
    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 8192
    freeze: object = None  # from the time, the seconds for which this step hangs
    max_model_len: int | None = None
    prefix_caching: bool = True
    system_tokens: int = 0  # the tokens after these tell a conversation from the others

    def __post_init__(self):
        self.scheduler = Scheduler(BlockPool(self.kv_cache_tokens), self.max_num_seqs, self.max_num_batched_tokens)
        self.clients = {}  # for each request: its stream, and a future for its end
        self.stepping, self.output_tokens = None, 0

    async def aclose(self):
        pass

    async def send(self, _url, request):
        loop = asyncio.get_running_loop()
        request.sent_s, request.http_status = loop.time(), 200
        self.scheduler.waiting.append(queued := Request(request.input_tokens, request.stream.asked_tokens))
        if request.stream.keeps_answer and self.prefix_caching:
            prompt, shared = orjson.loads(request.body)["prompt"], self.system_tokens
            queued.prefix = (Piece(tuple(prompt[:8]), shared),) if shared else ()
            queued.conversation = tuple(prompt[shared : shared + 8])
        self.clients[queued] = request.stream, (done := loop.create_future())
        if not self.stepping or self.stepping.done():
            self.stepping = asyncio.create_task(self._run(loop))
        try:
            await done
        finally:
            request.end_s = loop.time()
            if request.stream.keeps_answer and request.stream.tokens:
                request.stream.answer, request.stream.said_in = [b"7"] * request.stream.tokens, "token_ids"
                details = {"cached_tokens": int(queued.cached_tokens)}
                request.stream.usage = {"prompt_tokens": request.input_tokens, "prompt_tokens_details": details}

    async def page(self, _url, _timeout_s, body=None):
        if body:
            return '{"choices": []}'
        values = {
            "num_requests_running": len(self.scheduler.running),
            "num_requests_waiting": len(self.scheduler.waiting),
            "generation_tokens_total": self.output_tokens,
            "num_preemptions_total": self.scheduler.preemptions,
        }
        return "".join(f"vllm:{name} {value}\n" for name, value in values.items())

    async def _run(self, loop):
        scheduler = self.scheduler
        while self._drop_cancelled():
            scheduler.schedule()
            sequences, cached, prompt_tokens, _ = scheduler.work()
            matrix_ms = (self.weights_ms**3 + (self.token_ms * (sequences + prompt_tokens)) ** 3) ** (1 / 3)
            frozen_s = self.freeze(loop.time()) if self.freeze else 0
            await asyncio.sleep((matrix_ms + self.kv_token_ms * cached) / 1e3 + frozen_s)
            finished = scheduler.postprocess(1e3 * loop.time())
            for request in [*(one for one in scheduler.running if one.decoding_since is not None), *finished]:
                self._emit(*self.clients[request], loop.time())
            for request in finished:
                del self.clients[request]

    def _emit(self, stream, done, now_s):
        if done.cancelled():
            return
        self.output_tokens += 1
        stream.tokens += 1
        stream.times_s.append(now_s)
        stream.totals.append(stream.tokens)
        if stream.tokens == stream.asked_tokens:
            stream.finish_reason, stream.done_s = "length", now_s
            done.set_result(None)

    def _drop_cancelled(self):
        """Returns whether any request is left."""
        for request in [request for request, (_, done) in self.clients.items() if done.cancelled()]:
            del self.clients[request]
            (self.scheduler if request in self.scheduler.running else self.scheduler.waiting).remove(request)
        return bool(self.clients)


@contextmanager
def serving(engine):
    """The engine as a Server."""
    with closing(SkippingLoop()) as loop:
        labels = Labels(model="simulated", kv_cache_tokens=engine.kv_cache_tokens, max_model_len=engine.max_model_len)
        try:
            yield Server("http://simulated.invalid", "simulated", engine.max_model_len, labels, loop, lambda: engine)
        finally:
            loop.run(engine.stepping or asyncio.sleep(0))


def simulate(engine, folder, deadline=math.inf, **settings):
    """The points of a workload. Each has `spent_s` among its extras: the simulated time that it took."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep, points = Sweep(Workload(**settings), Labels(model="simulated")), []
    engine.system_tokens = talk.system_tokens if (talk := sweep.workload.conversations) else 0
    with serving(engine) as server:
        sweep.prepare(server)
        for level in sweep.workload.levels():
            began_s = server.clock.now_s()
            points.append(point := sweep.measure(level, folder, deadline))
            point.extra["spent_s"] = server.clock.now_s() - began_s
    return points
