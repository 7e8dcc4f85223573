from sweepfit.cli import labels
from sweepfit.cli.output import Format, FormatOption
from sweepfit.cli.points import exit_if_invalid, print_points


def command(
    paths: labels.Paths,
    model: labels.Model = None,
    gpu: labels.Gpu = None,
    tp: labels.Tp = None,
    weight_dtype: labels.WeightDtype = None,
    concurrency: labels.Concurrency = None,
    rate: labels.Rate = None,
    input_tokens: labels.InputTokens = None,
    output_tokens: labels.OutputTokens = None,
    time_unit: labels.TimeUnit = None,
    format: FormatOption = Format.table,
) -> None:
    """Audit results, ours or another tool's. Exits 3 if a point is invalid."""
    given = {name: value for name, value in locals().items() if name != "format"}
    from sweepfit.commands.check import check

    points = check(**given)
    print_points(points, format)
    exit_if_invalid(points)
