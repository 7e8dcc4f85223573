"""From what was typed into a form to a command's arguments, and to the command line that says the same."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field

from sweepfit.commands.memory import MemoryOptions
from sweepfit.commands.predict import PredictOptions
from sweepfit.commands.shared import split_gpus
from sweepfit.commands.size import SizeOptions
from sweepfit.common.errors import InputError
from sweepfit.common.options import Options
from sweepfit.common.values import choice
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.web.page import asset
from sweepfit.web.verdict import Terms

OPTIONS: dict[str, type[Options]] = {
    "size": SizeOptions,
    "predict": PredictOptions,
    "memory": MemoryOptions,
    "results": Terms,
}
Text = Annotated[str, Field(max_length=300)]


class Inputs(BaseModel):
    """Each field as it was typed."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Text]
    cards: list[dict[str, Text]] = Field([], max_length=16)


def _with_options(view: str, form: dict[str, Any]) -> dict[str, Any]:
    """The file lays a form out. A field's help, and whether it is a number, come from its command's options."""
    options = OPTIONS[view]
    known = {
        name: {"help": mark.help, "numeric": bool({int, float} & options.types(name))}
        for name, mark in options.marks().items()
    }
    groups = [group | {"fields": [known.get(f["name"], {}) | f for f in group["fields"]]} for group in form["groups"]]
    return form | {"groups": groups}


FORMS = {view: _with_options(view, form) for view, form in yaml.safe_load(asset("forms.yaml")).items()}


def fields(view: str, of_card: bool = False) -> list[dict[str, Any]]:
    return [field for group in FORMS[view]["groups"] if ("cards" in group) == of_card for field in group["fields"]]


def find_model(description: str) -> ModelSpec:
    """A shipped model, or figures. What the page sends is never a path, nor a name to look up on the network."""
    return load_model(description, offline=True, files=False)


def find_gpu(description: str) -> Accelerator:
    return load_accelerator(description, files=False)


def preset(kind: str, name: str) -> dict[str, str]:
    """The figures that a preset fills in. A blank one stands for the preset's own."""
    figures = asdict(find_model(name.strip()) if kind == "model" else find_gpu(name.strip()))
    if figures.get("experts") == 0:
        figures["active_params"] = 0  # so that it follows an edit of params
    editable = (field["name"] for field in fields("memory", of_card=kind == "gpu") if field.get("figure"))
    return {name: f"{figures[name]:.15g}" if figures[name] else "" for name in editable}


def example(view: str) -> dict[str, Any]:
    inputs = {field["name"]: field["example"] for field in fields(view) if field.get("example")}
    if view == "memory":
        names = next(group["cards"] for group in FORMS[view]["groups"] if "cards" in group)
        inputs |= preset("model", inputs["model"]) | {"cards": [{"gpu": name} | preset("gpu", name) for name in names]}
    return inputs


def flags(view: str, inputs: Inputs) -> dict[str, Any]:
    """The form's own fields that are filled in, under the names of the command's flags."""
    typed = inputs.model_extra or {}
    given: dict[str, Any] = {}
    for field in fields(view):
        if not field.get("figure") and (text := typed.get(field["name"], "").strip()):
            given[field["name"]] = choice(field["name"], text, field["options"]) if field.get("options") else text
    if view in ("size", "predict"):
        if not given.keys() >= {"demand", "demand_unit"}:
            raise InputError("give an amount, and what it counts.", "demand_unit" if "demand" in given else "demand")
        given = {given.pop("demand_unit"): given.pop("demand")} | given
    if view == "memory":
        given |= {"model": _described("model", typed), "gpu": []}
        for index, card in enumerate(inputs.cards):
            with blaming(lambda field: f"cards.{index}.{field}"):  # noqa: B023
                given["gpu"].append(_described("gpu", card))
    return given


def _described(kind: str, typed: Mapping[str, str]) -> str:
    """A preset's name with the figures that differ from it, as `--model` and `--gpu` take them."""
    name = typed.get(kind, "").strip()
    usual = preset(kind, name) if name else {}
    editable = (field["name"] for field in fields("memory", of_card=kind == "gpu") if field.get("figure"))
    filled = {key: text for key in editable if (text := typed.get(key, "").strip())}
    for key in (key for key, text in filled.items() if "," in text):
        raise InputError(f"{key} takes a number with no comma in it.", key)
    edits = {key: text for key, text in filled.items() if text != usual.get(key)}
    # Left out, these two would be scaled with their neighbour, and so differ from what the form shows.
    for edited, follower in (("params", "active_params"), ("memory_gib", "reserve_gib")):
        if edited in edits and follower in filled:
            edits[follower] = filled[follower]
    description = ",".join(filter(None, [name, *(f"{key}={text}" for key, text in edits.items())]))
    (find_model if kind == "model" else find_gpu)(description)
    return description


def arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags with their models and cards looked up, so that no command takes one for a path."""
    found = dict(given)
    if "model" in given:
        found["model"] = find_model(given["model"])
    if given.get("draft_model", "mtp").lower() != "mtp":
        with blaming(lambda _: "draft_model"):
            found["draft_model"] = find_model(given["draft_model"])
    if isinstance(gpu := given.get("gpu"), list):
        found["gpu"] = list(map(find_gpu, gpu))
    elif gpu:
        named = [find_gpu(str(one)) for one in split_gpus(gpu, files=False)]
        found["gpu"] = named[0] if len(named) == 1 else gpu
    return found


@contextmanager
def blaming(rename: Callable[[str | None], str | None]) -> Iterator[None]:
    """Turns the argument that an error names into the form's field."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error), rename(error.field)) from error
