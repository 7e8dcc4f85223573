"""What the data sheet allows: a bound that no engine can pass, and the power that a load draws."""

import math
from dataclasses import replace
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.coefficients import PRIORS
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import load_of
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.step import Case

_ROUTING = 0.85  # as the coefficient of that name
_MAX_DRAFTED = 8  # tokens: speculation whose settings went unrecorded drafts no more


class PowerShares(NamedTuple):
    """Of the rated power. benchmarks/power.py fits them, and the factor."""

    working: float = 0.5  # while any request runs
    reading: float = 0.39  # added at full use of the bandwidth
    computing: float = 1.02  # added at full use of the arithmetic units


FITTED_POWER = PowerShares()
_IDLE_POWER = 0.26  # with no request. Not fitted: every reading is of a server at work.
POWER_FACTOR_80 = 1.31  # 80% of the readings of an author who is held out are within this factor, either way


def ideal_ms(case: Case, running: float, experts_touched: float) -> tuple[float, float]:
    """Reading and computing for one output token, with its share of the prompt, at the peak rates."""
    weights = case.dense_read_ms + case.head_read_ms + case.expert_read_ms * experts_touched
    shortest = 1 - PRIORS["nominal_shortfall"].high * case.lengths_are_nominal
    kv = case.kv_read_ms * (1 - case.kv_dtype_is_guess / 2) * shortest - case.shared_kv_read_ms
    steps = (1 + (case.output_tokens - 1) / case.accepted_tokens) / case.output_tokens
    reading = weights / running * steps + max(kv, 0) * (steps - 1 / case.output_tokens)
    tokens = (case.prefill_tokens * shortest + case.output_tokens - 1) / case.output_tokens
    sharing = case.stages + case.pool_replicas / (case.pool_scale or 1)  # a prefill pool's GPUs do their part
    return reading / sharing, tokens * (case.dense_math_ms + case.expert_math_ms) / sharing


def ceiling_tok_s(case: Case) -> float:
    """Reading and computing overlap fully, and every token picks the same experts."""
    running = case.users / case.stages if not case.requests_per_ms else math.inf
    return 1000 * case.replicas / max(ideal_ms(case, max(running, 1), case.expert_share))


def min_tpot_ms(case: Case) -> float:
    """A step reads the weights that one token meets, and yields every token that it verifies."""
    return (case.dense_read_ms + case.head_read_ms + case.expert_read_ms * case.expert_share) / case.verified_tokens


def max_output_tok_s(labels: Labels) -> float | None:
    """The hardware's limit for a point, or None where the point says too little, or its model cannot fit."""
    try:
        deployment = deployment_of(labels)
        deployment = replace(deployment, model=replace(deployment.model, dense_bits=0))  # a copy may quantise more
        if stated := deployment.speculation:
            perfect = stated._replace(tokens=max(stated.tokens, _MAX_DRAFTED), acceptance=1)
            deployment = replace(deployment, speculation=perfect)
        return ceiling_tok_s(case_of(deployment, load_of(labels)))
    except InputError:
        return None


def power_share(case: Case, running: float, output_tok_s: float, shares: PowerShares = FITTED_POWER) -> float:
    """Of the rated power: a floor, and a part for the share of the time that each peak rate would need."""
    batch = max(running, 1)
    reading_ms, computing_ms = ideal_ms(case, batch, 1 - (1 - case.expert_share) ** batch**_ROUTING)
    floor = _IDLE_POWER + (shares.working - _IDLE_POWER) * min(running, 1)
    per_ms = output_tok_s / case.replicas / 1000
    return float(min(1.0, floor + (shares.reading * reading_ms + shares.computing * computing_ms) * per_ms))
