"""`sweepfit compare`: two runs side by side."""

from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import Number, Share

if TYPE_CHECKING:
    from sweepfit.results.compare import Comparison


def _measured_percentile(value: object) -> int:
    text = str(value).strip().lower().removeprefix("p").removesuffix("%").removesuffix(".0")
    if text not in ("50", "95", "99"):
        raise ValueError("should be 50, 95 or 99, the percentiles that results hold")
    return int(text)


Percentile = Annotated[int, BeforeValidator(_measured_percentile)]
Target = Annotated[Number, Field(gt=0)]


class CompareOptions(Options):
    baseline: Annotated[object, Argument("the earlier results, a folder or a file.")]
    candidate: Annotated[object, Argument("the results to judge.")]
    threshold: Annotated[Share, Field(lt=1), Option("The smallest change that matters, such as 5%.")] = 0.05
    percentile: Annotated[Percentile | None, Option("Also compare TTFT and TPOT at 50, 95 or 99.")] = None
    goodput: Annotated[bool, Option("Also compare goodput.")] = False
    all_levels: Annotated[bool, Option("Fail if the candidate lacks a level of the baseline.")] = False
    ttft_target_ms: Annotated[Target | None, Option("Fail if a level's TTFT, the mean or --percentile, is over.")] = (
        None
    )
    tpot_target_ms: Annotated[Target | None, Option("The same for TPOT.")] = None


def compare(options: CompareOptions) -> "list[Comparison]":
    """A row for each metric at each level. One whose `verdict` is "worse", "missed" or "missing" fails."""
    from sweepfit.results.audit import audit
    from sweepfit.results.compare import GOODPUT, compare_points, target_rows
    from sweepfit.results.gate import check_targets
    from sweepfit.results.load import load_points

    baseline, candidate = (audit(load_points(path, as_repeats=True)) for path in (options.baseline, options.candidate))
    if any(point.from_production for point in (*baseline, *candidate)):
        advice = "`fit` the baseline, and give that file to `check --calibration` on the candidate"
        raise InputError(f"production windows share no levels to compare. Instead, {advice}.")
    required = [f"{name}_p{options.percentile}_ms" for name in ("ttft", "tpot") if options.percentile]
    required += [GOODPUT] * options.goodput
    rows = compare_points(baseline, candidate, options.threshold, required, options.all_levels)
    if all(row.verdict in ("unmatched", "missing") for row in rows):
        raise InputError(
            "the baseline and the candidate have no level to pair. "
            "Measure both with the same lengths, load and load mode; `sweepfit check` shows what each holds."
        )
    checks = check_targets(candidate, options.ttft_target_ms, options.tpot_target_ms, options.percentile)
    return rows + target_rows(checks, candidate)
