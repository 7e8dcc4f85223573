"""The `sweepfit` command, and how it ends."""

import atexit
import gc
import io
import logging
import os
import sys
from contextlib import suppress
from importlib import import_module

import click

from sweepfit import __version__
from sweepfit.cli.output import Messages, say
from sweepfit.common.errors import SweepfitError

COMMANDS = {
    "run": "Start the engines of a campaign, measure, audit, fit and report.",
    "tune": "Find the vLLM settings with the most throughput within latency targets.",
    "doctor": "Check that a machine can run a campaign, and download nothing.",
    "bench": "Measure a server at each level of load.",
    "check": "Audit results, ours or another tool's.",
    "import": "Bring in other tools' results or a fleet's metrics, and audit them.",
    "watch": "Record how a server does under its own traffic, as points.",
    "fit": "Calibrate the predictor on your results.",
    "predict": "Predict throughput and latency, with 80% intervals.",
    "size": "How many GPUs does a demand need, and what do they cost?",
    "memory": "Will a model fit, and how fast will it run?",
    "report": "Write one self-contained HTML report.",
    "compare": "Set two runs side by side.",
    "ui": "Serve the calculator, or write it as a static site.",
}
QUICK_COMMANDS = ("predict", "size", "memory")
INTERRUPTED = 130


class _Commands(click.Group):
    """Loads only the command that is asked for: loading them all would take longer than a prediction does."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        from sweepfit.cli.flags import click_command  # and pydantic, which --help and --version do without

        module = import_module(f"sweepfit.cli.{cmd_name.replace('import', 'import_results')}")
        return click_command(cmd_name, module.command)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="%(version)s", help="Print the version.")
def sweepfit() -> None:
    """Measure an LLM server, audit the measurements, fit a model to them, and size a fleet from it.

    Exit status: 0 done; 1 failed; 2 bad usage or input; 3 finished, but some points are invalid.
    """


def run(words: list[str]) -> int:
    """Runs a command line, and returns its exit status."""
    logger, warnings = logging.getLogger("sweepfit"), Messages(logging.WARNING)
    logger.addHandler(warnings)
    try:
        status: int = sweepfit.main(words, "sweepfit", standalone_mode=False)
        sys.stdout.flush()
        return status
    except click.ClickException as error:
        if "--header" in words and "extra argument" in error.message:  # which would be the header's secret
            error = click.UsageError("Put each header in quotes: --header 'Name: value'.")
        error.show()
        return error.exit_code
    except click.Abort:
        return INTERRUPTED
    except SweepfitError as error:
        say(f"error: {error}")
        return error.exit_status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        return 1
    except OSError as error:
        say(f"error: {error.filename or 'cannot write the output'}: {error.strerror or error}.")
        return 1
    finally:
        logger.removeHandler(warnings)


def main() -> None:
    if sys.stdout is None:  # it was closed, as by `>&-`
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot print
    if sys.argv[1:2] and sys.argv[1] in QUICK_COMMANDS:
        # These end within a second, of which collecting garbage and starting BLAS threads would be a good part.
        gc.disable()
        atexit.register(gc.freeze)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    status = run(sys.argv[1:])
    with suppress(OSError):  # output that could not be written would fail again as Python exits
        sys.stdout.close()
    sys.exit(status)
