"""The calculator's page."""

from collections.abc import Mapping
from typing import Any

from sweepfit.web.page import page

SCRIPTS = ("state", "form", "own", "saved", "app")
HUB = "https://huggingface.co"  # asked for a config.json, on a click


def calculator_page(data: Mapping[str, Any]) -> str:
    return page("Calculator", data, ("transport", *SCRIPTS), f"connect-src 'self' {HUB}")
