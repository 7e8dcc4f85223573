"""What a fit may change, between physical bounds.

A coefficient is `low + (high - low) * sigmoid(z)`, where z is that of its usual value plus a fitted offset.
"""
# ruff: noqa: RUF009 (`_prior` makes a field, not a default)

from dataclasses import dataclass, field, fields
from typing import Any, Generic, NamedTuple

import numpy as np

from sweepfit.predict.model.number import Array, Number

_SATURATED = 30  # an offset past this is at its bound, and would overflow exp


class Prior(NamedTuple):
    low: float
    usual: float  # the value before any fit
    high: float
    spread: float  # the standard deviation of its offsets
    kind: str  # decides which deployments share an offset: see `pooling`


def _prior(low: float, usual: float, high: float, spread: float, kind: str) -> Any:
    return field(metadata={"prior": Prior(low, usual, high, spread, kind)})


@dataclass(slots=True)
class Coefficients(Generic[Number]):
    """Times have their unit in their name. The names are keys of the calibration file."""

    # Kernels and links. A peak is the data sheet's.
    dense_bandwidth: Number = _prior(0.05, 0.9, 1, 0.8, "matrix")  # share of peak, reading dense weights
    dense_flops: Number = _prior(0.02, 0.72, 1, 0.7, "matrix")  # share of peak, multiplying by them
    sharpness: Number = _prior(1, 2.2, 6, 0.6, "matrix")  # of the smoothmax of those two
    layer_us: Number = _prior(0, 35, 1000, 0.3, "matrix")  # kernel latency of a layer
    quantized_layer_us: Number = _prior(0, 18, 500, 0.5, "matrix")  # more, to quantise activations
    activation_passes: Number = _prior(0, 16, 500, 0.3, "matrix")  # times that they cross memory
    expert_bandwidth: Number = _prior(0.03, 0.75, 1, 0.9, "experts")  # share of peak, reading experts
    expert_flops: Number = _prior(0.01, 0.4, 1, 0.8, "experts")  # share of peak, multiplying by them
    routed_layer_us: Number = _prior(0, 28, 1000, 0.6, "experts")  # more latency, for a router
    dispatch_passes: Number = _prior(0, 5, 100, 0.6, "experts")  # copies of a token, to and from experts
    routing: Number = _prior(0.4, 0.82, 1, 0.6, "experts")  # n tokens route like n^this random ones
    kv_bandwidth: Number = _prior(0.03, 0.85, 1, 0.9, "attention")  # share of peak, reading the KV cache
    decode_flops: Number = _prior(0.01, 0.35, 1, 0.7, "attention")  # share of peak, in decode attention
    attention_flops: Number = _prior(0.02, 0.55, 1, 0.7, "attention")  # the same, in prefill attention
    hop_us: Number = _prior(0, 3.5, 300, 0.5, "link")  # latency of one exchange on a fast link
    hop_growth_us: Number = _prior(0, 8, 300, 0.6, "link")  # more, once messages are large
    link_bandwidth: Number = _prior(0.02, 0.7, 1, 0.7, "link")  # share of that link's peak
    pcie_hop_us: Number = _prior(0, 18, 500, 0.6, "link")  # latency of one exchange over PCIe
    pcie_bandwidth: Number = _prior(0.02, 0.25, 1, 0.9, "link")  # share of its peak
    # The engine's and the API server's own work.
    step_ms: Number = _prior(0, 0.4, 50, 0.9, "host")  # added to every step
    sequence_us: Number = _prior(0, 10, 3000, 1.0, "host")  # added for each sequence in it
    host_ms: Number = _prior(0, 1.5, 100, 0.7, "host")  # to prepare a step, while the last one runs
    launch_us: Number = _prior(0, 300, 10_000, 0.6, "launch")  # more for each layer, in a prefill
    request_ms: Number = _prior(0, 5, 2000, 0.9, "host")  # to accept a request
    tokenize_us: Number = _prior(0, 2, 300, 0.7, "host")  # for each prompt token
    api_token_us: Number = _prior(0, 70, 5000, 0.3, "host")  # to stream one output token
    api_wait: Number = _prior(0, 6, 100, 0.9, "host")  # rounds of streaming that a new request waits
    # The scheduler, and settings that results seldom record.
    wait_steps: Number = _prior(0.1, 1.3, 6, 0.5, "scheduler")  # steps that a new request waits
    wait_steps_loaded: Number = _prior(0, 1.5, 12, 0.7, "scheduler")  # more, if all time is prefill
    wave_share: Number = _prior(0, 0.65, 1, 1.2, "scheduler")  # of the users, those that stay in step
    wave_chunks: Number = _prior(0, 2.2, 8, 1.0, "scheduler")  # prefill chunks ahead, in such a wave
    wave_decay: Number = _prior(0, 0.7, 2, 0.7, "scheduler")  # exponent: how soon a wave scatters
    chunk_scale: Number = _prior(0.1, 1, 8, 0.6, "scheduler")  # true token budget over the default
    preemption: Number = _prior(0, 0.5, 20, 0.8, "scheduler")  # share of prefill redone in a full cache
    kv_pool: Number = _prior(0.05, 0.97, 1.5, 0.5, "unrecorded")  # true KV pool over the computed one
    unstated_kv_saving: Number = _prior(0, 0.15, 0.5, 2.5, "unrecorded")  # share; 0.5 is FP8
    cold_start_ms: Number = _prior(0, 15, 60_000, 2.0, "unrecorded")  # before a run's first token
    nominal_shortfall: Number = _prior(0, 0.04, 0.2, 1.5, "unrecorded")  # share, of the lengths asked
    # Forms that are the same everywhere.
    expert_sharpness: Number = _prior(1, 1.8, 6, 0.7, "form")  # as `sharpness`, for experts
    expert_imbalance: Number = _prior(0, 0.15, 2, 0.7, "form")  # the busiest rank's excess, as a share
    shared_prefix_saving: Number = _prior(0, 0.15, 1, 1.0, "form")  # share of its repeated reads saved
    pipelining: Number = _prior(0, 0.6, 1, 0.5, "form")  # exponent: n stages prefill n^this faster
    queueing: Number = _prior(0, 1, 4, 0.5, "form")  # multiple of the M/D/1 wait for prefill
    eagerness: Number = _prior(0, 0.7, 1, 0.7, "form")  # exponent: 1 admits by the prompt alone
    preempted_share: Number = _prior(0, 0.6, 1, 0.7, "form")  # of a late wait, what TPOT shows
    head_start: Number = _prior(0, 0.8, 1.5, 0.7, "form")  # batches admitted before a backlog starts
    longest: Number = _prior(0, 3, 10, 0.5, "form")  # the longest answer's excess, in spreads
    thinning: Number = _prior(0, 0.2, 0.5, 0.7, "form")  # share of decode saved as a wave drains
    short_answers: Number = _prior(0, 1.5, 5, 0.7, "form")  # extra weight of their prefill stalls


PRIORS: dict[str, Prior] = {one.name: one.metadata["prior"] for one in fields(Coefficients)}
NAMES = tuple(PRIORS)
_LOW, _USUAL, _HIGH = np.array([(prior.low, prior.usual, prior.high) for prior in PRIORS.values()], float).T
_ODDS_AGAINST = (_HIGH - _USUAL) / (_USUAL - _LOW)  # exp(-z) at the usual value


def values_at(offsets: Array) -> Array:
    """The coefficients' values, in the order of NAMES along the last axis, as the offsets are."""
    values: Array = _LOW + (_HIGH - _LOW) / (1 + _ODDS_AGAINST * np.exp(-np.clip(offsets, -_SATURATED, _SATURATED)))
    return values
