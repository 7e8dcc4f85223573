"""What runs sweepfit in a browser: Pyodide and some wheels, pinned in data/site/runtime.json and fetched once."""

import hashlib
import io
import json
import re
import tarfile
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen
from zipfile import ZipFile

from sweepfit.bench.engine.probe import cache_home
from sweepfit.common.errors import SweepfitError
from sweepfit.common.files import replacing
from sweepfit.web.page import asset

Files = dict[str, bytes]  # by path

PINS: dict[str, str] = json.loads(asset("site/runtime.json"))  # each address has its SHA-256. Pyodide is first.
_UNUSED = re.compile(
    r"(_pyrepl|dbm|doctest|ftplib|imaplib|mailbox|multiprocessing|optparse|pdb|pickletools|pydoc|smtplib|unittest|wsgiref"
    r"|xmlrpc|encodings/(cp(?!437)|mac_|iso|koi).*|numpy/(f2py|fft|testing|.*tests)|pydantic/(v1|mypy))[/.]"
)


class Runtime(NamedTuple):
    pyodide: Files
    stdlib: Files
    packages: Files
    licenses: str


def runtime() -> Runtime:
    npm, *wheels = (fetched(url, sha256) for url, sha256 in PINS.items())
    with tarfile.open(fileobj=io.BytesIO(npm)) as tar:
        pyodide = {Path(member.name).name: file.read() for member in tar if (file := tar.extractfile(member))}
    packages = {name: content for wheel in wheels for name, content in _unzipped(wheel).items()}
    licenses = ["\n".join(PINS), asset("site/licenses.txt")]
    licenses += [
        f"======== {name} ========\n\n{text.decode()}" for name, text in packages.items() if "/licenses/" in name
    ]
    return Runtime(pyodide, _used(_unzipped(pyodide["python_stdlib.zip"])), _used(packages), "\n\n".join(licenses))


def fetched(url: str, sha256: str) -> bytes:
    path = cache_home() / "sweepfit" / "site" / url.rpartition("/")[2]
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() == sha256:
        return content
    try:
        with urlopen(url, timeout=60) as response:
            content = bytes(response.read())
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise SweepfitError(f"cannot download {url}: {cause}. Try again, or put that file in {path.parent}.") from error
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise SweepfitError(f"{url} has the SHA-256 {found}, not {sha256}, so it is not used. Check your proxy.")
    with replacing(path) as draft:
        draft.write_bytes(content)
    return content


def _unzipped(archive: bytes) -> Files:
    with ZipFile(io.BytesIO(archive)) as opened:
        return {name: opened.read(name) for name in opened.namelist() if not name.endswith("/")}


def _used(files: Files) -> Files:
    """No wheel of PyYAML is for the browser. Any will do, without its optional extension."""
    return {n: content for n, content in files.items() if n.endswith((".py", "emscripten.so")) and not _UNUSED.match(n)}
