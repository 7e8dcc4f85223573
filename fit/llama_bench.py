"""Corrects a llama.cpp host's speeds with the user's own llama-bench runs."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.spec import BITS, ModelSpec, with_precision
from sweepfit.predict.memory.hosts import LlamaCppHost
from sweepfit.predict.memory.llama_cpp import layers_time
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.results.load import load_points
from sweepfit.results.point import Point

PRIOR_RUNS = 0.1  # the shipped prediction counts as this many runs
PARAMS_TOLERANCE = 0.004  # llama-bench rounds the count of parameters


def measured_slowdowns(host: LlamaCppHost, paths: Sequence[Path]) -> tuple[dict[str, float], list[str]]:
    """For each device that was measured, its real time over the predicted one; and notes on what was used."""
    runs = [p for p in load_points(paths) if p.engine == "llama.cpp" and p.tpot_mean_ms]
    ratios: dict[str, dict[bool, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        model, device = _model(run, host.model), _device(run, host)
        if model and device and run.tpot_mean_ms and not 0 < (run.extra.get("gpu_layers") or 0) < model.layers:
            context = (run.input_tokens or 0) + (run.output_tokens or 0) / 2
            predicted = layers_time(model, device, range(model.layers), context, run.concurrency or 1)
            ratios[device.name][model.params == host.model.params].append(run.tpot_mean_ms / predicted.total_ms)
    if not ratios:
        raise InputError(
            "llama_bench has no generation (tg) run of a known model, whole on one of these devices. "
            "Run llama-bench with this model on one card, or with -ngl 0 for the CPU.",
            "llama_bench",
        )
    # Runs of the very model say more than those of others.
    used = {name: found[True] or found[False] for name, found in ratios.items()}
    factors = {name: _slowdown(found) for name, found in used.items()}
    notes = [
        f"{name} ran at {1 / factors[name]:.2f} times the shipped prediction in {len(found)} of your {len(runs)} "
        "llama-bench runs, and its speed is corrected by that."
        for name, found in used.items()
    ]
    if host.cards and any(not run.gpu for run in runs):
        notes.append(f"Runs that name no device were taken to be on {host.cards[0].name}.")
    return factors, notes


def _slowdown(ratios: list[float]) -> float:
    """From measured over predicted times. A median, so that one bad run does no harm, shrunk while they are few."""
    return math.exp(median(map(math.log, ratios)) * len(ratios) / (len(ratios) + PRIOR_RUNS))


def _model(run: Point, asked: ModelSpec) -> ModelSpec | None:
    """llama-bench names only a family, so the count of parameters finds the shape, and the file's size its bits."""
    params_b, weights_gib = run.extra.get("params_b"), run.extra.get("weights_gib")
    if not params_b or not weights_gib:
        return None
    alike = (m for m in (asked, *shipped_models().values()) if abs(m.params / 1e9 / params_b - 1) < PARAMS_TOLERANCE)
    if (model := next(alike, None)) is None:
        return None
    dtype = str(run.weight_dtype).lower().replace(" ", "_")
    model = with_precision(model, "mxfp4_moe" if "mxfp4" in dtype else dtype if dtype in BITS else "q4_k_m")
    weights, bits = weight_bytes(replace(model, vision_params=0)), model.weight_bits or BITS[model.weight_dtype]
    return replace(model, weight_bits=bits * weights_gib * GIB / weights.total)


def _device(run: Point, host: LlamaCppHost) -> Accelerator | None:
    if run.extra.get("gpu_layers") == 0 or not host.cards:
        return host.cpu if run.extra.get("gpu_layers") == 0 or not _card_name(run) else None
    if not run.gpu:
        return host.cards[0]
    name = _card_name(run) or run.gpu
    return next(
        (card for card in host.cards if re.fullmatch(rf"{re.escape(name)}( \d+GB)?( \(edited\))?", card.name)), None
    )


def _card_name(run: Point) -> str | None:
    try:
        return load_accelerator(run.gpu or "", files=False).name
    except InputError:
        return None
