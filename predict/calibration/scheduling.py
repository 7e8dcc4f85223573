"""The coefficients by which the closed form imitates the scheduler.

The usual values are set against the simulated scheduler, not measurements. `benchmarks/scheduler.py` scores them.
"""
# ruff: noqa: RUF009 (`prior` makes a field, not a default)

from dataclasses import dataclass
from typing import Generic

from sweepfit.predict.calibration.prior import prior
from sweepfit.predict.model.number import Number


@dataclass(slots=True)
class Scheduling(Generic[Number]):
    wait_steps: Number = prior(0.1, 1.75, 6, 0.5, "scheduler", 1.3)  # steps that a new request waits
    wait_steps_loaded: Number = prior(0, 2.7, 12, 0.7, "scheduler", 1.5)  # more, if all time is prefill
    wave_share: Number = prior(0, 0.66, 1, 1.2, "scheduler", 0.65)  # of the users, those that stay in step
    wave_chunks: Number = prior(0, 2.2, 8, 1.0, "scheduler", 2.2)  # prefill chunks ahead, in such a wave
    wave_decay: Number = prior(0, 0.1, 2, 0.7, "scheduler", 0.7)  # exponent: how soon a wave scatters
    chunk_scale: Number = prior(0.1, 1, 8, 0.6, "scheduler")  # others' unstated token budget over the default
    preemption: Number = prior(0, 0.6, 20, 0.8, "scheduler", 0.5)  # share of prefill redone in a full cache
    queueing: Number = prior(0, 1.8, 4, 0.5, "form", 1)  # multiple of the M/D/1 wait for prefill
    eagerness: Number = prior(0, 0.5, 1, 0.7, "form", 0.7)  # exponent: 1 admits by the prompt alone
    preempted_share: Number = prior(0, 0.98, 1, 0.7, "form", 0.6)  # of a late wait, what TPOT shows
    idle_pool: Number = prior(0.4, 1, 1.6, 0.25, "form")  # the cache that idle histories find, over the computed one
    head_start: Number = prior(0, 0.35, 1.5, 0.7, "form", 0.8)  # batches admitted before a backlog starts
    longest: Number = prior(0, 1.85, 10, 0.5, "form", 3)  # the longest answer's excess, in spreads
    thinning: Number = prior(0, 0.17, 0.5, 0.7, "form", 0.2)  # share of decode saved as a wave drains
    short_answers: Number = prior(0, 0.6, 5, 0.7, "form", 1.5)  # extra weight of their prefill stalls
