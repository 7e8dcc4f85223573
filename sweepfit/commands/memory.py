"""Whether a model fits, where its memory goes, how fast it runs, and whether another card would help."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.values import Description, choice, number, share, shown, whole
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.lookup import ModelSpec, load_model, with_precision
from sweepfit.configs.models.spec import GGUF_BITS
from sweepfit.predict.calibration.file import Calibration, load_calibration
from sweepfit.predict.memory.draft import Draft, draft_notes, load_draft
from sweepfit.predict.memory.hosts import DeskHost, VllmHost, layer_range
from sweepfit.predict.memory.placement import Desk, Share, largest, missing
from sweepfit.predict.memory.vllm import KV_BYTES, check_parallel, kv_layout, weight_bytes
from sweepfit.predict.sizing.replica import LONGEST_CONTEXT, Replica

Answer = dict[str, Any]
Gpu = Description | Accelerator
Host = VllmHost | DeskHost

CONTEXTS = [2**power for power in range(11, 18)]
MAX_CARDS = 16
MAX_SEQUENCES = 1_000_000
MAX_RUNNING = 1024  # beyond it a speed means nothing: neither engine runs more at once
RAM_GB_S, CPU_TFLOPS = 80.0, 1.0  # a desktop with two channels of DDR5
NO_SPEED: Answer = dict.fromkeys(("tok_s", "tok_s_lo", "tok_s_hi", "token_ms", "basis")) | {"stages": []}


def memory(
    *,
    model: Description | ModelSpec | None,
    gpu: Gpu | Sequence[Gpu] | None = None,
    context: int | str = 8192,
    sequences: int = 1,
    weight_dtype: str | None = None,
    kv_dtype: str = "auto",
    engine: str | None = None,
    tp: int = 1,
    pp: int = 1,
    gpu_memory_utilization: float | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    engine_version: str | None = None,
    calibration: str | Path | Calibration | None = None,
    ram_gib: float | None = None,
    ram_gb_s: float | None = None,
    cpu_tflops: float | None = None,
    llama_bench: str | Path | Sequence[str | Path] = (),
    draft_model: Description | ModelSpec | None = None,
    draft_tokens: int = 3,
    acceptance: float = 0.7,
) -> Answer:
    """Sizes are in bytes, and speeds are one sequence's. docs/memory.md lists the keys."""
    if model is None:
        raise InputError("give a model: a Hugging Face id, a config.json, or counts such as 30B-A3B.", "model")
    spec = load_model(model, weight_dtype=weight_dtype)
    cards, cpu = _cards(gpu), _cpu(ram_gib, ram_gb_s, cpu_tflops)
    context, sequences = _context(context), whole("sequences", sequences, 1, MAX_SEQUENCES)
    kv_dtype = choice("kv_dtype", kv_dtype or "auto", KV_BYTES)
    settings = _vllm_settings(tp, pp, gpu_memory_utilization, max_num_seqs, max_num_batched_tokens, engine_version)
    on_desk = (
        len(cards) > 1 or cpu or llama_bench or spec.weight_dtype in GGUF_BITS or (cards and cards[0].vendor == "Apple")
    )
    engine = choice("engine", engine or ("llama.cpp" if on_desk else "vllm"), ("vllm", "llama.cpp"))
    if engine == "llama.cpp" and spec.weight_dtype == "mxfp4" and spec.quantized == "experts":
        spec = with_precision(spec, "mxfp4_moe")
    draft = load_draft(spec, draft_model, draft_tokens, acceptance)

    answer: Answer = _model_figures(spec, draft, kv_dtype, context, sequences) | {"engine": engine}
    host: Host
    if not cards and not cpu:
        answer["notes"].append("Give gpu or ram_gib to see whether it fits.")
        return answer
    if engine == "vllm":
        if len(cards) > 1 or cpu or llama_bench:
            field = "gpu" if len(cards) > 1 else "ram_gib" if cpu else "llama_bench"
            raise InputError(f"{field}: vllm takes one kind of gpu, with tp and pp. Use engine llama.cpp.", field)
        replica = Replica(spec, cards[0], kv_dtype=kv_dtype, draft=draft, **settings)
        check_parallel(spec, replica.tp, replica.pp)
        host = VllmHost(replica, load_calibration(calibration))
    else:
        for field in [*settings, *["calibration"] * isinstance(calibration, str | Path)]:
            raise InputError(f"{field} is for vllm on one kind of gpu, and this is a llama.cpp desk. Drop it.", field)
        host = _desk(Desk(spec, cards, cpu, kv_dtype, draft), llama_bench, answer["notes"])
        if cpu and None in (ram_gb_s, cpu_tflops):
            answer["notes"].append(f"The CPU is taken as {cpu.bandwidth_gb_s:g} GB/s and {cpu.tflops:g} TFLOP/s.")
    answer["notes"] += host.notes(context, sequences)
    answer |= _verdict(host, spec, context, sequences)
    if engine == "vllm" and answer["fits"] and missing(host.shares(spec.max_context or context, 1)):
        answer["notes"].append(
            f"vLLM will not start with the model's whole context: give it --max-model-len {context}."
        )
    return answer | {
        "kv_tokens": host.replica.kv_tokens if isinstance(host, VllmHost) else None,
        "devices": [_device(part, host.copies) for part in host.shares(context, sequences)],
        "contexts": [_context_row(host, spec, kv_dtype, length, sequences) for length in CONTEXTS],
        "another_card": _another_card(host, spec, answer),
    }


def _desk(desk: Desk, llama_bench: str | Path | Sequence[str | Path], notes: list[str]) -> DeskHost:
    if any(card.unified for card in desk.cards) and (desk.cpu or len(desk.cards) > 1):
        raise InputError(
            "a gpu with unified memory stands alone: its memory is the RAM. Drop ram_gib and other cards.", "gpu"
        )
    if not llama_bench:
        return DeskHost(desk, {})
    from sweepfit.fit.llama_bench import slowdowns

    factors, said = slowdowns(desk, [llama_bench] if isinstance(llama_bench, str | Path) else llama_bench)
    notes += said
    return DeskHost(desk, factors)


def _cards(gpu: Gpu | Sequence[Gpu] | None) -> tuple[Accelerator, ...]:
    named: list[Any] = list(gpu) if isinstance(gpu, list | tuple) else [] if gpu is None else [gpu]
    if len(named) > MAX_CARDS:
        raise InputError(f"gpu takes at most {MAX_CARDS} cards, not {len(named)}. For more, use tp and pp.", "gpu")
    return tuple(map(load_accelerator, named))


def _cpu(ram_gib: float | None, ram_gb_s: float | None, tflops: float | None) -> Accelerator | None:
    bandwidth = RAM_GB_S if ram_gb_s is None else number("ram_gb_s", ram_gb_s, 0.1, 1e5)
    peak = CPU_TFLOPS if tflops is None else number("cpu_tflops", tflops, 0.001, 1e4)
    if ram_gib is None or not (ram := number("ram_gib", ram_gib, 0, 1e6)):
        return None
    return Accelerator("CPU", ram, bandwidth, peak, reserve_gib=min(4, ram / 4), unified=True, family="cpu")


def _context(value: int | str) -> int:
    """Here alone K is 1,024, as in every model card."""
    text = str(value).strip().lower() if isinstance(value, str) else ""
    binary = text.endswith("k") and text[:-1].isdecimal() and len(text) < 9
    return whole("context", int(text[:-1]) * 1024 if binary else value, 1, LONGEST_CONTEXT)


def _vllm_settings(
    tp: int, pp: int, utilization: float | None, seqs: int | None, batch: int | None, version: str | None
) -> dict[str, Any]:
    """Those that differ from the default."""
    counts = {"tp": tp, "pp": pp, "max_num_seqs": seqs, "max_num_batched_tokens": batch}
    settings: dict[str, Any] = {key: whole(key, value, 1, 10**7) for key, value in counts.items() if value is not None}
    if utilization is not None:
        settings["gpu_memory_utilization"] = share("gpu_memory_utilization", utilization, 0.01)
    if version:
        if not re.match(r"v?\d{1,4}\.\d{1,4}", str(version)):
            raise InputError(f"engine_version takes a release such as 0.35.0, not {shown(version)}.", "engine_version")
        settings["engine_version"] = str(version)
    return {key: value for key, value in settings.items() if (key, value) not in (("tp", 1), ("pp", 1))}


def _model_figures(model: ModelSpec, draft: Draft | None, kv_dtype: str, context: int, sequences: int) -> Answer:
    notes = [model.note] * bool(model.note) + draft_notes(model, draft)
    if 0 < model.max_context < context:
        notes.append(f"The context is longer than the {model.max_context:,} tokens that the model's config allows.")
    if not model.max_context:
        notes.append("The model's own limit on context is not known, so the longest context is that of memory alone.")
    return {
        "fits": None,
        "model": model.name,
        "weight_dtype": model.weight_dtype,
        "kv_dtype": kv_dtype,
        "context": context,
        "sequences": sequences,
        "params": model.params,
        "active_params": model.active_params,
        "weights_bytes": round(weight_bytes(model).total),
        "draft_bytes": round(draft.weights) if draft else 0,
        "kv_bytes_per_sequence": round(kv_layout(model, kv_dtype).at(context)),
        "model_max_context": model.max_context or None,
        **dict.fromkeys(("missing_bytes", "max_context", "max_sequences", "kv_tokens", "another_card")),
        **NO_SPEED,
        **{"devices": [], "contexts": [], "notes": notes},
    }


def _room(host: Host, context: int, sequences: int) -> Answer:
    lacking = math.ceil(host.copies * missing(host.shares(context, sequences)))
    return {
        "fits": not lacking,
        "missing_bytes": lacking,
        "max_sequences": largest(lambda count: not missing(host.shares(context, count)), MAX_SEQUENCES),
        **(NO_SPEED if lacking or sequences > MAX_RUNNING else host.speed(context, sequences)),
    }


def _verdict(host: Host, model: ModelSpec, context: int, sequences: int) -> Answer:
    # Whoever asks beyond the config's limit means to extend it, and then only memory is in the way.
    limit = model.max_context if context <= model.max_context else LONGEST_CONTEXT
    longest = largest(lambda length: not missing(host.shares(length, sequences)), limit)
    return _room(host, context, sequences) | {"max_context": longest}


def _context_row(host: Host, model: ModelSpec, kv_dtype: str, context: int, sequences: int) -> Answer:
    room = _room(host, context, sequences)
    return {
        "context": context,
        "kv_bytes": round(sequences * kv_layout(model, kv_dtype).at(context)),
        **{key: room[key] for key in ("fits", "missing_bytes", "max_sequences", "tok_s", "basis")},
        "beyond_model": 0 < model.max_context < context,
    }


def _another_card(host: Host, model: ModelSpec, now: Answer) -> Answer | None:
    if (grown := host.grown()) is None:
        return None
    then = _verdict(grown[0], model, now["context"], now["sequences"])
    if not then["fits"]:
        effect = "it still does not fit"
    elif not then["tok_s"]:
        effect = "it fits"
    elif not now["tok_s"]:
        effect = f"it fits, at {then['tok_s']:.3g} tokens/s"
    else:
        gain = then["tok_s"] / now["tok_s"]
        effect = f"it runs {gain:.1f} times as fast" if gain >= 1.05 else "it runs no faster"
        effect += f", and holds {then['max_sequences']:,} such sequences, against {now['max_sequences']:,} now"
    keys = ("fits", "missing_bytes", "max_context", "max_sequences", "tok_s")
    return {key: then[key] for key in keys} | {"verdict": f"{grown[1]}, {effect}."}


def _device(part: Share, copies: int) -> Answer:
    sizes = {key: getattr(part, key) for key in ("weights", "kv", "activations", "reserve", "free")}
    sizes["capacity"] = part.device.memory_bytes
    named = {"name": part.device.name, "count": copies, **layer_range(part.layers)}
    return named | {f"{key}_bytes": round(size) for key, size in sizes.items()}
