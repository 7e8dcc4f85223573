"""Scores the predictor as a new user meets it: each author under a fit that saw nothing of theirs.

    python -m benchmarks.accuracy ../shared/data [AICONFIGURATOR.csv]

An author's fit takes its recipe and its intervals' widths from folds of other authors alone.
docs/accuracy.md has the results.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.reference import reference_points
from benchmarks.ship import UNFITTED, HeldOut, Reference, after_own_points
from sweepfit.fit.validate import errors_of, mean_errors
from sweepfit.predict.model.case import case_of

METRICS = ["tokens/s", "TPOT", "TTFT"]
INSIDE = [f"{name} inside" for name in METRICS]
OURS, START, SIX, PEER = "sweepfit", "its unfitted start", "after six own points", "AIConfigurator"
PLAIN = "asked with no `source`"
DEPLOYMENTS_EACH = 10  # of an author's, at most, for the case of six points
FEATURES = {
    "speculative decoding": lambda deployment: deployment.speculation,
    "expert parallelism": lambda deployment: deployment.ep > 1,
    "data parallelism": lambda deployment: deployment.dp > 1,
    "hybrid models": lambda deployment: deployment.model.state_layers,
}


def load_mode(load):
    return "burst" if load.mode == "closed" and load.requests == load.concurrency else load.mode


def frame(method, held, ends=None):
    """`ends` are the intervals', as normal scores [metric, end]."""
    table = pd.DataFrame(abs(np.expm1(held.errors)), columns=METRICS).assign(method=method)
    table["author"] = [one.deployment.source for one in held.observations]
    table["point_id"] = [one.point.point_id for one in held.observations]
    table["load"] = [load_mode(one.load) for one in held.observations]
    for name, has in FEATURES.items():
        table[name] = [bool(has(one.deployment)) for one in held.observations]
    inside = np.nan if ends is None else (ends[:, 0] <= held.scores) & (held.scores <= ends[:, 1])
    table[INSIDE] = np.where(np.isfinite(held.errors), inside, np.nan)
    return table


def without_source(one):
    """As a plain question, which is taken to be about real text on a current vLLM."""
    deployment = replace(one.deployment, source=None)
    return one._replace(deployment=deployment, case=case_of(deployment, one.load))


def held_out(reference):
    for block in reference.blocks:
        recipe, widths = reference.choose(without=block)
        print(f"Without {', '.join(sorted(block))}: {recipe}, {widths}", file=sys.stderr)
        for author in sorted(block):
            points, fit = reference.scored[author], reference.fit(frozenset([author]), recipe)
            yield frame(OURS, HeldOut(points, *errors_of(points, fit)), widths.scores(measured=False))
            yield frame(START, HeldOut(points, mean_errors(points, UNFITTED), None))
            yield frame(PLAIN, HeldOut(points, mean_errors(list(map(without_source, points)), fit), None))
            if (own := after_own_points(points, fit, DEPLOYMENTS_EACH)).observations:
                yield frame(SIX, own, widths.scores(measured=True))


def aiconfigurator(path, reference):
    answers = pd.read_csv(path).dropna(subset="ttft_ms").set_index("point_id")[["output_tok_s", "tpot_ms", "ttft_ms"]]
    points = [one for own in reference.scored.values() for one in own if one.point.point_id in answers.index]
    errors = np.log(answers.loc[[one.point.point_id for one in points]].to_numpy()) - [one.logs for one in points]
    return frame(PEER, HeldOut(points, errors, None))


def table(title, parts):
    """Each cell: the median over authors of their median errors, and the mean of their shares inside the interval."""
    print(f"\n| {title} | authors | points | {' | '.join(METRICS)} |\n|---|--:|--:|---|---|---|")
    for name, rows in parts:
        errors, inside = rows.groupby("author")[METRICS].median().median(), rows.groupby("author")[INSIDE].mean().mean()
        cells = [
            "" if np.isnan(error) else f"{error:.1%}" if np.isnan(share) else f"{error:.1%} ({share:.0%} in)"
            for error, share in zip(errors, inside, strict=True)
        ]
        print(f"| {name} | {rows.author.nunique()} | {len(rows):,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    found = reference_points(Path(sys.argv[1]))
    reasons = pd.Series([point.reason.split(":")[0] for point in found.left_out]).value_counts().to_dict()
    print(f"{len(found.described)} points; left out: {reasons}; with no description: {len(found.undescribed)}")
    reference = Reference(found.described)
    scores = pd.concat(held_out(reference))
    ours = scores[scores.method == OURS]
    table("method", scores.groupby("method", sort=False))
    if sys.argv[2:]:
        peer = aiconfigurator(sys.argv[2], reference)
        same = scores[scores.point_id.isin(peer.point_id) & scores.method.isin([OURS, START])]
        table("on the rows that AIConfigurator answers", pd.concat([same, peer]).groupby("method", sort=False))
    table("kind", [*ours.groupby("load"), *((name, ours[ours[name]]) for name in FEATURES)])
    table("author", ours.groupby("author"))
    table("author, after six points", scores[scores.method == SIX].groupby("author"))
