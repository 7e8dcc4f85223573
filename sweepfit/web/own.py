"""The files that a user brings to the page. A field holds one by its id: its name, and a hash of what it says."""

import hashlib
import re
import shutil
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.configs.models.lookup import read_config, read_hub_config
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.configs.prices import load_prices
from sweepfit.configs.traces import TraceOptions
from sweepfit.predict.calibration.file import Calibration, load_calibration

MAX_FILE_MB = 50
MAX_FILES = 32  # the page sends a forgotten one again
# What gives each kind away, so that a damaged file gets its own reader's message. Any other is taken for a trace.
_MARKS = {
    "saved": r'"sweepfit-ui"',
    "calibration": r'\A\s*\{\s*"format_version"|"widths"\s*:',
    "trace": r"\A\s*\{[^\n]*\}\s*\n\{",
    "config": r'"(architectures|model_type|hidden_size|num_hidden_layers)"\s*:',
    "results": r"\A[^\n{]*\b(output_tok_s|tpot_mean_ms)\b",
    "prices": r"(?i)\A(?!\s*[\[{])(.{0,2000}usd_per_gpu_hour|(?!.{0,2000}(timestamp|tokens)).{0,2000}(gpu|price|usd))",
}


class OwnFile(NamedTuple):
    field: str
    id: str
    value: ModelSpec | Calibration | Path


class MissingFile(InputError):
    """The page may still have it."""


def name_of(file_id: str) -> str:
    return file_id.rpartition("#")[0] or file_id


class OwnFiles:
    def __init__(self) -> None:
        self._files: dict[str, OwnFile] = {}

    @cached_property
    def _folder(self) -> TemporaryDirectory[str]:
        """The readers take paths."""
        return TemporaryDirectory(prefix="sweepfit-")

    def add(self, name: str, content: bytes) -> OwnFile:
        """A name with a slash is that of a Hugging Face model, and `content` its config.json."""
        digest = hashlib.sha256(name.encode() + content).hexdigest()[:12]
        path = Path(self._folder.name, digest, re.sub(r"[^\w. ()-]", "_", name).lstrip(". ")[-60:] or "file")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        try:
            field, value = _read(path, name)
        except InputError:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise
        shown = f"pasted-{field}.txt" if name == "pasted.txt" else name  # two pastes must differ in a command line
        own = OwnFile(field, f"{shown}#{digest}", value)
        self._files[own.id] = own
        for oldest in list(self._files)[:-MAX_FILES]:
            self._files.pop(oldest, None)
            shutil.rmtree(Path(self._folder.name, oldest.rpartition("#")[2]), ignore_errors=True)
        return own

    def value(self, field: str, file_id: str) -> ModelSpec | Calibration | Path:
        if not (own := self._files.get(file_id)) or own.field != field:
            raise MissingFile(f"this browser does not have “{name_of(file_id)}”. Add it again, or remove it.", field)
        return own.value

    def without_folder(self, text: str) -> str:
        """Messages name a file as its owner knows it."""
        return re.sub(re.escape(self._folder.name) + r"/\w{12}/", "", text) if "_folder" in vars(self) else text


def _read(path: Path, name: str) -> tuple[str, ModelSpec | Calibration | Path]:
    head = read_text(path, MAX_FILE_MB)[:1_000_000]
    match next((kind for kind, mark in _MARKS.items() if re.search(mark, head, re.S)), "trace"):
        case "saved":
            raise InputError(f"{path} holds saved configurations. Open it with “Import JSON”.")
        case "calibration":
            return "calibration", load_calibration(path)
        case "config":
            return "config", read_hub_config(path, name) if "/" in name else read_config(path, path.name)
        case "results":
            raise InputError(f"{path} holds results. Add the calibration that `sweepfit fit` makes of them.")
        case "prices":
            load_prices(path)
            return "prices", path
    try:
        TraceOptions(trace=path).read_trace()
    except InputError as error:
        if error.field not in ("trace_time_unit", "trace_block_tokens"):  # the form asks for those
            raise InputError(f"it is no config.json, calibration or price list, and as a trace, {error}") from error
    return "trace", path
