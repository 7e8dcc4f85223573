import sys
from pathlib import Path
from typing import Annotated

import typer

from sweepfit.cli.output import Format, FormatOption, print_data, print_line, say
from sweepfit.cli.report import Calibration


def command(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[PATH]...", help="Results to browse.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8642, or a free one if that is taken.")] = None,
    calibration: Calibration = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    format: FormatOption = Format.table,
) -> None:
    """Serve the calculator on this machine: size a fleet, predict, see what fits, and browse results."""
    from sweepfit.commands.ui import ui

    def announce(url: str) -> None:
        if not print_data({"url": url}, format):
            print_line(url)
        sys.stdout.flush()
        say("Serving the calculator. Ctrl-C stops it.")

    ui(*paths or (), port=port, calibration=calibration, no_browser=no_browser, on_ready=announce)
