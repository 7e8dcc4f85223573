"""`sweepfit bench`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from sweepfit.cli.output import Format, FormatOption, say
from sweepfit.cli.points import exit_if_invalid, print_points
from sweepfit.common.errors import InputError

INTERRUPTED = 130


def _option(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def command(
    campaign: Annotated[str | None, typer.Argument(help="A campaign to measure, in place of --url.")] = None,
    url: Annotated[str | None, _option("The server, with or without /v1.", "URL", "--url")] = None,
    out: Annotated[Path | None, _option("Only the levels it lacks are measured. [new, in runs/]", "DIR")] = None,
    model: Annotated[str | None, _option("Needed only if the server has several.", "NAME")] = None,
    endpoint: Annotated[str | None, _option("completions or chat. [completions]", "NAME")] = None,
    concurrency: Annotated[str | None, _option("Users at each level. [1,4,8,16,32,64,128,256,512]", "N,N")] = None,
    rate: Annotated[str | None, _option("An open loop instead: requests a second at each level.", "R,R")] = None,
    arrivals: Annotated[str | None, _option("poisson, constant or bursty. [poisson]", "NAME")] = None,
    input_tokens: Annotated[int | None, _option("Prompt length. [1000, or what fits]", "N")] = None,
    output_tokens: Annotated[int | None, _option("Output length. [1000, or what fits]", "N")] = None,
    lengths: Annotated[str | None, _option("jitter, fixed, uniform or lognormal. [jitter]", "NAME")] = None,
    cache_hit: Annotated[float | None, _option("Share of each prompt that is a common prefix.", "0..1")] = None,
    prompts: Annotated[Path | None, _option("Your own prompts, as JSON lines.", "FILE")] = None,
    trace: Annotated[Path | None, _option("Replay an Azure or Mooncake trace.", "FILE")] = None,
    duration_s: Annotated[float | None, _option("An exact window, with no stop rule.", "S", "--duration")] = None,
    max_duration_s: Annotated[float | None, _option("The stop rule's limit. [60]", "S", "--max-duration")] = None,
    warmup_s: Annotated[float | None, _option("Least warm-up. [until steady]", "S", "--warmup")] = None,
    cooldown_s: Annotated[float | None, _option("Keep the load on after the window. [0]", "S", "--cooldown")] = None,
    start: Annotated[str | None, _option("equilibrium or together. [equilibrium]", "NAME")] = None,
    timeout_s: Annotated[float | None, _option("Limit for a request. [3600]", "S", "--timeout")] = None,
    stall_s: Annotated[float | None, _option("Limit for a silence. [30]", "S", "--stall")] = None,
    repeats: Annotated[int | None, _option("Times to measure each level. [1]", "N")] = None,
    seed: Annotated[int | None, _option("For lengths and arrivals. [0]", "N")] = None,
    ttft_target_ms: Annotated[float | None, _option("Count goodput under this TTFT.", "MS")] = None,
    tpot_target_ms: Annotated[float | None, _option("Count goodput under this TPOT.", "MS")] = None,
    search: Annotated[bool, typer.Option("--search", help="Find the highest load that meets the targets.")] = False,
    gpu: Annotated[str | None, _option("The server's GPU, for the audit and the fit.", "NAME")] = None,
    tp: Annotated[int | None, _option("The server's tensor-parallel size.", "N")] = None,
    weight_dtype: Annotated[str | None, _option("The server's precision, if not the model's own.", "NAME")] = None,
    max_num_seqs: Annotated[int | None, _option("The server's --max-num-seqs, if it was set.", "N")] = None,
    processes: Annotated[int | None, _option("Client processes. [as many as needed]", "N")] = None,
    retry_invalid: Annotated[bool, typer.Option("--retry-invalid", help="Measure invalid levels again.")] = False,
    format: FormatOption = Format.table,
) -> None:
    """Measure a server at each level of load.

    The API key is read from VLLM_API_KEY or OPENAI_API_KEY. Ctrl-C keeps the finished levels.
    """
    given = {name: value for name, value in locals().items() if value is not None and value is not False}
    del given["format"]
    if campaign and given.keys() - {"campaign", "out"}:
        raise InputError("a campaign file holds all the settings but --out. Give the file, or --url and the flags.")
    if not (campaign or url):
        raise InputError("there is nothing to measure. Give --url http://HOST:PORT, or a campaign file.", "url")
    if not campaign:
        given.setdefault("out", Path(time.strftime("runs/bench-%Y%m%d-%H%M%S")))
    try:
        points = _measure(given)
    except KeyboardInterrupt:
        again = f" with --out {given['out']}" if "out" in given else ""
        say(f"\nInterrupted. The finished levels are saved, and the same command{again} measures the rest.")
        raise typer.Exit(INTERRUPTED) from None
    print_points(points, format)
    if ttft_target_ms or tpot_target_ms:
        say(_target_verdict(points))
    exit_if_invalid(points)


def _measure(given: dict[str, Any]) -> list[dict[str, Any]]:
    if "campaign" in given:
        from sweepfit.commands.run import measure_campaign

        return measure_campaign(given["campaign"], given.get("out"), progress=True)

    from sweepfit.commands.bench import bench

    points = bench(**given, progress=True)
    say(f"Results are in {given['out']}")
    return points


def _target_verdict(points: list[dict[str, Any]]) -> str:
    from sweepfit.bench.search import meets_target
    from sweepfit.results.sweeps import describe_load, load_of

    best = max(filter(meets_target, points), key=load_of, default=None)
    if best is None:
        return "No level met the target."
    further = " No higher level was measured." * (load_of(best) == max(map(load_of, points)))
    return f"Highest load that met the target: {describe_load(best)}, with {best['goodput_req_s']:.3g} req/s.{further}"
