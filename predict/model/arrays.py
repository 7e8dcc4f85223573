"""The model over many cases at once, and its Jacobian."""

from collections.abc import Sequence

import numpy as np

from sweepfit.predict.calibration.coefficients import NAMES, Coefficients, values_at
from sweepfit.predict.model.batch import ENDLESS
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.serving import serve
from sweepfit.predict.model.step import Case, as_run

FITTED_METRICS = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")
METRICS = (*FITTED_METRICS, "e2e_mean_ms")
# The step of the finite differences: wide enough to see a little past the kinks of min and max.
_NUDGE = 0.02
_NUDGES = np.vstack([np.zeros(len(NAMES)), _NUDGE * np.eye(len(NAMES))])
_AT_ONCE = 12_000  # numbers in an array, so that the arithmetic stays in the processor's cache


def stack(cases: Sequence[Case]) -> Array:
    return np.array(cases, float).reshape(len(cases), len(Case._fields))


def log_metrics(cases: Array, offsets: Array) -> Array:
    """From offsets [case, variant, coefficient] to the logs of METRICS [case, variant, metric]."""
    logs = np.empty((*offsets.shape[:2], len(METRICS)))
    columns: Case[Array] = Case(*cases.T)
    # `serve` takes one kind at a time.
    kinds = 4 * (columns.stale_size > 0) + 2 * (columns.requests_per_ms > 0) + (columns.requests >= ENDLESS)
    kinds[columns.pool_replicas > 0] = -1
    for kind in set(kinds.tolist()):
        rows = np.flatnonzero(kinds == kind)
        for part in np.array_split(rows, 1 + len(rows) * offsets.shape[1] // _AT_ONCE):
            case: Case[Array] = Case(*np.ascontiguousarray(cases[part].T)[:, None])
            coef: Coefficients[Array] = Coefficients(*np.ascontiguousarray(values_at(offsets[part]).T))
            tok_s, ttft, tpot, *_ = serve(as_run(case, coef), coef)
            logs[part] = np.log([tok_s, tpot, ttft, ttft + (case.output_tokens - 1) * tpot]).T
    return logs


def with_jacobian(cases: Array, offsets: Array) -> tuple[Array, Array]:
    """From offsets [case, coefficient] to logs [case, metric] and their Jacobian [case, metric, coefficient]."""
    logs = log_metrics(cases, offsets[:, None] + _NUDGES)
    return logs[:, 0], (logs[:, 1:] - logs[:, :1]).swapaxes(1, 2) / _NUDGE
