"""Holds a point from any file to its columns' types and ranges, so that nothing later has to."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sweepfit.common.errors import InputError
from sweepfit.common.secrets import without_keys
from sweepfit.results.headings import VERDICT
from sweepfit.results.point import COLUMNS, Point
from sweepfit.results.table import KINDS

SMALLEST = 1e-12  # dividing by less overflows
_POINT = TypeAdapter(Point)


def checked(cells: Mapping[str, Any], where: object) -> Point:
    """Without the unknown values, NaN among them, and without an old verdict."""

    def refusal(name: str) -> InputError:
        return InputError(f"{where}: {name} cannot be {str(cells[name])[:40]!r}. Correct it, or leave it out.", name)

    columns: dict[str, Any] = {"extra": {}}
    for name, value in cells.items():
        if value is None or name in VERDICT:
            continue
        if isinstance(value, float):
            if math.isnan(value):
                continue
            value = 0.0 if abs(value) < SMALLEST else value
        elif isinstance(value, str):
            value = value.encode(errors="replace").decode()  # JSON allows lone surrogates
            value = without_keys(value) if name == "engine_flags" else value
        elif isinstance(value, bool) and name in KINDS and KINDS[name].type is not bool:
            raise refusal(name)  # pydantic would take it for 1 or 0
        (columns if name in COLUMNS else columns["extra"])[name] = value
    try:
        point = _POINT.validate_python(columns)
    except ValidationError as error:
        raise refusal(str(error.errors()[0]["loc"][0])) from None
    if point.num_requests is not None and (point.failed or 0) > point.num_requests:
        raise InputError(f"{where}: failed is over num_requests, which counts failed requests too. Correct one.")
    return point
