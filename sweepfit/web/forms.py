"""From what was typed into a form to a command's flags and arguments, and from its messages to the form's words."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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
from sweepfit.web.typed import plain_number
from sweepfit.web.verdict import Terms

OPTIONS: dict[str, type[Options]] = {
    "size": SizeOptions,
    "predict": PredictOptions,
    "memory": MemoryOptions,
    "results": Terms,
}
Text = Annotated[str, Field(max_length=300)]
FormField = dict[str, Any]  # as forms.yaml describes it, for the page's scripts too

_FILES = "under “Your own files”"
# Advice that only a terminal can follow, and what the page offers in its place.
_ADVICE = {
    r"It takes a Hugging Face id, the path of .*": f"Give a size such as 30B-A3B, or add its config.json {_FILES}.",
    r"is not a config\.json, nor a folder .*": f"is a path, which the page cannot read. Add the file {_FILES}.",
    r"It takes a name from `sweepfit memory --list`.*": "Choose one from the list.",
    r"If you extend the context, say so: model ": "If you extend the context, type the model as ",
    r"needs a name or params, .*": "needs a name, or params among its figures.",
    r"name one gpu, or give weight_dtype, .*": "name one GPU, and leave weight_dtype and kv_dtype blank.",
    r"^give a load: .*": "this trace has conversations, or no times: say how many users there are.",
    r" or (spec_decode|--rate)": "",
    r"^gpu '' is unknown.*": "name the card, or give its figures.",
    r"^gpu: vllm takes .*": "vLLM takes one kind of card: list it once, and give tp or pp. Or choose llama.cpp.",
    r"gpu_memory_utilization (?=\d)": "a share of memory of ",
    r"is one gpu's price. Name the gpu": "is one GPU's price. Name the GPU",
    r"^gpu (?='.+' is unknown)": "the GPU ",
    r"a file of prices": f"a price list {_FILES}",
    r"should be at most 1, not '?(\d\d?|100)(\.0)?'?\.$": r"should be at most 1. For a percentage, write \1%.",
}


class Inputs(BaseModel):
    """Each field as it was typed."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Text]
    cards: list[dict[str, Text]] = Field([], max_length=16)
    full: bool = False  # asks for the parts of the answer that are too slow to follow the typing

    @property
    def typed(self) -> dict[str, str]:
        return filled(self.model_extra or {})


def filled(typed: Mapping[str, str]) -> dict[str, str]:
    return {name: text.strip() for name, text in typed.items() if text.strip()}


def _with_options(view: str, form: dict[str, Any]) -> dict[str, Any]:
    """The file lays a form out. A field's help, and whether it is a number, come from its command's options."""
    options, marks = OPTIONS[view], OPTIONS[view].marks()

    def completed(field: FormField) -> FormField:
        if field.get("figure"):
            return {"numeric": True, "cleared_by": ["model", "gpu"]} | field
        if (flag := field.get("flag", field["name"])) not in marks:
            return {"numeric": False} | field
        return {"help": marks[flag].help, "numeric": bool({int, float} & options.types(flag))} | field

    return form | {"groups": [group | {"fields": list(map(completed, group["fields"]))} for group in form["groups"]]}


FORMS = {view: _with_options(view, form) for view, form in yaml.safe_load(asset("forms.yaml")).items()}


def fields(view: str, of_card: bool = False) -> list[FormField]:
    return [field for group in FORMS[view]["groups"] if ("cards" in group) == of_card for field in group["fields"]]


def in_force(view: str, typed: Mapping[str, str]) -> list[FormField]:
    """The fields that the form shows. The others keep their text, and change nothing."""
    return [
        field
        for field in fields(view)
        if not typed.keys() & field.get("unless", ()) and typed.keys() & field.get("only", typed)
    ]


def example(view: str) -> dict[str, Any]:
    inputs = {field["name"]: field["example"] for field in fields(view) if field.get("example")}
    cards = [{"gpu": name} for group in FORMS[view]["groups"] for name in group.get("cards", ())]
    return inputs | {"cards": cards} if cards else inputs


def flags(view: str, typed: Mapping[str, str]) -> dict[str, Any]:
    """The fields that are filled in, under the names of the command's flags. Figures and files are not among them."""
    given: dict[str, Any] = {}
    shown = {field["name"]: field for field in in_force(view, typed)}
    if "demand" in shown and not typed.keys() >= {"demand", "demand_unit"}:
        raise InputError("give an amount, and what it counts.", "demand_unit" if "demand" in typed else "demand")
    for name, field in shown.items():
        if (text := typed.get(name)) and not (field.get("figure") or field.get("file") or name == "demand_unit"):
            flag = field.get("flag", name)
            if name == "demand":
                flag = choice("demand_unit", typed["demand_unit"], shown["demand_unit"]["options"])
            if field.get("options"):
                text = choice(flag, text, field["options"])
            given[flag] = plain_number(flag, text) if field["numeric"] else text
    return given


def find_model(description: str | ModelSpec) -> ModelSpec:
    """A shipped model, or figures. What the page sends is never a path, nor a name to look up on the network."""
    return load_model(description, offline=True, files=False)


def find_gpu(description: str) -> Accelerator:
    return load_accelerator(description, files=False)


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
        error.field = rename(error.field)
        raise


def by_flag(view: str, typed: Mapping[str, str]) -> dict[str, FormField]:
    """The field that stands for each flag or figure, preferring those that are shown."""
    shown = in_force(view, typed)
    found = {field.get("flag", field["name"]): field for field in [*fields(view, of_card=True), *fields(view), *shown]}
    for field in shown:
        if field["name"] == "demand":
            found |= dict.fromkeys((typed.get("demand_unit", "rate"), "request_rate"), field)
        if field["name"] == "config" and "config" in typed:
            found["model"] = field
    return found


def in_form_words(message: str, named: Mapping[str, FormField]) -> str:
    """With each option under its field's label. One that is also an English word counts only as the subject."""

    def label(found: re.Match[str]) -> str:
        name = found[0].lstrip("-").replace("-", "_")
        is_option = "_" in name or found[0] != name or name in ("tp", "pp", "dp", "ep", "params")
        is_subject = not found.start() and re.match(
            r" (should|takes|must|cannot|has no effect|is needed)", message[found.end() :]
        )
        return f"“{named[name]['label']}”" if name in named and (is_option or is_subject) else found[0]

    for advice, instead in _ADVICE.items():
        message = re.sub(advice, instead, message)
    # Quoted text is the user's own, or is to be typed as it stands.
    message = re.sub(r"(?<!\w)'[^']*'|“[^”]*”|`[^`]*`|(?<![\w/.=-])(--[a-z-]+|[a-z_]+)(?![\w=/-]|\.\w)", label, message)
    return re.sub(
        r"(?<![\w'])\d(\.\d+)?e[-+](0\d|1[0-8])\b",
        lambda found: f"{float(found[0]):,.9f}".rstrip("0").rstrip("."),
        message,
    )
