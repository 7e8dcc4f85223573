"""The Arrow schemas of `points.parquet` and `requests/`, derived from their records."""

from dataclasses import is_dataclass
from typing import Any, Literal, get_args, get_origin

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sweepfit.results.point import COLUMNS
from sweepfit.results.request import Outcome, Request

FORMAT_VERSION = 1


_ARROW_TYPES = {
    str: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    NDArray[np.float64]: pa.list_(pa.float64()),
    NDArray[np.int32]: pa.list_(pa.int32()),
}


def _arrow_fields(annotations: dict[str, Any]) -> list[pa.Field]:
    return [pa.field(name, _arrow_type(kind)) for name, kind in annotations.items()]


def _arrow_type(kind: Any) -> pa.DataType:
    if kind in _ARROW_TYPES:
        return _ARROW_TYPES[kind]
    if kind is Outcome or get_origin(kind) is Literal:
        return pa.string()
    if is_dataclass(kind):
        return pa.struct(_arrow_fields(kind.__annotations__))
    inner = _arrow_type(get_args(kind)[0])  # of `list[X]`, `X | None` or `Annotated[X, ...]`
    return pa.list_(inner) if get_origin(kind) is list else inner


POINTS = pa.schema(_arrow_fields(COLUMNS))
REQUESTS = pa.schema(_arrow_fields(Request.__annotations__))
