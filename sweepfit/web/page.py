"""One HTML file with its styles, scripts and data inside it."""

import base64
import hashlib
import html
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from pydantic import TypeAdapter

from sweepfit import __version__
from sweepfit.common.errors import InputError
from sweepfit.common.files import write_text
from sweepfit.common.records import plain
from sweepfit.web.markup import tag, to_html

_HEAD_BYTES = 1_000_000
_NO_SCRIPTS = "The rest of this page is drawn with JavaScript. Open it in a browser that allows scripts."
_LIBRARIES = {"vendor/d3.min.js": "vendor/d3.LICENSE", "vendor/plot.umd.min.js": "vendor/plot.LICENSE"}
_VIEWS = ("dom", "table", "chart", "curves", "levels", "report", "production", "size", "predict", "memory", "views")


@cache
def asset(name: str) -> str:
    return (files("sweepfit.web") / "data" / name).read_text(encoding="utf-8")


def report_page(title: str, view: str, answer: Mapping[str, Any], **more: Any) -> str:
    """A view's answer as a file to keep or send. It may connect to nothing."""
    made = f"Version {__version__}, {datetime.now(UTC):%Y-%m-%d}"
    answer = plain(answer)
    title, labels = answer.get("title", title), more.get("labels", {})
    notices = [tag("p.callout.warn", text) for text in more.get("notices", ())]
    inputs = [tag(kind, text) for pair in labels.items() for kind, text in zip(("dt", "dd"), pair, strict=True)]
    after = [tag("h2", "Inputs"), tag("dl.card.facts", inputs)] * bool(inputs)
    after += [
        tag("h2", "The same from the command line"),
        tag("pre.card", more["command"]),
        tag("noscript", _NO_SCRIPTS),
    ]
    body = to_html(tag("h1", title), *notices) + answer.get("verdict_html", "") + to_html(*after)
    data = {"title": title, "made": made, "view": view, "answer": answer, **more}
    return page(title, data, ("document",), "connect-src 'none'", body=body)


def write_report(path: Path, report: str) -> None:
    """Replaces only a report of ours, which page.html gives away by the end of its title."""
    with suppress(OSError), path.open("rb") as file:
        if (head := file.read(_HEAD_BYTES)).strip() and " · sweepfit</title>".encode() not in head:
            raise InputError(f"{path} exists and is not a report. Move it, or give another --out.", "out")
    write_text(path, report)


def page(
    title: str,
    data: Mapping[str, Any],
    own_scripts: tuple[str, ...],
    allowed: str,
    more_scripts: str = "",
    body: str = "",
) -> str:
    """`allowed` is what the page's policy lets it connect to, and `more_scripts` what it may run besides its own.

    `body` stands until a script replaces it.
    """
    scripts = [f"/*\n{asset(licence)}*/\n{asset(library)}" for library, licence in _LIBRARIES.items()]
    scripts += [f'"use strict";\n{asset(f"{name}.js")}' for name in (*_VIEWS, *own_scripts)]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts)
    return Template(asset("page.html")).substitute(
        title=html.escape(title),
        policy=f"default-src 'none'; script-src {hashes}{more_scripts}; style-src 'unsafe-inline'; img-src data:; "
        f"{allowed}; base-uri 'none'; form-action 'none'",
        body=body or to_html(tag("noscript", _NO_SCRIPTS)),
        style=asset("style.css") + asset("views.css"),
        # With no "<" in it, no name in the data can end its script element.
        data=to_json(data).replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def to_json(data: object) -> str:
    """NaN and infinity become null, and numpy's scalars plain ones."""
    return TypeAdapter(Any).dump_json(plain(data), fallback=lambda scalar: scalar.item()).decode()
