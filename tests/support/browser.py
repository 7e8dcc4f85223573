"""Real Chromium and a real `sweepfit ui`, for the tests and for the pictures in the README."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WIDE, NARROW = {"width": 1360, "height": 900}, {"width": 375, "height": 740}


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--no-first-run", "--disable-gpu"])


@contextmanager
def watched_page(browser, home, **options):
    """A page in a new profile. Fails on a console error, and on a request for anything but `home`, which it stops."""
    problems = []

    def stop(route):
        problems.append(f"request for {route.request.url}")
        route.abort()

    with browser.new_context(**{"viewport": WIDE} | options) as context:
        context.route(lambda url: not url.startswith((home, "data:", "blob:")), stop)
        context.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        context.on("weberror", lambda error: problems.append(str(error.error)))
        yield context.new_page()
    assert not problems, problems


@contextmanager
def served(*args, cwd=None):
    """Yields the address of `sweepfit ui`."""
    command = [sys.executable, "-m", "sweepfit", "ui", "--port", "0", "--no-browser", *map(str, args)]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), url
            yield url
        finally:
            server.terminate()


@contextmanager
def static_host(folder):
    """Serves files as they are, with no compression. Yields its address, and the list of the files that it has sent."""
    sent = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def copyfile(self, source, target):
            sent.append(getattr(source, "name", self.path))
            super().copyfile(source, target)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", sent
        finally:
            server.shutdown()


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path().read_bytes()


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
