"""The audit: pure functions from stored points to flags. docs/audit.md lists the rules."""

import math
from collections.abc import Iterable
from copy import copy

from sweepfit.results.audit.flags import has_error
from sweepfit.results.audit.hardware import beyond_hardware, random_tokens, windows_beyond_hardware
from sweepfit.results.audit.point_rules import failures, point_flags
from sweepfit.results.audit.sweep_rules import SWEEP_RULES
from sweepfit.results.point import Point
from sweepfit.results.production.rules import window_flags
from sweepfit.results.sweeps import group, load_of, sweeps


def audit(points: Iterable[Point]) -> list[Point]:
    """Copies of the points, in order, with `valid` and `flags` set afresh. Errors come first among the flags."""
    audited = [copy(point) for point in points]
    windows = (point for point in audited if point.from_production)
    for alike in group(windows, lambda one: (one.sweep_id, one.model, one.gpu, one.tp, one.weight_dtype)):
        for window, impossible in zip(alike, windows_beyond_hardware(alike), strict=True):
            window.flags = [*window_flags(window), *failures(window), *impossible]
    for sweep in sweeps(point for point in audited if not point.from_production):
        prompt_ms = min(point.ttft_mean_ms or math.inf for point in sweep)
        for point in sweep:
            point.flags = [*point_flags(point, prompt_ms), *beyond_hardware(point)]
        top = max(sweep, key=load_of)  # it holds for the whole sweep, so it is said once
        top.flags = [*(top.flags or ()), *random_tokens(top)]
        for rule in SWEEP_RULES:
            for point, flag in list(rule(sweep)):
                point.flags = [*(point.flags or ()), flag]
    for point in audited:
        point.flags = sorted(point.flags or (), key=lambda flag: flag.severity != "error")
        point.valid = not has_error(point.flags)
    return audited
