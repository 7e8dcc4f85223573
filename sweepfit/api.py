"""The public API: a function for each command, and the errors that they raise. docs/api.md describes it."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.options import Argument, Options
from sweepfit.common.records import plain

__all__ = [
    "InputError",
    "SweepfitError",
    "bench",
    "check",
    "compare",
    "doctor",
    "fit",
    "import_results",
    "memory",
    "predict",
    "report",
    "run",
    "size",
    "tune",
    "ui",
    "watch",
]

# Each is the function of that name in `sweepfit.commands`, with the fields of its options as keywords.
bench: Callable[..., list[dict[str, Any]]]
check: Callable[..., list[dict[str, Any]]]
compare: Callable[..., list[dict[str, Any]]]
doctor: Callable[..., list[dict[str, Any]]]
fit: Callable[..., dict[str, Any]]
import_results: Callable[..., list[dict[str, Any]]]
memory: Callable[..., dict[str, Any]]
predict: Callable[..., list[dict[str, Any]]]
report: Callable[..., dict[str, Any]]
run: Callable[..., dict[str, Any]]
size: Callable[..., dict[str, Any]]
tune: Callable[..., dict[str, Any]]
ui: Callable[..., dict[str, Any]]
watch: Callable[..., list[dict[str, Any]]]


class _BadCall(InputError, TypeError):
    """A keyword is unknown or missing, which Python's own functions report as a TypeError."""


@cache
def __getattr__(name: str) -> Callable[..., Any]:
    """Each function loads on first use, so that a prediction never waits for pyarrow or scipy."""
    if name not in __all__:
        raise AttributeError(f"sweepfit.api has no {name!r}")
    command = getattr(import_module(f"sweepfit.commands.{name}"), name)
    options: type[Options] = command.__annotations__["options"]
    signature = _signature(options)

    def function(*args: Any, **keywords: Any) -> Any:
        try:
            given = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise _BadCall(f"{name}: {error}.", min(keywords.keys() - options.model_fields, default=None)) from None
        return plain(command(options.of(**given)))

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__dict__["__signature__"] = command.__doc__, signature
    return function


def __dir__() -> list[str]:
    return __all__


def _signature(options: type[Options]) -> inspect.Signature:
    parameters, marks = [], options.marks()
    for name, field in options.model_fields.items():
        parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        if isinstance(mark := marks.get(name), Argument):
            parameter = parameter.replace(
                kind=parameter.VAR_POSITIONAL if mark.starred else parameter.POSITIONAL_OR_KEYWORD
            )
        if not field.is_required() and parameter.kind is not parameter.VAR_POSITIONAL:
            parameter = parameter.replace(default=field.default)
        parameters.append(parameter)
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
