"""What turns `size` into a budget: a daily curve, an API's price, a file of workloads, and the page."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.tables import read_rows
from sweepfit.common.validation import LISTED, Number
from sweepfit.common.values import is_file
from sweepfit.predict.sizing.budget import ApiPrice, Budget, Planned, budget_of, planned
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.records import Sizing
from sweepfit.web.budget import check_replaceable, write_page

MAX_WORKLOADS = 50
_LOADS = ("load", "rate", "req_s", "requests", "users", "concurrency", "tokens")
_OF_THE_WHOLE = ("budget", "report")


def _read_curve(value: object) -> object:
    """A path becomes its 24 values."""
    if not (isinstance(value, Path) or (isinstance(value, str) and (is_file(Path(value)) or ".csv" in value.lower()))):
        return value
    rows, loads = read_rows(Path(value), ("hour", *_LOADS)), {}
    if len(named := [name for name in _LOADS if name in rows[0].cells]) != 1:
        raise InputError(f"{value} needs exactly one column of {', '.join(_LOADS)}.")
    for index, row in enumerate(rows):
        clock = re.fullmatch(r"([01]?\d|2[0-3])(?::00){0,2}(?:\.0+)?", row.cells.get("hour", str(index)))
        if not clock or int(clock[1]) in loads or (load := row.number(named[0])) is None:
            raise row.error(f"give each hour from 0 to 23 once, with its {named[0]}.")
        loads[int(clock[1])] = load
    return [loads[hour] for hour in sorted(loads)]


Curve = Annotated[tuple[Annotated[Number, Field(ge=0, le=1e15)], ...], LISTED, BeforeValidator(_read_curve)]
Prices = Annotated[tuple[Annotated[Number, Field(ge=0, le=1e4)], ...], LISTED]


class BudgetOptions(Options):
    daily: Annotated[Curve | None, Option("The day's shape: 24 values, or a CSV of hour and load.")] = None
    api_price: Annotated[Prices | None, Option("$ a million tokens: input,output[,cached].")] = None
    budget: Annotated[Path | None, Option("A YAML file of several workloads.")] = None
    report: Annotated[Path | None, Option("Write a page for a manager to this .html file.")] = None

    def over_the_day(self, demand: Demand, notes: list[str]) -> Demand:
        if self.daily is None:
            notes += ["The daily curve is production's own, with hours in UTC."] * bool(demand.hourly_to_mean)
            return demand
        if len(self.daily) != 24 or not any(self.daily):
            raise InputError(f"daily takes 24 hourly values, not all 0. It has {len(self.daily)}.", "daily")
        hourly = tuple(24 * load / sum(self.daily) for load in self.daily)
        if "peak_to_mean" in self.model_fields_set and demand.peak_to_mean < max(hourly) - 0.005:
            raise InputError(f"peak_to_mean is under the daily curve's own {max(hourly):.2f}. Leave it out.", "daily")
        notes.append(f"The demand is the day's mean, and its busiest hour has {max(hourly):.2f} times that.")
        return replace(demand, hourly_to_mean=hourly, peak_to_mean=max(demand.peak_to_mean, *hourly))

    def api(self) -> ApiPrice | None:
        if (usd := self.api_price) is None:
            return None
        if len(usd) not in (2, 3) or not usd[1] or usd[2:] > usd[:1]:
            form = "input,output or input,output,cached, as in 0.6,2.4,0.15"
            raise InputError(f"api_price takes {form}: output above 0, and cached no dearer than input.", "api_price")
        return ApiPrice(*(*usd, usd[0])[:3])


class _File(Options):
    defaults: dict[str, Any] | None = None
    workloads: Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=MAX_WORKLOADS)]


Sized = TypeVar("Sized", bound=BudgetOptions)


def budgeted(options: Sized, size: Callable[[Sized], Sizing]) -> Planned | Budget:
    if options.report:
        check_replaceable(options.report)
    api = options.api()
    answer = _of_file(options.budget, options, size) if options.budget else planned(size(options), api)
    if options.report:
        write_page(options.report, answer)
    return answer


def _of_file(path: Path, flags: Sized, size: Callable[[Sized], Sizing]) -> Budget:
    """A workload's keys override the defaults, and flags override both."""
    from sweepfit.common.documents import Document

    document, record = Document(path), type(flags)

    def checked(values: dict[str, Any], *where: str) -> dict[str, Any]:
        for key in values.keys() & _OF_THE_WHOLE:
            raise document.error([*where, key], f"{key} is for the whole budget. Give it as a flag")
        given = {key: _beside(path, key, value) for key, value in values.items()}
        unset = [key for key in given.keys() & record.model_fields if given[key] is None]
        given = {key: value for key, value in given.items() if key not in unset}
        own = document.validate(record, given, where)
        return {key: None if value is None else getattr(own, key) for key, value in values.items()}

    file = document.validate(_File, document.data)
    defaults = checked(file.defaults or {}, "defaults")
    overrides = {key: getattr(flags, key) for key in flags.model_fields_set if key not in _OF_THE_WHOLE}
    answers = {}
    for name, own in [(name, checked(values, "workloads", name)) for name, values in file.workloads.items()]:
        try:
            options = record.of(**defaults | own | overrides)
            answers[name] = planned(size(options), options.api())
        except InputError as error:
            raise document.error(["workloads", name, error.field or ""], f"{name}: {error}") from None
    return budget_of(answers)


def _beside(file: Path, key: str, value: object) -> object:
    """Paths are from the file's folder."""
    if not isinstance(value, str):
        return value
    is_path = value.startswith(("./", "../")) or is_file(file.parent / value)
    named = is_path and key in ("model", "gpu", "draft_model", "daily")
    return str(file.parent / value) if named or key in ("demand", "trace", "prices", "calibration") else value
