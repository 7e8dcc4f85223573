"""Holds a point from any file to its columns' types and ranges, so that nothing later has to."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sweepfit.common.errors import InputError
from sweepfit.results.headings import VERDICT
from sweepfit.results.point import COLUMNS, Point

SMALLEST = 1e-12  # dividing by less overflows
_POINT = TypeAdapter(Point)


def checked(cells: Mapping[str, Any], where: object) -> Point:
    """Without the unknown values, NaN among them, and without an old verdict."""
    columns: dict[str, Any] = {"extra": {}}
    for name, value in cells.items():
        if value is not None and name not in VERDICT and not (isinstance(value, float) and math.isnan(value)):
            (columns if name in COLUMNS else columns["extra"])[name] = _storable(value)
    try:
        point = _POINT.validate_python(columns)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        shown = str(cells[name])[:40]
        raise InputError(f"{where}: {name} cannot be {shown!r}. Correct it, or leave it out.", name) from None
    if point.num_requests is not None and (point.failed or 0) > point.num_requests:
        raise InputError(f"{where}: failed is over num_requests, which counts failed requests too. Correct one.")
    return point


def _storable(value: object) -> object:
    if isinstance(value, float) and abs(value) < SMALLEST:
        return 0.0
    return value.encode(errors="replace").decode() if isinstance(value, str) else value  # JSON allows lone surrogates
