from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING

from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_data, print_line, print_table
from sweepfit.commands.compare import CompareOptions, compare

if TYPE_CHECKING:
    from sweepfit.results.compare import Comparison

REGRESSION = 1
_FAILED, _INCOMPLETE = ("worse", "missed", "missing"), ("invalid", "absent")
_NOTES = {
    "noise": "noise: over the threshold or the target, but chance could explain it. Measure more --repeats to tell.",
    "invalid": "invalid: one run failed the audit at this level. `sweepfit check` says why.",
    "unmatched": "unmatched: the other run has no such level, or has several that fit equally well.",
    "missing": "missing: the candidate has no such level.",
    "absent": "absent: a run does not hold this figure, so it was not judged. Goodput needs a target in `bench`.",
    "few_samples": "few_samples: too few requests to reach this percentile, so it passes unproven. Measure longer.",
    "assumed": "assumed: a lone run has no interval, so its noise is a guess. Repeat it to measure the noise.",
}


def command(options: CompareOptions, format: Format) -> int:
    """Set two runs side by side. Exits 1 on a regression or a failed gate, or else 3 if a level cannot be judged."""
    rows = compare(options)
    verdicts = Counter(row.verdict for row in rows)
    failed, incomplete = (any(word in verdicts for word in words) for words in (_FAILED, _INCOMPLETE))
    if not print_data(rows, format):
        for sweep, part in groupby(rows, lambda row: row.sweep):
            _print_sweep(sweep, list(part))
        for word, note in _NOTES.items():
            if any(word in (row.verdict, row.noise_basis) for row in rows):
                print_line(note)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        outcome = "Failed" if failed else "Incomplete" if incomplete else "No regression found"
        print_line(f"{'Regression' if verdicts['worse'] else outcome}: {counts}.")
    return REGRESSION if failed else SOME_POINTS_INVALID if incomplete else 0


def _print_sweep(title: str, rows: "list[Comparison]") -> None:
    print_line(title)
    against = "target" if title.startswith("Targets: ") else "baseline"
    print_table(
        [rows[0].load_unit, "metric", against, "candidate", "change", "noise", "verdict"],
        [
            [
                *(row.load, row.metric, row.baseline, row.candidate),
                None if row.change is None else f"{row.change:+7.1%}",
                None if row.noise is None else f"{row.noise:5.1%}" + f" ({row.noise_basis})" * bool(row.noise_basis),
                row.verdict.upper() if row.verdict in _FAILED + _INCOMPLETE else row.verdict,
            ]
            for row in rows
        ],
    )
    print_line()
