"""The calculator as static files, which run the same Python in the visitor's browser."""

import gzip
import hashlib
import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import sweepfit
from sweepfit.common.errors import InputError
from sweepfit.common.files import replacing, write_error
from sweepfit.common.secrets import without_keys
from sweepfit.predict.calibration.file import Calibration
from sweepfit.web.calculator import static_page
from sweepfit.web.page import asset
from sweepfit.web.routes import respond
from sweepfit.web.runtime import Files, runtime
from sweepfit.web.views import Views

log = logging.getLogger(__name__)

# A part is named after what it holds, so no cache can mix two builds.
_PART = re.compile(r"sweepfit-[a-z]+-[0-9a-f]{16}\.bin")
_MARK = "sweepfit-offline.js"  # the service worker. It is written first, and marks the folder as ours.
_STDLIB, _PACKAGES, _HOME = "/lib/python3.14", "/lib/python3.14/site-packages", "/home/pyodide"


def write_site(folder: Path, calibration: str | Path | None) -> int:
    """Returns the site's bytes. Files that others have added to a site of ours, such as CNAME, stay."""
    try:
        found = [path.name for path in folder.iterdir() if not path.name.startswith(".")] if folder.exists() else []
        if found and _MARK not in found:
            raise InputError(f"{folder} is not empty, and is not a sweepfit site. Give a new folder.", "static")
        site = _site(calibration)
        for name, content in site.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
        for stale in filter(_PART.fullmatch, set(found) - site.keys()):
            (folder / stale).unlink()
    except OSError as error:
        raise write_error(folder, error) from error
    return sum(map(len, site.values()))


def _site(calibration: str | Path | None) -> Files:
    """The page is last, so that it never names a part that is not there yet."""
    views, baked = Views((), calibration), {}
    if name := calibration and Path(calibration).name:
        views.calibration_flag = {"calibration": name}
        baked[name] = _published(views.calibration).encode()
    pyodide, stdlib, packages, licenses = runtime()
    parts = {
        "loader": pyodide["pyodide.mjs"],
        "glue": pyodide["pyodide.asm.mjs"],
        "wasm": pyodide["pyodide.asm.wasm"],
        "stdlib": _packed({_STDLIB: stdlib}),
        "packages": _packed({_PACKAGES: packages}),
        "own": _packed({f"{_PACKAGES}/sweepfit": _own_files(), _HOME: baked}),
    }
    names = {part: f"sweepfit-{part}-{hashlib.sha256(held).hexdigest()[:16]}.bin" for part, held in parts.items()}
    data = views.page_data()
    data["forms"] = {view: form for view, form in data["forms"].items() if view != "results"}
    examples = {view: data["examples"][view] for view in data["forms"]} | {"options": data["examples"]["size"]}
    questions = [{"view": view, "inputs": inputs} for view, inputs in examples.items()]
    answered = [(asked, respond(views, "/answer", json.dumps(asked)).text) for asked in questions]
    for asked, reply in answered:
        if error := json.loads(reply).get("error"):
            log.warning(f"the example of {asked['view']} opens on an error: {error}")
    data["site"] = {
        "parts": names,
        "worker": asset("site/worker.js"),
        "lock": {"info": json.loads(pyodide["pyodide-lock.json"])["info"], "packages": {}},
        "calibration": name or "",
        "answered": answered,
    }
    return {
        _MARK: asset("site/offline.js").encode(),
        "sweepfit-licenses.txt": licenses.encode(),
        **{names[part]: gzip.compress(held, 6, mtime=0) for part, held in parts.items()},  # hosts may not
        "index.html": static_page(data).encode(),
    }


def _published(calibration: Calibration) -> str:
    """Without what no answer needs: the fit's findings, and its points with the user's own columns."""
    about = {key: value for key, value in calibration.about.items() if key in ("gpus", "credit")}
    curves = [replace(curve, reason="") for curve in calibration.curves]
    published = replace(calibration, about=about, curves=curves, observations=[])
    if without_keys(text := published.to_json()) != text:
        raise InputError(
            "the calibration's engine flags hold a key. Fit it again, which leaves keys out.", "calibration"
        )
    return text


def _own_files() -> Files:
    root = Path(sweepfit.__file__).parent
    # Each folder is walked apart, since in a checkout some are links.
    paths = [root / "__init__.py", *(path for folder in root.iterdir() for path in folder.rglob("*"))]
    wanted = re.compile(r".*\.py|configs/data/[^/]*\.json|web/data/[^.]*(\.\w+)+")
    named = {path.relative_to(root).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in named.items() if wanted.fullmatch(name)}


def _packed(folders: dict[str, Files]) -> bytes:
    """A line of JSON with each file's size, and then the files. Python would compile a module in a zip twice."""
    files = {f"{folder}/{name}": held[name] for folder, held in folders.items() for name in sorted(held)}
    return b"".join(
        [json.dumps({name: len(content) for name, content in files.items()}).encode(), b"\n", *files.values()]
    )
