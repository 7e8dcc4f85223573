"""Scores the layouts of large models: each model under a fit that saw no row of its shape.

    python -m benchmarks.layouts ../shared/data [AICONFIGURATOR.csv]

The shipped calibration has seen no row of disaggregated.csv. docs/accuracy.md has the results.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.reference import reference_points
from benchmarks.ship import Recipe, Reference, fit_shared, sample
from sweepfit.fit.observations import sort_points
from sweepfit.fit.pooled import fit_offsets
from sweepfit.fit.validate import errors_of
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.calibration.pooling import shape_name
from sweepfit.results.point import Point

METRICS = ["tokens/s", "TPOT", "TTFT"]
STATED, UNSTATED = "separate pools", "separate pools of unstated size"
TRANSFERRED = "separate pools, after a fit on other models' rows"
UNSTATED_SAMPLE, TRANSFERRED_SAMPLE = 200, 40
SAME_SHAPE = {"nvidia/Qwen3-32B-NVFP4": "Qwen/Qwen3-32B", "zhipuai/GLM-5": "zai-org/GLM-5.1-FP8"}


def point_of(index, row):
    """Where the table gives no count of workers, each pool is taken to be one."""

    def pool(name):
        tp, dp, ep = (int(row[f"{name}_{size}_size"]) for size in ("tp", "attention_dp", "moe_ep"))
        # Replicas of attention share the experts, however those are cut.
        ep = tp * dp if dp > 1 else max(ep, 1)
        return tp, ep, tp * dp * int(np.nan_to_num(row[f"{name}_num_workers"], nan=1))

    (tp, ep, decode_gpus), (prefill_tp, prefill_ep, prefill_gpus) = pool("decode"), pool("prefill")
    users = row.concurrency if row.concurrency > 0 else row.decode_batch_size * decode_gpus / tp
    return Point(
        point_id=str(index), source="disaggregated", model=SAME_SHAPE.get(row.model_path, row.model_path),
        gpu=row.system.removesuffix("_sxm"), engine=row.backend, load_mode="closed", concurrency=int(users),
        weight_dtype=None if "gpt-oss" in row.model_path else {"fp4": "nvfp4"}.get(row.precision, row.precision),
        tp=tp, ep=ep, decode_gpus=decode_gpus, prefill_tp=prefill_tp, prefill_ep=prefill_ep, prefill_gpus=prefill_gpus,
        ttft_mean_ms=row.silicon_ttft_ms, tpot_mean_ms=row.silicon_tpot_ms,
        extra={"nominal_input": row.isl, "nominal_output": row.osl},
    )  # fmt: skip


def scored_sets(data, described):
    table = pd.read_csv(data / "public" / "disaggregated.csv")
    table = table.drop_duplicates(["model_path", "system", "silicon_ttft_ms", "silicon_tpot_ms"])
    stated = table.decode_num_workers.notna()
    for name, rows in ((STATED, table[stated]), (UNSTATED, table[~stated].sample(UNSTATED_SAMPLE, random_state=0))):
        found = sort_points(point_of(*pair) for pair in rows.iterrows())
        print(f"{name}: {len(found.described)} of {len(rows)} distinct rows can be answered", file=sys.stderr)
        yield name, found.described
    yield "separate pools, sweeps-2026", [one for one in described if one.deployment.prefill_gpus]
    yield "data-parallel attention, sweeps-2026", [one for one in described if one.case.lockstep > 1]


def held_out(data):
    described, shipped = reference_points(data).described, load_calibration()
    fitted, sets = Reference(described).fitted, dict(scored_sets(data, described))
    low, high = shipped.widths.scores(measured=False).T
    for shape in sorted({shape_name(one.deployment.model) for rows in sets.values() for one in rows}):
        others = [one for one in fitted if shape_name(one.deployment.model) != shape]
        fit = fit_shared(others, Recipe(**shipped.about["recipe"]))
        cases = [(name, rows, fit) for name, rows in sets.items()]
        if any(shape_name(one.deployment.model) == shape for one in sets[STATED]):
            seen = [one for one in sets[STATED] if shape_name(one.deployment.model) != shape]
            cases.append((TRANSFERRED, sets[STATED], fit_offsets(sample(seen, TRANSFERRED_SAMPLE), fit)))
        for name, rows, calibration in cases:
            if own := [one for one in rows if shape_name(one.deployment.model) == shape]:
                errors, scores = errors_of(own, calibration)
                table = pd.DataFrame(errors, columns=METRICS)
                table[[f"{one} in" for one in METRICS]] = np.where(
                    np.isfinite(errors), (low <= scores) & (scores <= high), np.nan
                )
                ids, models = [one.point.point_id for one in own], [one.point.model for one in own]
                yield table.assign(rows=name, id=ids, model=models, engine=[one.point.engine for one in own])


def line(name, rows):
    """Each cell: the median error, the median of its sign, and the share of measurements inside the interval."""
    cells = []
    for metric in METRICS:
        errors = np.expm1(rows[metric].dropna()) if metric in rows else ()
        inside = f", {rows[f'{metric} in'].mean():.0%} in" if f"{metric} in" in rows else ""
        cells.append(f"{errors.abs().median():.1%} ({errors.median():+.0%}{inside})" if len(errors) else "")
    print(f"| {name} | {len(rows)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    data = Path(sys.argv[1])
    scores = pd.concat(held_out(data))
    stated = scores[scores.rows == STATED]
    print(f"| rows | points | {' | '.join(METRICS)} |\n|---|--:|---|---|---|")
    after = scores[scores.rows == TRANSFERRED].groupby("model")
    by_model = [*stated.groupby("model"), *((f"{model}, after that fit", rows) for model, rows in after)]
    for name, rows in (*scores.groupby("rows"), *by_model, *stated.groupby("engine")):
        line(name, rows)
    if sys.argv[2:]:
        peer = pd.read_csv(sys.argv[2]).set_index("row")
        same = stated[stated.id.astype(int).isin(peer.index)]
        measured = pd.read_csv(data / "public" / "disaggregated.csv").loc[same.id.astype(int)]
        theirs = peer.loc[measured.index, ["tpot_ms", "ttft_ms"]].to_numpy()
        errors = np.log(theirs / measured[["silicon_tpot_ms", "silicon_ttft_ms"]].to_numpy())
        line("sweepfit, on the sample that AIConfigurator answers", same)
        line("AIConfigurator", pd.DataFrame(errors, columns=METRICS[1:]))
