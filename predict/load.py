"""The traffic that a prediction is about, and how a point's labels map to it."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice, number
from sweepfit.configs.conversations import MAX_TOKENS, SETTINGS, Conversations, conversations_of
from sweepfit.configs.labels import Labels

# The model's domain. A results file may hold more, such as a length of 0.
MAX_USERS = 1_000_000
MIN_RATE, MAX_RATE = 1e-6, 1e6  # requests a second
MAX_REQUESTS = 10**10

WORKLOAD = ("input_tokens", "output_tokens", "cache_hit", *SETTINGS)  # what tells a deployment's sweeps apart
ROUTINGS = ("affinity", "random")
REQUESTS_FOR_EACH_USER = 10


class Spread(NamedTuple):
    """How far lengths differ: the standard deviation over the mean."""

    input: float
    output: float


WIDEST_UNIFORM = 3**-0.5  # from nothing to twice the mean. Wider spreads are taken as lognormal.
_LOGNORMAL = math.expm1(0.6**2) ** 0.5
# As `bench` draws them: answers within 10%, both lengths within 50%, or both with a sigma of 0.6.
SPREADS = {
    "fixed": Spread(0.0, 0.0),
    "jitter": Spread(0.0, 0.1 * WIDEST_UNIFORM),
    "uniform": Spread(0.5 * WIDEST_UNIFORM, 0.5 * WIDEST_UNIFORM),
    "lognormal": Spread(_LOGNORMAL, _LOGNORMAL),
}
_CONVERSATIONS = Spread(1.0, 1.0)  # real ones differ by about the mean itself
_DATASETS = {
    "sharegpt|arena|lmsys|wildchat|burstgpt|azure": _CONVERSATIONS,
    "uniform up to": Spread(WIDEST_UNIFORM, WIDEST_UNIFORM),
}
_EVEN = 1e15  # a burstiness that stands for infinity, which JSON lacks
_BURSTINESS = {"constant": _EVEN, "bursty": 0.25}  # of `bench`'s arrivals
_MODES = ("steady", "closed", "open", "offline_batch", "burst", "open_capped", "steady_batch", "trace")
_SPEEDS = ("output_tok_s", "req_s", "ttft_mean_ms", "tpot_mean_ms", "e2e_mean_ms")


@dataclass(frozen=True)
class Load:
    """Users in a closed loop, or `rate` requests a second in an open one, over all replicas.

    With both, a request that is due waits in the client for a free user, and is timed from when it is sent.
    """

    input_tokens: float
    output_tokens: float
    concurrency: int | None = None
    rate: float | None = None
    cache_hit: float = 0.0
    mode: str = "steady"  # or closed: the users start together and send `num_requests`. A rate makes it open.
    num_requests: int | None = None
    spread: float = 0.0  # of the answers: see Spread
    nominal: bool = False  # the lengths are those asked of some tool, and were not measured
    may_repeat_prompts: bool = False  # a prefix cache may have been on, and its hits were not recorded
    shares_prefix: bool = False  # and its prompts were made to share a prefix
    input_spread: float = 0.0
    spread_is_guess: bool = False  # nothing states the spreads: they were read off a measurement's fractional means
    burstiness: float = 1.0  # the shape of the gamma distribution of gaps: 1 is Poisson's, and infinity is even
    shared_tokens: float = math.inf  # at most so many of the cached tokens are a common prefix
    # With these, the hit rate is a result, `concurrency` counts thinking users too, and `rate` counts conversations.
    conversations: Conversations | None = None
    kv_offload_gib: float = 0
    scattered_over: int = 1  # the replicas that a conversation's turns go to

    def __post_init__(self) -> None:
        if self.rate:
            object.__setattr__(self, "mode", "open")

    @property
    def place(self) -> tuple[float, ...]:
        """Loads are near each other where the logs of these are."""
        pause = 2 + self.conversations.think_s if self.conversations else 1
        return self.concurrency or self.rate or 0, self.input_tokens, self.output_tokens, 1.1 - self.cache_hit, pause

    def as_labels(self) -> Labels:
        """`load_of` gives it back, but for its spreads."""
        labels = Labels(load_mode=self.mode, concurrency=self.concurrency, request_rate=self.rate)
        labels |= Labels(input_tokens=self.input_tokens, output_tokens=self.output_tokens, cache_hit=self.cache_hit)
        if not (talk := self.conversations):
            return labels | Labels(num_requests=self.requests)
        scattered = Labels(routing="random", dp=self.scattered_over) if self.scattered_over > 1 else Labels()
        limits = Labels(max_model_len=talk.max_context or None, kv_offload_gib=self.kv_offload_gib or None)
        return labels | Labels(**{name: getattr(talk, name) for name in SETTINGS}) | limits | scattered

    @property
    def requests(self) -> int | None:
        """None for a load that never ends."""
        if self.mode == "closed":
            return self.num_requests or REQUESTS_FOR_EACH_USER * (self.concurrency or 1)
        return self.num_requests if self.mode == "open" else None


def conversations_in(labels: Labels) -> Conversations | None:
    """Beside a prompt's length and no `turn_tokens`, a column such as `workload` or `turns` is only a user's label."""
    if labels.turn_tokens is None and (labels.input_tokens or labels.extra.get("nominal_input")):
        return None
    return conversations_of(vars(labels))


def load_of(labels: Labels) -> Load:
    """With no `load_mode`, a concurrency is steady. Raises InputError for a load outside the model's domain."""
    if conversations := conversations_in(labels):
        return _conversation_load(labels, conversations.within(labels.max_model_len))
    input_tokens = _length("input", labels.input_tokens, labels.extra.get("nominal_input"))
    output_tokens = _length("output", labels.output_tokens, labels.extra.get("nominal_output"))
    mode, users, rate, requests = _traffic(labels)
    if rate is not None:
        number("rate", rate, MIN_RATE, MAX_RATE)
    elif users is None:
        raise InputError("give either concurrency (users) or rate (requests a second).", "concurrency")
    elif mode == "open":
        raise InputError("an open load needs a rate, not a concurrency.", "rate")
    if users is not None:
        number("concurrency", users, 1, MAX_USERS)
    if requests is not None:
        number("num_requests", requests, 1, MAX_REQUESTS)
    cache_hit = labels.cache_hit if labels.cache_hit_measured is None else labels.cache_hit_measured
    stated = _stated_spread(labels, input_tokens, output_tokens)
    spread = stated or _guessed_spread(labels, input_tokens, output_tokens)
    return Load(
        *(input_tokens, output_tokens, users, rate, cache_hit or 0.0, mode, requests, spread.output),
        nominal=labels.input_tokens is None,
        may_repeat_prompts=cache_hit is None and str(labels.extra.get("prefix_caching")).lower() != "false",
        shares_prefix=bool(re.search("shared.?prefix", str(labels.extra.get("dataset")), re.IGNORECASE)),
        input_spread=spread.input,
        spread_is_guess=not stated and spread.output > 0,
        burstiness=_burstiness(labels) if rate else 1.0,
        # In production, what is cached is mostly each user's own history.
        shared_tokens=labels.extra.get("shared_tokens", 0 if labels.from_production else math.inf),
    )


def _conversation_load(labels: Labels, conversations: Conversations) -> Load:
    """They never end, and start in equilibrium. A measured hit rate is theirs to explain, and so is left out."""
    lengths = {"input_tokens": conversations.prompt_tokens, "output_tokens": conversations.output_tokens}
    load = load_of(replace(labels, **dict.fromkeys((*SETTINGS, "workload")), **lengths))  # type: ignore[arg-type]
    spread = _stated_spread(labels, load.input_tokens, load.output_tokens) or SPREADS["fixed"]
    scattered = choice("routing", labels.routing or "affinity", ROUTINGS) == "random"
    replicas = labels.dp or max(1, (labels.gpu_count or 1) // ((labels.tp or MAX_USERS) * (labels.pp or 1)))
    return Load(
        *(load.input_tokens, load.output_tokens, None if load.rate else load.concurrency, load.rate),
        spread=spread.output,
        input_spread=spread.input,
        conversations=conversations,
        kv_offload_gib=labels.kv_offload_gib or 0,
        scattered_over=replicas if scattered else 1,
    )


def _traffic(labels: Labels) -> tuple[str, int | None, float | None, int | None]:
    """The mode, the users, the rate and the number of requests."""
    mode = choice("load_mode", labels.load_mode or "steady", _MODES)
    if mode == "closed" and labels.workload_setting("warmup_s"):  # the window left out the first wave
        mode = "steady"
    users, rate, requests = labels.concurrency, labels.request_rate, labels.num_requests
    if mode in ("offline_batch", "burst") or (mode == "trace" and not (users or rate)):
        return "closed", users or requests, None, requests or users
    if mode == "open_capped":
        return "open", users, rate, requests
    mode = {"steady_batch": "steady", "trace": "open" if rate else "closed"}.get(mode, mode)
    if users is not None and rate is not None:
        users, rate = (users, None) if labels.load_mode and mode != "open" else (None, rate)
    cap, offered = labels.extra.get("client_cap"), labels.extra.get("offered_rate")
    if cap and rate:
        users = round(number("client_cap", cap, 1, MAX_USERS))
    elif cap and offered and users and mode == "closed" and not _is_infinite(offered):
        rate, requests = number("offered_rate", offered, MIN_RATE, MAX_RATE), requests or REQUESTS_FOR_EACH_USER * users
    return mode, users, rate, requests


def _is_infinite(value: object) -> bool:
    return str(value).lower() in ("inf", "infinity")


def _length(side: str, measured: float | None, nominal: object) -> float:
    if measured is None and nominal is None:
        raise InputError(f"{side}_tokens is not given. Give it, with --{side}-tokens or in a column.", f"{side}_tokens")
    return number(f"{side}_tokens", nominal if measured is None else measured, 1, MAX_TOKENS)


def _setting(labels: Labels, name: str) -> Any:
    """From the settings of `bench`, or None."""
    try:
        return json.loads(labels.workload or "{}")[name]
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def _burstiness(labels: Labels) -> float:
    if (stated := labels.extra.get("burstiness")) is None:
        return _BURSTINESS.get(str(_setting(labels, "arrivals")), 1.0)
    return _EVEN if _is_infinite(stated) else number("burstiness", stated, 0.01, _EVEN)


def _stated_spread(labels: Labels, input_tokens: float, output_tokens: float) -> Spread | None:
    if (output := getattr(labels, "output_spread", None)) is not None:
        return Spread(min(getattr(labels, "input_spread", None) or 0, 1), min(output, 1))
    if lengths := labels.extra.get("lengths"):
        return SPREADS[choice("lengths", lengths, SPREADS)]
    if spread := SPREADS.get(str(_setting(labels, "lengths"))):
        return spread
    for pattern, spread in _DATASETS.items():
        if re.search(pattern, str(labels.extra.get("dataset")), re.IGNORECASE):
            return spread
    if labels.extra.get("nominal_output") is None:
        return None

    def short_of_nominal(name: str, mean: float) -> float:
        """Tools draw a length from a range that ends at the nominal one."""
        return WIDEST_UNIFORM * min(1, abs(number(name, labels.extra.get(name) or mean, 1, MAX_TOKENS) / mean - 1))

    # Prompts alone miss their nominal length for other reasons, such as a template or another tokenizer.
    output = short_of_nominal("nominal_output", output_tokens)
    return Spread(min(output, short_of_nominal("nominal_input", input_tokens)), output)


def _guessed_spread(labels: Labels, input_tokens: float, output_tokens: float) -> Spread:
    """Only for a measurement, in which equal lengths have a whole mean."""
    if not output_tokens % 1 or not (labels.source or labels.known().keys() & _SPEEDS):
        return SPREADS["fixed"]
    if not input_tokens % 1 or re.search("sonnet", dataset := str(labels.extra.get("dataset")), re.IGNORECASE):
        return SPREADS["jitter"]
    return SPREADS["uniform"] if "random" in dataset.lower() else _CONVERSATIONS
