"""What the data sheet allows: a bound that no engine can pass, and a stand-in for power."""

import math
from dataclasses import replace

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.coefficients import PRIORS
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import load_of
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.step import Case

# Shares of the rated power: at rest under a server, and for full use of the bandwidth and of the arithmetic units.
_RESTING, _READING, _COMPUTING = 0.26, 0.72, 1.4
_ROUTING = 0.85  # as the coefficient of that name
_MAX_DRAFTED = 8  # tokens: speculation whose settings went unrecorded drafts no more


def ideal_ms(case: Case, running: float, experts_touched: float) -> tuple[float, float]:
    """Reading and computing for one output token, with its share of the prompt, at the peak rates."""
    weights = case.dense_read_ms + case.head_read_ms + case.expert_read_ms * experts_touched
    shortest = 1 - PRIORS["nominal_shortfall"].high * case.lengths_are_nominal
    kv = case.kv_read_ms * (1 - case.kv_dtype_is_guess / 2) * shortest - case.shared_kv_read_ms
    steps = (1 + (case.output_tokens - 1) / case.accepted_tokens) / case.output_tokens
    reading = weights / running * steps + max(kv, 0) * (steps - 1 / case.output_tokens)
    tokens = (case.prefill_tokens * shortest + case.output_tokens - 1) / case.output_tokens
    return reading / case.stages, tokens * (case.dense_math_ms + case.expert_math_ms) / case.stages


def ceiling_tok_s(case: Case) -> float:
    """Reading and computing overlap fully, and every token picks the same experts."""
    running = case.users / case.stages if not case.requests_per_ms else math.inf
    return 1000 * case.replicas / max(ideal_ms(case, max(running, 1), case.expert_share))


def max_output_tok_s(labels: Labels) -> float | None:
    """The hardware's limit for a point, or None where the point says too little, or its model cannot fit."""
    try:
        deployment = deployment_of(labels)
        if stated := deployment.speculation:
            perfect = stated._replace(tokens=max(stated.tokens, _MAX_DRAFTED), acceptance=1)
            deployment = replace(deployment, speculation=perfect)
        return ceiling_tok_s(case_of(deployment, load_of(labels)))
    except InputError:
        return None


def power_share(case: Case, running: float, output_tok_s: float) -> float:
    """Of the rated power. Set by eye from one H200's readings: a stand-in, not a fit."""
    reading, computing = ideal_ms(case, running, 1 - (1 - case.expert_share) ** running**_ROUTING)
    per_ms = output_tok_s / case.replicas / 1000
    return float(min(1.0, _RESTING + (_READING * reading + _COMPUTING * computing) * per_ms))
