import signal

from sweepfit.cli.import_results import print_folder
from sweepfit.cli.output import Format, say
from sweepfit.commands.watch import WatchOptions, watch


def command(options: WatchOptions, format: Format) -> int:
    """Record how a server does under its own traffic, as points. It sends no load.

    Reads vLLM's or SGLang's /metrics every few seconds, and saves each time, so that it may be killed.
    """
    say(f"Watching {f'for {options.duration:,.0f} s' if options.duration else 'until Ctrl-C'}.")
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a service manager stops it
    try:
        return print_folder(watch(options), options.out, format)
    finally:
        signal.signal(signal.SIGTERM, usual)
