"""The rules that need to know the model and the GPU."""

import re
from collections.abc import Iterator

from sweepfit.common.errors import InputError
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.predict.model.roofline import max_output_tok_s
from sweepfit.results.audit.flags import Flag, flag
from sweepfit.results.audit.point_rules import drain_share, request_rate
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import e2e_ms, is_open

# Data sheets round, and cards boost their clocks.
MARGIN = 1.05
MEAN_OVER_MEDIAN = 1.25
# The lengths that favour a point most, where it states none.
KINDEST = {"input_tokens": 1, "output_tokens": 100}


def beyond_hardware(point: Point) -> Iterator[Flag]:
    point = point | {f"{kind}_tokens": _length(point, kind) for kind in ("input", "output")}
    if not (point.get("model") and point.get("gpu") and (tokens := _tokens_per_s(point))):
        return
    hits = max(point.get("cache_hit") or 0, point.get("cache_hit_measured") or 0)
    lengths = {name: point.get(name) or kindest for name, kindest in KINDEST.items()}
    if counted := point.get("input_tokens_measured"):
        lengths["input_tokens"] = counted
    limit = max_output_tok_s(point | lengths | {"cache_hit": hits})
    if limit is None:
        yield from _too_large(point)
    elif tokens > MARGIN * limit:
        guess = "" if point.get("tp") or point.get("gpu_count") else ", if it ran on one GPU"
        evidence = f"{tokens:,.0f} tokens/s is over the {limit:,.0f} that the {point['gpu']}'s data sheet allows{guess}"
        yield flag("beyond_hardware", evidence)


def random_tokens(point: Point) -> Iterator[Flag]:
    if point.get("prompt_source") not in ("random_ids", "random_text", "trace"):
        return
    if point.get("spec_decode"):
        yield flag("random_tokens", "speculative decoding was measured on random prompts")
        return
    try:
        experts = load_model(point["model"], offline=True).experts if point.get("model") else 0
    except InputError:
        return
    if experts > 1:
        yield flag("random_tokens", "a mixture of experts was measured on random prompts")


def _too_large(point: Point) -> Iterator[Flag]:
    """Only where the point states its GPUs and its precision, and keeps no weights in the host's memory."""
    offloads = point.get("engine") == "llama.cpp" or "offload" in (point.get("engine_flags") or "")
    if offloads or not point.get("weight_dtype") or not (point.get("tp") or point.get("gpu_count")):
        return
    try:
        deployment = deployment_of(point)
    except InputError:
        return
    weights_gib, memory_gib = weight_bytes(deployment.model).total / 2**30, deployment.gpus * deployment.gpu.memory_gib
    if weights_gib > MARGIN * memory_gib:
        yield flag(
            "beyond_hardware", f"{weights_gib:,.0f} GiB of weights cannot fit in {memory_gib:,.0f} GiB of GPU memory"
        )


def _length(point: Point, kind: str) -> float | None:
    """Some tables give only a nominal length, and draw the real ones from as low as 0.8 of it."""
    nominal = str(point.get(f"nominal_{kind}"))
    return point.get(f"{kind}_tokens") or (0.8 * int(nominal) if re.fullmatch("[0-9]{1,9}", nominal) else None)


def _tokens_per_s(point: Point) -> float | None:
    """As measured, or else the least that the latency implies by Little's law."""
    if point.get("output_tok_s") or not (length := point.get("output_tokens")):
        return point.get("output_tok_s")
    medians = {f"{name}_mean_ms": point.get(f"{name}_p50_ms") for name in ("ttft", "tpot", "e2e")}
    # A median can be far below the mean, when a few requests wait for long.
    rate, latency = request_rate(point), e2e_ms(point) or MEAN_OVER_MEDIAN * (e2e_ms(point | medians) or 0)
    if not rate and latency and point.get("concurrency") and not is_open(point):
        rate = point["concurrency"] * (1 - drain_share(point)) * 1000 / latency
    return float(rate * length) if rate else None
