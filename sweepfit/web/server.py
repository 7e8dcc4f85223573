"""The calculator's server. It is for this machine's user alone, and not for the other pages in their browser."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from sweepfit.web.calculator import calculator_page
from sweepfit.web.routes import ROUTES, respond
from sweepfit.web.views import Views

# Any port will do: `ssh -L` may have changed it. A rebound DNS name is what must be refused.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def application(views: Views) -> web.Application:
    async def page(request: web.Request) -> web.Response:
        return web.Response(text=calculator_page(views.page_data()), content_type="text/html")

    async def posted(request: web.Request) -> web.Response:
        max_bytes = ROUTES[request.path].max_bytes
        if (request.content_length or 0) > max_bytes:
            raise web.HTTPRequestEntityTooLarge(max_bytes, request.content_length or 0)
        if request.content_type != "application/json" or "Content-Encoding" in request.headers:
            raise web.HTTPUnsupportedMediaType(text="send plain application/json.")
        body = await request.clone(client_max_size=max_bytes).read()
        # In a thread, so that a search or a fit does not hold up the next keystroke.
        return web.Response(**(await asyncio.to_thread(respond, views, request.path, body))._asdict())

    app = web.Application(middlewares=[_guard])
    app.add_routes([web.get("/", page), *(web.post(path, posted) for path in ROUTES)])
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        raise web.HTTPForbidden(text="this server answers only at 127.0.0.1 or localhost.")
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        raise web.HTTPForbidden(text="this server answers only its own page.")
    response = await handler(request)
    response.headers.update(_HEADERS)
    return response
