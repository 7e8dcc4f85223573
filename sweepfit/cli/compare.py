from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING

from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_data, print_line, print_table
from sweepfit.commands.compare import CompareOptions, compare

if TYPE_CHECKING:
    from sweepfit.results.compare import Comparison

REGRESSION = 1
_NOTES = {
    "noise": "noise: over the threshold, but chance could explain it. Measure more --repeats to tell.",
    "invalid": "invalid: one run failed the audit at this level. `sweepfit check` says why.",
    "unmatched": "unmatched: the other run has no such level, or has several that fit equally well.",
    "assumed": "assumed: a lone run has no interval, so its noise is a guess. Repeat it to measure the noise.",
}


def command(options: CompareOptions, format: Format) -> int:
    """Set two runs side by side. Exits 1 on a regression, or else 3 if a level is invalid."""
    rows = compare(options)
    verdicts = Counter(row.verdict for row in rows)
    if not print_data(rows, format):
        for sweep, part in groupby(rows, lambda row: row.sweep):
            _print_sweep(sweep, list(part))
        for word, note in _NOTES.items():
            if any(word in (row.verdict, row.noise_basis) for row in rows):
                print_line(note)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        outcome = "Regression" if verdicts["worse"] else "Incomplete" if verdicts["invalid"] else "No regression found"
        print_line(f"{outcome}: {counts}.")
    return REGRESSION if verdicts["worse"] else SOME_POINTS_INVALID if verdicts["invalid"] else 0


def _print_sweep(title: str, rows: "list[Comparison]") -> None:
    print_line(title)
    print_table(
        [rows[0].load_unit, "metric", "baseline", "candidate", "change", "noise", "verdict"],
        [
            [
                *(row.load, row.metric, row.baseline, row.candidate),
                row.metric and f"{row.change:+7.1%}",
                row.metric and f"{row.noise:5.1%} ({row.noise_basis})",
                row.verdict.upper() if row.verdict in ("worse", "invalid") else row.verdict,
            ]
            for row in rows
        ],
    )
    print_line()
