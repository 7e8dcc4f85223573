"""All that a report shows, as plain data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.fit.calibrate import calibrate
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.rows import predict_rows
from sweepfit.results.schema import POINTS, Point
from sweepfit.results.sweeps import DEPLOYMENT, WORKLOAD, e2e_ms, is_open, load_of, sweeps, title
from sweepfit.web.timeline import results_folders, timeline
from sweepfit.web.verdict import Terms, verdict, workload_of

CURVE_STEPS = 24
_METHOD = (
    *DEPLOYMENT,
    *("max_model_len", "kv_cache_tokens", "random_weights"),
    *WORKLOAD,
    *("input_tokens", "output_tokens", "duration_s", "warmup_s", "seed", "source", "origin", "date", "client_version"),
)


@dataclass(frozen=True)
class Findings:
    """The slow part, which no target or price changes."""

    sweeps: list[dict[str, Any]]
    model: str
    notes: list[str]

    def judged(self, terms: Terms) -> dict[str, Any]:
        sweeps = [sweep | {"points": [dict(point) for point in sweep["points"]]} for sweep in self.sweeps]
        sweeps = [sweep | verdict(sweep["points"], terms) for sweep in sweeps]
        return {"sweeps": sweeps, "model": self.model, "notes": self.notes}


def find(points: list[Point], paths: Sequence[Path], calibration: Calibration | None) -> Findings:
    """From audited points. With no calibration, one is fitted to them. `paths` may hold their requests."""
    model, notes = "The calibrated model" if calibration else "The model fitted to these points", _cautions(points)
    try:
        calibration = calibration or calibrate(points, validate=False)
    except InputError as error:
        notes.append(f"No curve is fitted: {error}")
    ordered = sorted((sorted(sweep, key=load_of) for sweep in sweeps(points)), key=len, reverse=True)
    described, folders = [], results_folders(paths)
    for name, sweep in zip(_names(ordered), ordered, strict=True):
        axis = ("request_rate" if is_open(sweep[0]) else "concurrency") if load_of(sweep[-1]) else None
        predicted = predict_rows(sweep, calibration) if calibration else [{} for _ in sweep]
        shown = [shown_point(point) | predictions(row) for point, row in zip(sweep, predicted, strict=True)]
        for point in (point for point in shown if point["flags"]):
            try:
                point["timeline"] = timeline(point["point_id"], folders)
            except InputError as error:
                notes.append(f"A timeline is missing: {error}")
        described.append(
            {
                "name": name,
                "axis": axis,
                "points": shown,
                "curve": _curve(sweep, axis, calibration) if axis and calibration else [],
                "method": _method(sweep),
                "commands": list(dict.fromkeys(point["command"] for point in sweep if point.get("command"))),
            }
        )
    return Findings(described, model, list(dict.fromkeys(notes)))


def shown_point(point: Point) -> Point:
    """The known columns, and what other tools leave out but their figures imply."""
    shown = {name: value for name, value in point.as_row().items() if value is not None and name in POINTS.names}
    if is_open(point):
        shown.pop("concurrency", None)
    if point.get("tpot_mean_ms"):
        shown.setdefault("request_tok_s", 1000 / point["tpot_mean_ms"])
    if "e2e_mean_ms" not in shown and e2e_ms(point):
        shown |= {"e2e_mean_ms": e2e_ms(point), "latency_basis": "derived"}
    if (total := point.get("num_requests")) and point.get("failed") is not None:
        timeouts, unfinished = point.get("timeouts") or 0, point.get("unfinished") or 0
        counts = {"timeouts": timeouts, "failed": point["failed"] - timeouts, "unfinished": unfinished}
        counts["succeeded"] = max(0, total - sum(counts.values()))
        shown["shares"] = {outcome: 100 * count / total for outcome, count in counts.items()}
    if not shown["flags"]:
        shown.pop("tokens_each_s", None)
    return shown


def predictions(row: dict[str, Any]) -> dict[str, Any]:
    """To six digits, which keeps a report small."""
    figures = {key: value and float(f"{value:.6g}") for key, value in row.items() if key.startswith("pred_")}
    return figures | {"limit": row.get("limit")}


def _curve(sweep: Sequence[Point], axis: str, calibration: Calibration) -> list[dict[str, Any]]:
    """Over the valid loads only: beyond them, the curve would lend its credit to the invalid ones."""
    valid = [point for point in sweep if point["valid"] and load_of(point)]
    if not valid:
        return []
    steps = np.geomspace(load_of(valid[0]), load_of(valid[-1]), CURVE_STEPS)
    loads = sorted({*map(load_of, valid), *(steps if axis == "request_rate" else steps.round().astype(int)).tolist()})
    rows = []
    for load in loads:
        near = min(valid, key=lambda point: abs(np.log(load_of(point) / load)))
        requests = near.get("num_requests") and max(1, round(near["num_requests"] * load / load_of(near)))
        rows.append(near | {axis: load, "num_requests": requests})
    answers = zip(loads, predict_rows(rows, calibration), strict=True)
    return [{axis: load} | predictions(row) for load, row in answers if not row.get("error")]


def _names(ordered: Sequence[Sequence[Point]]) -> list[str]:
    """Titles, with whatever more it takes to tell sweeps apart."""
    names, seen = [], Counter[str]()
    titles = [title(sweep) for sweep in ordered]
    for own, sweep in zip(titles, ordered, strict=True):
        alike = [other[0] for name, other in zip(titles, ordered, strict=True) if name == own]
        differing = (key for key in (*DEPLOYMENT, *WORKLOAD) if len({point.get(key) for point in alike}) > 1)
        name = ", ".join([own, *(f"{key} {sweep[0][key]}" for key in differing if sweep[0].get(key))])
        seen[name] += 1
        names.append(name + f" ({seen[name]})" * (seen[name] > 1))
    return names


def _method(sweep: Sequence[Point]) -> dict[str, Any]:
    method = {}
    for column in _METHOD:
        if values := sorted({point[column] for point in sweep if point.get(column) is not None}):
            ends = (f"{round(end, 2):,.10g}" if isinstance(end, float) else str(end) for end in (values[0], values[-1]))
            method[column] = " to ".join(dict.fromkeys(ends))
    workload = workload_of(sweep[0])
    return method | {key: str(workload[key]) for key in ("lengths", "start") if key in workload}


def _cautions(points: Sequence[Point]) -> list[str]:
    cautions = []
    if any(str(point.get("gpu")).lower().startswith("cpu") for point in points):
        cautions.append("Figures measured on a CPU say nothing about GPUs.")
    if any(point.get("random_weights") for point in points):
        cautions.append(
            "Measured with random weights: a real model may route its experts and accept drafts differently."
        )
    return cautions
