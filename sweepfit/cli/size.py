from pathlib import Path
from typing import Annotated, Any

import typer

from sweepfit.cli import memory as shared
from sweepfit.cli.output import Format, FormatOption, cell, print_csv, print_data, print_line, print_table, say


def command(
    rate: Annotated[str | None, typer.Option(metavar="N", help="Demand: requests a second.")] = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N", help="Demand: users with a request in flight.")
    ] = None,
    tokens_per_day: Annotated[str | None, typer.Option(metavar="N", help="Demand: such as 500M or 2B.")] = None,
    tokens_per_month: Annotated[str | None, typer.Option(metavar="N", help="Demand: such as 1T, in 30 days.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Demand: a trace of requests, as `bench` takes.")] = None,
    tokens: Annotated[str, typer.Option(help="What tokens count: total (prompt and output) or output.")] = "total",
    input_tokens: Annotated[float | None, typer.Option(help="The mean prompt length.")] = None,
    output_tokens: Annotated[float | None, typer.Option(help="The mean output length.")] = None,
    cache_hit: Annotated[
        str | None, typer.Option(metavar="N", help="The cached share of a prompt: 0.7 or 70%.")
    ] = None,
    ttft_target_ms: Annotated[float | None, typer.Option(help="The longest time to the first token.")] = None,
    tpot_target_ms: Annotated[float | None, typer.Option(help="The longest time for each later token.")] = None,
    percentile: Annotated[
        str | None, typer.Option(metavar="N", help="Of the targets: 50, 95, 99. Default: mean.")
    ] = None,
    utilization: Annotated[str, typer.Option(metavar="N", help="The share of a replica's highest load to use.")] = "1",
    peak_to_mean: Annotated[float, typer.Option(help="Size for a peak this many times the demand.")] = 1.0,
    spares: Annotated[int, typer.Option(help="Replicas to add.")] = 0,
    model: Annotated[str | None, typer.Option(help="A Hugging Face id, a config.json, or counts such as 70B.")] = None,
    gpu: Annotated[str | None, typer.Option(help="A name or a file. Default: search for the cheapest.")] = None,
    tp: Annotated[int | None, typer.Option(help="Tensor parallelism. Default: the cheapest.")] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline parallelism. Default: only if needed.")] = None,
    weight_dtype: shared.WeightDtype = None,
    kv_dtype: shared.KvDtype = "auto",
    max_num_seqs: Annotated[int | None, typer.Option(help="As vLLM's flag.")] = None,
    draft_model: shared.DraftModel = None,
    draft_tokens: shared.DraftTokens = 3,
    acceptance: shared.Acceptance = 0.7,
    tokens_per_gpu_s: Annotated[
        str | None, typer.Option(metavar="N", help="Your own figure: plain arithmetic.")
    ] = None,
    usd_per_gpu_hour: Annotated[float | None, typer.Option(help="Your price for the GPU.")] = None,
    prices: Annotated[Path | None, typer.Option(help="Your prices: a CSV of gpu and usd_per_gpu_hour.")] = None,
    calibration: shared.CalibrationFile = None,
    format: FormatOption = Format.table,
) -> None:
    """How many GPUs does a demand need, and what do they cost? Give one demand."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "format"}
    from sweepfit.commands.size import size

    answer = size(**arguments)
    if format is Format.csv and answer["options"]:
        print_csv(answer["options"])
        say("\n".join(answer["notes"]))  # the rows have no place for them, and they qualify the ranking
        return
    if print_data(answer, format):
        return
    _print(answer)
    if answer["calibrated"]:
        print_line("\nThe calibrated model, in which a prompt token and an output token differ in cost:\n")
        _print(answer["calibrated"])


def _range(a: dict[str, Any]) -> str:
    return f"{a['gpus_lo']:,} to {a['gpus_hi']:,}" if a["gpus_hi"] else f"{a['gpus_lo']:,} or more"


def _usd(value: float | None) -> str | None:
    return None if value is None else f"${cell(value)}"


def _price(a: dict[str, Any]) -> str | None:
    origin = ", ".join(filter(None, (a["price_provider"], a["price_as_of"])))
    return f"${a['usd_per_gpu_hour']:g} ({origin})" if a["usd_per_gpu_hour"] else None


def _print(a: dict[str, Any]) -> None:
    if not a["feasible"]:
        print_line(f"No deployment meets this. {a['obstacle']}")
        shared.print_notes(a["notes"])
        return
    fleet = f"{a['gpus']:,} x {a['gpu']}" if a["gpu"] else f"{a['gpus']:,} GPU{'s' * (a['gpus'] > 1)}"
    if a["method"] == "arithmetic":
        print_line(f"{fleet}, by arithmetic.\n")
    else:
        layout = f"tp {a['tp']}" + f", pp {a['pp']}" * (a["pp"] > 1) + f", {a['weight_dtype']}"
        print_line(f"{fleet} (80% range: {_range(a)}), as {a['replicas']:,} x ({layout}).\n")
    for line in a["working"]:
        print_line(line)
    print_line()
    for label, fact in _facts(a).items():
        if fact:
            print_line(f"{label:20}{fact}")
    if a["options"]:
        _print_options(a["options"])
    print_line()
    moves = [[row[key] for key in ("input", "low", "gpus_at_low", "high", "gpus_at_high")] for row in a["sensitivity"]]
    print_table(
        ("what moves it most", "at", "GPUs", "at", "GPUs"), [["none" if x is None else x for x in row] for row in moves]
    )
    print_line()
    shared.print_notes(a["notes"])


def _facts(a: dict[str, Any]) -> dict[str, Any]:
    point, price = a["operating_point"], a["usd_per_gpu_hour"]
    of_output = a["usd_per_million_output_tokens"] if a["demand"]["tokens"] == "total" else None
    return {
        "a replica, at peak": point
        and f"{cell(point['req_s'])} requests/s, {cell(point['running'])} running, "
        f"{cell(point['output_tok_s'])} output tokens/s; limit: {a['limit']}",
        "latency": point
        and f"TTFT {cell(point['ttft_ms'])} ms, TPOT {cell(point['tpot_ms'])} ms "
        + (f"(P{point['percentile']})" if point["percentile"] else "(means)"),
        "basis": a["basis_note"],
        "a GPU-hour": _price(a),
        "cost": price
        and f"{_usd(a['usd_per_month'])} a month; {_usd(a['usd_per_million_tokens'])} a million tokens"
        + f", or {_usd(of_output)} a million output tokens" * bool(of_output),
        "tokens/s per $/hour": price and cell(a["tok_s_per_usd_hour"]),
        "tokens per joule": a["tokens_per_joule"] and f"{cell(a['tokens_per_joule'])} (from the GPUs' rated power)",
        "GPUs by cache hit": ", ".join(
            f"{cell(row['gpus'] or 'none')} at {row['cache_hit']:.0%}" for row in a["cache"]
        ),
        "the cache saves": a["cache_saves_gpus"]
        and f"{a['cache_saves_gpus']:,} GPU{'s' * (a['cache_saves_gpus'] > 1)}"
        + f", {_usd(a['cache_saves_usd_per_month'])} a month" * bool(price),
        "command": not a["options"] and a["command"],
    }


def _print_options(options: list[dict[str, Any]]) -> None:
    print_line()
    rows = [
        {"#": rank, "gpu": o["gpu"], "weights": o["weight_dtype"], "tp": o["tp"], "pp": o["pp"], "GPUs": o["gpus"]}
        | {"80% range": _range(o), "$ a month": o["usd_per_month"], "$ a million": o["usd_per_million_tokens"]}
        | {"TTFT ms": o["operating_point"]["ttft_ms"], "TPOT ms": o["operating_point"]["tpot_ms"], "basis": o["basis"]}
        | {"a GPU-hour": _price(o)}
        for rank, o in enumerate(options, 1)
    ]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    print_line()
    for rank, option in enumerate(options, 1):
        print_line(f"{rank}  {option['command']}")
