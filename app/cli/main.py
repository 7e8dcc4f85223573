"""The `sweepfit` command, and how it ends."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from sweepfit.cli.output import say
from sweepfit.configs.errors import SweepfitError

COMMANDS = ("run", "bench", "check", "import", "fit", "predict", "size", "memory", "report", "compare", "ui")
QUICK_COMMANDS = ("predict", "size", "memory")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("sweepfit"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Measure an LLM server, audit the measurements, fit a model to them, and size a fleet from it.

    Exit status: 0 done; 1 failed; 2 bad usage or input; 3 finished, but some points are invalid.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot print
    if sys.argv[1:2] and sys.argv[1] in QUICK_COMMANDS:
        # These end within a second, of which collecting garbage and starting BLAS threads would be a good part.
        gc.disable()
        atexit.register(gc.freeze)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Building every command's options would take longer than a prediction does.
    for name in [name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS:
        app.command(name)(import_module(f"sweepfit.cli.{name.replace('import', 'import_results')}").command)
    try:
        app(prog_name="sweepfit")
    except SweepfitError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
