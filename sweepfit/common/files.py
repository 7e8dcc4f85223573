"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sweepfit.common.errors import InputError, SweepfitError

MB = 1_000_000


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
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_error(path: Path, error: OSError) -> SweepfitError:
    reason = os.strerror(error.errno) if error.errno else str(error)
    if isinstance(
        error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError | FileNotFoundError
    ):
        return InputError(f"cannot write {path}: {reason}. Choose a place that you can write to.")
    return SweepfitError(f"cannot write {path}: {reason}. What was saved before is intact: fix that and run again.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden file to write, which takes the place of `path` once it is whole and on disk."""
    draft = path.with_name(f".{path.name}.tmp")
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


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
