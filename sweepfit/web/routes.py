"""The calculator's requests and their replies, whether a server or a worker in the browser carries them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Base64Bytes, BaseModel, Field, ValidationError

from sweepfit.common.errors import SweepfitError
from sweepfit.common.files import MB
from sweepfit.web.figures import figures_of
from sweepfit.web.forms import FORMS, Inputs, find_gpu, find_model
from sweepfit.web.own import MAX_FILE_MB, MissingFile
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


class FileRequest(BaseModel):
    name: Annotated[str, Field(max_length=255)]
    content: Base64Bytes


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
    return Reply(to_json(figures_of((find_model if asked.kind == "model" else find_gpu)(asked.name.strip()))))


def _file(views: Views, asked: FileRequest) -> Reply:
    own = views.own.add(asked.name, asked.content)
    return Reply(to_json({"field": own.field, "id": own.id}))


# None takes a path: a run is chosen from those that `Views` was given.
ROUTES = {
    "/answer": Route(Question, _answer),
    "/report": Route(ReportRequest, _report),
    "/preset": Route(PresetRequest, _preset),
    "/file": Route(FileRequest, _file, 2 * MAX_FILE_MB * MB),
}


def respond(views: Views, path: str, body: str | bytes) -> Reply:
    route = ROUTES[path]
    try:
        asked = route.shape.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        return Reply(f"{'.'.join(map(str, first['loc']))[:80]}: {first['msg']}", "text/plain", 400)
    try:
        reply = route.work(views, asked)
    except SweepfitError as error:
        # A half-typed field is an ordinary answer: with a 400 the browser would log each one as an error.
        missing = {"missing": True} if isinstance(error, MissingFile) else {}
        reply = Reply(to_json({"error": str(error), "field": getattr(error, "field", None), **missing}))
    return reply._replace(text=views.own.without_folder(reply.text))
