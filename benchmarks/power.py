"""Fits the constants of `power_share` to measured power and throughput, and scores them with each author held out.

python benchmarks/power.py ../shared/data
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from sweepfit import results
from sweepfit.common.errors import InputError
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import load_of
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.roofline import PowerShares, power_share
from sweepfit.predict.model.step import Case
from sweepfit.results.load import load_points

UNSTATED_PROMPT_TOKENS = 500  # ML.ENERGY does not publish its prompts' lengths
START = PowerShares(0.3, 0.5, 0.5)


class Reading(NamedTuple):
    author: str
    case: Case
    running: float  # on one replica
    output_tok_s: float
    share: float  # of the rated power
    unified: bool  # the rating is then of the whole chip, and the reading of its GPU alone


def readings(data):
    files = [*(data / "public").glob("sweeps*.csv"), Path(results.__file__).parent / "data" / "h200.csv"]
    for point in (point for file in files for point in load_points(file)):
        if not (point.power_w and point.output_tok_s):
            continue
        model = point.extra.get("predict_as") or point.model
        model = str(data / model) if model.startswith("models/") else model
        point = replace(point, model=model, input_tokens=point.input_tokens or UNSTATED_PROMPT_TOKENS)
        try:
            deployment = deployment_of(point)
            case = case_of(deployment, load_of(point))
        except InputError:
            continue
        running = point.output_tok_s * point.tpot_mean_ms / 1000 if point.tpot_mean_ms else point.concurrency
        share = point.power_w / (deployment.gpus * deployment.gpu.tdp_w)
        author, running = point.source or "ours", max(running / case.replicas, 1)
        yield Reading(author, case, running, point.output_tok_s, share, deployment.gpu.unified)


def log_errors(rows, shares):
    return np.log([power_share(row.case, row.running, row.output_tok_s, shares) / row.share for row in rows])


def author_weights(rows):
    counts = Counter(row.author for row in rows)
    return np.array([1 / counts[row.author] / len(counts) for row in rows])


def fit(rows):
    scale = np.sqrt(author_weights(rows))
    found = least_squares(lambda x: scale * log_errors(rows, PowerShares(*x)), START, bounds=(0, np.inf))
    return PowerShares(*found.x.round(2).tolist())


def main(data):
    everything = sorted(readings(data), key=lambda row: row.author)
    rows, unified = ([row for row in everything if row.unified == wanted] for wanted in (False, True))
    errors, shares = [], fit(rows)
    for author in dict.fromkeys(row.author for row in rows):
        own = [row for row in rows if row.author == author]
        errors += (held := log_errors(own, fit([row for row in rows if row.author != author]))).tolist()
        unseen, seen = (np.median(np.abs(np.expm1(logs))) for logs in (held, log_errors(own, shares)))
        print(f"{author}: {len(own)} readings, median error {unseen:.1%} held out, {seen:.1%} fitted")
    width = np.quantile(np.abs(errors), 0.8, weights=author_weights(rows), method="inverted_cdf")
    print(f"80% within a factor of {np.exp(width):.2f}, held out. Fitted on all: {shares}")
    ratio = np.exp(np.median(log_errors(unified, shares)))
    print(f"unified memory, not fitted: {len(unified)} readings, of which we predict {ratio:.1f} times")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
