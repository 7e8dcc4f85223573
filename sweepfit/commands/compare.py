"""`sweepfit compare`: two runs side by side."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import Share

if TYPE_CHECKING:
    from sweepfit.results.compare import Comparison


class CompareOptions(Options):
    baseline: Annotated[object, Argument("the earlier results, a folder or a file.")]
    candidate: Annotated[object, Argument("the results to judge.")]
    threshold: Annotated[Share, Field(lt=1), Option("The smallest change that matters, such as 5%.")] = 0.05


def compare(options: CompareOptions) -> "list[Comparison]":
    """A row for each metric at each level. One whose `verdict` is "worse" is a regression."""
    from sweepfit.results.audit import audit
    from sweepfit.results.compare import compare_points
    from sweepfit.results.load import load_points

    baseline, candidate = (audit(load_points(path)) for path in (options.baseline, options.candidate))
    rows = compare_points(baseline, candidate, options.threshold)
    if all(row.verdict == "unmatched" for row in rows):
        raise InputError(
            "the baseline and the candidate have no level to pair. "
            "Measure both with the same lengths, load and load mode; `sweepfit check` shows what each holds."
        )
    return rows
