from collections import defaultdict
from typing import TYPE_CHECKING

from sweepfit.cli.main import INTERRUPTED
from sweepfit.cli.output import Format, print_data, print_line, print_table, say
from sweepfit.cli.points import exit_status, print_points
from sweepfit.commands.run import MachineOptions, RunOptions, RunResult, run

if TYPE_CHECKING:
    from sweepfit.bench.campaign.plan import Plan, PlannedLevel


def command(options: RunOptions, format: Format) -> int:
    """Start the engines of a campaign, measure, audit, fit and report.

    The same command again measures only what is missing.
    """
    try:
        result = run(options.model_copy(update={"progress": True}))
    except KeyboardInterrupt:
        return interrupted(options)
    if not isinstance(result, RunResult):
        return show_plan(result, format)
    if not print_data(result.points if format is Format.csv else result, format):
        _print_result(result)
    return conclude(result)


def interrupted(options: MachineOptions) -> int:
    say("\nInterrupted. The finished levels are saved, and the same command measures the rest.")
    if options.on_finish:
        say("--on-finish was not run.")
    if options.host or (options.on_finish and not options.sky):
        say(f"{options.host or 'The machine'} is still up.")
    return INTERRUPTED


def show_plan(plan: "Plan", format: Format) -> int:
    if not print_data(plan.levels if format is Format.csv else plan, format):
        _print_plan(plan)
    for note in plan.notes:
        say(note)
    return 0


def conclude(result: RunResult) -> int:
    for line in [*(f"error: {error}" for error in result.errors), *result.notes]:
        say(line)
    return 1 if result.errors else exit_status(result.points)


def _print_result(result: RunResult) -> None:
    print_points(result.points, Format.table)
    if result.prediction:
        from sweepfit.cli.predict import print_answers

        print_line("\nA calibrated prediction, for a level that was not measured:")
        print_answers([result.prediction])
    print_paths(result)


def print_paths(result: RunResult) -> None:
    print_line()
    for title, path in (("Results", result.out), ("Calibration", result.calibration), ("Report", result.report)):
        if path:
            print_line(f"{title}: {path}")
    if any(point.gpu == "CPU" for point in result.points):
        print_line("Figures from a CPU say nothing about GPUs.")


def _print_plan(plan: "Plan") -> None:
    from sweepfit.bench.campaign.plan import Action

    deployments: dict[str, dict[object, list[PlannedLevel]]] = defaultdict(lambda: defaultdict(list))
    for level in plan.levels:
        deployments[level.deployment][level.sweep_id, level.action, level.reason].append(level)
    for deployment, groups in deployments.items():
        print_line(deployment)
        measured_first = sorted(groups.values(), key=lambda group: group[0].action is not Action.MEASURE)
        header = ["in", "out", "cached", "levels", "peak tok/s", "minutes", "USD", "action"]
        print_table(header, map(_plan_row, measured_first))
        print_line()
    count = sum(level.action is Action.MEASURE for level in plan.levels)
    cost = "" if plan.usd is None else f" and ${plan.usd:,.2f}"
    print_line(
        f"{count} levels to measure: about {plan.minutes:,.0f} machine-minutes{cost}, engine starts included "
        f"({plan.max_minutes:,.0f} minutes if every window runs to its limit). Nothing was started."
    )


def _plan_row(levels: list["PlannedLevel"]) -> list[object]:
    first, loads = levels[0], sorted({level.concurrency or level.request_rate or 0 for level in levels})
    unit = f" {'conversations' if first.converses else 'req'}/s" if first.request_rate else ""
    hits = dict.fromkeys(f"{level.cache_hit:.0%}" for level in levels if level.cache_hit is not None)
    repeats = f" ({len(levels)} with repeats)" if len(levels) > len(loads) else ""
    return [
        round(first.input_tokens),
        round(first.output_tokens),
        " to ".join(dict.fromkeys([*hits][:1] + [*hits][-1:])) or None,
        ",".join(f"{load:g}" if load else "trace" for load in loads) + unit + repeats,
        max(level.pred_output_tok_s or 0 for level in levels) or None,
        sum(level.minutes for level in levels) or None,
        sum(level.usd or 0 for level in levels) or None,
        first.verdict,
    ]
