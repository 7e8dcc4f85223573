"""Adds windows to those of a results folder, so that no moment of a replica counts twice."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.results import store
from sweepfit.results.point import Point
from sweepfit.results.production.demand import end_s, start_s
from sweepfit.results.production.history import digest
from sweepfit.results.production.windows import LENGTHS_S
from sweepfit.results.sweeps import group

_GIVEN = ("model", "gpu", "tp", "weight_dtype")
_ROUNDING_S = 1  # dates are in whole seconds


def usual_length_s(folder: Path) -> float | None:
    """That of the folder's windows, which later ones continue."""
    if not (file := folder / store.POINTS_FILE).exists():
        return None
    rows = store.read_table(file, ["replica", "duration_s"]).to_pylist()
    durations = [row["duration_s"] for row in rows if row.get("replica") and row.get("duration_s")]
    return min(LENGTHS_S, key=lambda length: abs(length - median(durations))) if durations else None


def labelled(windows: list[Point], given: Labels, stored: Sequence[Point]) -> list[Point]:
    """Labels that are not given again are those that the folder has for the same served name."""
    served = sorted({str(window.served_name) for window in windows})
    if len(served) > 1 and given.model in served:
        windows = [window for window in windows if window.served_name == given.model]
    elif len(served) > 1 and given.model:
        advice = f"""Choose one, as with --selector 'model_name="{served[0]}"'"""
        raise InputError(f"--model names one model, and these serve {', '.join(served[:20])}. {advice}.", "selector")
    earlier = {point.served_name: point for point in stored if point.from_production}
    for window in windows:
        _label(window, given, earlier.get(window.served_name) or Labels(model=window.served_name))
    return windows


def _label(window: Point, given: Labels, otherwise: Labels) -> None:
    values = [getattr(given, name) or getattr(otherwise, name) for name in _GIVEN]
    window.model, window.gpu, window.tp, window.weight_dtype = values
    window.sweep_id = digest(window.server_settings, window.spec_decode, values)[:12]


def added(stored: Sequence[Point], windows: Sequence[Point], given: Labels) -> list[Point]:
    """A window that the folder has already takes the labels given, and gives way only to a longer one of itself."""
    points = {point.point_id: point for point in stored}
    had = {own[0].replica: own for own in group((p for p in stored if p.from_production), lambda p: p.replica)}
    for own in group(windows, lambda window: window.replica):
        old = had.get(own[0].replica, [])
        starts, ends = np.array([start_s(one) for one in old]), np.array([end_s(one) for one in old])
        for new in own:
            overlaps_s = np.minimum(ends, end_s(new)) - np.maximum(starts, start_s(new))
            met = [old[index] for index in np.flatnonzero(overlaps_s > _ROUNDING_S)]
            if all(one.point_id == new.point_id and end_s(one) < end_s(new) for one in met):
                points[new.point_id] = new
            for one in met:
                if one.served_name == new.served_name:
                    _label(one, given, one)
    return list(points.values())
