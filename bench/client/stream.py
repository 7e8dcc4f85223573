"""One response, read as server-sent events: when its tokens came, and whether it proves a success."""

import json
import re
from array import array
from typing import Any

import orjson

from sweepfit.bench.client.event_shape import ECHO, MAX_BYTES, shape_of
from sweepfit.results.request import Outcome

MAX_EVENT_BYTES = 1 << 20
MAX_BYTES_PER_TOKEN = 16 << 10
MAX_TOKENS = 1 << 30
MAX_ERROR_CHARACTERS = 300
_SAID_IN = ("token_ids", "text", "content", "reasoning", "reasoning_content")
_TEXT_FIELDS = (*_SAID_IN[2:], "tool_calls", "function_call", "refusal")
ECHO_BYTES_PER_TOKEN = 8
MAX_SHAPES = 8  # a server whose events all differ is simply parsed
_ONE_EVENT = re.compile(rb"data: [^\r\n]{1,%d}+\n\n" % MAX_BYTES)
_BOM = b"\xef\xbb\xbf"


def error_message(body: Any) -> str:
    """The words in an error body, whichever of the usual shapes it has."""
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return " ".join(str(body).split())


class Stream:
    """Takes the body's bytes, split anywhere. `exact` says that the model was told not to stop early."""

    def __init__(self, asked_tokens: int, exact: bool = True, keeps_answer: bool = False, prompt_tokens: int = 0):
        self.asked_tokens, self.exact, self.keeps_answer = asked_tokens, exact, keeps_answer
        self.answer: list[bytes] = []  # of each chunk, as the inside of a JSON string or list
        self.said_in: str | None = None  # the field that held the last of it
        self.times_s = array("d")  # of each chunk that carried tokens
        self.totals = array("i")  # the server's running count at each, as long as it keeps one
        self.tokens = 0  # the server's latest count
        self.counts_as_it_goes = True
        self.blank_chunks = 0
        self.usage: dict[str, Any] = {}
        self.finish_reason: str | None = None
        self.done_s: float | None = None
        self.failure: tuple[Outcome, str] | None = None
        self._room_bytes = 2 * MAX_EVENT_BYTES + MAX_BYTES_PER_TOKEN * asked_tokens
        self._room_bytes += ECHO_BYTES_PER_TOKEN * prompt_tokens
        self._shape: re.Pattern[bytes] | None = None
        self._shapes_left = MAX_SHAPES
        self._line = self._data = self._event_name = b""
        self._first_line, self._after_cr, self._between_events = True, False, True

    def feed(self, data: bytes, now_s: float) -> None:
        self._room_bytes -= len(data)
        if self._room_bytes < 0:
            self.fail(Outcome.MALFORMED, "the body is far larger than the tokens asked for explain")
        elif self._shape and (match := self._shape.fullmatch(data)) and (tokens := int(match["tokens"])) > self.tokens:
            self.tokens = tokens  # one more event like the last: nearly every call
            self.times_s.append(now_s)
            self.totals.append(tokens)
            if self.keeps_answer:
                self.answer.append(match["said"])
        elif self._between_events and _ONE_EVENT.fullmatch(data):
            self._read_whole_event(data[6:-2], now_s)
        elif data:
            self._shape = None
            self._read_lines(data, now_s)

    def fail(self, outcome: Outcome, detail: str) -> None:
        self.failure, self._shape = self.failure or (outcome, detail), None

    def close(self, now_s: float) -> None:
        """The body has ended. Some servers leave out the blank line after [DONE]."""
        if self._data.strip() == b"[DONE]" or self._line.replace(b" ", b"") == b"data:[DONE]":
            self.done_s = self.done_s or now_s

    def received_tokens(self) -> int:
        """The server's count; until it gives one, the chunks, which are a lower bound."""
        return self.tokens if self.counts_as_it_goes else max(self.tokens, len(self.times_s))

    def verdict(self) -> tuple[Outcome, str | None]:
        """The outcome of a response that has ended, and what was seen if it is not `ok`."""
        if self.failure:
            return self.failure
        tokens, reason = self.received_tokens(), self.finish_reason
        seen = f"{tokens} of {self.asked_tokens} tokens, finish reason {reason}"
        if reason in ("abort", "error"):
            return Outcome.ABORTED, seen
        if not self.times_s:
            return Outcome.EMPTY, seen
        if reason is None or self.done_s is None:
            return Outcome.CUT, seen if self.done_s else f"{seen}, no [DONE]"
        if tokens > self.asked_tokens:
            return Outcome.OVERRUN, seen
        if reason not in ("length", "stop", "tool_calls", "function_call") or (
            self.exact and reason != "length" and tokens < self.asked_tokens
        ):
            return Outcome.SHORT, seen
        if not self.tokens:
            # With no count, only a chunk for each token proves the length. A chunk with no text may hold one.
            proven = reason == "length" and tokens + self.blank_chunks >= self.asked_tokens
            return (Outcome.OK, None) if proven else (Outcome.UNPROVEN, seen)
        return (Outcome.CLIPPED, seen) if reason == "length" and tokens < self.asked_tokens else (Outcome.OK, None)

    def _read_whole_event(self, data: bytes, now_s: float) -> None:
        self._first_line, self._shape, chunks, said = False, None, len(self.totals), len(self.answer)
        self._read_event(data, now_s)
        typical = len(self.totals) > chunks and (len(self.answer) > said or not self.keeps_answer)
        if typical and self._shapes_left and not self.finish_reason:
            self._shape, self._shapes_left = shape_of(data, self.said_in), self._shapes_left - 1

    def _read_lines(self, data: bytes, now_s: float) -> None:
        if self._after_cr and data[0] == 10:  # a CRLF split between two reads
            data = data[1:]
        self._after_cr = data.endswith(b"\r")
        data = self._line + data
        if (start := data.find(ECHO)) >= 0:  # dropped as it comes, unparsed
            end = data.find(b"]", start)
            data = data[: start + len(ECHO)] + (data[end:] if end > 0 else b"")
        *lines, self._line = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            if self._first_line:
                line, self._first_line = line.removeprefix(_BOM), False
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data += value + b"\n"
            elif name == b"event":
                self._event_name = value.strip()
            elif not line:
                self._end_event(now_s)
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            self._line = self._data = b""
            self.fail(Outcome.MALFORMED, f"an event is over {MAX_EVENT_BYTES} bytes")
        self._between_events = not (self._line or self._data or self._event_name or self._after_cr)

    def _end_event(self, now_s: float) -> None:
        data, name = self._data, self._event_name
        self._data = self._event_name = b""
        if len(data) > MAX_EVENT_BYTES:
            self.fail(Outcome.MALFORMED, f"an event is over {MAX_EVENT_BYTES} bytes")
        elif name == b"error":
            self.fail(Outcome.ERROR_EVENT, data.decode(errors="replace").strip())
        elif name in (b"", b"message") or b'"choices"' in data:  # other named events, such as pings, are not ours
            self._read_event(data, now_s)

    def _read_event(self, data: bytes, now_s: float) -> None:
        if self.failure:
            return
        try:
            try:
                event = orjson.loads(data)
            except orjson.JSONDecodeError:
                if (bare := data.strip()) in (b"", b"[DONE]"):
                    self.done_s = self.done_s or (now_s if bare else None)
                    return
                event = json.loads(data.decode(errors="replace"))  # half a character is legal, and orjson refuses it
            self._read_chunk(event, now_s)
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
            self.fail(Outcome.MALFORMED, f"not a completion chunk: {data.strip().decode(errors='replace')}")

    def _read_chunk(self, event: dict[str, Any], now_s: float) -> None:
        choices, usage = event.get("choices"), event.get("usage")
        if event.get("error") or (not choices and event.get("object") == "error"):
            self.fail(Outcome.ERROR_EVENT, error_message(event))
            return
        tokens = 0
        if usage:
            self.usage, tokens = usage, usage.get("completion_tokens") or 0
            if type(tokens) is not int or not 0 <= tokens < MAX_TOKENS:
                raise ValueError
        if choices:
            choice = choices[0]
            if reason := choice.get("finish_reason"):
                self.finish_reason = str(reason)
            if self.keeps_answer:
                self._keep(choice | (choice.get("delta") or {}))
            if tokens > self.tokens and self.counts_as_it_goes:
                self.times_s.append(now_s)
                self.totals.append(tokens)
            else:
                self._read_uncounted(choice, now_s)
        if tokens > self.tokens:
            self.tokens = tokens

    def _keep(self, fields: dict[str, Any]) -> None:
        if name := next(filter(fields.get, _SAID_IN), None):
            said, self.said_in = fields[name], name
            if not isinstance(said, list if name == "token_ids" else str):
                raise TypeError
            self.answer.append((orjson.dumps(said) if isinstance(said, list) else json.dumps(said).encode())[1:-1])

    def _read_uncounted(self, choice: dict[str, Any], now_s: float) -> None:
        delta = choice.get("delta") or {}
        if choice.get("text") or any(map(delta.get, _TEXT_FIELDS)):
            self.times_s.append(now_s)
            self.counts_as_it_goes = False
        elif "role" not in delta:
            self.blank_chunks += 1
