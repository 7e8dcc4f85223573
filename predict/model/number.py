"""The physics runs on floats for one quick answer, and on numpy arrays for a fit. So it branches only `everywhere`."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy import ndarray

Array = np.ndarray[Any, np.dtype[np.float64]]

if TYPE_CHECKING:
    import typing_extensions

    # The default, which `typing` lacks before Python 3.13, makes a bare `Case` one of floats.
    Number = typing_extensions.TypeVar("Number", float, Array, default=float)
else:
    Number = TypeVar("Number", float, Array)


# On floats, a comparison is several times faster than numpy, or than min and max.
def minimum(a: Number | float, b: Number | float) -> Number:
    return np.minimum(a, b) if type(a) is ndarray or type(b) is ndarray else b if b < a else a  # type: ignore


def maximum(a: Number | float, b: Number | float) -> Number:
    return np.maximum(a, b) if type(a) is ndarray or type(b) is ndarray else b if b > a else a  # type: ignore


def everywhere(condition: Any) -> bool:
    return bool(condition.all() if type(condition) is ndarray else condition)


def smoothmax(a: Number, b: Number | float, sharpness: Number | float) -> Number:
    """Two costs that partly overlap, as a p-norm: their sum at sharpness 1, and the larger as it grows."""
    norm: Number = (a**sharpness + b**sharpness) ** (1 / sharpness)
    return norm
