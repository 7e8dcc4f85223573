"""The public edge, where typed records become the plain lists and dicts that the API returns and JSON prints."""

from dataclasses import fields, is_dataclass
from typing import Any

_SCALARS = (str, float, int)


def plain(value: Any) -> Any:
    """A record becomes a dict of its fields, unless it lays itself out with `as_row`."""
    if value is None or isinstance(value, _SCALARS):
        return value
    if hasattr(value, "as_row"):
        value = value.as_row()
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        # Most of a point's hundred columns are blank, and a call for each would double the cost.
        return {key: None if item is None else plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
