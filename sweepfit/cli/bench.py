import time
from pathlib import Path
from typing import Annotated, Literal

from sweepfit.cli.output import SOME_POINTS_INVALID, Format, say
from sweepfit.cli.points import exit_status, print_points
from sweepfit.commands.bench import BenchOptions, bench
from sweepfit.commands.compare import Percentile
from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option
from sweepfit.results.point import Point
from sweepfit.results.sweeps import describe_load, load_of

GATE_FAILED = 1


class BenchFlags(BenchOptions):
    """Only the command line may name a campaign, leave the folder out, or set a gate."""

    campaign: Annotated[str | None, Argument("a campaign to measure, in place of --url.")] = None
    url: Annotated[str | None, Option("The server, with or without /v1.", metavar="URL")] = None  # type: ignore[assignment]
    out: Annotated[Path | None, Option("Only the levels it lacks are measured. [new, in runs/]")] = None  # type: ignore[assignment]
    percentile: Annotated[
        Percentile | Literal["mean"] | None, Option("Fail if a level misses a target at 50, 95, 99 or the mean.")
    ] = None
    goodput: Annotated[bool, Option("Fail if under 95% of a level's requests meet the targets.")] = False
    all_levels: Annotated[bool, Option("Fail unless every level was measured and is valid.")] = False


def command(options: BenchFlags, format: Format) -> int:
    """Measure a server at each level of load.

    The API key is read from VLLM_API_KEY or OPENAI_API_KEY. Ctrl-C keeps the finished levels.
    Exits 1 on a failed gate, or else 3 if a level is invalid. With --search, one level must pass.
    """
    if options.campaign and options.model_fields_set - {"campaign", "out"}:
        raise InputError("a campaign file holds all the settings but --out. Give the file, or --url and the flags.")
    if not (options.campaign or options.url):
        raise InputError("there is nothing to measure. Give --url http://HOST:PORT, or a campaign file.", "url")
    if (options.percentile or options.goodput) and not options.has_target:
        raise InputError("--percentile and --goodput need --ttft-target-ms or --tpot-target-ms.", "ttft_target_ms")
    out = options.out
    try:
        if options.campaign:
            from sweepfit.commands.run import measure_campaign

            points = measure_campaign(options.campaign, out, progress=True)
        else:
            out = out or Path(time.strftime("runs/bench-%Y%m%d-%H%M%S"))
            points = bench(options.model_copy(update={"out": out, "progress": True}))
            say(f"Results are in {out}")
    except KeyboardInterrupt:
        again = f" with --out {out}" if out else ""
        say(f"\nInterrupted. The finished levels are saved, and the same command{again} measures the rest.")
        raise
    print_points(points, format)
    if options.has_target:
        say(_target_verdict(points))
    return _gate(options, points) or exit_status(points)


def _gate(options: BenchFlags, points: list[Point]) -> int:
    """Says which levels fail the gates that were asked for, and returns the exit status."""
    from sweepfit.bench.search import meets_target
    from sweepfit.results.gate import check_targets

    failed: list[tuple[float, str]] = []
    unjudged: list[tuple[float, str]] = []
    if options.percentile:
        percentile = None if options.percentile == "mean" else options.percentile
        for check in check_targets(points, options.ttft_target_ms, options.tpot_target_ms, percentile):
            load, where = load_of(check.level[0]), f"at {describe_load(check.level[0])}, {check.metric}"
            if check.value_ms is None:
                unjudged.append((load, f"{where} is {check.verdict}"))
                continue
            found = f"{where} is {check.value_ms:,.1f}, for a target of {check.target_ms:g}"
            if check.verdict == "missed":
                failed.append((load, found))
            elif check.verdict != "met":
                say(f"Passed unproven: {found}. Measure for longer, or more --repeats, to tell.")
    for point in (point for point in points if options.goodput and not meets_target(point)):
        why = f"at {describe_load(point)}, under 95% of requests met the targets, or a queue was growing"
        if point.valid and point.goodput_req_s is not None:
            failed.append((load_of(point), why))
        else:
            unjudged.append((load_of(point), f"at {describe_load(point)}, goodput is not known"))
    if options.search:  # which ends on a miss by design
        passed = {load_of(point) for point in points} - {load for load, _ in failed + unjudged}
        failed, unjudged = [] if passed else failed + unjudged, []
    if options.all_levels:
        failed += [(0, f"the level of {describe_load(point)} is invalid") for point in points if not point.valid]
        # A search, and conversations with no levels, choose their own. Only an invalid level ends them early.
        chosen = options.search or (options.conversations and not (options.concurrency or options.rate))
        measured = {(load_of(point), point.repeat) for point in points}
        missing = [x for x in options.levels() if x.load and (x.load, x.repeat) not in measured and not chosen]
        failed += [(0, f"the level of {level} is missing") for level in missing]
    for word, reasons in (("Failed", failed), ("Not judged", unjudged)):
        for _, reason in reasons:
            say(f"{word}: {reason}.")
    return GATE_FAILED if failed else SOME_POINTS_INVALID if unjudged else 0


def _target_verdict(points: list[Point]) -> str:
    from sweepfit.bench.search import meets_target

    best = max(filter(meets_target, points), key=load_of, default=None)
    if best is None:
        return "No level met the target."
    further = " No higher level was measured." if load_of(best) == max(map(load_of, points)) else ""
    return f"Highest load that met the target: {describe_load(best)}, with {best.goodput_req_s:.3g} req/s.{further}"
