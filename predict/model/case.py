"""Turns a deployment and a load into the numbers of the step-time model, from the data sheets alone."""

import math
from functools import lru_cache

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.engine import Engine
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.deployment import Deployment, Load
from sweepfit.predict.memory import vllm as memory
from sweepfit.predict.model.serving import ENDLESS
from sweepfit.predict.model.step import Case


def native_tflops(model: ModelSpec, gpu: Accelerator) -> float:
    """The peak for the quantised layers. Without units for the format, weights are unpacked to 16 bits."""
    peaks = {"fp8": gpu.tflops_fp8, "int8": gpu.tops_int8, "nvfp4": gpu.tflops_fp4}
    # MXFP4 weights meet 8-bit activations at best.
    peaks["mxfp4"] = gpu.tflops_fp8 if gpu.tflops_fp4 else 0
    return peaks.get(model.weight_dtype) or gpu.tflops


@lru_cache(maxsize=1024)
def _hardware(d: Deployment) -> dict[str, float]:
    """The fields of a Case that do not depend on the load."""
    model, gpu, weights = d.model, d.gpu, memory.weight_bytes(d.model)
    per_byte, per_flop = 1e-6 / gpu.bandwidth_gb_s, 1e-9 / gpu.tflops
    per_quantized_flop = 1e-9 / native_tflops(model, gpu)
    plain = {"all": 0, "mlp": min(model.attention_params, model.dense_params)}.get(model.quantized, model.dense_params)
    share = model.experts_per_token / model.experts if model.experts else 0.0
    ranks = max(d.tp, d.ep)
    # An all-reduce after attention and after the MLP, each sending a token's values twice round a ring.
    sent = 2 * model.layers * 2 * model.hidden * 2 * (ranks - 1) / ranks
    # Ranks beyond one machine talk through a network card, which is no faster than the PCIe slot that it sits in.
    linked = bool(gpu.link_gb_s) and not d.spans_machines
    link_gb_s = gpu.link_gb_s if linked else min(gpu.link_gb_s or gpu.pcie_gb_s, gpu.pcie_gb_s)
    defaults = memory.scheduler_defaults(gpu)
    if (d.engine.release or (1, 0)) < (0, 8) and d.engine.name == "vllm":
        defaults = 256, defaults[1]
    spec = d.speculation
    return {
        "dense_read_ms": weights.dense / d.tp * per_byte,
        "head_read_ms": weights.head / d.tp * per_byte,
        "expert_read_ms": weights.experts / ranks * per_byte,
        "dense_math_ms": 2 * (plain * per_flop + (model.dense_params - plain) * per_quantized_flop) / d.tp,
        "head_math_ms": 2 * model.embedding_params * per_flop / d.tp,
        "expert_math_ms": 2 * model.expert_params * share * per_quantized_flop / d.tp,
        "activation_ms": model.layers * model.hidden * 2 * per_byte,
        "dispatch_ms": model.layers * model.hidden * 2 * per_byte * model.experts_per_token * ranks / d.tp / d.ep,
        "link_ms": sent * 1e-6 / link_gb_s,
        "layers": model.layers,
        "routed_layers": model.layers * (bool(model.experts) + bool(model.kv_latent) / 2) + model.state_layers / 2,
        "quantized_layers": model.layers * (per_quantized_flop < per_flop and model.quantized != "experts"),
        "expert_share": share,
        "expert_feed": ranks / d.tp,
        "expert_split": 1 - 1 / d.ep,
        "hops": 2 * model.layers * (ranks > 1) * (1 + math.log2(ranks)) / 2 + 10 * (d.pp - 1),
        "message_mb": model.hidden * 2e-6,
        "over_pcie": float(not linked),
        "stages": d.pp,
        "verified_tokens": 1 + spec.tokens if spec else 1,
        "accepted_tokens": spec.accepted_tokens if spec else 1,
        "draft_share": spec.tokens * spec.draft_cost if spec else 0,
        "max_sequences": (d.max_num_seqs or defaults[0]) * d.pp,
        "chunk_tokens": d.max_num_batched_tokens or defaults[1],
        "chunk_is_guess": float(not d.max_num_batched_tokens),
        "kv_pool_is_guess": float(not d.kv_cache_tokens),
        "kv_dtype_is_guess": float(d.kv_dtype is None and model.weight_dtype in ("fp8", "nvfp4", "mxfp4")),
    }


@lru_cache(maxsize=1024)
def _cache(d: Deployment) -> tuple[memory.KvLayout, memory.KvLayout, float, float]:
    """What a rank reads, what it stores, the pool that vLLM would make, and the most that any setting could give."""
    read, stored = (memory.kv_layout(d.model, d.kv_dtype, d.tp, paged=paged) for paged in (False, True))
    budgets = memory.stage_budgets(
        d.model,
        d.gpu,
        tp=d.tp,
        pp=d.pp,
        ep=d.ep,
        max_num_seqs=d.max_num_seqs,
        max_num_batched_tokens=d.max_num_batched_tokens,
        engine=Engine(version="0.11") if d.foreign and not d.engine.version else d.engine,
    )
    held = max(budget.weights for budget in budgets)
    free = (d.gpu.memory_bytes - d.gpu.reserve_gib * GIB - held) * d.pp
    if d.kv_cache_tokens:
        pool = d.kv_cache_tokens * (stored.full_per_token + stored.window_per_token)
        if pool:
            return read, stored, pool, max(free, pool)
    if free <= 0:
        raise InputError(
            f"{d.model.name} does not fit: its weights take {held / GIB:,.1f} GiB of each {d.gpu.name}, which has "
            f"{d.gpu.memory_gib:,.1f}. Raise tp or pp, or use a smaller weight_dtype.",
            "tp",
        )
    # Whoever serves a model that barely fits has raised gpu_memory_utilization.
    return read, stored, max(memory.kv_pool_bytes(budgets), free / 4), free


def case_of(d: Deployment, load: Load) -> Case:
    """Raises InputError where the weights, or one request's cache, do not fit."""
    model, hardware = d.model, _hardware(d)
    read, stored, pool, free = _cache(d)
    prompt, output = load.input_tokens, load.output_tokens
    if stored.at(prompt + output) > free * (1 + hardware["kv_dtype_is_guess"]):
        raise InputError(
            f"a request of {prompt + output:,.0f} tokens does not fit: the KV cache holds {stored.longest(free):,.0f} "
            "at most. Shorten it, raise tp, or use kv_dtype fp8.",
            "input_tokens",
        )
    cached = min(prompt * load.cache_hit, prompt - 1)
    # Long answers are running for longer, so they are over-represented at any moment.
    context = prompt + output / 2 * (1 + load.spread**2)
    shared = cached * stored.full_per_token
    per_byte, per_flop = 1e-6 / d.gpu.bandwidth_gb_s, 1e-9 / d.gpu.tflops
    full = 4 * model.full_layers * model.heads / d.tp * per_flop
    window = 4 * model.window_layers * model.heads / d.tp * (model.window_head_dim or model.head_dim) * per_flop
    # MLA decodes in the latent space, and expands it for prefill.
    decode = full * (model.kv_latent or model.head_dim) * context + window * min(context, model.window)
    prefill = full * model.head_dim * (prompt**2 - cached**2) / 2
    prefill += window * (_window_pairs(prompt, model.window) - _window_pairs(cached, model.window))
    replicas = min(d.dp, load.concurrency or d.dp, load.requests or d.dp)
    requests = load.requests / replicas if load.requests else ENDLESS
    return Case(
        **hardware,
        replicas=replicas,
        # A linear layer's state is written back as well as read.
        kv_read_ms=(read.at(context) + read.state) * per_byte,
        shared_kv_read_ms=cached * read.full_per_token * per_byte,
        decode_attention_ms=decode,
        prefill_attention_ms=prefill,
        kv_sequences=max(pool - shared, 0) / max(stored.at(context) - shared, 1),
        kv_growth=max(stored.at(context) - shared, 1) / max(stored.at(prompt) - shared, 1),
        input_tokens=prompt,
        prefill_tokens=prompt - cached,
        output_tokens=output,
        lengths_are_nominal=float(load.nominal),
        spread=load.spread,
        users=min(max((load.concurrency or 0) / replicas, 1), requests),
        requests_per_ms=(load.rate or 0) / 1000 / replicas,
        requests=requests,
        together=float(load.mode == "closed"),
    )


def _window_pairs(tokens: float, window: int) -> float:
    """Query-key pairs among the first `tokens`, each of which looks back over at most `window`."""
    return min(tokens, window) ** 2 / 2 + max(tokens - window, 0) * window
