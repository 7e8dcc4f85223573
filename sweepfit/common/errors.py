"""The errors that a user is meant to read: one line, with the cause and the fix."""

from pathlib import Path


class SweepfitError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(SweepfitError, ValueError):
    """An argument or a file is wrong. `field` names the argument, where one is to blame."""

    exit_status = 2

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class WriteError(SweepfitError):
    """`path` could not be written, as on a full disk."""

    def __init__(self, message: str, path: Path = Path()) -> None:  # unpickling gives the message alone
        super().__init__(message)
        self.path = path


class UnwritablePath(WriteError, InputError):
    """The user chose a place that cannot be written to."""
