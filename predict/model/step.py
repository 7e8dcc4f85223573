"""How long one step of the engine takes. Times are in milliseconds, and sizes are for one tensor-parallel rank."""

from typing import Generic, NamedTuple

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.model.number import Number, everywhere, maximum, smoothmax

_ATTENTION_SHARPNESS = 2  # of the smoothmax of reading the KV cache and computing on it
_HOST_SHARPNESS = 4  # of the GPU's work and the host's, which overlap well
_HALF_SPEED_MB = 1  # a message of this size pays half of `hop_growth_us`


class Case(NamedTuple, Generic[Number]):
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
    network_ms: Number  # for a decoded token
    prompt_network_ms: Number
    logits_ms: Number
    # For each running sequence.
    kv_read_ms: Number
    shared_kv_read_ms: Number
    state_read_ms: Number  # of the linear-attention layers
    decode_attention_ms: Number
    # For each prompt.
    prefill_attention_ms: Number
    # The model and its layout.
    layers: Number
    routed_layers: Number
    state_layers: Number
    quantized_layers: Number  # those that quantise their activations, or unpack their weights
    dense_speedup: Number  # of the units for the weights' format, over the 16-bit ones
    expert_speedup: Number
    unpacked: Number  # 1 where quantised weights are unpacked to 16 bits
    eager: Number  # 1 without CUDA graphs
    synchronous: Number  # 1 if the GPU waits while the host schedules, and more for vLLM's slower first engine
    expert_share: Number  # of the experts, those that one token uses
    expert_feed: Number  # replicas that send tokens to the same experts
    lockstep: Number  # and so take every step together
    expert_split: Number  # 0 without expert parallelism, and towards 1 with it
    hops: Number  # sequential exchanges between ranks in a step
    network_hops: Number  # and between machines
    message_mb: Number  # of one token
    over_pcie: Number
    stages: Number
    replicas: Number
    # Speculative decoding.
    verified_tokens: Number  # of each sequence, in a step
    accepted_tokens: Number
    draft_share: Number  # the draft's passes, as a share of a step
    acceptance_is_guess: Number
    # The scheduler. An `_is_` field is 1 or 0, so that it can switch a term on in an array.
    current: Number  # 0 for a version-1 calibration, which keeps the forms that it was fitted with
    max_sequences: Number
    chunk_tokens: Number  # the token budget of a step
    chunk_is_guess: Number
    kv_sequences: Number  # those that the pool holds
    kv_growth: Number  # a sequence's usual cache over that of its prompt
    kv_pool_is_guess: Number
    kv_dtype_is_guess: Number
    # The load, for one replica.
    input_tokens: Number
    prefill_tokens: Number
    output_tokens: Number
    lengths_are_nominal: Number
    cache_hit_is_guess: Number
    shares_prefix: Number
    from_data_set: Number  # 1 for someone's run on real conversations, whose spread is only typical
    random_prompts: Number  # 1 for someone's run on made-up tokens. A question is taken to be about real text.
    context_tokens: Number  # of a running request
    spread: Number
    input_spread: Number
    gap_variance: Number  # of the time between arrivals, over its mean squared
    users: Number
    client_cap: Number  # the most requests in flight, in an open load
    requests_per_ms: Number
    requests: Number
    together: Number  # 1 if the users start at the same moment
    history_tokens: Number  # of a prompt's cached tokens, those that are its own and no common prefix
    # Conversations, whose other fields are as if no history were ever evicted. A size is in running requests.
    think_ms: Number
    history_spread: Number
    size_spread: Number
    history_attention_ms: Number  # to compute a history again
    reload_ms: Number  # to bring it back from host memory
    history_size: Number  # what a turn leaves in the cache that a later one will look for
    stale_size: Number  # and what it leaves that none will. 0 for a load of single requests.
    offload_sequences: Number  # the size of the cache in host memory
    turns_away: Number  # that other replicas serve before a conversation is back, by the tokens that it then finds
    checkpointed: Number  # 1 if a history is of no use without the window or state that was kept at its end
    # A separate pool for prefill. The fields above then describe a replica that decodes.
    pool_replicas: Number  # for each of those. 0 without such a pool.
    pool_scale: Number  # their tp, over the pool's
    transfer_ms: Number  # to move one rank's cache of a prompt
    pool_expert_read_ms: Number
    pool_dispatch_ms: Number
    pool_link_ms: Number
    pool_prompt_network_ms: Number
    pool_expert_feed: Number
    pool_lockstep: Number
    pool_expert_split: Number
    pool_hops: Number
    pool_network_hops: Number
    pool_over_pcie: Number


# Those that a prefill pool has its own value of.
POOL_FIELDS = [name.removeprefix("pool_") for name in Case._fields[Case._fields.index("transfer_ms") + 1 :]]


class Step(NamedTuple, Generic[Number]):
    """Where a step's time goes, in ms. The total also waits for the host."""

    weights: Number
    kv: Number
    overhead: Number
    interconnect: Number
    total: Number


def as_run(case: Case[Number], coef: Coefficients[Number]) -> Case[Number]:
    """With the fitted guesses at what was not stated. `serve` and `step` take a case that has been through this."""
    missed = (1 - coef.unstated_cache_hit) * (1 - case.shares_prefix * coef.shared_prefix_hit)
    uncached = 1 - case.cache_hit_is_guess * (1 - missed)
    unpacking = 1 + case.unpacked * coef.unpacking
    return case._replace(
        prefill_tokens=maximum(case.prefill_tokens * uncached, 1.0),
        prefill_attention_ms=case.prefill_attention_ms * uncached,
        accepted_tokens=1 + (case.accepted_tokens - 1) * coef.unstated_acceptance**case.acceptance_is_guess,
        draft_share=case.draft_share * coef.draft_scale,
        # Narrow formats multiply faster, but scaling and converting their values does not.
        dense_math_ms=case.dense_math_ms * case.dense_speedup ** (1 - coef.native_gain) * unpacking,
        expert_math_ms=case.expert_math_ms * case.expert_speedup ** (1 - coef.native_gain) * unpacking,
    )


def length_share(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """True lengths over stated ones: some tools draw them from a range that ends at the nominal one."""
    return 1 - case.lengths_are_nominal * coef.nominal_shortfall


def kv_size(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """True KV bytes over computed ones: a quantised checkpoint may bring an FP8 cache, which results seldom record."""
    return (1 - case.kv_dtype_is_guess * coef.unstated_kv_saving) * length_share(case, coef)


def step(
    case: Case[Number],
    coef: Coefficients[Number],
    sequences: Number | float,
    prompt_tokens: Number | float,
    context: float = 1,
    expert_load: Number | float = 1,
) -> Step[Number]:
    """A step that decodes `sequences` and reads `prompt_tokens`, less the prompts' own attention.

    `context` is that of the sequences, as a multiple of the case's. `expert_load` is the share of the replicas in
    lockstep that have such prompts, as the experts' work on them is spread over all.
    """
    decoded = sequences * case.verified_tokens
    tokens = decoded + prompt_tokens

    # A roofline: weights are read once, and multiplied once for each token. Only decoded tokens need logits.
    read, math = 1 / coef.dense_bandwidth, 1 / coef.dense_flops
    weights = smoothmax(case.dense_read_ms * read, case.dense_math_ms * tokens * math, coef.sharpness)
    weights = weights + maximum(case.head_read_ms * read, case.head_math_ms * decoded * math)

    # n independent tokens all miss an expert with chance (1 - share)^n. Real ones favour the same experts: n^routing.
    if not everywhere(case.expert_share == 0):
        routing = coef.routing * (1 - case.random_prompts * coef.random_routing)
        routed = decoded + prompt_tokens * expert_load
        touched = 1 - (1 - case.expert_share) ** (maximum(routed * case.expert_feed, 1.0) ** routing)
        experts = smoothmax(
            case.expert_read_ms * touched / coef.expert_bandwidth,
            case.expert_math_ms * routed / coef.expert_flops,
            coef.expert_sharpness,
        )
        experts = experts + routed * case.dispatch_ms * coef.dispatch_passes
        weights = weights + experts * (1 + coef.expert_imbalance * case.expert_split)

    # Each sequence reads its own cache. All but the first may find a shared prefix in the GPU's L2.
    saved = maximum(case.shared_kv_read_ms * (sequences - 1), 0.0) * coef.shared_prefix_saving
    kv_read = maximum(sequences * context * case.kv_read_ms - saved, 0.0) * kv_size(case, coef) / coef.kv_bandwidth
    kv = smoothmax(kv_read, decoded * context * case.decode_attention_ms / coef.decode_flops, _ATTENTION_SHARPNESS)
    kv = kv + decoded * case.state_read_ms * coef.state_passes

    # Latency for each hop, plus bytes over bandwidth. Messages reach the link's full speed only at a few megabytes.
    hop_us = coef.hop_us + case.over_pcie * (coef.pcie_hop_us - coef.hop_us)
    link = coef.link_bandwidth + case.over_pcie * (coef.pcie_bandwidth - coef.link_bandwidth)
    message_mb = tokens * case.message_mb
    hop_us = hop_us + coef.hop_growth_us * message_mb / (message_mb + _HALF_SPEED_MB)
    all_to_all_us = case.layers * (case.expert_split > 0) * coef.all_to_all_us
    interconnect = (case.hops * hop_us + all_to_all_us) / 1000 + tokens * case.link_ms / link
    # A network card sits behind PCIe, and nears its peak as a fast link does.
    sending_ms = (decoded * case.network_ms + prompt_tokens * case.prompt_network_ms) / coef.link_bandwidth
    interconnect = interconnect + case.network_hops * coef.pcie_hop_us / 1000 + sending_ms

    # Small kernels (norms, routers, sampling) cost their latency, and their passes over the activations.
    kernels_us = case.layers * coef.layer_us + case.routed_layers * coef.routed_layer_us
    kernels_us = kernels_us + case.quantized_layers * coef.quantized_layer_us + sequences * coef.sequence_us
    kernels_us = kernels_us + case.state_layers * coef.state_layer_us
    passes = coef.activation_passes + coef.state_token_passes * case.state_layers / case.layers
    overhead = coef.step_ms + kernels_us / 1000 + tokens * case.activation_ms * passes
    overhead = overhead + decoded * case.logits_ms * coef.logit_passes

    # The host prepares the next step meanwhile. With a prompt in it, or with no graphs, it launches kernels one by one.
    launches_us = (case.layers + case.routed_layers) * (prompt_tokens + case.eager > 0) * coef.launch_us
    total = smoothmax(weights + kv + interconnect + overhead, coef.host_ms + launches_us / 1000, _HOST_SHARPNESS)
    total = total + case.synchronous * (coef.sync_step_ms + sequences * coef.sync_sequence_us / 1000)
    return Step(weights, kv, overhead, interconnect, total * coef.slowdown)
