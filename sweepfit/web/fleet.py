"""The Size view: the fleet, which follows the typing, and the options, which take a search."""

from contextlib import suppress
from typing import Any

from sweepfit.commands.size import SizeOptions, size
from sweepfit.common.errors import InputError
from sweepfit.common.records import plain

_OF_ONE_GPU = ("gpu", "tp", "pp", "usd_per_gpu_hour", "tokens_per_gpu_s")


def among_options(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that the search for options is left with."""
    return {name: value for name, value in given.items() if name not in _OF_ONE_GPU}


def fleet(arguments: dict[str, Any], whole: bool = False) -> Any:
    """`whole` is for a report, which cannot ask for more later."""
    answer = plain(size(SizeOptions.of(**arguments), "headline"))
    if whole and arguments.get("model"):
        with suppress(InputError):
            answer["options"] = options(arguments)["options"]
    return answer


def options(arguments: dict[str, Any]) -> Any:
    return fleet(among_options(arguments))
