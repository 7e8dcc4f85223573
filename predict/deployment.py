"""The model, GPUs and settings that a prediction is about, and how a point's labels map to them."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice, number, share, shown, whole
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.engine import Engine, engine_of
from sweepfit.configs.labels import LAYOUT, Labels
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import ModelSpec, with_precision
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.vllm import KV_BYTES, check_parallel

MAX_GPUS = 4096
MAX_SETTING = 10**12
USUAL_NETWORK_GB_S = 50  # one card of 400 Gb/s for each GPU
OWN_SOURCE = "sweepfit"
MODEL_VERSION = 2
STAND_IN = "stand-in"  # the family of a made-up device: see calibration/stand_in.py
# The columns that tell deployments apart.
HARDWARE = ("model", "gpu", "weight_dtype", "gpu_count", "tp", "pp", "ep", "dp", *LAYOUT)
IDENTITY = (*HARDWARE, "kv_dtype", "spec_decode", "engine", "engine_version", "run_label", "engine_flags", "source")
# Those that may differ between the points of one deployment.
SETTINGS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
_SPEEDS = ("output_tok_s", "ttft_mean_ms", "tpot_mean_ms")  # labels that have one are a measured point


class Speculation(NamedTuple):
    """`acceptance` is the chance that a drafted token is kept. `draft_cost` is one draft pass over a full step."""

    tokens: int = 3
    acceptance: float = 0.7
    draft_cost: float = 0.08
    acceptance_stated: bool = False

    @property
    def accepted_tokens(self) -> float:
        """A step yields one token, and the nth drafted one if it and all before it are kept: 1 + a + a^2 + ..."""
        return sum(self.acceptance**kept for kept in range(self.tokens + 1))

    def __str__(self) -> str:
        return f"tokens={self.tokens},acceptance={self.acceptance:g},draft_cost={self.draft_cost:.3g}"


_FIGURES = ("tokens", "acceptance", "draft_cost")


@dataclass(frozen=True)
class Deployment:
    """`dp` replicas share the load, each on `tp * pp` GPUs. What is None takes vLLM's default.

    With `prefill_gpus`, those replicas only decode, and a pool of that many more GPUs reads the prompts.
    """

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
    measured: bool = False  # someone has run it, so it fits, whatever the defaults would leave
    model_version: int = MODEL_VERSION  # an older calibration is answered with the assumptions that it was fitted on
    prefill_gpus: int = 0
    prefill_tp: int | None = None
    prefill_ep: int | None = None
    network_gb_s: float | None = None

    def __post_init__(self) -> None:
        if self.kv_dtype is not None:
            object.__setattr__(self, "kv_dtype", choice("kv_dtype", self.kv_dtype, KV_BYTES))
        check_parallel(self.model, self.tp, self.pp)
        if self.ep > self.tp * self.dp:
            hint = "Raise dp, for data-parallel attention, or tp."
            raise InputError(f"ep takes 1 to tp x dp ({self.tp * self.dp}), not {self.ep}. {hint}", "ep")
        if pool := self.prefill_pool:
            if self.pp > 1:
                raise InputError("pp must be 1 with prefill_gpus: vLLM moves no cache into a pipeline.", "pp")
            # One deployment has one description, whether or not the defaults were spelled out.
            object.__setattr__(self, "prefill_tp", pool.tp)
            object.__setattr__(self, "prefill_ep", pool.ep)

    @cached_property
    def prefill_pool(self) -> "Deployment | None":
        """As a deployment of its own. It is laid out as the decode pool is, as far as its size allows."""
        if not (gpus := self.prefill_gpus):
            return None
        tp = self.prefill_tp or math.gcd(self.tp, gpus)
        ep = self.prefill_ep or math.gcd(self.ep, gpus)
        for name, ranks in (("prefill_tp", tp), ("prefill_ep", ep)):
            if gpus % ranks:
                raise InputError(f"{name} must divide prefill_gpus ({gpus}), which {ranks} does not.", name)
        alone = replace(self, prefill_gpus=0, prefill_tp=None, prefill_ep=None, network_gb_s=self.network_speed_gb_s)
        return replace(alone, tp=tp, ep=ep, dp=gpus // tp, kv_cache_tokens=None, max_num_seqs=None)

    @property
    def decode_gpus(self) -> int:
        return self.tp * self.dp if self.prefill_gpus else 0

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp + self.prefill_gpus

    @property
    def stands_in(self) -> bool:
        return self.gpu.family == STAND_IN

    @property
    def spans_machines(self) -> bool:
        """Not believed of others' results: those that state so many ranks run at the speed of one machine's link."""
        believed = not self.foreign or bool(self.prefill_gpus or self.network_gb_s)
        return max(self.tp, self.ep) > self.gpu.node_gpus and believed

    @property
    def machine_gpus(self) -> int:
        """Those that talk with no network. Cards that are bridged in twos or fours share a machine of eight."""
        return MAX_GPUS if self.stands_in else max(self.gpu.node_gpus, 8) if self.gpu.node_gpus > 1 else 1

    @property
    def network_speed_gb_s(self) -> float:
        """A network card is no faster than the slot that it sits in."""
        return self.network_gb_s or min(filter(None, (USUAL_NETWORK_GB_S, self.gpu.pcie_gb_s, self.gpu.link_gb_s)))

    @property
    def foreign(self) -> bool:
        """Measured by someone else, so that no version does not mean a current one."""
        return self.source not in (None, OWN_SOURCE)


def speculation_of(text: object) -> Speculation | None:
    """From "tokens=3,acceptance=0.7,draft_cost=0.08". What is left out, or a bare name such as mtp, is typical."""
    text = str(text).strip()
    if text.lower() in ("", "none", "no", "false", "off", "0"):
        return None
    pairs = re.findall(r'(\w+)"? *[=:] *([^,;} ]*)', text[:500])
    # vLLM's own --speculative-config reads too.
    aliases = {"num_speculative_tokens": "tokens", "k": "tokens"}
    given = {aliases.get(key, key): value for key, value in pairs if key not in ("method", "model", "mtp")}
    if not given and not re.match(r"[a-z{]", text, re.IGNORECASE):
        given = {text: None}  # a bare number could be any of the three
    for key in given.keys() - set(_FIGURES):
        raise InputError(f"spec_decode takes {', '.join(_FIGURES)}, not {shown(key)}.", "spec_decode")
    tokens, acceptance, cost, _ = (Speculation()._asdict() | given).values()
    figures = whole("tokens", tokens, 1, 64), share("acceptance", acceptance), share("draft_cost", cost)
    return Speculation(*figures, acceptance_stated="acceptance" in given)


_named_model = lru_cache(maxsize=512)(load_model)
_named_accelerator = lru_cache(maxsize=512)(load_accelerator)


def deployment_of(labels: Labels, offline: bool = True) -> Deployment:
    """GPUs beyond `tp * pp` are taken as replicas. From Python, `model` and `gpu` may be any description."""
    if not (labels.model and labels.gpu):
        name = "gpu" if labels.model else "model"
        raise InputError(f"{name} is not given. Name it, with --{name} or in a column.", name)
    model = (_named_model if isinstance(labels.model, str) else load_model)(labels.model, offline=offline)
    gpu = (_named_accelerator if isinstance(labels.gpu, str) else load_accelerator)(labels.gpu)
    # A results file may hold more than the model can take. It writes 0 for no expert parallelism, or no known pool.
    for name in ("gpu_count", "tp", "pp", "ep", "dp", *LAYOUT[:-1], *SETTINGS):
        if (value := getattr(labels, name)) is not None:
            low, high = (
                int(name not in ("ep", "kv_cache_tokens", *LAYOUT)),
                MAX_SETTING if name in SETTINGS else MAX_GPUS,
            )
            number(name, value, low, high)
    gpu_count, pp = _decode_gpus(labels) or labels.gpu_count or 1, labels.pp or 1
    # Experts over all the GPUs of a pool, with no tp, mean data-parallel attention.
    spread = labels.prefill_gpus and (labels.ep or 1) > 1 and not labels.dp
    tp = labels.tp or (1 if spread else max(1, gpu_count // (pp * (labels.dp or 1))))
    deployment = Deployment(
        with_precision(model, labels.weight_dtype),
        gpu,
        tp=tp,
        pp=pp,
        ep=labels.ep or 1,
        dp=labels.dp or max(1, gpu_count // (tp * pp)),
        kv_dtype=labels.kv_dtype or None,
        max_num_seqs=labels.max_num_seqs,
        max_num_batched_tokens=labels.max_num_batched_tokens,
        kv_cache_tokens=labels.kv_cache_tokens or None,
        speculation=speculation_of(labels.spec_decode),
        engine=engine_of(labels),
        source=labels.source or None,
        measured=bool(labels.source) or any(getattr(labels, name, None) for name in _SPEEDS),
        prefill_gpus=labels.prefill_gpus or 0,
        prefill_tp=labels.prefill_tp or None,
        prefill_ep=labels.prefill_ep or None,
        network_gb_s=number("network_gb_s", labels.network_gb_s, 0.01, 1e4) if labels.network_gb_s else None,
    )
    if deployment.decode_gpus not in (0, gpu_count):
        raise InputError(f"decode_gpus must be tp x dp ({tp} x {deployment.dp}), not {gpu_count}.", "decode_gpus")
    return deployment


def _decode_gpus(labels: Labels) -> int:
    """0 without separate pools."""
    if not labels.prefill_gpus:
        for name in (name for name in LAYOUT[1:-1] if getattr(labels, name)):
            raise InputError(f"{name} is for separate pools. Give prefill_gpus too.", "prefill_gpus")
        return 0
    rest = labels.gpu_count - labels.prefill_gpus if labels.gpu_count else (labels.tp or 1) * (labels.dp or 0)
    if (gpus := labels.decode_gpus or rest) < 1:
        raise InputError("prefill_gpus needs a pool that decodes. Give decode_gpus too.", "decode_gpus")
    return gpus
