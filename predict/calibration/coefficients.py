"""What a fit may change, between physical bounds."""
# ruff: noqa: RUF009 (`prior` makes a field, not a default)

from dataclasses import dataclass, fields

import numpy as np

from sweepfit.predict.calibration.prior import Prior, prior
from sweepfit.predict.calibration.scheduling import Scheduling
from sweepfit.predict.model.number import Array, Number

_SATURATED = 30  # an offset past this is at its bound, and would overflow exp


@dataclass(slots=True)
class Coefficients(Scheduling[Number]):
    """Times have their unit in their name. The names are keys of the calibration file."""

    # Kernels and links. A peak is the data sheet's.
    dense_bandwidth: Number = prior(0.05, 0.9, 1, 0.8, "matrix")  # share of peak, reading dense weights
    dense_flops: Number = prior(0.02, 0.72, 1, 0.7, "matrix")  # share of peak, multiplying by them
    sharpness: Number = prior(1, 2.2, 6, 0.6, "matrix")  # of the smoothmax of those two
    layer_us: Number = prior(0, 35, 1000, 0.3, "matrix")  # kernel latency of a layer
    quantized_layer_us: Number = prior(0, 18, 500, 0.5, "matrix")  # more, to quantise activations
    native_gain: Number = prior(0, 0.7, 1, 0.8, "matrix", 1)  # exponent: units n times as fast give n^this
    unpacking: Number = prior(0, 0.15, 3, 0.8, "matrix", 0)  # more time to multiply, with no units for the format
    logit_passes: Number = prior(0, 10, 500, 0.6, "matrix", 0)  # times that a sequence's logits cross memory
    activation_passes: Number = prior(0, 16, 500, 0.3, "matrix")  # times that they cross memory
    expert_bandwidth: Number = prior(0.03, 0.75, 1, 0.9, "experts")  # share of peak, reading experts
    expert_flops: Number = prior(0.01, 0.4, 1, 0.8, "experts")  # share of peak, multiplying by them
    routed_layer_us: Number = prior(0, 28, 1000, 0.6, "experts")  # more latency, for a router
    dispatch_passes: Number = prior(0, 5, 100, 0.6, "experts")  # copies of a token, to and from experts
    routing: Number = prior(0.4, 0.82, 1, 0.6, "experts")  # n tokens route like n^this random ones
    random_routing: Number = prior(0, 0.1, 0.6, 1.2, "experts", 0)  # share off that, as nonsense routes alike
    kv_bandwidth: Number = prior(0.03, 0.85, 1, 0.9, "attention")  # share of peak, reading the KV cache
    decode_flops: Number = prior(0.01, 0.35, 1, 0.7, "attention")  # share of peak, in decode attention
    attention_flops: Number = prior(0.02, 0.55, 1, 0.7, "attention")  # the same, in prefill attention
    state_layer_us: Number = prior(0, 10, 1000, 0.8, "attention", 0)  # more latency, for a linear-attention layer
    state_passes: Number = prior(0, 0.5, 20, 0.9, "attention", 0)  # over its state, beyond one read and one write
    state_token_passes: Number = prior(0, 40, 2000, 0.9, "attention", 0)  # as `activation_passes`, for such a layer
    all_to_all_us: Number = prior(0, 20, 2000, 0.9, "link", 0)  # to send a layer's tokens to experts on other ranks
    hop_us: Number = prior(0, 3.5, 300, 0.5, "link")  # latency of one exchange on a fast link
    hop_growth_us: Number = prior(0, 8, 300, 0.6, "link")  # more, once messages are large
    link_bandwidth: Number = prior(0.02, 0.7, 1, 0.7, "link")  # share of that link's peak
    pcie_hop_us: Number = prior(0, 18, 500, 0.6, "link")  # latency of one exchange over PCIe
    pcie_bandwidth: Number = prior(0.02, 0.25, 1, 0.9, "link")  # share of its peak
    # The engine's and the API server's own work.
    step_ms: Number = prior(0, 0.4, 50, 0.9, "host")  # added to every step
    sequence_us: Number = prior(0, 10, 3000, 1.0, "host")  # added for each sequence in it
    host_ms: Number = prior(0, 1.5, 100, 0.7, "host")  # to prepare a step, while the last one runs
    sync_step_ms: Number = prior(0, 1, 50, 0.9, "host", 0)  # added to a step by an engine that does not overlap them
    sync_sequence_us: Number = prior(0, 15, 3000, 1.0, "host", 0)  # and for each sequence in it
    launch_us: Number = prior(0, 300, 10_000, 0.6, "launch")  # more for each layer, in a prefill
    draft_scale: Number = prior(0, 1, 10, 0.6, "launch")  # a draft's true cost over the computed one
    request_ms: Number = prior(0, 5, 2000, 0.9, "host")  # to accept a request
    tokenize_us: Number = prior(0, 2, 300, 0.7, "host")  # for each prompt token
    api_token_us: Number = prior(0, 70, 5000, 0.3, "host")  # to stream one output token
    api_wait: Number = prior(0, 6, 100, 0.9, "host")  # rounds of streaming that a new request waits
    # Settings that results seldom record.
    slowdown: Number = prior(0.5, 1, 10, 0.45, "unrecorded")  # of every step: clocks, a power cap, a busy host
    data_set_tail: Number = prior(0, 0.5, 1.5, 1.2, "unrecorded", 1)  # tools cut the longest answers off a data set
    kv_pool: Number = prior(0.05, 0.97, 1.5, 0.5, "unrecorded")  # true KV pool over the computed one
    unstated_kv_saving: Number = prior(0, 0.15, 0.5, 2.5, "unrecorded")  # share; 0.5 is FP8
    unstated_cache_hit: Number = prior(0, 0.02, 0.98, 2.5, "unrecorded", 0)  # share of prompt tokens, from repeats
    shared_prefix_hit: Number = prior(0, 0.5, 1, 1.2, "unrecorded", 0)  # the same, for prompts made to share a prefix
    unstated_acceptance: Number = prior(0, 0.9, 1.5, 1.8, "unrecorded", 1)  # true gain of a draft over the typical
    cold_start_ms: Number = prior(0, 15, 60_000, 2.0, "unrecorded")  # before a run's first token
    nominal_shortfall: Number = prior(0, 0.04, 0.2, 1.5, "unrecorded")  # share, of the lengths asked
    # Forms that are the same everywhere.
    expert_sharpness: Number = prior(1, 1.8, 6, 0.7, "form")  # as `sharpness`, for experts
    expert_imbalance: Number = prior(0, 0.15, 2, 0.7, "form")  # the busiest rank's excess, as a share
    shared_prefix_saving: Number = prior(0, 0.15, 1, 1.0, "form")  # share of its repeated reads saved
    pipelining: Number = prior(0, 0.6, 1, 0.5, "form")  # exponent: n stages prefill n^this faster


PRIORS: dict[str, Prior] = {one.name: one.metadata["prior"] for one in fields(Coefficients)}
NAMES = tuple(PRIORS)
_LOW, _USUAL, _HIGH = np.array([(prior.low, prior.usual, prior.high) for prior in PRIORS.values()], float).T
_ODDS_AGAINST = (_HIGH - _USUAL) / (_USUAL - _LOW)  # exp(-z) at the usual value


def values_at(offsets: Array) -> Array:
    """The coefficients' values, in the order of NAMES along the last axis, as the offsets are."""
    values: Array = _LOW + (_HIGH - _LOW) / (1 + _ODDS_AGAINST * np.exp(-np.clip(offsets, -_SATURATED, _SATURATED)))
    return values


def offsets_to(values: Array) -> Array:
    """The inverse of `values_at`."""
    with np.errstate(divide="ignore"):
        offsets: Array = np.log(_ODDS_AGAINST) + np.log(values - _LOW) - np.log(_HIGH - values)
    return offsets.clip(-_SATURATED, _SATURATED)


VERSION1_OFFSETS = offsets_to(np.array([one.version1 for one in PRIORS.values()], float))
