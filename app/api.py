"""The public API: a function for each command, and the errors that they raise. docs/api.md describes it."""

from importlib import import_module
from typing import Any

from sweepfit.configs.errors import InputError, SweepfitError

# Each function loads on first use, so that a prediction never waits for pyarrow or scipy.
_MODULES = {
    "bench": "bench",
    "check": "check",
    "compare": "compare",
    "fit": "fit",
    "import_results": "import_results",
    "memory": "memory",
    "predict": "predict",
    "report": "report",
    "run": "run",
    "size": "size",
    "ui": "ui",
}

__all__ = ["InputError", "SweepfitError"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"sweepfit.api has no {name!r}")
    return getattr(import_module(f"sweepfit.tasks.{_MODULES[name]}"), name)
