import sys

from sweepfit.cli.output import Format, print_data, print_line, say
from sweepfit.commands.ui import Page, UiOptions, ui


def command(options: UiOptions, format: Format) -> None:
    """Serve the calculator on this machine: size a fleet, predict, see what fits, and browse results."""

    def announce(url: str) -> None:
        if not print_data(Page(url), format):
            print_line(url)
        sys.stdout.flush()
        say("Serving the calculator. Ctrl-C stops it.")

    ui(options.model_copy(update={"on_ready": announce}))
