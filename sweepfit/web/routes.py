"""The calculator's requests and their replies, whether a server or a worker in the browser carries them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from sweepfit.common.errors import SweepfitError
from sweepfit.web.forms import FORMS, Inputs, preset
from sweepfit.web.page import report_page, to_json
from sweepfit.web.views import Views


class Reply(NamedTuple):
    text: str
    content_type: str = "application/json"
    status: int = 200


class Question(BaseModel):
    view: Literal["size", "options", "predict", "memory", "results"]
    inputs: Inputs


class ReportRequest(BaseModel):
    view: Literal["size", "predict", "memory", "results"]
    inputs: Inputs
    labels: dict[str, str]
    configuration: str


class PresetRequest(BaseModel):
    kind: Literal["model", "gpu"]
    name: Annotated[str, Field(max_length=300)]


class Route(NamedTuple):
    shape: type[BaseModel]
    work: Callable[[Views, Any], Reply]
    max_bytes: int = 100_000


def _answer(views: Views, asked: Question) -> Reply:
    return Reply(to_json(views.answer(asked.view, asked.inputs)))


def _report(views: Views, asked: ReportRequest) -> Reply:
    reply = views.answer(asked.view, asked.inputs, whole=True)
    return Reply(report_page(FORMS[asked.view]["title"], **reply, **asked.model_dump(exclude={"inputs"})), "text/html")


def _preset(views: Views, asked: PresetRequest) -> Reply:
    return Reply(to_json(preset(asked.kind, asked.name)))


# None takes a path: a run is chosen from those that `Views` was given.
ROUTES = {
    "/answer": Route(Question, _answer),
    "/report": Route(ReportRequest, _report),
    "/preset": Route(PresetRequest, _preset),
}


def respond(views: Views, path: str, body: str | bytes) -> Reply:
    route = ROUTES[path]
    try:
        asked = route.shape.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        return Reply(f"{'.'.join(map(str, first['loc']))[:80]}: {first['msg']}", "text/plain", 400)
    try:
        return route.work(views, asked)
    except SweepfitError as error:
        # A half-typed field is an ordinary answer: with a 400 the browser would log each one as an error.
        return Reply(to_json({"error": str(error), "field": getattr(error, "field", None)}))
