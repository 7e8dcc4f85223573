"""The measurements that the shipped calibration is fitted to and scored on: two public tables, and our own."""

import logging
from dataclasses import replace
from pathlib import Path

from sweepfit import results
from sweepfit.fit.observations import Observation, Sorted, sort_points
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points
from sweepfit.results.point import Point

TABLES = ("sweeps.csv", "sweeps-2026.csv")
OWN_POINTS = Path(results.__file__).parent / "data" / "h200.csv"
# What the tables' own notes say of their sources.
SAME_AUTHOR = {"inferencex-via-aic": "inferencex"}
BROKEN_CLIENT = "sariekr"
VLLM_OF_2024 = ("argonne", "philschmid")
# For rows that give a running batch and no lengths. Such a step's time depends on them only through its KV cache.
UNSTATED_PROMPT, UNSTATED_OUTPUT = 300, 1000


def reference_points(data: Path) -> Sorted:
    logging.getLogger("sweepfit").setLevel(logging.ERROR)  # the tables have many columns of their own
    public = [_as_asked(point) for table in TABLES for point in load_points(data / "public" / table)]
    own = [replace(point, source="sweepfit") for point in load_points(OWN_POINTS)]
    return sort_points(audit(own + [point for point in public if point.source != BROKEN_CLIENT]))


def _as_asked(point: Point) -> Point:
    if stand_in := point.extra.get("predict_as"):
        # A config in models/ is shipped too, under its name, and there with any quantisation that the file leaves out.
        point.model = stand_in.removeprefix("models/").removesuffix(".json").replace("--", "/")
    point.source = SAME_AUTHOR.get(point.source, point.source)
    if point.source in VLLM_OF_2024 and point.engine == "vllm":
        point.engine_version = point.engine_version or "0.5"
    if point.load_mode == "steady_batch" or point.source in ("ml-energy", "voipmonitor"):
        point.input_tokens = point.input_tokens or float(point.extra.get("nominal_input") or 0) or UNSTATED_PROMPT
        point.output_tokens = point.output_tokens or UNSTATED_OUTPUT
    if point.extra.get("dataset") == "padded context, cached":
        point.cache_hit = 1
    return point


def is_scored(observation: Observation) -> bool:
    """vLLM of 2025 and later."""
    return observation.deployment.engine.name == "vllm" and observation.point.source not in VLLM_OF_2024
