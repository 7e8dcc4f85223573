from pathlib import Path

from sweepfit.cli.output import Format, say
from sweepfit.cli.points import exit_status, print_points
from sweepfit.commands.import_results import ImportOptions, import_results
from sweepfit.results.point import Point
from sweepfit.results.sweeps import load_of

# What `fit` needs to know of a point, and the flag that gives it.
_NEEDED = {"model": "--model", "gpu": "--gpu", "input_tokens": "--input-tokens", "output_tokens": "--output-tokens"}


def command(options: ImportOptions, format: Format) -> int:
    """Bring in other tools' results or a fleet's metrics, and audit them. Exits 3 if a point is invalid.

    Reads vllm bench serve, SGLang, GuideLLM, AIPerf, genai-perf, inference-perf, llmperf, llama-bench, InferenceMAX
    and CSV; and vLLM's or SGLang's metrics, from Prometheus or from dumps. Importing again adds only what is
    new, and corrects the labels.
    """
    return print_folder(import_results(options), options.out, format)


def print_folder(points: list[Point], out: Path, format: Format) -> int:
    print_points(points, format)
    say(f"{out} now holds {len(points):,} {'point' if len(points) == 1 else 'points'}.")
    useful = [point for point in points if point.valid or not point.from_production]
    lacking = [flag for name, flag in _NEEDED.items() if any(getattr(point, name) is None for point in useful)]
    if not all(load_of(point) or point.flagged("irregular_load") for point in useful):
        lacking.append("--concurrency or --rate")
    if lacking:
        say(f"Some points lack what `fit` needs. Import them again with {', '.join(lacking)}.")
    return exit_status(points)
