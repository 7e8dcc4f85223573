"""`sweepfit ui`: the calculator, served on loopback."""

import os
import socket
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

from aiohttp import web

from sweepfit.common.errors import InputError
from sweepfit.common.values import whole
from sweepfit.web.server import application
from sweepfit.web.views import Views

# The browser keeps saved configurations by address, so the port should be the same each time.
USUAL_PORT = 8642


def ui(
    *paths: str | Path,
    port: int | None = None,
    calibration: str | Path | None = None,
    no_browser: bool = False,
    on_ready: Callable[[str], object] | None = None,
) -> dict[str, str]:
    """Serves until Ctrl-C or SIGTERM. `on_ready` gets the page's address; port 0 takes any free one."""
    app = application(Views([Path(path) for path in paths], calibration))
    with _listen(port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        if on_ready:
            on_ready(url)
        if not no_browser:
            # A browser in the terminal would not return.
            Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        web.run_app(app, sock=listener, print=None, shutdown_timeout=1, auto_decompress=False)
    return {"url": url}


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", USUAL_PORT))
    try:
        return socket.create_server(("127.0.0.1", whole("port", port or 0, 0, 65535)))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {reason}. Choose another --port.", "port") from error
