"""The model over many cases at once, and its slopes."""

from collections.abc import Sequence

import numpy as np

from sweepfit.predict.calibration.coefficients import NAMES, Array, values
from sweepfit.predict.model.serving import ENDLESS, serve
from sweepfit.predict.model.step import Case

# The first three are what a fit matches.
METRICS = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms", "e2e_mean_ms")
# Wide enough to see a little past the kinks of min and max.
_NUDGE = 0.02
_NUDGES = np.vstack([np.zeros(len(NAMES)), _NUDGE * np.eye(len(NAMES))])
_AT_ONCE = 12_000  # numbers in an array, so that the arithmetic stays in the processor's cache


def stack(cases: Sequence[Case]) -> Array:
    return np.array(cases, float).reshape(len(cases), len(Case._fields))


def log_metrics(cases: Array, offsets: Array) -> Array:
    """From offsets [case, variant, coefficient] to the logs of METRICS [case, variant, metric]."""
    logs = np.empty((*offsets.shape[:2], len(METRICS)))
    columns = Case(*cases.T)
    kinds = 2 * (columns.requests_per_ms > 0) + (columns.requests >= ENDLESS)
    for kind in set(kinds.tolist()):
        rows = np.flatnonzero(kinds == kind)
        for part in np.array_split(rows, 1 + len(rows) * offsets.shape[1] // _AT_ONCE):
            case = Case(*np.ascontiguousarray(cases[part].T)[:, None])
            tok_s, ttft, tpot, _ = serve(case, values(offsets[part].swapaxes(0, 1)))
            logs[part] = np.log([tok_s, tpot, ttft, ttft + (case.output_tokens - 1) * tpot]).T
    return logs


def with_slopes(cases: Array, offsets: Array) -> tuple[Array, Array]:
    """From offsets [case, coefficient] to logs [case, metric] and their slopes [case, metric, coefficient]."""
    logs = log_metrics(cases, offsets[:, None] + _NUDGES)
    return logs[:, 0], (logs[:, 1:] - logs[:, :1]).swapaxes(1, 2) / _NUDGE
