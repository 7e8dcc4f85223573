"""The reading of a response: real vLLM's bytes, unusual but legal ones, and noise."""

import asyncio
import gzip
import json
import random
import re
import ssl
import subprocess
from contextlib import aclosing
from itertools import pairwise

import aiohttp
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.bench.client.clock import Clock
from sweepfit.bench.client.http import Call, Transport
from sweepfit.bench.client.stream import MAX_EVENT_BYTES, Stream
from sweepfit.results.request import FAILURES
from tests.support import SAMPLES

WIRE = SAMPLES / "wire"
# The outcome, and the tokens received.
CAPTURES = {
    "chat_continuous": ("ok", 8),
    "chat_ignore_eos": ("ok", 16),
    "chat_min_tokens": ("ok", 16),
    "chat_one_token": ("ok", 1),
    "chat_reasoning": ("ok", 4),
    "chat_usage": ("ok", 8),
    "clipped_prompt_plus_output": ("clipped", 48),
    "completions_continuous": ("ok", 6),
    "completions_multibyte": ("ok", 9),
    "completions_no_usage": ("ok", 6),
    "completions_nonstream": ("malformed", 0),
    "completions_stop_string": ("ok", 12),
    "completions_stream_interval": ("ok", 10),
    "completions_token_ids": ("ok", 6),
    "completions_usage": ("ok", 6),
    "error_queue_full": ("refused", 0),
    "error_token_out_of_vocab": ("error_event", 0),
    "frozen_chat": ("stalled", 0),
    "killed_chat": ("error_event", 7),
    "killed_completions": ("error_event", 8),
    "killed_new_request": ("http_error", 0),
    "killed_nonstream": ("http_error", 0),
    "sse_keep_alive_chat": ("ok", 3),
    "sse_keep_alive_completions": ("ok", 3),
    "unknown_field": ("ok", 2),
}
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\n"


def cut(data, places):
    return [data[a:b] for a, b in pairwise([0, *sorted(set(places)), len(data)]) if data[a:b]]


def replay(*responses, asked=3, exact=True, tls=None):
    """Sends a request for each response, a list of pieces that arrive one by one. None closes the connection."""
    waiting, requests = list(responses), []

    async def serve(reader, writer):
        try:
            while waiting:
                await reader.readuntil(b"{}")
                for piece in waiting.pop(0):
                    if piece is None:
                        return
                    writer.write(piece)
                    for _ in range(4):
                        await asyncio.sleep(0)
            await reader.read()
        except (OSError, asyncio.IncompleteReadError, RuntimeError):
            pass
        finally:
            writer.close()

    async def main():
        server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls and tls[0])
        url = f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        async with aclosing(Transport()) as transport:
            if tls:
                await transport.aclose()
                transport.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls[1]))
            while waiting:
                requests.append(request := Call(b"{}", 1, Stream(asked, exact)))
                try:
                    await asyncio.wait_for(transport.send(url, request), 0.2 if len(waiting[0]) and frozen else 20)
                except TimeoutError:
                    request.stream.fail("stalled", "")
        server.close()

    frozen = b"".join(filter(None, responses[0])).endswith(b"chunked\r\n\r\n")
    Clock().run(main())
    return [request.record(0) for request in requests]


def event(text=" a", finish=None, tokens=None, **more):
    usage = {} if tokens is None else {"usage": {"prompt_tokens": 5, "completion_tokens": tokens}}
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    return b"data: " + json.dumps({"choices": choices, **usage, **more}, ensure_ascii=False).encode() + b"\n\n"


DONE = b"data: [DONE]\n\n"
EVENTS = [
    event(tokens=1),
    event("\u2028é\x85", tokens=2),
    event(finish="length", tokens=3),
    event(None, tokens=3),
    DONE,
]
BODY = b"".join(EVENTS)


def framed(parts, size=b"%x"):
    return [size % len(part) + b"\r\n" + part + b"\r\n" for part in parts]


def read(pieces, asked=3, exact=True):
    stream = Stream(asked, exact)
    for second, piece in enumerate(pieces):
        stream.feed(piece, second + 1.0)
    stream.close(1e3)
    return stream


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in WIRE.glob("*.request")))
def test_each_capture_has_its_outcome_however_it_is_split(name):
    data = (WIRE / f"{name}.http").read_bytes()
    asked = re.search(rb'"max_(?:completion_)?tokens": (\d+)', sent := (WIRE / f"{name}.request").read_bytes())
    expected = CAPTURES.get(name) or {"error": ("http_error", 0), "prefix": ("ok", 2)}[name.split("_")[0]]
    rng = random.Random(name)
    splits = [[], [match.end() for match in re.finditer(rb"\n\n\r\n|\r\n\r\n", data)], range(len(data))[-1500:]]
    splits += [[*splits[1], *rng.sample(range(len(data)), 6)] for _ in range(4)]
    for places in splits:
        (row,) = replay(cut(data, places), asked=int(asked[1]) if asked else 16, exact=b'"ignore_eos"' in sent)
        assert (row.outcome, row.output_tokens) == expected
        assert row.chunk_tokens.sum() == row.output_tokens


def test_no_capture_is_left_out(shared):
    requests = (shared / "data/wire").glob("*.request")
    theirs = {path.name for path in requests if b"completions HTTP" in path.read_bytes()}
    assert theirs == {path.name for path in WIRE.glob("*.request")}


LEGAL_BODIES = {
    "crlf": BODY.replace(b"\n", b"\r\n"),
    "cr": BODY.replace(b"\n", b"\r"),
    "bom": b"\xef\xbb\xbf" + BODY,
    "no space": BODY.replace(b"data: ", b"data:"),
    "comments": BODY.replace(b"data: ", b": ping\n\n:\ndata: "),
    "other fields": BODY.replace(b"data: ", b"id: 7\nretry: 10\nevent: message\nnew\ndata: "),
    "named pings": BODY.replace(b"data: ", b"event: ping\ndata: 2026-01-01\n\ndata: "),
    "empty events": BODY.replace(b"\n\n", b"\n\n\n\ndata:\n\ndata\n\n"),
    "data on several lines": BODY.replace(b', "usage"', b'\ndata: , "usage"'),
    "no last blank line": BODY[:-1],
    "half a character": BODY.replace("é".encode(), b"\xc3").replace(b" a", b"\\ud83e"),
    "a null error": BODY.replace(b'{"choices"', b'{"error": null, "choices"'),
    "text that quotes the protocol": BODY.replace(b" a", rb"\"error\": 1 data: [DONE]\n\n"),
}


@pytest.mark.parametrize("name", LEGAL_BODIES)
def test_legal_event_streams_are_clean_at_every_split(name):
    body = LEGAL_BODIES[name]
    for pieces in [*(cut(body, [place]) for place in range(len(body))), cut(body, range(len(body)))]:
        stream = read(pieces)
        assert (stream.verdict(), list(stream.totals)) == (("ok", None), [1, 2, 3])


LEGAL_RESPONSES = {
    "extensions and trailers": [CHUNKED, *framed(EVENTS, b"%x;a=b"), b"0\r\nx-done: 1\r\n\r\n"],
    "padded capital sizes": [CHUNKED, *framed(EVENTS, b"%06X"), b"0\r\n\r\n"],
    "chunks across events": [CHUNKED, *framed(cut(BODY, range(0, len(BODY), 7))), b"0\r\n\r\n"],
    "crlf events": [CHUNKED, *framed([part.replace(b"\n", b"\r\n") for part in EVENTS]), b"0\r\n\r\n"],
    "content length": [HEAD + b"content-length: %d\r\n\r\n" % len(BODY), *EVENTS],
    "ended by closing": [HEAD.replace(b"1.1", b"1.0") + b"\r\n", *EVENTS, None],
    "early hints": [b"HTTP/1.1 103 Early Hints\r\n\r\n", CHUNKED, *framed(EVENTS), b"0\r\n\r\n"],
    "gzip": [CHUNKED[:-2] + b"content-encoding: gzip\r\n\r\n", *framed(cut(gzip.compress(BODY), [40])), b"0\r\n\r\n"],
    "connection close": [CHUNKED[:-2] + b"Connection: close\r\n\r\n", *framed(EVENTS), b"0\r\n\r\n", None],
}


@pytest.mark.parametrize("name", LEGAL_RESPONSES)
def test_legal_http_is_clean(name):
    pieces = LEGAL_RESPONSES[name]
    at_once = [b"".join(filter(None, pieces)), *[None] * (None in pieces)]
    assert [(row.outcome, row.output_tokens) for row in replay(pieces, at_once, pieces)] == [("ok", 3)] * 3


@pytest.mark.slow
def test_tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate, key)
    whole = [CHUNKED, *framed(EVENTS), b"0\r\n\r\n"]
    rows = replay(whole, whole, [*whole[:3], None], tls=(server, ssl.create_default_context(cafile=certificate)))
    assert [row.outcome for row in rows] == ["ok", "ok", "dropped"]


def test_a_reused_connection_that_closes_is_a_reconnect_and_a_new_one_a_failure():
    whole = [CHUNKED, *framed(EVENTS), b"0\r\n\r\n"]
    rows = replay(whole, [None], whole, [None])
    assert [(row.outcome, row.reconnected) for row in rows] == [("ok", False), ("ok", True), ("dropped", False)]


@pytest.mark.parametrize("response", [[b"SSH-2.0\r\n\r\n"], [CHUNKED, *framed(EVENTS[:2]), b"zz\r\n"]])
def test_broken_http_is_a_failure(response):
    assert replay(response)[0].outcome in ("malformed", "dropped")


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([], "empty"),
        ([event("", "length", 0), DONE], "empty"),
        ([event(None, tokens=3), event("", "length", 3), DONE], "empty"),
        (EVENTS[:-1], "cut"),
        ([*EVENTS[:2], event(tokens=3), DONE], "cut"),
        ([event(finish="abort", tokens=3), DONE], "aborted"),
        ([event(finish="stop", tokens=2), DONE], "short"),
        ([event(finish="repetition", tokens=3), DONE], "short"),
        ([event(finish="length", tokens=2), DONE], "clipped"),
        ([event(finish="length", tokens=4), DONE], "overrun"),
        ([event(" a b c", "length"), DONE], "unproven"),
        ([*EVENTS[:-1], b'event: error\ndata: "no"\n\n', DONE], "error_event"),
        ([*EVENTS[:-1], b'data: {"object": "error", "message": "no"}\n\n', DONE], "error_event"),
        ([EVENTS[0], b"data: {oops\n\n", *EVENTS[1:]], "malformed"),
        ([b"data: " + b"[" * 100_000 + b"\n\n"], "malformed"),
        ([b"data: " + b"x" * MAX_EVENT_BYTES, b"x"], "malformed"),
        pytest.param([b": ping\n\n" * 10_000] * 40, "malformed", marks=pytest.mark.slow),
    ],
)
def test_only_proof_is_success(events, outcome):
    assert read(events).verdict()[0] == outcome


def test_the_first_token_is_not_the_role_and_may_be_reasoning():
    def delta(**fields):
        return b"data: %s\n\n" % json.dumps({"choices": [{"delta": fields}]}).encode()

    events = [delta(role="assistant", content=""), delta(), delta(reasoning_content="hm"), delta(content="So")]
    assert list(read(events).times_s) == [3, 4]


def test_tokens_counted_only_at_the_end_are_shared_among_the_chunks():
    request = Call(b"", 1, read([event(), event(), event("", "length", 8), DONE], asked=8))
    row = request.record(0)
    assert (row.outcome, list(row.chunk_times_s), list(row.chunk_tokens)) == ("ok", [1, 2], [4, 4])


KEYS = st.sampled_from(["choices", "usage", "delta", "text", "content", "completion_tokens", "finish_reason", "error"])
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)
NOISE = st.one_of(
    st.sampled_from([*EVENTS, b"\r", b"\n", b"data:", b"event: error\n", b"\xef\xbb\xbf", b":"]),
    st.binary(max_size=8),
    JSON.map(lambda value: b"data: %s\n\n" % json.dumps(value).encode()),
    JSON.map(lambda value: b"data: %s\n\n" % json.dumps({"choices": [value], "usage": value}).encode()),
)


@given(st.lists(NOISE, max_size=12), st.lists(st.integers(0, 600), max_size=8))
@pytest.mark.slow
def test_noise_gets_a_named_outcome_that_does_not_depend_on_the_split(pieces, places):
    body = b"".join(pieces)
    rows = [Call(b"", 1, read(split)).record(0) for split in (pieces, [body], cut(body, places))]
    assert len({(row.outcome, row.output_tokens) for row in rows}) == 1
    assert rows[0].outcome in (*FAILURES, "ok")


@pytest.mark.slow
@given(
    st.lists(st.text(max_size=4), min_size=3, max_size=6), st.integers(0, 400), st.binary(max_size=2), st.integers(0, 2)
)
@settings(max_examples=1000)
def test_skipping_the_parse_changes_nothing(texts, place, patch, removed):
    events = [event(text, tokens=number, id="a", error="") for number, text in enumerate(texts, 1)]
    place %= len(events[2])
    events[2] = events[2][:place] + patch + events[2][place + removed :]
    events += [event(finish="length", tokens=len(texts) + 1), DONE]
    quick, parsed = read(events, len(texts) + 1), read([b"".join(events)], len(texts) + 1)
    assert (quick.verdict()[0], quick.totals) == (parsed.verdict()[0], parsed.totals)


def test_real_chunks_need_no_parse(monkeypatch):
    parsed = []
    monkeypatch.setattr("orjson.loads", lambda data, loads=orjson.loads: parsed.append(data) or loads(data))
    stream = read(re.findall(rb"data: .*\n\n", (WIRE / "chat_min_tokens.http").read_bytes()), asked=16)
    assert (stream.verdict()[0], len(stream.times_s)) == ("ok", 16)
    assert len(parsed) == 5  # the role, the first token and the last, the usage, and [DONE]


@given(st.integers(0, len(BODY) - 3))
def test_a_truncated_stream_is_never_a_success(length):
    assert read([BODY[:length]]).verdict()[0] != "ok"


@given(st.lists(st.text(max_size=4), min_size=1, max_size=8), st.booleans(), st.lists(st.integers(0, 3000), max_size=4))
def test_an_answer_is_kept_as_it_was_said_however_it_is_split(texts, as_ids, places):
    ids = [[*text.encode()] for text in texts]
    events = []
    for number, text in enumerate(texts):
        choice = {"text": text, "token_ids": ids[number]} if as_ids else {"delta": {"content": text}}
        choice["prompt_token_ids"] = [*range(300)] if as_ids and not number else None
        chunk = {"choices": [choice], "usage": {"completion_tokens": number + 1}}
        events.append(b"data: %s\n\n" % orjson.dumps(chunk))
    for pieces in (events, cut(b"".join(events), places)):
        stream = Stream(len(texts), keeps_answer=True)
        for piece in pieces:
            stream.feed(piece, 1.0)
        kept = b"[%s]" % b",".join(stream.answer) if as_ids else b'"%s"' % b"".join(stream.answer)
        assert (json.loads(kept), stream.failure) == ([*"".join(texts).encode()] if as_ids else "".join(texts), None)


def test_the_echo_of_a_long_prompt_is_no_oversized_event():
    first = orjson.dumps({"choices": [{"text": "a", "prompt_token_ids": [123_456] * 500_000, "token_ids": [5]}]})
    stream, body = Stream(1, keeps_answer=True, prompt_tokens=500_000), b"data: %s\n\n" % first
    for piece in cut(body, range(0, len(body), 65_536)):
        stream.feed(piece, 1.0)
    assert (stream.failure, stream.answer) == (None, [b"5"])
