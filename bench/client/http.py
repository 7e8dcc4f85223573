"""Sending one request, and stamping its bytes as they arrive."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from types import SimpleNamespace
from typing import Any, cast

import aiohttp
import numpy as np

from sweepfit.bench.client.stream import MAX_ERROR_CHARACTERS, MAX_TOKENS, Stream, error_message
from sweepfit.common.errors import InputError
from sweepfit.common.secrets import hide, masked
from sweepfit.results.request import Outcome, Request

KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
MAX_ERROR_BYTES = 64 << 10
MAX_PAGE_BYTES = 16 << 20
CONNECT_TIMEOUT_S = 30
BUSY_RETRIES, MAX_RETRY_AFTER_S = 3, 60  # for the requests before a level. A level's own are never sent again.
HTTP_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


def api_key() -> str | None:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} has characters that a key cannot have. Set it again.")
            return key
    return None


def without_key(text: str) -> str:
    """A server's words, fit to print and store: some quote the key that they refuse."""
    key = api_key()
    text = masked(text.replace(key, "[key]") if key else text)
    return text[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()


def _open_session(own_headers: Mapping[str, str]) -> aiohttp.ClientSession:
    async def note_reuse(_session: object, context: SimpleNamespace, _params: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx.reused_connection = True

    async def note_write(_session: object, context: SimpleNamespace, _params: object) -> None:
        # On an open connection, any wait before the write was ours and not the server's.
        if (call := context.trace_request_ctx) and call.reused_connection and not call.reconnected:
            call.sent_s = monotonic()

    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(note_write)
    tracing.on_connection_reuseconn.append(note_reuse)
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if key := api_key():
        headers["authorization"] = f"Bearer {key}"
    headers |= {name.lower(): value for name, value in own_headers.items()}
    return aiohttp.ClientSession(
        # No cap on connections, and none kept as long as the 5 s after which vLLM closes them.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        headers={name.title(): value for name, value in headers.items()},
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[tracing],
    )


async def read_body(response: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    """The body, or its first `limit_bytes`."""
    try:
        return await response.content.readexactly(limit_bytes)
    except asyncio.IncompleteReadError as short:
        return short.partial


async def read_error(response: aiohttp.ClientResponse) -> str:
    body: Any = (await read_body(response, MAX_ERROR_BYTES)).decode(errors="replace")
    with suppress(ValueError, RecursionError):
        body = json.loads(body)
    return without_key(f"HTTP {response.status}: {error_message(body) or response.reason}")


def retry_after_s(response: aiohttp.ClientResponse) -> float | None:
    """How long a server that is too busy asks us to wait. None if it is not that, or the wait is too long."""
    asked = response.headers.get("Retry-After", "")
    if response.status != 429 and not (response.status == 503 and asked):
        return None
    wait_s = float(asked) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", asked) else 1.0
    return wait_s if wait_s <= MAX_RETRY_AFTER_S else None


@dataclass(slots=True, eq=False)
class Call:
    """A request on its way. Times are the clock's own."""

    body: bytes
    input_tokens: int
    stream: Stream
    part_way: bool = False
    scheduled_s: float = 0.0
    sent_s: float = 0.0
    end_s: float = 0.0
    http_status: int | None = None
    reused_connection: bool = False
    reconnected: bool = False
    conversation: int | None = None
    turn: int | None = None
    retry_after_s: float | None = None

    def record(self, epoch_s: float) -> Request:
        """With times counted from `epoch_s`."""
        stream = self.stream
        outcome, error = stream.verdict()
        times_s = np.frombuffer(stream.times_s) - epoch_s
        tokens = stream.asked_tokens if outcome is Outcome.OK and not stream.tokens else stream.received_tokens()
        if stream.counts_as_it_goes and stream.totals:
            totals = np.array([0, *stream.totals[:-1], tokens])
        else:  # only the sum is known: share it out evenly
            totals = np.arange(len(times_s) + 1) * tokens // max(len(times_s), 1)
        return Request(
            outcome=outcome,
            error=without_key(error) if error else None,
            finish_reason=stream.finish_reason and without_key(stream.finish_reason),
            scheduled_s=(self.scheduled_s or self.sent_s) - epoch_s,
            sent_s=self.sent_s - epoch_s,
            first_token_s=float(times_s[0]) if len(times_s) else None,
            last_token_s=float(times_s[-1]) if len(times_s) else None,
            end_s=(stream.done_s or self.end_s) - epoch_s,
            http_status=self.http_status,
            asked_input_tokens=self.input_tokens,
            asked_output_tokens=stream.asked_tokens,
            input_tokens=_count(stream.usage, "prompt_tokens"),
            output_tokens=tokens,
            cached_tokens=_count(stream.usage.get("prompt_tokens_details"), "cached_tokens"),
            part_way=self.part_way,
            reconnected=self.reconnected,
            conversation=self.conversation,
            turn=self.turn,
            chunk_times_s=times_s,
            chunk_tokens=(totals[1:] - totals[:-1]).astype(np.int32),
        )


def _count(usage: object, name: str) -> int | None:
    value = usage.get(name) if isinstance(usage, dict) else None
    return value if type(value) is int and 0 <= value < MAX_TOKENS else None


class Transport:
    """The connections to a server. A simulation brings its own, with the same methods."""

    def __init__(self, url: str = "", headers: Mapping[str, str] | None = None) -> None:
        self.headers = headers or {}
        hide(url, self.headers.values())
        self.session = _open_session(self.headers)

    async def aclose(self) -> None:
        await self.session.close()

    async def page(self, url: str, timeout_s: float, body: bytes | None = None) -> str:
        """The answer to a GET, or to a POST of `body`. It is empty if none comes, or an error does."""
        asking = self.session.request("POST" if body else "GET", url, data=body, allow_redirects=False)
        with suppress(*HTTP_ERRORS):
            async with asyncio.timeout(timeout_s), asking as response:
                if response.status == 200:
                    return (await read_body(response, MAX_PAGE_BYTES)).decode(errors="replace")
        return ""

    async def send(self, url: str, call: Call) -> None:
        """Runs the call to its end. Whatever the server does is recorded in it, not raised."""
        stream = call.stream
        try:
            call.sent_s = monotonic()
            try:
                await _exchange(self.session, url, call)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
                if call.http_status or not call.reused_connection:
                    raise
                # The server closed an idle connection as we took it. The pool's others may be as stale.
                async with _open_session(self.headers) as fresh:
                    call.reconnected, call.sent_s = True, monotonic()
                    await _exchange(fresh, url, call)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            stream.fail(Outcome.UNREACHABLE, str(error))
        except aiohttp.ClientResponseError as error:  # its repr would show our headers
            stream.fail(Outcome.MALFORMED, f"not valid HTTP: {error_message(error.message)}")
        except HTTP_ERRORS as error:
            if stream.done_s is None:
                stream.fail(Outcome.DROPPED, f"after {stream.received_tokens()} tokens: {type(error).__name__}")
        finally:
            call.end_s, call.body = monotonic(), b""


async def _exchange(session: aiohttp.ClientSession, url: str, call: Call) -> None:
    async with session.post(url, data=call.body, allow_redirects=False, trace_request_ctx=cast(Any, call)) as response:
        call.http_status = response.status
        if response.status != 200:
            outcome = Outcome.REFUSED if response.status in (429, 503) else Outcome.HTTP_ERROR
            call.stream.fail(outcome, await read_error(response))
            call.retry_after_s = retry_after_s(response)
        elif response.content_type == "application/json":
            call.stream.fail(Outcome.MALFORMED, f"a JSON body, not a stream: {await read_error(response)}")
        else:
            await _Tap(response, call.stream).read()


class _Tap(asyncio.Protocol):
    """Stands between the socket and aiohttp while a body streams, so that no task wakes for a token.

    Whole HTTP chunks go straight to the stream: a chunked body is still valid without them.
    All else passes through aiohttp's parser, and is taken from its buffer at once.
    """

    def __init__(self, response: aiohttp.ClientResponse, stream: Stream) -> None:
        self.content, self.stream = response.content, stream
        self.transport = response.connection.transport if response.connection else None
        self.plain_chunks = (
            response.headers.get("Transfer-Encoding", "").lower() == "chunked"
            and "Content-Encoding" not in response.headers
        )
        self.between_chunks = False
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def read(self) -> None:
        self._drain(monotonic())
        if not self.ended.done():
            if self.transport is None:
                raise aiohttp.ClientPayloadError
            self.parser = cast(asyncio.Protocol, self.transport.get_protocol())
            self.transport.set_protocol(self)
        try:
            await self.ended
        finally:
            self._step_aside()

    def data_received(self, data: bytes) -> None:
        now_s = monotonic()
        while self.between_chunks:
            start = data.find(10) + 1
            try:
                end = start + int(data[:start], 16)
            except ValueError:
                break
            if end <= start or data[end : end + 2] != b"\r\n":
                break
            self.stream.feed(data[start:end], now_s)
            data = data[end + 2 :]
            if self.stream.failure:
                break
            if not data:
                return
        self.parser.data_received(data)
        tail = self._drain(now_s)[-8:]
        # A CRLF that follows the body's last bytes, and is not among them, can only be the end of a chunk.
        self.between_chunks = (
            self.plain_chunks and tail.endswith(b"\n") and not tail.isspace() and data.endswith(tail + b"\r\n")
        )

    def eof_received(self) -> bool | None:
        return self.parser.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.parser.connection_lost(exc)
        self._drain(monotonic())
        if not self.ended.done():
            self.ended.set_exception(aiohttp.ClientPayloadError())

    def resume_writing(self) -> None:
        self.parser.resume_writing()

    def _drain(self, now_s: float) -> bytes:
        """Feeds the stream what aiohttp has decoded, and returns the last of it."""
        last = b""
        if self.ended.done():
            return last
        try:
            while not self.stream.failure and (data := self.content.read_nowait()):
                self.stream.feed(last := data, now_s)
        except HTTP_ERRORS as error:
            self.ended.set_exception(error)
        else:
            if self.stream.failure or self.content.is_eof():
                self.stream.close(now_s)
                self.ended.set_result(None)
        if self.ended.done():
            self._step_aside()  # now, as the connection may be back in the pool
        return last

    def _step_aside(self) -> None:
        if self.transport and not self.transport.is_closing() and self.transport.get_protocol() is self:
            self.transport.set_protocol(self.parser)
