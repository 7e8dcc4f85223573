"""What a prediction is about: a deployment and a load, and how a row of results maps to them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice, number, share, shown, whole
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.engine import Engine
from sweepfit.configs.models.lookup import ModelSpec, load_model, with_precision
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.vllm import KV_BYTES, check_parallel

Row = Mapping[str, Any]

MAX_GPUS = 4096
MAX_USERS = 1_000_000
MAX_TOKENS = 10_000_000
REQUESTS_FOR_EACH_USER = 10
OWN_SOURCE = "sweepfit"
# How far answers differ in length, as a share of the mean. Real conversations differ by about the mean itself.
SPREADS = {"fixed": 0.0, "jitter": 0.1, "uniform": 0.4, "lognormal": 1.0}


class Speculation(NamedTuple):
    """`acceptance` is the chance that a drafted token is kept. `draft_cost` is one draft pass over a full step."""

    tokens: int = 3
    acceptance: float = 0.7
    draft_cost: float = 0.08

    @property
    def accepted_tokens(self) -> float:
        return sum(self.acceptance**kept for kept in range(self.tokens + 1))

    def __str__(self) -> str:
        return f"tokens={self.tokens},acceptance={self.acceptance:g},draft_cost={self.draft_cost:g}"


@dataclass(frozen=True)
class Deployment:
    """`dp` replicas share the load, each on `tp * pp` GPUs. What is None takes vLLM's default."""

    model: ModelSpec
    gpu: Accelerator
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    kv_dtype: str | None = "auto"  # None where a measurement did not record it
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    speculation: Speculation | None = None
    draft: Draft | None = None  # the model that proposes tokens, where it is known
    gpu_memory_utilization: float | None = None
    engine: Engine = Engine()  # noqa: RUF009 (it is frozen)
    source: str | None = None  # who measured: stands for the host, the client and the settings that went unrecorded

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "ep", "dp"):
            _check(self, name, whole(name, getattr(self, name), 1, MAX_GPUS))
        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"):
            if getattr(self, name) is not None:
                _check(self, name, whole(name, getattr(self, name), 1, 10**12))
        if self.kv_dtype is not None:
            _check(self, "kv_dtype", choice("kv_dtype", self.kv_dtype, KV_BYTES))
        check_parallel(self.model, self.tp, self.pp)
        if self.ep > self.tp * self.dp:
            raise InputError(f"ep takes 1 to tp x dp ({self.tp * self.dp}), not {self.ep}.", "ep")
        if self.speculation:
            tokens, acceptance, cost = self.speculation
            checked = whole("tokens", tokens, 1, 64), share("acceptance", acceptance), share("draft_cost", cost)
            _check(self, "speculation", Speculation(*checked))

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def spans_machines(self) -> bool:
        """Not believed of others' results: those that state so many ranks run at the speed of one machine's link."""
        return max(self.tp, self.ep) > self.gpu.node_gpus and not self.foreign

    def changed(self, fields: Mapping[str, Any]) -> "Deployment":
        return replace(self, **fields)

    @property
    def foreign(self) -> bool:
        """Measured by someone else, so that no version does not mean a current one."""
        return self.source not in (None, OWN_SOURCE)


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

    def __post_init__(self) -> None:
        for name in ("input_tokens", "output_tokens"):
            _check(self, name, number(name, getattr(self, name), 1, MAX_TOKENS))
        _check(self, "cache_hit", share("cache_hit", self.cache_hit))
        _check(self, "spread", share("spread", self.spread))
        mode = choice("load_mode", self.mode, ("steady", "closed", "open"))
        if (self.concurrency is None) == (self.rate is None):
            raise InputError("give either concurrency (users) or rate (requests a second).", "concurrency")
        if self.rate is not None:
            _check(self, "rate", number("rate", self.rate, 1e-6, 1e6))
        elif mode == "open":
            raise InputError("an open load needs a rate, not a concurrency.", "rate")
        else:
            _check(self, "concurrency", whole("concurrency", self.concurrency, 1, MAX_USERS))
        _check(self, "mode", "open" if self.rate else mode)
        if self.num_requests is not None:
            _check(self, "num_requests", whole("num_requests", self.num_requests, 1, 10**10))

    @property
    def requests(self) -> int | None:
        """None for a load that never ends."""
        if self.mode == "closed":
            return self.num_requests or REQUESTS_FOR_EACH_USER * (self.concurrency or 1)
        return self.num_requests if self.mode == "open" else None


def _check(frozen: object, name: str, checked: object) -> None:
    object.__setattr__(frozen, name, checked)


def speculation_of(text: object) -> Speculation | None:
    """From "tokens=3,acceptance=0.7,draft_cost=0.08". What is left out, or a bare name such as mtp, is typical."""
    if isinstance(text, Speculation):
        return text
    if text is None or str(text).strip().lower() in ("", "none", "no", "false", "off", "0"):
        return None
    pairs = re.findall(r'(\w+)"? *[=:] *([^,;} ]*)', str(text)[:500])
    # vLLM's own --speculative-config reads too.
    names = {"num_speculative_tokens": "tokens", "k": "tokens"}
    given: dict[str, Any] = {
        names.get(key, key): value for key, value in pairs if key not in ("method", "model", "mtp")
    }
    if not given and not re.match(r"\s*[a-z{]", str(text), re.IGNORECASE):
        given = {str(text): None}  # a bare number could be any of the three
    for key in given.keys() - set(Speculation._fields):
        raise InputError(f"spec_decode takes {', '.join(Speculation._fields)}, not {shown(key)}.", "spec_decode")
    return Speculation(**given)


_model = lru_cache(maxsize=512)(load_model)
_accelerator = lru_cache(maxsize=512)(load_accelerator)


def deployment_of(point: Row, offline: bool = True) -> Deployment:
    """`model` and `gpu` may be names or loaded descriptions. GPUs beyond `tp * pp` are taken as replicas."""
    for name in ("model", "gpu"):
        if not point.get(name):
            raise InputError(f"{name} is not given. Name it, with --{name} or in a column.", name)
    model, gpu = point["model"], point["gpu"]
    if not isinstance(model, ModelSpec):
        model = (_model if isinstance(model, str) else load_model)(model, offline=offline)
    if not isinstance(gpu, Accelerator):
        gpu = (_accelerator if isinstance(gpu, str) else load_accelerator)(gpu)
    sizes = {
        name: whole(name, point[name], name != "ep", MAX_GPUS)
        for name in ("gpu_count", "tp", "pp", "ep", "dp")
        if point.get(name) is not None
    }
    count, pp = sizes.get("gpu_count", 1), sizes.get("pp", 1)
    tp = sizes.get("tp") or max(1, count // (pp * sizes.get("dp", 1)))
    *engine, source = (
        str(point[n]) if point.get(n) else None for n in ("engine", "engine_version", "engine_flags", "source")
    )
    return Deployment(
        with_precision(model, point.get("weight_dtype")),
        gpu,
        tp=tp,
        pp=pp,
        ep=sizes.get("ep") or 1,
        dp=sizes.get("dp") or max(1, count // (tp * pp)),
        kv_dtype=point.get("kv_dtype") or None,
        max_num_seqs=point.get("max_num_seqs"),
        max_num_batched_tokens=point.get("max_num_batched_tokens"),
        kv_cache_tokens=point.get("kv_cache_tokens") or None,
        speculation=speculation_of(point.get("spec_decode")),
        engine=Engine(*engine),
        source=source,
    )


def load_of(point: Row) -> Load:
    """Lengths fall back on the nominal ones. With no `load_mode`, a concurrency is steady."""
    lengths = [_first(point, f"{side}_tokens", f"nominal_{side}") for side in ("input", "output")]
    for side, length in zip(("input", "output"), lengths, strict=True):
        if length is None:
            raise InputError(
                f"{side}_tokens is not given. Give it, with --{side}-tokens or in a column.", side + "_tokens"
            )
    mode = str(point.get("load_mode") or "").strip().lower()
    users, rate, requests = point.get("concurrency"), _first(point, "request_rate", "rate"), point.get("num_requests")
    if mode in ("offline_batch", "burst"):
        mode, users, rate, requests = "closed", users or requests, None, requests or users
    elif users is not None and rate is not None:
        users, rate = (users, None) if mode in ("closed", "steady") else (None, rate)
    output = number("output_tokens", lengths[1], 1, MAX_TOKENS)
    hit = _first(point, "cache_hit_measured", "cache_hit") or 0.0
    nominal = point.get("input_tokens") is None
    return Load(lengths[0], output, users, rate, hit, mode or "steady", requests, _spread(point, output), nominal)


def _first(point: Row, *names: str) -> Any:
    return next((point[name] for name in names if point.get(name) is not None), None)


def _spread(point: Row, output_tokens: float) -> float:
    """As stated, or as the means betray it: equal lengths have a whole mean, and a data set has no nominal one."""
    try:
        return SPREADS[point.get("lengths") or json.loads(point["workload"])["lengths"]]
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    if point.get("nominal_output") is not None:
        return min(0.4, abs(number("nominal_output", point["nominal_output"], 1, MAX_TOKENS) / output_tokens - 1))
    if output_tokens.is_integer():
        return SPREADS["fixed"]
    prompt = number("input_tokens", point.get("input_tokens") or 1, 1, MAX_TOKENS)
    return SPREADS["jitter" if prompt.is_integer() else "lognormal"]
