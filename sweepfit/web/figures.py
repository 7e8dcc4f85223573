"""Will it fit: a model and cards, each a name with any figures that the user changed."""

from collections.abc import Mapping
from typing import NamedTuple

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.lookup import edited
from sweepfit.configs.models.spec import ModelSpec, weight_format
from sweepfit.web.forms import fields, find_gpu, find_model
from sweepfit.web.typed import plain_number


class Described(NamedTuple):
    flag: str  # as --model and --gpu take it
    found: ModelSpec | Accelerator
    blanks: dict[str, str]  # the figures that were not changed


def figures_of(found: ModelSpec | Accelerator) -> dict[str, str]:
    figures = vars(found) | ({"active_params": 0} if isinstance(found, ModelSpec) and not found.experts else {})
    editable = (field["name"] for field in fields("memory", isinstance(found, Accelerator)) if field.get("figure"))
    return {name: f"{figures[name]:.15g}" if figures[name] else "" for name in editable}


def described_model(name: str, typed: Mapping[str, str], own: ModelSpec | None) -> Described:
    base = own or (find_model(name) if name else None)
    edits = _edits(base, typed, of_card=False)
    if "params" in edits and "active_params" in typed:  # left out, it would be scaled with them
        edits["active_params"] = plain_number("active_params", typed["active_params"])
    if "weight_bits" in edits and typed.get("weight_dtype", "auto") != "auto":
        edits["weight_dtype"] = weight_format(typed["weight_dtype"])
    return _described(name, edits, edited(base, edits) if edits or not base else base)


def described_card(typed: Mapping[str, str]) -> Described:
    name = typed.get("gpu", "")
    edits = _edits(find_gpu(name) if name else None, typed, of_card=True)
    return _described(name, edits, find_gpu(_flag(name, edits)))


def _edits(base: ModelSpec | Accelerator | None, typed: Mapping[str, str], of_card: bool) -> dict[str, str]:
    """Older links hold all of a preset's figures, and those are no edits."""
    usual = figures_of(base) if base else {}
    names = (field["name"] for field in fields("memory", of_card) if field.get("figure"))
    return {name: plain_number(name, typed[name]) for name in names if typed.get(name) not in (None, usual.get(name))}


def _flag(name: str, edits: Mapping[str, str]) -> str:
    return ",".join(filter(None, [name, *(f"{key}={text}" for key, text in edits.items())]))


def _described(name: str, edits: Mapping[str, str], found: ModelSpec | Accelerator) -> Described:
    return Described(
        _flag(name, edits), found, {key: text for key, text in figures_of(found).items() if key not in edits}
    )
