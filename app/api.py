"""The public API: a function for each command, and the errors that they raise. docs/api.md describes it."""

from importlib import import_module
from typing import TYPE_CHECKING

from sweepfit.configs.errors import InputError, SweepfitError

__all__ = [
    "InputError",
    "SweepfitError",
    "bench",
    "check",
    "compare",
    "fit",
    "import_results",
    "memory",
    "predict",
    "report",
    "run",
    "size",
    "ui",
]

if TYPE_CHECKING:
    from sweepfit.tasks.bench import bench
    from sweepfit.tasks.check import check
    from sweepfit.tasks.compare import compare
    from sweepfit.tasks.fit import fit
    from sweepfit.tasks.import_results import import_results
    from sweepfit.tasks.memory import memory
    from sweepfit.tasks.predict import predict
    from sweepfit.tasks.report import report
    from sweepfit.tasks.run import run
    from sweepfit.tasks.size import size
    from sweepfit.tasks.ui import ui
else:
    # Each function loads on first use, so that a prediction never waits for pyarrow or scipy.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"sweepfit.api has no {name!r}")
        return getattr(import_module(f"sweepfit.tasks.{name}"), name)

    def __dir__() -> list[str]:
        return __all__
