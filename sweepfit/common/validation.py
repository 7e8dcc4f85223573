"""Types for the values that people type, so that a flag, a keyword, a form and a file all read them alike."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, GetPydanticSchema, ValidationError

from sweepfit.common.errors import InputError
from sweepfit.common.values import parse_number, parse_share, parse_whole, shown

Model = TypeVar("Model", bound=BaseModel)

_GROUPED = "has a comma or a space inside a number. Write 1024 for 1,024, and separate a list's items all alike"


def refuse_grouped_digits(text: str) -> None:
    """`1,128` is two items. `1,024` and `8,192, 16,384` were meant as thousands, and would be misread as a list."""
    joined = re.findall(r"[\d.]+(?:,[\d.]+)+", text)
    all_groups = joined and all(re.fullmatch(r"(\d,\d{3}|\d{1,3}),\d{3}(\.\d+)?", run) for run in joined)
    leading_zero = re.search(r"\d,0\d|(?<![\w.])\d{1,3}[,\s]+0\d\d\b", text)
    if leading_zero or (all_groups and re.search(r"\d,? +\d", text)):
        raise ValueError(_GROUPED)


def parse_list(value: object) -> object:
    """From `1,8,64`, from one bare value, or from anything that iterates, such as an array."""
    if isinstance(value, str):
        refuse_grouped_digits(value)
        return value.replace(",", " ").split() or [""]
    if hasattr(value, "tolist"):
        value = value.tolist()
    return value if isinstance(value, Iterable) else [value]


Number = Annotated[float, BeforeValidator(parse_number)]
Whole = Annotated[int, BeforeValidator(parse_whole)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(parse_share)]
# Marks for `Annotated`: a list of values; a choice in any case; a value that its own loader checks.
LISTED = BeforeValidator(parse_list)
ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
AS_GIVEN = GetPydanticSchema(lambda _, schema_of: schema_of(Any))


class Fault(NamedTuple):
    location: tuple[int | str, ...]  # the keys and indexes that lead to the value
    problem: str


def first_fault(error: ValidationError, model: type[BaseModel]) -> Fault:
    """It repeats no text of the user's but keys and numbers, as any other may be a secret."""
    # A misspelt key is also a missing one, and the spelling is the cause.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    name = next((step[:60] for step in reversed(fault["loc"]) if isinstance(step, str) and step != "[key]"), "")
    if fault["type"] == "extra_forbidden":
        keys = sorted(model.model_fields)
        close = difflib.get_close_matches(name, keys, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}"
        return Fault(fault["loc"], f"unknown key {name!r}. {advice}")
    if fault["type"] == "missing":
        return Fault(fault["loc"], f"{name} is missing. Add it")
    problem = _PLAINER.get(fault["type"]) or re.sub(r"^(Value error,|Input|Value|Tuple|List|String) ", "", fault["msg"])
    if limit := next((bound for bound in _BOUNDS if bound in fault.get("ctx", {})), None):
        problem = f"should be {_BOUNDS[limit]} {fault['ctx'][limit]:,.15g}, not {shown(fault['input'])}"
    return Fault(fault["loc"], f"{name} {problem}" if problem.startswith(("should", "has")) and name else problem)


_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_PLAINER = {
    **dict.fromkeys(("model_type", "dict_type"), "should be a set of keys and values, as in `key: value`"),
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float", "int_parsing_size"), "should be a whole number"),
    **dict.fromkeys(("float_parsing", "float_type", "finite_number"), "should be a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "should be true or false"),
    "path_type": "should be a path",
    "tuple_type": "should be a list",
}


def validated(model: type[Model], values: Mapping[str, Any]) -> Model:
    """Raises an InputError that names the field to blame."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        location, problem = first_fault(error, model)
        raise InputError(sentence(problem), *map(str, location[:1])) from None


def sentence(problem: str) -> str:
    return problem if problem.endswith((".", "?")) else f"{problem}."
