import shlex
import sys

from sweepfit.cli.output import Format, print_data, print_line, say
from sweepfit.commands.ui import Page, Site, UiOptions, ui


def command(options: UiOptions, format: Format) -> None:
    """Serve the calculator on this machine: size a fleet, predict, see what fits, and browse results.

    With --static, write it as files that need no server of ours: they run the same Python in the browser.
    """

    def announce(url: str) -> None:
        if not print_data(Page(url), format):
            print_line(url)
        sys.stdout.flush()
        say("Serving the calculator. Ctrl-C stops it.")

    site = ui(options.model_copy(update={"on_ready": announce}))
    if isinstance(site, Site) and not print_data(site, format):
        print_line(f"Wrote {site.folder} ({site.size_mb} MB). Copy it to any static host, or try it with:")
        print_line(shlex.join(["python", "-m", "http.server", "--bind", "127.0.0.1", "--directory", site.folder]))
