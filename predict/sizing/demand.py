"""A demand, and what follows from it by arithmetic: effective tokens, whole replicas, and cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sweepfit.configs.conversations import Conversations
from sweepfit.configs.prices import Price
from sweepfit.predict.load import Spread

DAY_S = 86_400
MONTH_HOURS = 720  # 30 days
PERIOD_S = {"tokens_per_day": DAY_S, "tokens_per_month": 30 * DAY_S}


@dataclass(frozen=True)
class Demand:
    kind: str  # rate, concurrency, tokens_per_day or tokens_per_month
    amount: float
    input_tokens: float = 0  # both 0 where a count of tokens comes with no lengths
    output_tokens: float = 0
    tokens: str = "total"  # what a count of tokens counts: total (prompt and output) or output
    cache_hit: float = 0
    spread: Spread | None = None  # None is as the calibration has it
    longest_tokens: int = 0  # of a trace's requests, prompt and output together
    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    percentile: float | None = None
    utilization: float = 1
    peak_to_mean: float = 1
    spares: int = 0
    tokens_per_gpu_s: float | None = None
    hourly_to_mean: tuple[float | None, ...] = ()  # the load in each hour of a day, where it is known
    shared_tokens: float = math.inf  # at most so many of the cached tokens are a common prefix
    trace_hit: Callable[[float], float] | None = None  # a trace's, by the tokens that the fleet's caches hold
    # With `turns`, these are conversations: a rate counts them, and `input_tokens` follows from them.
    turns: int | None = None
    system_tokens: int = 0
    turn_tokens: float = 0
    think_s: float = 0
    max_context: int = 0
    kv_offload_gib: float = 0
    routing: str = "affinity"
    scattered_over: int = 1  # the replicas that a conversation's turns go to

    @property
    def conversations(self) -> Conversations | None:
        if not self.turns:
            return None
        shape = round(self.turns), self.system_tokens, self.turn_tokens, self.output_tokens, self.think_s
        return Conversations(*shape, self.max_context)

    @property
    def all_share_the_cache(self) -> bool:
        """A stated hit rate is taken as one common prefix."""
        return bool(self.cache_hit) and self.shared_tokens == math.inf

    @property
    def requests_each(self) -> float:
        """For each that a rate counts."""
        return talk.mean_turns if (talk := self.conversations) else 1

    @property
    def context(self) -> int:
        """The longest request that a replica must take."""
        if talk := self.conversations:
            return talk.longest_tokens
        return max(self.longest_tokens, math.ceil(self.input_tokens + self.output_tokens))

    @property
    def counted_tokens(self) -> float:
        """Of one request."""
        return self.output_tokens + self.input_tokens * (self.tokens == "total")

    @property
    def effective_tokens(self) -> float:
        """What a user's own tokens_per_gpu_s counts."""
        counted = self.tokens == "total" or not self.tokens_per_gpu_s
        return round(self.input_tokens * (1 - self.cache_hit) * counted + self.output_tokens, 9)

    @property
    def level(self) -> float:
        """The mean load: users for a concurrency, and otherwise requests or conversations a second."""
        if self.kind not in PERIOD_S:
            return self.amount
        return self.amount / PERIOD_S[self.kind] / self.counted_tokens / self.requests_each

    @property
    def planned_level(self) -> float:
        """What the replicas' highest loads must add up to."""
        return self.level * self.peak_to_mean / self.utilization

    @property
    def unit(self) -> str:
        return "users" if self.kind == "concurrency" else "conversations/s" if self.turns else "requests/s"

    @property
    def nominal_req_s(self) -> float | None:
        """With no model to say how fast users are served, they are served at their targets."""
        if self.kind == "concurrency":
            return 1000 * self.amount / ((self.ttft_target_ms or 0) + self.output_tokens * (self.tpot_target_ms or 0))
        return self.level if self.output_tokens else None

    def tok_s(self, req_s: float | None, each: float) -> float:
        return self.amount / PERIOD_S[self.kind] if req_s is None else req_s * each

    def whole_replicas(self, exact: float) -> int:
        """The tolerance keeps an exact fit from rounding up to one more."""
        return max(1, math.ceil(exact * (1 - 1e-12))) + self.spares


class Throughput(NamedTuple):
    """The mean demand, in each unit that is known."""

    tokens: str  # what `tok_s` counts
    req_s: float | None
    tok_s: float
    output_tok_s: float | None
    effective_tok_s: float | None  # only arithmetic has it

    def as_row(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if value or name != "effective_tok_s"}


class Cost(NamedTuple):
    """The whole fleet is paid for all month, and serves the mean demand."""

    demand: Throughput
    usd_per_month: float | None = None
    usd_per_million_tokens: float | None = None
    usd_per_million_output_tokens: float | None = None
    tok_s_per_usd_hour: float | None = None
    tokens_per_joule: float | None = None


def arithmetic_gpus(demand: Demand) -> float:
    assert demand.tokens_per_gpu_s
    needed = demand.tok_s(demand.nominal_req_s, demand.effective_tokens) * demand.peak_to_mean
    return needed / (demand.tokens_per_gpu_s * demand.utilization)


def usd_per_million(tok_s: float, usd_per_hour: float) -> float:
    return usd_per_hour / 3600 / tok_s * 1e6


def cost_of(demand: Demand, req_s: float | None, gpus: int, price: Price | None, power_w: float | None) -> Cost:
    tok_s = demand.tok_s(req_s, demand.counted_tokens)
    output_tok_s = demand.tok_s(req_s, demand.output_tokens) if req_s or demand.tokens == "output" else None
    effective_tok_s = demand.tok_s(req_s, demand.effective_tokens) if demand.tokens_per_gpu_s else None
    served = Throughput(demand.tokens, req_s, tok_s, output_tok_s, effective_tok_s)
    per_joule = tok_s / power_w if power_w else None
    if not price:
        return Cost(served, tokens_per_joule=per_joule)
    hourly = gpus * price.usd_per_gpu_hour
    of_output = output_tok_s and usd_per_million(output_tok_s, hourly)
    return Cost(served, hourly * MONTH_HOURS, usd_per_million(tok_s, hourly), of_output, tok_s / hourly, per_joule)
