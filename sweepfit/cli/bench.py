import time
from pathlib import Path
from typing import Annotated

from sweepfit.cli.output import Format, say
from sweepfit.cli.points import exit_status, print_points
from sweepfit.commands.bench import BenchOptions, bench
from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option
from sweepfit.results.point import Point


class BenchFlags(BenchOptions):
    """Only the command line may name a campaign, or leave the folder out."""

    campaign: Annotated[str | None, Argument("a campaign to measure, in place of --url.")] = None
    url: Annotated[str | None, Option("The server, with or without /v1.", metavar="URL")] = None  # type: ignore[assignment]
    out: Annotated[Path | None, Option("Only the levels it lacks are measured. [new, in runs/]")] = None  # type: ignore[assignment]


def command(options: BenchFlags, format: Format) -> int:
    """Measure a server at each level of load.

    The API key is read from VLLM_API_KEY or OPENAI_API_KEY. Ctrl-C keeps the finished levels.
    """
    if options.campaign and options.model_fields_set - {"campaign", "out"}:
        raise InputError("a campaign file holds all the settings but --out. Give the file, or --url and the flags.")
    if not (options.campaign or options.url):
        raise InputError("there is nothing to measure. Give --url http://HOST:PORT, or a campaign file.", "url")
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
    return exit_status(points)


def _target_verdict(points: list[Point]) -> str:
    from sweepfit.bench.search import meets_target
    from sweepfit.results.sweeps import describe_load, load_of

    best = max(filter(meets_target, points), key=load_of, default=None)
    if best is None:
        return "No level met the target."
    further = " No higher level was measured." if load_of(best) == max(map(load_of, points)) else ""
    return f"Highest load that met the target: {describe_load(best)}, with {best.goodput_req_s:.3g} req/s.{further}"
