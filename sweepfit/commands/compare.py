"""`sweepfit compare`: two runs side by side."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import Share


class CompareOptions(Options):
    baseline: Annotated[Path, Argument("the earlier results, a folder or a file.")]
    candidate: Annotated[Path, Argument("the results to judge.")]
    threshold: Annotated[Share, Field(lt=1), Option("The smallest change that matters, such as 5%.")] = 0.05


def compare(options: CompareOptions) -> list[dict[str, object]]:
    """A row for each metric at each level. One whose `verdict` is "worse" is a regression."""
    from sweepfit.results.audit import audit
    from sweepfit.results.compare import compare_points
    from sweepfit.results.load import load_points

    baseline, candidate = (audit(load_points(path)) for path in (options.baseline, options.candidate))
    rows = compare_points(baseline, candidate, options.threshold)
    if all(row["verdict"] == "unmatched" for row in rows):
        raise InputError(
            f"{options.baseline} and {options.candidate} have no level to pair. "
            "Measure both with the same lengths, load and load mode; `sweepfit check` shows what each holds."
        )
    return rows
