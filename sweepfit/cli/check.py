from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_line, say
from sweepfit.cli.points import exit_status, print_points
from sweepfit.commands.check import CheckOptions, examine


def command(options: CheckOptions, format: Format) -> int:
    """Audit results, ours or another tool's. Exits 3 if a point is invalid, or if production has drifted."""
    points, drifts, verdicts = examine(options)
    print_points(points, format)
    for verdict in verdicts:
        (print_line if format is Format.table else say)(verdict)
    return SOME_POINTS_INVALID if drifts else exit_status(points)
