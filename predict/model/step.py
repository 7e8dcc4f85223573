"""How long one step of the engine takes.

The arithmetic here and in `serving` runs on floats for one quick answer, and on numpy arrays for a fit.
Times are in milliseconds, and sizes are for one tensor-parallel rank.
"""

from typing import Any, NamedTuple

import numpy as np

# A float, or an array of them.
Number = Any
# An object with an attribute for each name in `coefficients.COEFFICIENTS`.
Coefficients = Any


class Case(NamedTuple):
    """A deployment under a load, as numbers. Each `_ms` is work at the speed on the data sheet."""

    # Once in a step.
    dense_read_ms: Number
    head_read_ms: Number
    expert_read_ms: Number
    # For each token in a step.
    dense_math_ms: Number
    head_math_ms: Number
    expert_math_ms: Number
    activation_ms: Number
    dispatch_ms: Number
    link_ms: Number
    # For each running sequence.
    kv_read_ms: Number
    shared_kv_read_ms: Number
    decode_attention_ms: Number
    # For each prompt.
    prefill_attention_ms: Number
    # The model and its layout.
    layers: Number
    routed_layers: Number
    quantized_layers: Number  # those that quantise their activations too
    expert_share: Number  # of the experts, those that one token uses
    expert_feed: Number  # replicas that send tokens to the same experts
    expert_split: Number  # 0 without expert parallelism, and towards 1 with it
    hops: Number  # sequential exchanges between ranks in a step
    message_mb: Number  # of one token
    over_pcie: Number
    stages: Number
    replicas: Number
    # Speculative decoding.
    verified_tokens: Number
    accepted_tokens: Number
    draft_share: Number
    # The scheduler.
    max_sequences: Number
    chunk_tokens: Number
    chunk_is_guess: Number
    kv_sequences: Number
    kv_growth: Number  # a sequence's usual cache over that of its prompt
    kv_pool_is_guess: Number
    kv_dtype_is_guess: Number
    # The load, for one replica.
    input_tokens: Number
    prefill_tokens: Number
    output_tokens: Number
    lengths_are_nominal: Number
    spread: Number
    users: Number
    requests_per_ms: Number
    requests: Number
    together: Number  # 1 if the users start at the same moment


class Step(NamedTuple):
    """Where a step's time goes."""

    weights: Number
    kv: Number
    overhead: Number
    interconnect: Number
    total: Number


def least(a: Number, b: Number) -> Number:
    return np.minimum(a, b) if type(a) is np.ndarray or type(b) is np.ndarray else min(a, b)


def most(a: Number, b: Number) -> Number:
    return np.maximum(a, b) if type(a) is np.ndarray or type(b) is np.ndarray else max(a, b)


def smoothmax(a: Number, b: Number, sharpness: Number) -> Number:
    """Two costs that partly overlap: their sum at sharpness 1, and the larger as it grows."""
    return (a**sharpness + b**sharpness) ** (1 / sharpness)


def length_share(case: Case, k: Coefficients) -> Number:
    """Some tools draw lengths from a range that ends at the nominal one."""
    return 1 - case.lengths_are_nominal * k.nominal_shortfall


def kv_size(case: Case, k: Coefficients) -> Number:
    """A quantised checkpoint may bring an FP8 cache with it, which results seldom record."""
    return (1 - case.kv_dtype_is_guess * k.unstated_kv_saving) * length_share(case, k)


def step(case: Case, k: Coefficients, sequences: Number, prompt_tokens: Number) -> Step:
    """A step that decodes `sequences` and reads `prompt_tokens`, less the prompts' own attention."""
    decoded = sequences * case.verified_tokens
    tokens = decoded + prompt_tokens
    read, math = 1 / k.dense_bandwidth, 1 / k.dense_flops
    weights = smoothmax(case.dense_read_ms * read, case.dense_math_ms * tokens * math, k.sharpness)
    weights = weights + most(case.head_read_ms * read, case.head_math_ms * decoded * math)

    # Tokens favour the same experts, so they touch fewer than independent draws would.
    touched = 1 - (1 - case.expert_share) ** (most(tokens * case.expert_feed, 1.0) ** k.routing)
    experts = smoothmax(
        case.expert_read_ms * touched / k.expert_bandwidth,
        case.expert_math_ms * tokens / k.expert_flops,
        k.expert_sharpness,
    )
    experts = experts + tokens * case.dispatch_ms * k.dispatch_passes
    weights = weights + experts * (1 + k.expert_imbalance * case.expert_split)

    kv_read = sequences * case.kv_read_ms - most(sequences - 1, 0.0) * case.shared_kv_read_ms * k.shared_prefix_saving
    kv = smoothmax(kv_read * kv_size(case, k) / k.kv_bandwidth, decoded * case.decode_attention_ms / k.decode_flops, 2)

    pcie = case.over_pcie
    hop_us = k.hop_us + pcie * (k.pcie_hop_us - k.hop_us)
    link = k.link_bandwidth + pcie * (k.pcie_bandwidth - k.link_bandwidth)
    # Messages reach the link's full speed only at a few megabytes.
    hop_us = hop_us + k.hop_growth_us * tokens * case.message_mb / (tokens * case.message_mb + 1)
    interconnect = case.hops * hop_us / 1000 + tokens * case.link_ms / link

    kernels_us = case.layers * k.layer_us + case.routed_layers * k.routed_layer_us
    kernels_us = kernels_us + case.quantized_layers * k.quantized_layer_us + sequences * k.sequence_us
    overhead = k.step_ms + kernels_us / 1000 + tokens * case.activation_ms * k.activation_passes

    # The host prepares the next step meanwhile. With a prompt in it, it launches kernels one by one.
    launches_us = (prompt_tokens > 0) * (case.layers + case.routed_layers) * k.launch_us
    total = smoothmax(weights + kv + interconnect + overhead, k.host_ms + launches_us / 1000, 4)
    return Step(weights, kv, overhead, interconnect, total)
