"""The calculator's page."""

from collections.abc import Mapping
from typing import Any

from sweepfit.web.page import page

SCRIPTS = ("state", "form", "own", "saved", "app")
HUB = "https://huggingface.co"  # asked for a config.json, on a click


def calculator_page(data: Mapping[str, Any]) -> str:
    return page("Calculator", data, ("transport", *SCRIPTS), f"connect-src 'self' {HUB}")


def static_page(data: Mapping[str, Any]) -> str:
    """Its workers are made from blobs, so this policy binds them too."""
    allowed = f"connect-src 'self' blob: {HUB}; worker-src 'self' blob:"
    return page("Calculator", data, ("site/transport", *SCRIPTS), allowed, " blob: 'wasm-unsafe-eval'")
