from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_data, print_line, print_table, say
from sweepfit.commands.fit import FitOptions, FitReport, fit
from sweepfit.configs.labels import Labels
from sweepfit.fit.report import Advice, LeftOut, Score
from sweepfit.predict.calibration.file import Measured

_METRICS = {"output_tok_s": "tokens/s", "tpot_mean_ms": "TPOT", "ttft_mean_ms": "TTFT"}
_LISTED = 20


def command(options: FitOptions, format: Format) -> int:
    """Calibrate the predictor on your results, and show its held-out error. Exits 3 if a point was invalid."""
    report = fit(options)
    if print_data(report.findings.held_out if format is Format.csv else report, format):
        for point in report.findings.left_out:
            say(f"left out {_describe(point)}")
    else:
        _print_report(report)
    return SOME_POINTS_INVALID if report.invalid else 0


def _print_report(report: FitReport) -> None:
    findings = report.findings
    print_line(
        f"Fitted {report.points:,} {'point' if report.points == 1 else 'points'}, and wrote {report.calibration}."
    )
    if findings.windows:
        print_line(f"{findings.windows:,} production windows were pooled into points, and held out, by load.")
    for title, small in (
        ("Step-time model", False),
        ("Small step model, for this model and device alone", True),
    ):
        own = [one for one in report.deployments if bool(one.stand_in) == small]
        _list(title, [f"{_subject(one.labels)}{_release(one)}: {len(one.points)} of the points" for one in own])
    curves = [f"{_subject(one.labels)}, over {one.axis}, since {one.reason.split('. ')[0]}" for one in report.curves]
    _list("Regression curves, which hold only for what was swept", curves)
    print_line()
    if findings.held_out:
        header = ["held out", "by", "points", "median error", "P90 error", "median, uncalibrated"]
        print_table(header, map(_score_row, findings.held_out))
        if findings.shipped_has_seen:
            print_line("The shipped calibration rests on some such deployments too, which may flatter these errors.")
    else:
        print_line("No held-out error: that takes at least two loads.")
    _list("Left out", [_describe(point) for point in findings.left_out])
    _list("Far from the rest, and given little weight", [_describe(point) for point in findings.outliers])
    advice = [
        f"{_subject(load)}: --concurrency {load.concurrency} --input-tokens {load.input_tokens:.0f} "
        f"--output-tokens {load.output_tokens:.0f} ({load.narrows_by:.0%} narrower)"
        for load in findings.measure_next
    ]
    _list("To narrow the intervals most, measure", advice)


def _score_row(score: Score) -> list[object]:
    errors = (score.median_error, score.p90_error, score.uncalibrated_median_error)
    return [_METRICS[score.metric], score.method, score.points, *(None if e is None else f"{e:.1%}" for e in errors)]


def _subject(named: Labels | Advice | LeftOut) -> str:
    ranks = f", TP {tp}" if (tp := getattr(named, "tp", None) or 1) > 1 else ""
    return f"{named.model or 'an unnamed model'} on {named.gpu or 'an unnamed device'}{ranks}"


def _release(one: Measured) -> str:
    return f", {one.labels.engine_version}" if one.labels.engine_version and one.in_production else ""


def _describe(point: LeftOut) -> str:
    return f"{_subject(point)}, {point.load}: {point.reason}"


def _list(title: str, lines: list[str]) -> None:
    if len(lines) > _LISTED:
        lines = [*lines[:_LISTED], f"and {len(lines) - _LISTED:,} more: see --format json"]
    if lines:
        print_line("\n  ".join([f"\n{title}:", *lines]))
