"""How often the audit marks a sound point invalid, or warns of it.

    python benchmarks/false_alarms.py SWEEPS.csv [RESULTS...]

A point is taken as sound unless its `suspect` column is filled, which the audit never reads. Results of clean runs
have no such column, so every flag in them is a false alarm. Exits 1 if over 2% of sound points are invalid, or over 5%
are warned of.
"""

import sys
from collections import Counter

from sweepfit.cli.output import print_table
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points
from sweepfit.results.sweeps import group

MAX_INVALID, MAX_WARNED = 0.02, 0.05


def main(paths):
    rows, causes = [], {"error": Counter(), "warning": Counter()}
    for path in paths:
        for points in group(audit(load_points(path)), lambda point: point.source):
            sound = [point for point in points if not point.extra.get("suspect")]
            suspect = [point for point in points if point.extra.get("suspect")]
            for flag in (flag for point in sound for flag in point.flags):
                causes[flag.severity][flag.code] += 1
            rows.append(
                [
                    points[0].source or path,
                    len(sound),
                    sum(not point.valid for point in sound),
                    sum(bool(point.valid and point.flags) for point in sound),
                    len(suspect),
                    sum(not point.valid for point in suspect),
                    sum(bool(point.flags) for point in suspect),
                ]
            )
    total = ["all", *(sum(column) for column in list(zip(*rows, strict=True))[1:])]
    print_table(["source", "sound", "invalid", "warned", "suspect", "invalid", "flagged"], [*rows, total])
    print(f"\nInvalid: {total[2] / total[1]:.2%} of sound points, by {dict(causes['error'])}")
    print(f"Warned of: {total[3] / total[1]:.2%}, by {dict(causes['warning'])}")
    return int(total[2] > MAX_INVALID * total[1] or total[3] > MAX_WARNED * total[1])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
