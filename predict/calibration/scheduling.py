"""The coefficients by which the closed form imitates the scheduler."""
# ruff: noqa: RUF009 (`prior` makes a field, not a default)

from dataclasses import dataclass
from typing import Generic

from sweepfit.predict.calibration.prior import prior
from sweepfit.predict.model.number import Number


@dataclass(slots=True)
class Scheduling(Generic[Number]):
    wait_steps: Number = prior(0.1, 1.3, 6, 0.5, "scheduler")  # steps that a new request waits
    wait_steps_loaded: Number = prior(0, 1.5, 12, 0.7, "scheduler")  # more, if all time is prefill
    wave_share: Number = prior(0, 0.65, 1, 1.2, "scheduler")  # of the users, those that stay in step
    wave_chunks: Number = prior(0, 2.2, 8, 1.0, "scheduler")  # prefill chunks ahead, in such a wave
    wave_decay: Number = prior(0, 0.7, 2, 0.7, "scheduler")  # exponent: how soon a wave scatters
    chunk_scale: Number = prior(0.1, 1, 8, 0.6, "scheduler")  # true token budget over the default
    preemption: Number = prior(0, 0.5, 20, 0.8, "scheduler")  # share of prefill redone in a full cache
    queueing: Number = prior(0, 1, 4, 0.5, "form")  # multiple of the M/D/1 wait for prefill
    eagerness: Number = prior(0, 0.7, 1, 0.7, "form")  # exponent: 1 admits by the prompt alone
    preempted_share: Number = prior(0, 0.6, 1, 0.7, "form")  # of a late wait, what TPOT shows
    head_start: Number = prior(0, 0.8, 1.5, 0.7, "form")  # batches admitted before a backlog starts
    longest: Number = prior(0, 3, 10, 0.5, "form")  # the longest answer's excess, in spreads
    thinning: Number = prior(0, 0.2, 0.5, 0.7, "form")  # share of decode saved as a wave drains
    short_answers: Number = prior(0, 1.5, 5, 0.7, "form")  # extra weight of their prefill stalls
