"""Finding out what a server is, and whether it still answers."""

import asyncio
import hashlib
import ipaddress
import json
import re
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from sweepfit.bench.client.clock import Clock
from sweepfit.bench.client.counters import parse_cache_config, parse_reading
from sweepfit.bench.client.http import (
    BUSY_RETRIES,
    HTTP_ERRORS,
    KEY_VARIABLES,
    MAX_PAGE_BYTES,
    Transport,
    api_key,
    read_body,
    read_error,
    retry_after_s,
    without_key,
)
from sweepfit.bench.client.settings import PAGES, revealed
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.secrets import header_values, shown_url
from sweepfit.configs.labels import Labels
from sweepfit.configs.models.lookup import HUB_ID
from sweepfit.results.point import Point

PAGE_TIMEOUT_S = 10
ALIVE_TIMEOUT_S = 15


@dataclass(frozen=True)
class Server:
    url: str = field(repr=False)  # without /v1. It may hold a key: print `shown_url`.
    model: str  # the name that requests use
    max_model_len: int | None
    labels: Labels  # the columns of a point that the server itself tells
    clock: Clock = Clock()  # noqa: RUF009 (it has no state)
    transport: Callable[[], Transport] = field(default=Transport, repr=False)
    prefix_caching: bool | None = None
    revealed: Point = field(default_factory=Point)  # more that it tells, which is no part of a sweep's id
    prefix: str = "/v1"  # of its routes. A base such as /v1/openai needs none.
    names: tuple[str, ...] = ()  # of this model and its LoRA adapters, if the server lists any
    may_drop_fields: bool = False  # as a gateway or another engine may. vLLM itself honours `ignore_eos`.

    @property
    def shown_url(self) -> str:
        return shown_url(self.url)

    def route(self, endpoint: str) -> str:
        return f"{self.url}{self.prefix}/{'chat/completions' if endpoint == 'chat' else 'completions'}"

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
    path = re.sub(r"/v1(/models)?$|(/v1)?(/chat)?/completions$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


def key_error(url: str, status: int) -> InputError:
    problem = "refused the API key" if api_key() else "needs an API key"
    advice = f"Put the right one in {' or '.join(KEY_VARIABLES)}, or give --header."
    return InputError(f"{shown_url(url)} {problem} (HTTP {status}). {advice}")


def connect(url: str, model: str | None = None, headers: Mapping[str, str] | None = None) -> Server:
    base = base_url(url)
    # A path with a version of its own is likelier to be the whole base, unless /v1 was typed after it.
    whole = re.search(r"/v\d", path := urlsplit(base).path) and f"{path}/v1" not in url
    prefixes = ("", "/v1") if whole else ("/v1", "")
    return Clock().run(_connect(base, prefixes, model, partial(Transport, base, header_values(headers or {}))))


async def _connect(url: str, prefixes: tuple[str, str], model: str | None, opener: Callable[[], Transport]) -> Server:
    async with aclosing(opener()) as transport:
        prefix, models = await _find_models(transport.session, url, prefixes, needed=model is None)
        entry = _choose_model(url, models, model)
        engine = entry.get("owned_by") if entry.get("owned_by") in ("vllm", "sglang", "llamacpp") else None
        paths = ("/version", "/metrics", *PAGES.get(engine or "", ()))
        version, metrics, *own = await asyncio.gather(*(transport.page(url + path, PAGE_TIMEOUT_S) for path in paths))
    more = revealed(engine, entry.get("root"), metrics, next(filter(None, own), ""))
    limit = entry.get("max_model_len")
    limit = limit if type(limit) is int and 1 < limit < 2**31 else more.max_model_len
    # `root` is the Hub id behind a served alias, or else a path on the server.
    root = str(entry.get("root"))
    found_version = re.search(r'"version"\s*:\s*"([^"]{1,60})"', version)
    labels = Labels(
        model=root if HUB_ID.fullmatch(root) else entry["id"],
        engine=engine,
        engine_version=found_version[1] if found_version else None,
        max_model_len=limit,
    )
    if offload := re.search(r'kv_offloading_size="(\d{1,9}(\.\d+)?)"', metrics):
        labels.kv_offload_gib = float(offload[1]) or None
    labels |= parse_cache_config(metrics)
    switch = re.search(r'"(enable_prefix_caching|disable_radix_cache)": "(True|False)"', more.engine_settings or "")
    caching = switch[1].startswith("enable") == (switch[2] == "True") if switch else None
    more.server_url = shown_url(url).replace("//localhost", "//127.0.0.1")
    started_s = (reading := parse_reading(metrics, 0)) and reading.started_s
    more.server_id = hashlib.sha256(f"{more.server_url} {started_s or token_hex()}".encode()).hexdigest()[:12]
    names = tuple(one["id"] for one in models if one.get("parent") or _weights(one) == _weights(entry))
    is_vllm = engine == "vllm" and found_version and started_s and labels.kv_cache_tokens
    return Server(url, entry["id"], limit, labels, Clock(), opener, caching, more, prefix, names, not is_vllm)


async def _find_models(
    session: aiohttp.ClientSession, url: str, prefixes: tuple[str, str], needed: bool
) -> tuple[str, list[dict[str, Any]]]:
    """The prefix under which the server lists its models; or else the likelier one, and none."""
    problems: list[str] = []
    for prefix in prefixes:
        status, models, problem = await _list_models(session, url, prefix)
        if models:
            return prefix, models
        if status in (401, 403) and not problems:
            raise key_error(url, status)
        problems.append(f"{shown_url(url)}{prefix}/models names no model ({problem})")
    if needed:
        raise InputError(f"{problems[0]}. Check --url, or give --model.", "url")
    return prefixes[0], []


async def _list_models(
    session: aiohttp.ClientSession, url: str, prefix: str, retries: int = BUSY_RETRIES
) -> tuple[int, list[dict[str, Any]], str]:
    try:
        asking = session.get(f"{url}{prefix}/models", allow_redirects=False)
        async with asyncio.timeout(PAGE_TIMEOUT_S), asking as response:
            ok = response.status == 200
            body = await read_body(response, MAX_PAGE_BYTES) if ok else b""
            problem = "it is not a list of models" if ok else await read_error(response)
    except HTTP_ERRORS as error:
        reason = getattr(error, "strerror", None) or ("no answer" if isinstance(error, TimeoutError) else "not HTTP")
        raise SweepfitError(f"cannot reach {shown_url(url)}: {reason}. Start the server, or check --url.") from None
    if retries and (wait_s := retry_after_s(response)) is not None:
        await asyncio.sleep(wait_s)
        return await _list_models(session, url, prefix, retries - 1)
    models = []
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        models = [entry for entry in json.loads(body)["data"] if isinstance(entry["id"], str)]
    return response.status, models, problem


def _weights(entry: dict[str, Any]) -> str:
    return str(entry.get("root") or entry["id"])


def _choose_model(url: str, models: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    if not models:
        return {"id": wanted}
    if wanted:
        matches = [entry for key in ("id", "root") for entry in models if entry.get(key) == wanted]
    else:
        bases = [entry for entry in models if not entry.get("parent")] or models  # not LoRA adapters
        matches = bases if len(set(map(_weights, bases))) == 1 else []
    if not matches:
        problem = f"does not serve {wanted!r}" if wanted else "serves several models"
        names = without_key(", ".join(entry["id"] for entry in models))
        raise InputError(f"{shown_url(url)} {problem}. Give --model one of: {names}.", "model")
    return matches[0]


def generates(server: Server) -> bool:
    """Whether the engine is alive. `/health` stays 200 on a frozen one, so ask for a token."""
    return server.clock.run(_generates(server))


async def _generates(server: Server) -> bool:
    prompts: dict[str, dict[str, Any]] = {
        "completions": {"prompt": "Hi"},
        "chat": {"messages": [{"role": "user", "content": "Hi"}]},
    }
    with suppress(TimeoutError):
        async with asyncio.timeout(ALIVE_TIMEOUT_S), aclosing(server.transport()) as transport:
            for route, prompt in prompts.items():
                for length in ("max_tokens", "max_completion_tokens"):
                    body = orjson.dumps({"model": server.model, length: 1, "stream": True, **prompt})
                    if '"choices"' in await transport.page(server.route(route), ALIVE_TIMEOUT_S, body):
                        return True
    return False
