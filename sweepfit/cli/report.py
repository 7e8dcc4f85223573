from pathlib import Path
from typing import Annotated

import typer

from sweepfit.cli.labels import Gpu, Model, Paths, Tp
from sweepfit.cli.output import SOME_POINTS_INVALID, Format, FormatOption, print_csv, print_json, print_table, say

Calibration = Annotated[Path | None, typer.Option(help="A file from `sweepfit fit`, for the model's curves.")]


def command(
    paths: Paths,
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: report.html, in the folder.")] = None,
    title: Annotated[str | None, typer.Option(help="The report's heading.")] = None,
    calibration: Calibration = None,
    ttft_target_ms: Annotated[float | None, typer.Option(help="The longest TTFT. Default: the run's.")] = None,
    tpot_target_ms: Annotated[float | None, typer.Option(help="The longest TPOT. Default: the run's.")] = None,
    usd_per_gpu_hour: Annotated[float | None, typer.Option(help="Default: the run's price, or a listed one.")] = None,
    model: Model = None,
    gpu: Gpu = None,
    tp: Tp = None,
    format: FormatOption = Format.table,
) -> None:
    """Write one self-contained HTML report for one run or many."""
    from sweepfit.commands.report import report

    result = report(
        paths,
        out=out,
        title=title,
        calibration=calibration,
        ttft_target_ms=ttft_target_ms,
        tpot_target_ms=tpot_target_ms,
        usd_per_gpu_hour=usd_per_gpu_hour,
        model=model,
        gpu=gpu,
        tp=tp,
    )
    sweeps = result["sweeps"]
    if format is Format.json:
        print_json(result)
    elif format is Format.csv:
        print_csv(sweeps)
    else:
        keys = "title load_unit highest_trusted knee best_load output_tok_s usd_per_million_output_tokens invalid"
        header = ["sweep", "load in", "trusted to", "knee", "best", "tok/s there", "$/M output", "invalid"]
        print_table(header, ([sweep[key] for key in keys.split()] for sweep in sweeps))
        for target in dict.fromkeys(sweep["target"] for sweep in sweeps):
            say(f"Best is the most throughput with: {target}.")
    say(f"Wrote {result['report']}")
    if any(sweep["invalid"] for sweep in sweeps):
        raise typer.Exit(SOME_POINTS_INVALID)
