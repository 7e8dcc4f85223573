"""Scores the predictor on points that its fit never saw, beside three others. docs/accuracy.md has the results.

    python benchmarks/accuracy.py SWEEPS.csv [AICONFIGURATOR.csv]

Every fold is fitted from scratch, which takes about ten minutes on one core in all.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import GroupKFold

from sweepfit.fit.pooled import fit_offsets
from sweepfit.fit.ship import WIDTHS, from_scratch, reference_points
from sweepfit.fit.validate import errors_of
from sweepfit.predict.calibration.pooling import shape_name
from sweepfit.predict.model.roofline import ideal_ms
from sweepfit.predict.model.scheduler import tail_ratios

METRICS = ["tokens/s", "TPOT", "TTFT"]
EXPECTED = [f"expected {name}" for name in METRICS]
TAILS = ("ttft_p50", "ttft_p99", "tpot_p50")
FOLDS = 8
GIVEN = 6


def holdouts(observation):
    deployment = observation.deployment
    model, gpu = deployment.model, deployment.gpu
    return {
        "deployment": f"{shape_name(model)} {gpu.name} {deployment.tp} {model.weight_dtype}",
        "model": shape_name(model),
        "GPU": gpu.name,
        # The two InferenceX sources are the same machines.
        "source": (deployment.source or "ours").removesuffix("-via-aic"),
    }


def roofline(observation):
    """The usual calculator, at the data sheet's peaks: every user decodes, and a prompt is read alone."""
    case = observation.case
    running = case.users if not case.requests_per_ms else 1
    tpot = max(ideal_ms(case, running, 1 - (1 - case.expert_share) ** running)) * running
    ttft = case.prefill_tokens * (case.dense_math_ms + case.expert_math_ms) + case.prefill_attention_ms
    tok_s = 1000 * (case.requests_per_ms * case.output_tokens or running / tpot)
    return np.log([tok_s * case.replicas, tpot, max(ttft, tpot / running)])


def boosted(features, logs, plain, train, test):
    """Learns the roofline's error, from the same numbers that the step-time model gets."""
    errors = np.full((len(test), 3), np.nan)
    for i in range(3):
        rows = [row for row in train if np.isfinite(logs[row, i])]
        model = HistGradientBoostingRegressor(loss="absolute_error", max_iter=200, random_state=0)
        model.fit(features.iloc[rows], (logs - plain)[rows, i])
        errors[:, i] = model.predict(features.iloc[test]) + (plain - logs)[test, i]
    return errors


def after_six(observations, keys, test, prior, rng):
    """For each deployment with ten vLLM points or more: six at random are fitted, and the rest are scored."""
    for key in dict.fromkeys(keys[test]):
        rows = rng.permutation([r for r in test if keys[r] == key and observations[r].point.engine == "vllm"])
        if len(rows) >= 10:
            fitted, rest = fit_offsets([observations[r] for r in rows[:GIVEN]], prior), rows[GIVEN:]
            held = [observations[r] for r in rest]
            kinds = ["measured" if fitted.find(o.deployment) else "unmeasured" for o in held]
            yield frame("six points", "sweepfit", rest, *errors_of(held, fitted)).assign(kind=kinds)


def tail_errors(observations, errors, prior):
    for o, error in zip(observations, errors, strict=True):
        if o.point.engine == "vllm" and o.point.ttft_p99_ms and o.point.tpot_mean_ms:
            ratios, means = tail_ratios(o.deployment, o.load, prior), np.exp(o.logs[1:] + error[1:])
            yield {
                t: np.log(means[int("ttft" in t)] * ratios[t] / (getattr(o.point, f"{t}_ms") or np.nan)) for t in TAILS
            }


def frame(case, method, rows, errors, expected=np.nan):
    result = pd.DataFrame(errors, columns=METRICS).assign(case=case, method=method, row=rows, kind="unmeasured")
    result[EXPECTED] = expected
    return result


def held_out(observations):
    logs, plain = np.array([o.logs for o in observations]), np.array([roofline(o) for o in observations])
    features = pd.DataFrame([o.case for o in observations]).join(pd.DataFrame(plain).add_prefix("roofline"))
    for name in ("engine", "source", "gpu"):
        features[name] = pd.Categorical([getattr(o.point, name) for o in observations])
    groups, rng = pd.DataFrame(map(holdouts, observations)), np.random.default_rng(0)
    parts, tails = [frame("nothing", "roofline", range(len(logs)), plain - logs)], []
    for case, keys in groups.items():
        for fold, (train, test) in enumerate(GroupKFold(FOLDS).split(keys, groups=keys)):
            print(f"{case}, fold {fold + 1} of {FOLDS}", file=sys.stderr)
            prior, held = from_scratch([observations[r] for r in train]), [observations[r] for r in test]
            errors, expected = errors_of(held, prior)
            parts += [frame(case, "sweepfit", test, errors, expected)]
            parts += [frame(case, "gradient boosting", test, boosted(features, logs, plain, train, test))]
            if case == "deployment":
                parts += after_six(observations, keys.to_numpy(), test, prior, rng)
                tails += tail_errors(held, errors, prior)
                # A user's own set-up is new to the shipped calibration, as if the source column were not there.
                anonymous = [o._replace(deployment=replace(o.deployment, source="unknown")) for o in held]
                parts += [frame("deployment, source hidden", "sweepfit", test, *errors_of(anonymous, prior))]
    about = pd.DataFrame([{"engine": o.point.engine, "source": o.point.source or "ours"} for o in observations])
    scores = pd.concat(parts, ignore_index=True).join(about, on="row")
    return scores[scores.engine == "vllm"], pd.DataFrame(tails)


def aiconfigurator(path, observations):
    answers = pd.read_csv(path).dropna(subset="ttft_ms").set_index("row")[["output_tok_s", "tpot_ms", "ttft_ms"]]
    rows = [r for r, o in enumerate(observations) if o.point.extra.get("row") in answers.index]
    errors = [np.log(answers.loc[observations[r].point.extra["row"]].to_numpy()) - observations[r].logs for r in rows]
    return frame("nothing", "AIConfigurator", rows, errors)


def table(title, scores, by):
    """Median and P90 of the absolute error, the share of points inside the 80% interval, and their number."""
    print(f"\n### {title}\n\n| " + " | ".join([*by, *METRICS]) + " |\n" + "|---" * (len(by) + 3) + "|")
    for key, rows in scores.groupby(by, sort=False):
        cells = []
        for i, (name, expected) in enumerate(zip(METRICS, EXPECTED, strict=True)):
            known = rows.dropna(subset=name)
            error = abs(np.expm1(known[name]))
            inside = abs(known[name]) <= known[expected] * [getattr(WIDTHS, kind)[i] for kind in known.kind]
            covered = f", {inside.mean():.0%} in" if known[expected].notna().any() else ""
            cells += [
                f"{error.median():.1%} (P90 {error.quantile(0.9):.0%}{covered}, n {len(known)})" if len(known) else ""
            ]
        print("| " + " | ".join([*key, *cells]) + " |")


def report(scores, tails, peer=None):
    ours = scores[scores.method == "sweepfit"]
    table("Held out", scores.sort_values("method", ascending=False, kind="stable"), ["method", "case"])
    table("Without the argonne rows", ours[ours.source != "argonne"], ["case"])
    for case in ("deployment", "source"):
        table(f"By source, with the {case} held out", ours[ours.case == case].sort_values("source"), ["source"])
    if peer is not None:
        same = ours[ours.row.isin(peer.row) & (ours.case != "six points")]
        both = pd.concat([peer.assign(source=peer.row.map(same.groupby("row").source.first())), same])
        table("On the rows that AIConfigurator answers", both, ["method", "case"])
        table("The same, without the argonne rows", both[both.source != "argonne"], ["method", "case"])
    print("\nPercentiles, deployment held out:", abs(np.expm1(tails)).median().round(3).to_dict())
    for kind, rows in ours[ours.case.isin(["deployment", "model", "GPU", "six points"])].groupby("kind"):
        widths = (abs(rows[METRICS]) / rows[EXPECTED].to_numpy()).quantile(0.8)
        print(f"Widths that would cover 80%, {kind}:", widths.round(2).tolist())


if __name__ == "__main__":
    found = reference_points(Path(sys.argv[1]))
    reasons = pd.Series([point.reason.split(":")[0] for point in found.left_out]).value_counts().to_dict()
    print(f"{len(found.described)} points; left out: {reasons}; with no description: {len(found.undescribed)}")
    report(*held_out(found.described), aiconfigurator(sys.argv[2], found.described) if sys.argv[2:] else None)
