from sweepfit.cli.output import Format
from sweepfit.cli.points import exit_status, print_points
from sweepfit.commands.check import check
from sweepfit.commands.shared import ResultFiles


def command(options: ResultFiles, format: Format) -> int:
    """Audit results, ours or another tool's. Exits 3 if a point is invalid."""
    points = check(options)
    print_points(points, format)
    return exit_status(points)
