"""The requests of a level: their lengths, their prompts and when they are due."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from sweepfit.bench.client.http import Call
from sweepfit.bench.client.stream import Stream
from sweepfit.configs.conversations import Conversations
from sweepfit.configs.prompts import ENDINGS, LENGTHS
from sweepfit.configs.recorded import RecordedRequest
from sweepfit.configs.traces import Trace
from sweepfit.configs.workload import Level, Workload

# Ordinary tokens in any vocabulary: past the special ones, and short of the smallest in use.
TOKEN_IDS = (1_000, 10_000)
# With a space before it, each is one token in the usual vocabularies.
WORDS = np.array(
    """time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work government number night point home water room mother area
    money story fact month lot right study book eye job word business issue side kind head house service friend father
    power hour game line end member law car city name team minute idea body back face level office door health person
    art war history party result change morning reason research girl moment air teacher force food""".split(),  # noqa: SIM905
    dtype=object,
)
JITTER = 0.1
LOGNORMAL_SIGMA = 0.6
BURSTY_SHAPE = 0.25  # gamma gaps that vary twice as widely as Poisson's
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Plan:
    """All that a process needs to make a server's requests."""

    url: str = field(repr=False)
    fields: dict[str, Any]  # in every body
    workload: Workload
    input_tokens: int  # in a conversation, those that a turn adds
    output_tokens: int
    token_ids: bool  # or else text
    limit_tokens: int | None = None
    template_tokens: int = 0  # what the server adds to a text
    recorded: list[RecordedRequest] = field(default_factory=list)  # the user's prompts or trace
    trace_rate: float = 0.0  # of its requests that fit the context, a second
    conversations: Conversations | None = None
    converses: bool = False  # see Workload.converses
    length_field: str = "max_tokens"

    def fields_for(self, line: RecordedRequest | None = None) -> dict[str, Any]:
        """Ours, then the line's, then --extra-body. `ignore_eos` is left out where the model may stop by itself."""
        fields = self.fields | ((line and line.fields) or {}) | (self.workload.extra_body or {})
        if not self.is_exact(line):
            fields["ignore_eos"] = None
        return {name: value for name, value in fields.items() if value is not None}

    def length_of(self, line: RecordedRequest | None = None) -> int:
        """The most tokens that its answer may have."""
        own = (line and line.fields) or {}
        cap = (line and line.output_tokens) or own.get("max_tokens") or own.get("max_completion_tokens")
        return cap or self.output_tokens

    def is_exact(self, line: RecordedRequest | None = None) -> bool:
        """Whether the answer must run to its length."""
        own = ((line and line.fields) or {}) | (self.workload.extra_body or {})
        if own.get("ignore_eos") is not None:
            return bool(own["ignore_eos"])
        if line and line.output_tokens:
            return True
        return not any(map(own.get, ENDINGS)) and bool(not line or self.trace or self.workload.output_tokens)

    @property
    def trace(self) -> Trace | None:
        return self.recorded if isinstance(self.recorded, Trace) else None

    def fits(self, tokens: int) -> bool:
        return not self.limit_tokens or tokens <= self.limit_tokens


def words(ids: NDArray[np.int64]) -> str:
    return " ".join(WORDS[ids % len(WORDS)].tolist())


class RequestMaker:
    """Lengths follow the seed. The tokens follow `nonce` too, so that no run replays another's into a cache."""

    def __init__(self, plan: Plan, level: Level, nonce: int, process: int = 0) -> None:
        self.plan, self.nonce = plan, nonce
        self.lengths_rng = np.random.default_rng([plan.workload.seed, level.repeat, process])
        self.tokens_rng = np.random.default_rng([nonce, 0, process])
        shared = plan.conversations.system_tokens if plan.conversations else plan.workload.cache_hit * plan.input_tokens
        self.prefix = np.random.default_rng([nonce, 1]).integers(*TOKEN_IDS, round(shared))
        self.fields, self.exact = plan.fields_for(), plan.is_exact()
        self.encoded_prefix, self.miscount_tokens = b"", 0  # conversations share these

    def make(self, number: int) -> Call:
        """The level's request of this number: a recorded one, if there are any."""
        if self.plan.recorded:
            return self.recorded(number)
        return self.generated(*self.lengths())

    def make_part_way(self, number: int, share_left: float) -> Call:
        """A request caught in mid-answer: what it has already said is part of its prompt."""
        if self.plan.recorded:
            call = self.recorded(number, share_left)
        else:
            # A long request is likelier to be caught running than a short one.
            draws = [self.lengths() for _ in range(1 if self.plan.workload.lengths in ("fixed", "jitter") else 16)]
            input_tokens, output_tokens = max(draws, key=lambda draw: draw[1] / self.lengths_rng.exponential())
            left = max(1, round(output_tokens * share_left))
            call = self.generated(input_tokens + output_tokens - left, left)
        call.part_way = True
        return call

    def generated(self, input_tokens: int, output_tokens: int, prefix: NDArray[np.int64] | None = None) -> Call:
        plan = self.plan
        length = max(1, input_tokens - plan.template_tokens)
        prefix = (self.prefix if prefix is None else prefix)[:length]
        ids = np.concatenate([prefix, self.tokens_rng.integers(*TOKEN_IDS, length - len(prefix))])
        prompt = ids if plan.token_ids else words(ids)
        return Call(self.body(self.fields, prompt, output_tokens), input_tokens, Stream(output_tokens, self.exact))

    def block_ids(self, keys: Sequence[Hashable]) -> NDArray[np.int64]:
        """Equal keys give equal tokens. They are hashed, as a generator for each block would be slow."""
        assert self.plan.trace
        seeds = np.array([hash((self.nonce, key)) for key in keys], np.int64).view(np.uint64)
        mixed = np.add.outer(seeds, np.arange(self.plan.trace.block_tokens, dtype=np.uint64)).ravel()
        for _ in range(2):
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(int(GOLDEN_RATIO * 2**64) | 1)
        return TOKEN_IDS[0] + (mixed >> np.uint64(33)).astype(np.int64) % (TOKEN_IDS[1] - TOKEN_IDS[0])

    def lengths(self) -> tuple[int, int]:
        plan, rng = self.plan, self.lengths_rng
        input_tokens, output_tokens = float(plan.input_tokens), float(plan.output_tokens)
        limit = plan.limit_tokens or np.inf
        if plan.workload.lengths == "jitter":
            spread = int(min(JITTER * output_tokens, max(0, limit - input_tokens - output_tokens)))
            output_tokens += int(rng.integers(-spread, spread + 1))
        elif plan.workload.lengths != "fixed":
            uniform = plan.workload.lengths == "uniform"
            scales = (
                rng.uniform(0.5, 1.5, 2) if uniform else rng.lognormal(-(LOGNORMAL_SIGMA**2) / 2, LOGNORMAL_SIGMA, 2)
            )
            input_tokens, output_tokens = scales * (input_tokens, output_tokens)
            shrink = min(1, (limit - 2) / (input_tokens + output_tokens))
            input_tokens, output_tokens = input_tokens * shrink, output_tokens * shrink
        return max(1, round(input_tokens)), max(1, round(output_tokens))

    def recorded(self, number: int, share_left: float = 1.0) -> Call:
        plan = self.plan
        lap, index = divmod(number, len(plan.recorded))
        line = plan.recorded[index]
        fields = plan.fields_for(line)
        output_tokens = max(1, round(plan.length_of(line) * share_left))
        if "ignore_eos" in plan.fields:  # vLLM: the salt keeps a prompt that comes round again out of its prefix cache
            fields["cache_salt"] = f"{fields.get('cache_salt', '')}{self.nonce:x}-{lap}"
        return Call(self.body(fields, line.prompt, output_tokens), 0, Stream(output_tokens, plan.is_exact(line)))

    def body(self, fields: dict[str, Any], prompt: object, output_tokens: int) -> bytes:
        chat = self.plan.workload.endpoint == "chat"
        body = {name: value for name, value in fields.items() if name not in LENGTHS}
        # /v1/completions knows only `max_tokens`.
        own = chat and "max_completion_tokens" in fields
        body["max_completion_tokens" if own else self.plan.length_field] = output_tokens
        if not chat:
            body["prompt"] = prompt
        else:
            body["messages"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def shares_left(users: int, offset: float) -> list[float]:
    """How much of its answer each user's first request has to go: evenly spread, and so is any run of the first few."""
    ranks = np.argsort(np.argsort(np.arange(users) * GOLDEN_RATIO % 1))
    return list((ranks + offset) / users)


def arrivals_s(plan: Plan, level: Level) -> Iterator[float]:
    """When each request of an open loop is due."""
    rate = level.request_rate
    assert rate
    if plan.workload.arrivals == "constant":
        yield from (number / rate for number in count())
    rng = np.random.default_rng([plan.workload.seed, level.repeat])
    shape = BURSTY_SHAPE if plan.workload.arrivals == "bursty" else 1
    due_s = 0.0
    while True:
        yield due_s
        due_s += rng.gamma(shape, 1 / (shape * rate))
