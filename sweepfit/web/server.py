"""The calculator's server. It is for this machine's user alone, and not for the other pages in their browser."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from sweepfit.common.errors import SweepfitError
from sweepfit.web.forms import FORMS, Inputs, preset
from sweepfit.web.page import calculator_page, report_page, to_json
from sweepfit.web.views import Views

MAX_REQUEST_BYTES = 100_000
# Any port will do: `ssh -L` may have changed it. A rebound DNS name is what must be refused.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Body = TypeVar("Body", bound=BaseModel)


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


def application(views: Views) -> web.Application:
    """No route takes a path: the page is one piece, and a run is chosen from those that `views` was given."""

    async def page(request: web.Request) -> web.Response:
        return web.Response(text=calculator_page(views.page_data()), content_type="text/html")

    def answer(asked: Question) -> web.Response:
        return web.json_response(views.answer(asked.view, asked.inputs), dumps=to_json)

    def report(asked: ReportRequest) -> web.Response:
        reply = views.answer(asked.view, asked.inputs, whole=True)
        text = report_page(FORMS[asked.view]["title"], **reply, **asked.model_dump(exclude={"inputs"}))
        return web.Response(text=text, content_type="text/html")

    def figures(asked: PresetRequest) -> web.Response:
        return web.json_response(preset(asked.kind, asked.name))

    app = web.Application(middlewares=[_guard], client_max_size=MAX_REQUEST_BYTES)
    app.router.add_get("/", page)
    app.router.add_post("/answer", _posted(Question, answer))
    app.router.add_post("/report", _posted(ReportRequest, report))
    app.router.add_post("/preset", _posted(PresetRequest, figures))
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        raise web.HTTPForbidden(text="this server answers only at 127.0.0.1 or localhost.")
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        raise web.HTTPForbidden(text="this server answers only its own page.")
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, request.content_length or 0)
    response = await handler(request)
    response.headers.update(_HEADERS)
    return response


def _posted(shape: type[Body], work: Callable[[Body], web.Response]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        if request.content_type != "application/json" or "Content-Encoding" in request.headers:
            raise web.HTTPUnsupportedMediaType(text="send plain application/json.")
        try:
            asked = shape.model_validate_json(await request.read())
        except ValidationError as error:
            first = error.errors()[0]
            raise web.HTTPBadRequest(text=f"{'.'.join(map(str, first['loc']))[:80]}: {first['msg']}") from None
        try:
            # In a thread, so that a search or a fit does not hold up the next keystroke.
            return await asyncio.to_thread(work, asked)
        except SweepfitError as error:
            # A half-typed field is an ordinary answer: with a 400 the browser would log each one as an error.
            return web.json_response({"error": str(error), "field": getattr(error, "field", None)})

    return handle
