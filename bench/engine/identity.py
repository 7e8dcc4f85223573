"""Whether a server runs the model that it was asked for."""

import json
import re
from contextlib import aclosing, suppress

from sweepfit.bench.client.server import PAGE_TIMEOUT_S, Server

MOUNTS = ("model", "models", "weights", "checkpoint", "repository", "data")  # where containers find any model


def other_model(server: Server, asked: str) -> str | None:
    """The `root` in /v1/models, if that is not the model `asked` for. None also where the root names no model.

    A root is a Hub id or a path, so any of its parts may be the name: `/models/Qwen3-32B`, or the Hub's cache.
    """
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        entries = json.loads(read_page(server, "/v1/models"))["data"]
        root = {entry["id"]: entry for entry in entries}[server.model]["root"]
        if root != asked and _parts(asked)[-1] not in _parts(root) and _parts(root)[-1] not in MOUNTS:
            return "".join(filter(str.isprintable, root))[:200] or None
    return None


def _parts(name: str) -> list[str]:
    return [re.sub(r"[\W_]", "", part).lower() for part in re.split("/|--", name) if part]


def read_page(server: Server, path: str) -> str:
    async def read() -> str:
        async with aclosing(server.transport()) as transport:
            return await transport.page(server.url + path, PAGE_TIMEOUT_S)

    return server.clock.run(read())
