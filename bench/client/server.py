"""Finding out what a server is, and whether it still answers."""

import asyncio
import ipaddress
import json
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from sweepfit.bench.client.clock import Clock
from sweepfit.bench.client.counters import parse_cache_config
from sweepfit.bench.client.http import (
    HTTP_ERRORS,
    KEY_VARIABLES,
    MAX_PAGE_BYTES,
    Transport,
    api_key,
    read_body,
    read_error,
    without_key,
)
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.labels import Labels

PAGE_TIMEOUT_S = 10
ALIVE_TIMEOUT_S = 15


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    model: str  # the name that requests use
    max_model_len: int | None
    labels: Labels  # the columns of a point that the server itself tells
    clock: Clock = Clock()  # noqa: RUF009 (it has no state)
    transport: Callable[[], Transport] = Transport
    prefix_caching: bool | None = None

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def base_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    # The URL is not echoed: it may hold a secret.
    if not valid or any(character.isspace() for character in url.strip()):
        raise InputError("the URL is not valid. Give one such as http://127.0.0.1:8000.", "url")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"the URL must have no password or query. Put the key in {KEY_VARIABLES[0]}.", "url")
    path = re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


def key_error(url: str, status: int) -> InputError:
    problem = "refused the API key" if api_key() else "needs an API key"
    return InputError(f"{url} {problem} (HTTP {status}). Put the right one in {' or '.join(KEY_VARIABLES)}.")


def connect(url: str, model: str | None = None) -> Server:
    return Clock().run(_connect(base_url(url), model))


async def _connect(url: str, model: str | None) -> Server:
    async with aclosing(Transport()) as transport:
        entry = _choose_model(url, await _list_models(transport.session, url, needed=model is None), model)
        pages = (transport.page(url + page, PAGE_TIMEOUT_S) for page in ("/version", "/metrics"))
        version, metrics = await asyncio.gather(*pages)
    limit = entry.get("max_model_len")
    limit = limit if type(limit) is int and 1 < limit < 2**31 else None
    # `root` is the Hub id behind a served alias, or else a path on the server.
    root, owner = str(entry.get("root")), entry.get("owned_by")
    found_version = re.search(r'"version"\s*:\s*"([^"]{1,60})"', version)
    labels = Labels(
        model=root if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", root) else entry["id"],
        engine=owner if owner in ("vllm", "sglang", "llamacpp") else None,
        engine_version=found_version[1] if found_version else None,
        max_model_len=limit,
    )
    caching = re.search(r'enable_prefix_caching="(True|False)"', metrics)
    if offload := re.search(r'kv_offloading_size="(\d{1,9}(\.\d+)?)"', metrics):
        labels.kv_offload_gib = float(offload[1]) or None
    labels |= parse_cache_config(metrics)
    return Server(url, entry["id"], limit, labels, prefix_caching=caching[1] == "True" if caching else None)


async def _list_models(session: aiohttp.ClientSession, url: str, needed: bool) -> list[dict[str, Any]]:
    try:
        async with asyncio.timeout(PAGE_TIMEOUT_S), session.get(f"{url}/v1/models", allow_redirects=False) as response:
            if response.status in (401, 403):
                raise key_error(url, response.status)
            ok = response.status == 200
            body = await read_body(response, MAX_PAGE_BYTES) if ok else b""
            problem = "it is not a list of models" if ok else await read_error(response)
    except HTTP_ERRORS as error:
        reason = getattr(error, "strerror", None) or ("no answer" if isinstance(error, TimeoutError) else "not HTTP")
        raise SweepfitError(f"cannot reach {url}: {reason}. Start the server, or check --url.") from None
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        if models := [entry for entry in json.loads(body)["data"] if isinstance(entry["id"], str)]:
            return models
    if needed:
        raise InputError(f"{url}/v1/models names no model ({problem}). Check --url, or give --model.", "url")
    return []


def _choose_model(url: str, models: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    if not models:
        return {"id": wanted}
    if wanted:
        matches = [entry for key in ("id", "root") for entry in models if entry.get(key) == wanted]
    else:
        bases = [entry for entry in models if not entry.get("parent")] or models  # not LoRA adapters
        matches = bases if len({str(entry.get("root") or entry["id"]) for entry in bases}) == 1 else []
    if not matches:
        problem = f"does not serve {wanted!r}" if wanted else "serves several models"
        names = without_key(", ".join(entry["id"] for entry in models))
        raise InputError(f"{url} {problem}. Give --model one of: {names}.", "model")
    return matches[0]


def generates(server: Server) -> bool:
    """Whether the engine is alive. `/health` stays 200 on a frozen one, so ask for a token."""
    return server.clock.run(_generates(server))


async def _generates(server: Server) -> bool:
    prompts: dict[str, dict[str, Any]] = {
        "completions": {"prompt": "Hi"},
        "chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    }
    with suppress(TimeoutError):
        async with asyncio.timeout(ALIVE_TIMEOUT_S), aclosing(server.transport()) as transport:
            for route, prompt in prompts.items():
                body = orjson.dumps({"model": server.model, "max_tokens": 1, "stream": True, **prompt})
                if '"choices"' in await transport.page(f"{server.url}/v1/{route}", ALIVE_TIMEOUT_S, body):
                    return True
    return False
