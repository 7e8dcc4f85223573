from pathlib import Path
from typing import Annotated, Any

import typer

from sweepfit.cli import labels
from sweepfit.cli.output import SOME_POINTS_INVALID, Format, FormatOption, print_data, print_line, print_table, say

_NAMES = {"output_tok_s": "tokens/s", "tpot_mean_ms": "TPOT", "ttft_mean_ms": "TTFT"}
_LISTED = 20


def command(
    paths: labels.Paths,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The calibration to write.")] = Path("calibration.json"),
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
    """Calibrate the predictor on your results, and show its held-out error. Exits 3 if a point was invalid."""
    from sweepfit.commands.fit import fit

    result = fit(
        paths,
        out=out,
        model=model,
        gpu=gpu,
        tp=tp,
        weight_dtype=weight_dtype,
        concurrency=concurrency,
        rate=rate,
        time_unit=time_unit,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
    if print_data(result["held_out"] if format is Format.csv else result, format):
        for point in result["left_out"]:
            say(f"left out {_describe(point)}")
    else:
        print_fit(result)
    if result["invalid"]:
        raise typer.Exit(SOME_POINTS_INVALID)


def print_fit(result: dict[str, Any]) -> None:
    print_line(f"Fitted {result['points']:,} point{'s' * (result['points'] != 1)}, and wrote {result['calibration']}.")
    _list("Step-time model", [f"{_deployment(d)}: {d['points']} of the points" for d in result["deployments"]])
    curves = [f"{_deployment(c)}, over {c['axis']}, since {c['reason'].split('. ')[0]}" for c in result["curves"]]
    _list("Regression curves, which hold only for what was swept", curves)
    print_line()
    if scores := result["held_out"]:
        shares = ("median_error", "p90_error", "uncalibrated_median_error")
        rows = [
            [_NAMES[s["metric"]], s["method"], s["points"], *(s[k] if s[k] is None else f"{s[k]:.1%}" for k in shares)]
            for s in scores
        ]
        print_table(["held out", "by", "points", "median error", "P90 error", "median, uncalibrated"], rows)
        if result["shipped_has_seen"]:
            print_line("The shipped calibration rests on some such deployments too, which may flatter these errors.")
    else:
        print_line("No held-out error: that takes at least two loads.")
    _list("Left out", [_describe(point) for point in result["left_out"]])
    _list("Far from the rest, and given little weight", [_describe(point) for point in result["outliers"]])
    advice = [
        f"{_deployment(a)}: --concurrency {a['concurrency']} --input-tokens {a['input_tokens']:.0f} "
        f"--output-tokens {a['output_tokens']:.0f} ({a['narrows_by']:.0%} narrower)"
        for a in result["measure_next"]
    ]
    _list("To narrow the intervals most, measure", advice)


def _deployment(row: dict[str, Any]) -> str:
    ranks = f", TP {row['tp']}" if (row.get("tp") or 1) > 1 else ""
    return f"{row.get('model') or 'an unnamed model'} on {row.get('gpu') or 'an unnamed device'}{ranks}"


def _describe(point: dict[str, Any]) -> str:
    return f"{_deployment(point)}, {point['load']}: {point['reason']}"


def _list(title: str, lines: list[str]) -> None:
    if lines:
        more = [f"and {len(lines) - _LISTED:,} more: see --format json"] * (len(lines) > _LISTED)
        print_line("\n  ".join([f"\n{title}:", *lines[:_LISTED], *more]))
