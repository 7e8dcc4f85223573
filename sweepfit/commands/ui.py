"""`sweepfit ui`: the calculator, served on loopback or written as a static site."""

import logging
import os
import socket
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Annotated, NamedTuple

from pydantic import Field

from sweepfit.commands.shared import CalibrationFile
from sweepfit.common.errors import InputError
from sweepfit.common.files import MB
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import Whole

log = logging.getLogger(__name__)

# The browser keeps saved configurations by address, so the port should be the same each time.
USUAL_PORT = 8642


class UiOptions(Options):
    paths: Annotated[tuple[Path, ...], Argument("results to browse.", many=True, starred=True)] = ()
    port: Annotated[Whole | None, Field(ge=0, le=65535), Option("0 takes any. [8642, unless it is taken]")] = None
    calibration: CalibrationFile = None
    no_browser: Annotated[bool, Option("Only print the address.")] = False
    static: Annotated[
        Path | None, Option("Write a site for any static host here, and serve nothing.", metavar="DIR")
    ] = None
    on_ready: Callable[[str], object] | None = None  # gets the page's address


class Page(NamedTuple):
    url: str


class Site(NamedTuple):
    folder: str
    size_mb: float


def ui(options: UiOptions) -> Page | Site:
    """Serves until Ctrl-C or SIGTERM. With `static`, writes the site and returns."""
    return _write(options, options.static) if options.static else _serve(options)


def _write(options: UiOptions, folder: Path) -> Site:
    from sweepfit.web.static import write_site

    if options.paths:
        raise InputError(
            "a static site holds no results. Publish `sweepfit report`'s file, or give --calibration.", "paths"
        )
    for name, given in (("port", options.port is not None), ("no_browser", options.no_browser)):
        if given:
            log.warning(f"{name} has no effect on a static site.")
    size_bytes = write_site(folder, options.calibration)
    if options.calibration:
        log.warning(
            "Whoever can open the site can read the fit: its models (paths too), GPUs, engine flags, run labels, "
            "sources, loads and speeds."
        )
    return Site(str(folder), round(size_bytes / MB, 1))


def _serve(options: UiOptions) -> Page:
    from aiohttp import web

    from sweepfit.web.server import application
    from sweepfit.web.views import Views

    app = application(Views(options.paths, options.calibration))
    with _listen(options.port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        if options.on_ready:
            options.on_ready(url)
        if not options.no_browser:
            # A browser in the terminal would not return.
            Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        web.run_app(app, sock=listener, print=None, shutdown_timeout=1, auto_decompress=False)
    return Page(url)


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", USUAL_PORT))
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {reason}. Choose another --port.", "port") from error
