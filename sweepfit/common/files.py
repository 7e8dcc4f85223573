"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sweepfit.common.errors import InputError, UnwritablePath, WriteError

MB = 1_000_000
_DRAFT = f".*.{'[0-9a-f]' * 12}.tmp"
_LONGEST_WRITE_S = 600
_WRONG_PLACE = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError, FileNotFoundError)


def read_text(path: Path, limit_mb: float) -> str:
    """The file's text, with plain newlines. UTF-8, or UTF-16 with a BOM, as Windows shells save it."""
    try:
        with path.open("rb") as file:
            data = file.read(int(limit_mb * MB) + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit_mb * MB:
        raise InputError(f"{path} is over the limit of {limit_mb:g} MB for this kind of file. Split or shorten it.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def write_error(path: Path, error: OSError) -> WriteError:
    failure = f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}"
    if isinstance(error, _WRONG_PLACE):
        return UnwritablePath(f"{failure}. Choose a place that you can write to.", path)
    return WriteError(f"{failure}. What was saved before is intact: fix that and run again.", path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden file to write, which takes the place of `path` once it is whole and on disk."""
    # Each writer has its own. `tempfile` would make it unreadable to other users.
    draft = path.parent / f".{path.name[:40]}.{os.urandom(6).hex()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_stale_drafts(folder: Path) -> None:
    """Those that a killed `replacing` left. A recent one may have a live writer, as `report` and `fit` take no lock."""
    for draft in [*folder.glob(_DRAFT), *folder.glob(f"*/{_DRAFT}")]:
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _LONGEST_WRITE_S:
                draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
