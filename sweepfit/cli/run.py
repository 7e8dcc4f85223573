"""`sweepfit run`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sweepfit.cli.output import Format, FormatOption, print_data, print_line, print_table, say
from sweepfit.cli.points import exit_if_invalid, print_points

INTERRUPTED = 130
SHIPPED = "quickstart, calibration, gpt-oss-20b, gemma-3, cache-hit or long-protocol"


def command(
    campaign: Annotated[str, typer.Argument(metavar="CAMPAIGN", help=f"A YAML file, or {SHIPPED}.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Results folder. [runs/CAMPAIGN]")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="This model, in place of the campaign's.")] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="The GPU; deployments on others are left out.")
    ] = None,
    tp: Annotated[int | None, typer.Option(metavar="N", help="This tensor-parallel size.")] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Measure this server; start none.")] = None,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Download no weights.")] = False,
    budget_minutes: Annotated[float | None, typer.Option(metavar="N", help="A hard stop, in minutes.")] = None,
    budget_usd: Annotated[float | None, typer.Option(metavar="N", help="A hard stop, in dollars.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would run, its time and its cost.")] = False,
    host: Annotated[str | None, typer.Option(metavar="USER@BOX", help="Measure there, through ssh.")] = None,
    sky: Annotated[
        str | None, typer.Option(metavar="CLOUD", help="Rent machines with SkyPilot: runpod, any...")
    ] = None,
    on_finish: Annotated[str | None, typer.Option(metavar="CMD", help="Run here once the results are safe.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Start the engines of a campaign, measure, audit, fit and report.

    The same command again measures only what is missing.
    """
    given = {name: value for name, value in locals().items() if name != "format"}
    from sweepfit.commands.run import run

    try:
        result = run(**given, progress=True)
    except KeyboardInterrupt:
        say("\nInterrupted. The finished levels are saved, and the same command measures the rest.")
        if on_finish:
            say("--on-finish was not run.")
        if host or (on_finish and not sky):
            say(f"{host or 'The machine'} is still up.")
        raise typer.Exit(INTERRUPTED) from None
    if not print_data(result["levels" if dry_run else "points"] if format is Format.csv else result, format):
        (_print_plan if dry_run else _print_result)(result)
    for error in result.get("errors", ()):
        say(f"error: {error}")
    for note in result["notes"]:
        say(note)
    if result.get("errors"):
        raise typer.Exit(1)
    exit_if_invalid(result.get("points", ()))


def _print_result(result: dict[str, Any]) -> None:
    print_points(result["points"], Format.table)
    if result["prediction"]:
        from sweepfit.cli.predict import print_answers

        print_line("\nA calibrated prediction, for a level that was not measured:")
        print_answers([result["prediction"]])
    print_line()
    for title, key in (("Results", "out"), ("Calibration", "calibration"), ("Report", "report")):
        if result[key]:
            print_line(f"{title}: {result[key]}")
    if any(point["gpu"] == "CPU" for point in result["points"]):
        print_line("Figures from a CPU say nothing about GPUs.")


def _print_plan(plan: dict[str, Any]) -> None:
    deployments: dict[str, dict[tuple[str, str], list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for level in plan["levels"]:
        deployments[level["deployment"]][level["sweep_id"], level["action"]].append(level)
    for deployment, groups in deployments.items():
        print_line(deployment)
        header = ["in", "out", "cached", "levels", "peak tok/s", "minutes", "USD", "action"]
        print_table(header, map(_plan_row, sorted(groups.values(), key=lambda group: group[0]["action"] != "measure")))
        print_line()
    count = sum(level["action"] == "measure" for level in plan["levels"])
    cost = "" if plan["usd"] is None else f" and ${plan['usd']:,.2f}"
    print_line(
        f"{count} levels to measure: about {plan['minutes']:,.0f} machine-minutes{cost}, engine starts included "
        f"({plan['max_minutes']:,.0f} minutes if every window runs to its limit). Nothing was started."
    )


def _plan_row(levels: list[dict[str, Any]]) -> list[object]:
    loads = sorted({level["concurrency"] or level["request_rate"] or 0 for level in levels})
    shown = ",".join(f"{load:g}" if load else "trace" for load in loads) + " req/s" * bool(levels[0]["request_rate"])
    first, peak = levels[0], max(level["pred_output_tok_s"] or 0 for level in levels)
    return [
        *(round(first[name]) for name in ("input_tokens", "output_tokens")),
        f"{first['cache_hit']:.0%}",
        shown + f" ({len(levels)} with repeats)" * (len(levels) > len(loads)),
        peak or None,
        *(sum(level[name] or 0 for level in levels) or None for name in ("minutes", "usd")),
        first["action"],
    ]
