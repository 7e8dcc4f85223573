"""Turns a deployment and a load into the numbers of the step-time model, from the data sheets alone."""

import math
from functools import lru_cache

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import BITS, ModelSpec
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import WIDEST_UNIFORM, Load
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.memory.pool import kv_cache, max_request_bytes
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.predict.model.attention import attention
from sweepfit.predict.model.batch import ENDLESS
from sweepfit.predict.model.histories import conversations_on, mean_turn, with_conversations
from sweepfit.predict.model.step import POOL_FIELDS, Case
from sweepfit.predict.model.traffic import ACTIVATION_BYTES, handover_gb_s, lockstep, traffic

_LOGIT_BYTES = 4


def native_tflops(model: ModelSpec, gpu: Accelerator) -> float:
    """The peak for the quantised layers. Without units for the format, weights are unpacked to 16 bits."""
    peaks = {"fp8": gpu.tflops_fp8, "int8": gpu.tops_int8, "nvfp4": gpu.tflops_fp4}
    # MXFP4 weights meet 8-bit activations at best.
    peaks["mxfp4"] = gpu.tflops_fp8 if gpu.tflops_fp4 else 0
    return peaks.get(model.weight_dtype) or gpu.tflops


def _synchronous(deployment: Deployment) -> float:
    """vLLM's engine was rewritten in 0.8, and overlaps scheduling with the GPU from 0.14."""
    if deployment.engine.name != "vllm":
        return 0
    if (release := deployment.engine.release) is None:
        return 0.5 if deployment.foreign else 0
    return 2 if release < (0, 8) else 1 if release < (0, 14) else 0


@lru_cache(maxsize=4096)
def _unloaded(deployment: Deployment) -> Case:
    """The fields that do not depend on the load. The rest are NaN."""
    model, gpu, tp, ep = deployment.model, deployment.gpu, deployment.tp, deployment.ep
    weights, speculation, ranks = weight_bytes(model), deployment.speculation, max(tp, ep)
    ms_per_byte, ms_per_flop = 1e-6 / gpu.bandwidth_gb_s, 1e-9 / gpu.tflops
    ms_per_quantized_flop = 1e-9 / native_tflops(model, gpu)
    expert_share = model.experts_per_token / model.experts if model.experts else 0.0
    token_bytes = model.hidden * ACTIVATION_BYTES
    activation_ms = model.layers * token_bytes * ms_per_byte
    current = deployment.model_version > 1
    max_seqs, max_tokens = scheduler_limits(deployment)
    quantized = BITS[model.weight_dtype] < 16 and model.quantized != "experts"
    dense_flop_ms = model.plain_params * ms_per_flop + (model.dense_params - model.plain_params) * ms_per_quantized_flop
    return Case._make([math.nan] * len(Case._fields))._replace(
        dense_read_ms=weights.dense / tp * ms_per_byte,
        head_read_ms=weights.head / tp * ms_per_byte,
        expert_read_ms=weights.experts / ranks * ms_per_byte,
        # A multiplication and an addition for each parameter that a token meets.
        dense_math_ms=2 * dense_flop_ms / tp,
        head_math_ms=2 * model.embedding_params * ms_per_flop / tp,
        expert_math_ms=2 * model.expert_params * expert_share * ms_per_quantized_flop / tp,
        activation_ms=activation_ms,
        # A copy for each expert of each replica's token, of which a rank sees those for its own experts.
        dispatch_ms=activation_ms * model.experts_per_token * ranks / tp / ep,
        **traffic(deployment)._asdict(),
        logits_ms=model.vocab * _LOGIT_BYTES * ms_per_byte,
        state_read_ms=model.state_bytes / tp * ms_per_byte,
        layers=model.layers,
        state_layers=model.state_layers,
        # MLA and linear attention have extra small kernels too, about half as many as a router.
        routed_layers=model.layers * (bool(model.experts) + bool(model.kv_latent) / 2) + model.state_layers / 2,
        quantized_layers=model.layers if quantized and (current or ms_per_quantized_flop < ms_per_flop) else 0,
        dense_speedup=model.dense_params * ms_per_flop / dense_flop_ms,
        expert_speedup=ms_per_flop / ms_per_quantized_flop,
        unpacked=float(BITS[model.weight_dtype] < 16 and ms_per_quantized_flop >= ms_per_flop),
        eager=float(deployment.engine.eager and current),
        synchronous=_synchronous(deployment),
        expert_share=expert_share,
        expert_feed=ranks / tp,
        lockstep=lockstep(deployment),
        expert_split=1 - 1 / ep,
        message_mb=token_bytes * 1e-6,
        stages=deployment.pp,
        verified_tokens=1 + speculation.tokens if speculation else 1,
        accepted_tokens=speculation.accepted_tokens if speculation else 1,
        draft_share=speculation.tokens * speculation.draft_cost if speculation else 0,
        acceptance_is_guess=float(bool(speculation and not speculation.acceptance_stated)),
        current=float(current),
        max_sequences=max_seqs * deployment.pp,
        chunk_tokens=max_tokens,
        chunk_is_guess=float(not deployment.max_num_batched_tokens and (deployment.foreign or not current)),
        kv_pool_is_guess=float(not deployment.kv_cache_tokens),
        kv_dtype_is_guess=float(deployment.kv_dtype is None and model.weight_dtype in ("fp8", "nvfp4", "mxfp4")),
        **dict.fromkeys(Case._fields[Case._fields.index("think_ms") :], 0.0),
    )


def _version1_spread(load: Load) -> float:
    """It was a uniform range's half width, up to 0.4, or else 1."""
    return min(load.spread / WIDEST_UNIFORM, 0.4) if load.spread <= WIDEST_UNIFORM else 1.0


@lru_cache(maxsize=1024)
def _prefill_fields(pool: Deployment, prompt: float) -> dict[str, float]:
    try:
        own = case_of(pool, Load(prompt, 1, concurrency=pool.dp))
    except InputError as error:
        raise InputError(f"in the prefill pool (prefill_tp {pool.tp}), {error}", "prefill_gpus") from error
    return {f"pool_{name}": getattr(own, name) for name in POOL_FIELDS}


def case_of(deployment: Deployment, load: Load) -> Case:
    """Raises InputError where the weights, or one request's cache, do not fit."""
    if load.conversations:
        if deployment.prefill_gpus:
            raise InputError(
                "conversations are not modelled with prefill_gpus. Give input_tokens and cache_hit instead.",
                "prefill_gpus",
            )
        talk = conversations_on(deployment, load.conversations)
        return with_conversations(case_of(deployment, mean_turn(deployment, load, talk)), deployment, load, talk)
    unloaded, (_, stored, pool_bytes) = _unloaded(deployment), kv_cache(deployment)
    prompt, output = load.input_tokens, load.output_tokens
    max_bytes = max_request_bytes(deployment, prompt + output)
    # A cache that went unrecorded may have been in FP8, and so held twice as much.
    if stored.at(prompt + output) > max_bytes * (1 + unloaded.kv_dtype_is_guess):
        raise InputError(
            f"a request of {prompt + output:,.0f} tokens does not fit: the KV cache holds "
            f"{stored.longest(max_bytes):,.0f} at most. Shorten it, raise tp, or use kv_dtype fp8.",
            "input_tokens",
        )
    cached = min(prompt * load.cache_hit, prompt - 1)  # the last token is always computed, for its logits
    current = deployment.model_version > 1
    spread = load.spread if current else _version1_spread(load)
    # A running answer is half done, and long ones run for longer: E[L^2] / 2E[L] = mean / 2 * (1 + spread^2).
    context = prompt + output / 2 * (1 + spread**2)
    shared = min(cached, load.shared_tokens)
    shared_bytes = shared * stored.full_per_token
    own_bytes = max(stored.at(context) - shared_bytes, 1)
    # Attention grows as the square of a prompt's length, and the mean square is mean^2 + variance.
    input_spread = load.input_spread * current
    uneven = 1 + (input_spread * (prompt - cached)) ** 2 / (prompt**2 - cached**2)
    work = attention(deployment, prompt, cached, context)
    replicas = min(deployment.dp, load.concurrency or deployment.dp, load.requests or deployment.dp)
    requests = load.requests / replicas if load.requests else ENDLESS
    if pool := deployment.prefill_pool:
        moved_ms = (stored.at(prompt) - shared_bytes) * 1e-6 / handover_gb_s(deployment)
        unloaded = unloaded._replace(
            pool_replicas=pool.dp / replicas,
            pool_scale=deployment.tp / pool.tp,
            transfer_ms=moved_ms,
            **_prefill_fields(pool, prompt),
        )
    if unloaded.lockstep > 1:  # replicas with no request send the experts nothing
        unloaded = unloaded._replace(expert_feed=min(unloaded.expert_feed, replicas))
    return unloaded._replace(
        replicas=replicas,
        kv_read_ms=work.read_ms,
        shared_kv_read_ms=work.shared_read_ms * (shared / cached if cached else 0),
        decode_attention_ms=work.decode_ms,
        prefill_attention_ms=work.prefill_ms * uneven,
        kv_sequences=max(pool_bytes - shared_bytes, 0) / own_bytes,
        kv_growth=own_bytes / max(stored.at(prompt) - shared_bytes, 1),
        input_tokens=prompt,
        prefill_tokens=prompt - cached,
        output_tokens=output,
        shares_prefix=float(load.shares_prefix),
        from_data_set=float(deployment.foreign and load.spread >= 1),
        random_prompts=float(deployment.foreign and load.spread < WIDEST_UNIFORM),
        cache_hit_is_guess=float(deployment.foreign and load.may_repeat_prompts),
        lengths_are_nominal=float(load.nominal),
        context_tokens=context,
        spread=spread,
        input_spread=input_spread,
        gap_variance=1 / load.burstiness if current else 1,
        users=min(max((load.concurrency or 0) / replicas, 1), requests),
        client_cap=max(load.concurrency / replicas, 1) if load.rate and load.concurrency else ENDLESS,
        requests_per_ms=(load.rate or 0) / 1000 / replicas,
        requests=requests,
        together=float(load.mode == "closed"),
        history_tokens=cached - shared,
    )
