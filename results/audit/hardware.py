"""The rules that need to know the model and the GPU."""

import math
import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace

from sweepfit.common.errors import InputError
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import BITS
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.memory.budget import stated_pool_bytes, stored_layout
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.predict.model.roofline import max_output_tok_s
from sweepfit.results.audit.flags import flag
from sweepfit.results.audit.point_rules import drain_share, request_rate, think_s
from sweepfit.results.point import Flag, Point
from sweepfit.results.sweeps import e2e_ms, is_conversation, is_open

# Data sheets round, and cards boost their clocks.
MARGIN = 1.05
BUSIEST = 20
MEAN_OVER_MEDIAN = 1.25
# The lengths that favour a point most, where it states none.
KINDEST_INPUT_TOKENS, KINDEST_OUTPUT_TOKENS = 1, 100
# Some tables give only a nominal length, and draw the real ones from as low as this share of it.
MIN_SHARE_OF_NOMINAL = 0.8


def beyond_hardware(point: Point) -> Iterator[Flag]:
    if not (point.model and point.gpu):
        return
    point = copy(point)
    point.input_tokens = point.input_tokens_measured or point.input_tokens or _from_nominal(point, "nominal_input")
    point.output_tokens = point.output_tokens or _from_nominal(point, "nominal_output")
    point.cache_hit = max(point.cache_hit or 0, point.cache_hit_measured or 0)
    if not (tokens := _tokens_per_s(point)):
        return
    if is_conversation(point) and point.cache_hit_measured is None:  # at best, only the new tokens were read
        point.cache_hit = max(0, 1 - (point.turn_tokens or 0) / (point.input_tokens or math.inf))
    point.input_tokens = point.input_tokens or KINDEST_INPUT_TOKENS
    point.output_tokens = point.output_tokens or KINDEST_OUTPUT_TOKENS
    limit = max_output_tok_s(point)
    if limit is None:
        yield from _too_large(point)
    elif tokens > MARGIN * limit:
        guess = "" if point.tp or point.gpu_count else ", if it ran on one GPU"
        evidence = f"{tokens:,.0f} tokens/s is over the {limit:,.0f} that the {point.gpu}'s data sheet allows{guess}"
        yield flag("beyond_hardware", evidence)


def windows_beyond_hardware(alike: Sequence[Point]) -> list[list[Flag]]:
    """For each production window of one deployment. Of thousands, only the busiest are tried, unless one fails."""
    busiest = sorted(alike, key=lambda one: one.output_tok_s or 0)[-BUSIEST:]
    busiest += sorted(alike, key=_prompt_tok_s)[-BUSIEST:]
    pool = list(_pool_too_large(min(busiest, key=lambda one: one.kv_cache_tokens or 0)))
    too_fast = not pool and any(any(beyond_hardware(one)) for one in busiest)
    return [list(beyond_hardware(one)) if too_fast else pool for one in alike]


def _prompt_tok_s(window: Point) -> float:
    return (window.request_rate or 0) * (window.input_tokens or 0) * (1 - (window.cache_hit_measured or 0))


def _pool_too_large(window: Point) -> Iterator[Flag]:
    """Metrics do not state tp, but the KV cache gives it away. Left unsaid, it would halve the GPUs of every answer."""
    try:
        deployment = deployment_of(window)
    except InputError:
        return
    if window.engine == "vllm" and BITS[deployment.model.weight_dtype] >= 16:  # quantised ones may bring an FP8 cache
        deployment = replace(deployment, kv_dtype=deployment.kv_dtype or "auto")
    layout = stored_layout(deployment)
    if window.kv_cache_tokens and not (layout.state or layout.window_per_token or stated_pool_bytes(deployment)):
        cards = f"{deployment.tp * deployment.pp} x {deployment.gpu.name}"
        evidence = f"its KV cache of {window.kv_cache_tokens:,} tokens cannot fit beside the weights in {cards}"
        yield flag("beyond_hardware", evidence)


def random_tokens(point: Point) -> Iterator[Flag]:
    if point.prompt_source not in ("random_ids", "random_text", "trace"):
        return
    if point.spec_decode:
        yield flag("random_tokens", "speculative decoding was measured on random prompts")
        return
    try:
        experts = load_model(point.model, offline=True).experts if point.model else 0
    except InputError:
        return
    if experts > 1:
        yield flag("random_tokens", "a mixture of experts was measured on random prompts")


def _too_large(point: Point) -> Iterator[Flag]:
    """Only where the point states its GPUs and its precision, and keeps no weights in the host's memory."""
    offloads = point.engine in ("llama.cpp", "llamacpp") or "offload" in (point.engine_flags or "")
    if offloads or not point.weight_dtype or not (point.tp or point.gpu_count):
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


def _from_nominal(point: Point, column: str) -> float | None:
    nominal = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(point.extra.get(column)))
    return MIN_SHARE_OF_NOMINAL * int(nominal[1]) if nominal else None


def _tokens_per_s(point: Point) -> float | None:
    """As measured, or else the least that the latency implies by Little's law."""
    if point.output_tok_s or not (length := point.output_tokens):
        return point.output_tok_s
    rate, latency = request_rate(point), e2e_ms(point)
    if not rate and not latency:
        medians = replace(
            point, ttft_mean_ms=point.ttft_p50_ms, tpot_mean_ms=point.tpot_p50_ms, e2e_mean_ms=point.e2e_p50_ms
        )
        # A median can be far below the mean, when a few requests wait for long.
        latency = MEAN_OVER_MEDIAN * (e2e_ms(medians) or 0)
    if not rate and latency and point.concurrency and not is_open(point):
        rate = point.concurrency * (1 - drain_share(point)) / (latency / 1000 + think_s(point))
    return rate * length if rate else None
