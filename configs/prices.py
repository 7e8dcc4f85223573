"""What a GPU costs for an hour: the shipped list, and the user's own on top of it."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.tables import read_rows
from sweepfit.configs.accelerators import load_accelerator


class Price(NamedTuple):
    usd_per_gpu_hour: float
    provider: str = "your price"
    as_of: str | None = None
    source: str | None = None


def load_prices(path: str | Path | None = None) -> Mapping[str, Price]:
    """By the accelerator's name: the lowest on-demand price, unless the CSV at `path` gives another."""
    if path is None:
        return _shipped()
    own: dict[str, Price] = {}
    for row in read_rows(Path(path), ("gpu", "usd_per_gpu_hour")):
        name, usd = row.text("gpu"), row.number("usd_per_gpu_hour", 1e-4, 1e4)
        if name is None or usd is None:
            raise row.error("give both gpu and usd_per_gpu_hour.")
        try:
            name = load_accelerator(name, files=False).name
        except InputError as error:
            raise row.error(str(error)) from error
        if name not in own or usd < own[name].usd_per_gpu_hour:
            own[name] = Price(usd, row.text("provider") or "your price", row.text("as_of"), str(path))
    return {**_shipped(), **own}


@cache
def _shipped() -> dict[str, Price]:
    entries = json.loads((Path(__file__).parent / "data" / "prices.json").read_bytes())["prices"]
    # A marketplace's lowest offer is not a price that a fleet can be had for.
    listed = sorted((e for e in entries if not e.get("marketplace")), key=lambda e: -e["usd_per_gpu_hour"])
    return {entry["gpu"]: Price(*(entry[key] for key in Price._fields)) for entry in listed}
