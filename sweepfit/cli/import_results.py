from pathlib import Path
from typing import Annotated

import typer

from sweepfit.cli import labels
from sweepfit.cli.output import Format, FormatOption, say
from sweepfit.cli.points import exit_if_invalid, print_points

# What `fit` needs to know of a point, and the flag that gives it.
_NEEDED = {"model": "--model", "gpu": "--gpu", "input_tokens": "--input-tokens", "output_tokens": "--output-tokens"}


def command(
    paths: labels.Paths,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The results folder to add to.")],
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
    """Bring in other tools' results, and audit them. Exits 3 if a point is invalid.

    Reads vllm bench serve, SGLang, GuideLLM, AIPerf, genai-perf, inference-perf, llmperf, llama-bench, InferenceMAX
    and CSV. Importing a file again adds nothing, and corrects its labels.
    """
    given = {name: value for name, value in locals().items() if name != "format"}
    from sweepfit.commands.import_results import import_results
    from sweepfit.results.sweeps import load_of

    points = import_results(**given)
    print_points(points, format)
    say(f"{out} now holds {len(points):,} point{'s' * (len(points) != 1)}.")
    lacking = [flag for name, flag in _NEEDED.items() if any(point.get(name) is None for point in points)]
    lacking += ["--concurrency or --rate"] * (not all(map(load_of, points)))
    if lacking:
        say(f"Some points lack what `fit` needs. Import their files again with {', '.join(lacking)}.")
    exit_if_invalid(points)
