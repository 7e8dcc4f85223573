"""vLLM's scheduler on a virtual clock: first come first served, chunked prefill, a prefix cache and preemption.

It knows nothing of hardware: the caller says how long a step takes. The decoding requests advance together, so the
cost of a step does not grow with the batch, and steps that would repeat the same batch are taken in one leap.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sweepfit.predict.model.block_pool import BLOCK_TOKENS, BlockPool, Piece


@dataclass(slots=True, eq=False)
class Request:
    input_tokens: int
    output_tokens: int
    sent_ms: float = 0.0  # at the earliest: its user may still be busy
    pause_ms: float = 0.0  # after its user's last request ends
    prefix: tuple[Piece, ...] = ()  # the start of the prompt, which others may share
    conversation: Hashable = None  # names the rest, where a later prompt repeats it and its answer
    computed: float = 0  # tokens with KV. While it decodes, this and `generated` are as of `decoding_since`.
    generated: float = 0
    decoding_since: int | None = None  # a step
    cached_tokens: float = 0
    preemptions: int = 0
    first_token_ms: float = math.nan
    last_token_ms: float = math.nan

    @property
    def tokens(self) -> float:
        return self.input_tokens + self.generated

    def pieces(self) -> tuple[Piece, ...]:
        rest = self.tokens - sum([tokens for _, tokens in self.prefix]) if self.prefix else self.tokens
        return *self.prefix, Piece(self if self.conversation is None else self.conversation, rest)


class Work(NamedTuple):
    """What is in a step."""

    sequences: int  # that decode
    context_tokens: float  # of those together
    prompt_tokens: float
    prompt_pairs: float  # of a query and a key, in the prompts' attention


class Scheduler:
    """`accepted_tokens` is what a step of decoding yields, on average."""

    def __init__(self, pool: BlockPool, max_num_seqs: float, max_num_batched_tokens: float, accepted_tokens: float = 1):
        self.pool, self.max_num_seqs, self.max_num_batched_tokens = pool, max_num_seqs, max_num_batched_tokens
        self.accepted_tokens = accepted_tokens
        self.waiting = deque[Request]()
        self.running: dict[Request, None] = {}  # in the order of admission; only the last can be part-way in a prompt
        self.plans = self.steps = self.preemptions = 0
        self._chunks: list[tuple[Request, float]] = []  # of prompts, in the step that is planned
        self._decoding, self._context_tokens = 0, 0.0
        self._ends: list[tuple[int, int, int, Request]] = []  # a heap of: last step, a serial, first step, request
        self._serial = itertools.count()

    def schedule(self) -> int:
        """Plans a step. Returns how many times in a row it would be planned, if nothing arrived."""
        self.plans += 1
        preemptions = self.preemptions
        while self.pool.free < self._decoding * self.accepted_tokens and len(self.running) > 1:
            self.preempt(next(reversed(self.running)))
        may_admit = self.preemptions == preemptions
        self._chunks, budget = [], self.max_num_batched_tokens - self._decoding
        request = next(reversed(self.running)) if len(self.running) > self._decoding else None
        while budget > 0 and (request := request or (self._admit() if may_admit else None)):
            self._chunks.append((request, tokens := min(request.tokens - request.computed, budget)))
            budget, request = budget - tokens, None
        repeats = math.inf if may_admit else 1
        for request, tokens in self._chunks:
            repeats = min(repeats, (request.tokens - request.computed) // tokens)
        if self._decoding:
            repeats = min(repeats, self._ends[0][0] - self.steps)
            if len(self.running) > 1:
                repeats = min(repeats, self.pool.free // (self._decoding * self.accepted_tokens))
        return max(int(repeats), 1)

    def work(self, steps: int = 1) -> Work:
        """The mean of so many repeats of the planned step."""
        prompt_tokens = pairs = 0.0
        for request, tokens in self._chunks:
            prompt_tokens, pairs = prompt_tokens + tokens, pairs + tokens * (request.computed + tokens * steps / 2)
        grown = self._decoding * self.accepted_tokens * (steps - 1) / 2
        return Work(self._decoding, self._context_tokens + grown, prompt_tokens, pairs)

    def postprocess(self, now_ms: float, steps: int = 1) -> list[Request]:
        """Takes the planned step so many times. Returns the requests that it finishes."""
        self.steps += steps
        grown = self._decoding * self.accepted_tokens * steps
        self._context_tokens += grown
        self.pool.free -= grown
        for request, tokens in self._chunks:
            request.computed += tokens * steps
            if request.computed > request.tokens - 1e-6:
                self._start_decoding(request, now_ms)
        finished = []
        while self._ends and self._ends[0][0] <= self.steps:
            _, _, since, request = heapq.heappop(self._ends)
            if request.decoding_since == since:  # and so was not preempted
                self.remove(request)
                request.last_token_ms = now_ms
                finished.append(request)
        return finished

    def preempt(self, request: Request) -> None:
        """It goes to the front of the queue, and computes again what is evicted meanwhile."""
        self.remove(request)
        request.computed = 0
        request.preemptions += 1
        self.preemptions += 1
        self.waiting.appendleft(request)

    def remove(self, request: Request) -> None:
        """A running request, between steps."""
        if request.decoding_since is not None:
            request.generated += (self.steps - request.decoding_since) * self.accepted_tokens
            request.computed, request.decoding_since = request.tokens - 1, None
            self._decoding -= 1
            self._context_tokens -= request.tokens
        del self.running[request]
        self.pool.release(request.pieces(), request.computed)

    def _admit(self) -> Request | None:
        """The whole prompt must fit, but not the answer. A request that is alone always runs."""
        if not self.waiting or len(self.running) >= self.max_num_seqs:
            return None
        pieces = self.waiting[0].pieces()
        if self.running and self.pool.needed(pieces) > self.pool.free - self._decoding * self.accepted_tokens:
            return None
        self.running[request := self.waiting.popleft()] = None
        # Only whole blocks are found, and the last token is computed for its logits.
        cached = min(self.pool.allocate(pieces), request.tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        request.computed = max(request.computed, cached)
        if not request.preemptions:
            request.cached_tokens = cached
        return request

    def _start_decoding(self, request: Request, now_ms: float) -> None:
        if not request.generated:
            request.first_token_ms = now_ms
        request.generated += 1
        request.decoding_since = self.steps
        self.pool.free -= 1
        self._decoding += 1
        self._context_tokens += request.tokens
        left = round((request.output_tokens - request.generated) / self.accepted_tokens)
        heapq.heappush(self._ends, (self.steps + left, next(self._serial), self.steps, request))


def run(
    scheduler: Scheduler, users: Iterable[Iterator[Request]], step_ms: Callable[[Work], float], outside_ms: float = 0
) -> Iterator[Request]:
    """Yields each request as it ends. A user sends one at a time, and users may share an iterator.

    `outside_ms` passes between sending a request and the scheduler seeing it. As in vLLM's asynchronous scheduling,
    a step is planned when the one before it starts.
    """
    arrivals: list[tuple[float, int, Request]] = []
    senders: dict[Request, Iterator[Request]] = {}
    now_ms, planned_ms, serial = 0.0, 0.0, itertools.count()

    def ask(user: Iterator[Request]) -> None:
        if request := next(user, None):
            request.sent_ms, senders[request] = max(request.sent_ms, now_ms + request.pause_ms), user
            heapq.heappush(arrivals, (request.sent_ms + outside_ms, next(serial), request))

    for user in users:
        ask(user)
    while senders:
        if not scheduler.running and not scheduler.waiting:
            planned_ms = max(planned_ms, arrivals[0][0])
            now_ms = max(now_ms, planned_ms)
        while arrivals and arrivals[0][0] <= planned_ms:
            scheduler.waiting.append(heapq.heappop(arrivals)[2])
        steps = scheduler.schedule()
        may_join = steps > 1 and arrivals and not scheduler.waiting
        if may_join and arrivals[0][0] <= now_ms:
            steps, may_join = 1, False
        each_ms = step_ms(scheduler.work(steps))
        if may_join and (until_seen := 1 + math.ceil((arrivals[0][0] - now_ms) / each_ms)) < steps:
            steps, each_ms = until_seen, step_ms(scheduler.work(until_seen))  # no longer, as contexts only grow
        now_ms += steps * each_ms
        planned_ms = now_ms - each_ms
        for request in scheduler.postprocess(now_ms, steps):
            ask(senders.pop(request))
            yield request
