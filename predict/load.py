"""The traffic that a prediction is about, and how a point's labels map to it."""

import json
from dataclasses import dataclass

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice, number
from sweepfit.configs.labels import Labels

# The model's domain. A results file may hold more, such as a length of 0.
MAX_USERS = 1_000_000
MAX_TOKENS = 10_000_000
MIN_RATE, MAX_RATE = 1e-6, 1e6  # requests a second
MAX_REQUESTS = 10**10

WORKLOAD = ("input_tokens", "output_tokens", "cache_hit")  # the columns that tell a deployment's sweeps apart
REQUESTS_FOR_EACH_USER = 10
# How far answers differ in length, as a share of the mean. Real conversations differ by about the mean itself.
SPREADS = {"fixed": 0.0, "jitter": 0.1, "uniform": 0.4, "lognormal": 1.0}


@dataclass(frozen=True)
class Load:
    """Users in a closed loop, or `rate` requests a second in an open one, over all replicas."""

    input_tokens: float
    output_tokens: float
    concurrency: int | None = None
    rate: float | None = None
    cache_hit: float = 0.0
    mode: str = "steady"  # or closed: the users start together and send `num_requests`. A rate makes it open.
    num_requests: int | None = None
    spread: float = 0.0  # see SPREADS
    nominal: bool = False  # the lengths are those asked of some tool, and were not measured
    may_repeat_prompts: bool = False  # a prefix cache may have been on, and its hits were not recorded

    def __post_init__(self) -> None:
        if self.rate:
            object.__setattr__(self, "mode", "open")

    @property
    def requests(self) -> int | None:
        """None for a load that never ends."""
        if self.mode == "closed":
            return self.num_requests or REQUESTS_FOR_EACH_USER * (self.concurrency or 1)
        return self.num_requests if self.mode == "open" else None


def load_of(labels: Labels) -> Load:
    """With no `load_mode`, a concurrency is steady. Raises InputError for a load outside the model's domain."""
    input_tokens = _length("input", labels.input_tokens, labels.extra.get("nominal_input"))
    output_tokens = _length("output", labels.output_tokens, labels.extra.get("nominal_output"))
    mode = choice("load_mode", labels.load_mode or "steady", ("steady", "closed", "open", "offline_batch", "burst"))
    users, rate, requests = labels.concurrency, labels.request_rate, labels.num_requests
    if mode in ("offline_batch", "burst"):
        mode, users, rate, requests = "closed", users or requests, None, requests or users
    elif users is not None and rate is not None:
        users, rate = (users, None) if labels.load_mode and mode != "open" else (None, rate)
    if rate is not None:
        number("rate", rate, MIN_RATE, MAX_RATE)
    elif users is None:
        raise InputError("give either concurrency (users) or rate (requests a second).", "concurrency")
    elif mode == "open":
        raise InputError("an open load needs a rate, not a concurrency.", "rate")
    else:
        number("concurrency", users, 1, MAX_USERS)
    if requests is not None:
        number("num_requests", requests, 1, MAX_REQUESTS)
    cache_hit = labels.cache_hit if labels.cache_hit_measured is None else labels.cache_hit_measured
    spread, nominal = _spread(labels, output_tokens), labels.input_tokens is None
    may_repeat = cache_hit is None and str(labels.extra.get("prefix_caching")).lower() != "false"
    return Load(input_tokens, output_tokens, users, rate, cache_hit or 0.0, mode, requests, spread, nominal, may_repeat)


def _length(side: str, measured: float | None, nominal: object) -> float:
    if measured is None and nominal is None:
        raise InputError(f"{side}_tokens is not given. Give it, with --{side}-tokens or in a column.", f"{side}_tokens")
    return number(f"{side}_tokens", nominal if measured is None else measured, 1, MAX_TOKENS)


def _spread(labels: Labels, output_tokens: float) -> float:
    """As stated, or as the means betray it: equal lengths have a whole mean, and a data set has no nominal one."""
    try:
        return SPREADS[labels.extra.get("lengths") or json.loads(labels.workload or "{}")["lengths"]]
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    if (nominal := labels.extra.get("nominal_output")) is not None:
        return min(SPREADS["uniform"], abs(number("nominal_output", nominal, 1, MAX_TOKENS) / output_tokens - 1))
    if output_tokens.is_integer():
        return SPREADS["fixed"]
    return SPREADS["lognormal" if (labels.input_tokens or 0) % 1 else "jitter"]
