"""`sweepfit compare`: two runs side by side."""

from pathlib import Path

from sweepfit.configs.errors import InputError
from sweepfit.results.audit import audit
from sweepfit.results.compare import Row, compare_points
from sweepfit.results.load import load_points


def compare(baseline: str | Path, candidate: str | Path, *, threshold: float = 0.05) -> list[Row]:
    """A row for each metric at each level. One whose `verdict` is "worse" is a regression."""
    if not 0 <= threshold < 1:
        raise InputError(f"the threshold is {threshold:g}. Give a share from 0 to 1, such as 0.05 for 5%.", "threshold")
    rows = compare_points(audit(load_points(baseline)), audit(load_points(candidate)), threshold)
    if all(row["verdict"] == "unmatched" for row in rows):
        raise InputError(
            f"{baseline} and {candidate} have no level to pair. "
            "Measure both with the same lengths, load and load mode; `sweepfit check` shows what each holds."
        )
    return rows
