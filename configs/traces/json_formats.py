"""Mooncake's, Bailian's, WEKA's, TraceLab's and ShareGPT's traces."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, count, islice
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from sweepfit.common.errors import InputError
from sweepfit.common.validation import ANY_CASE, Whole
from sweepfit.configs.conversations import MAX_TOKENS
from sweepfit.configs.recorded import Record, json_records, parse_record
from sweepfit.configs.traces.records import Line, Reading
from sweepfit.configs.traces.units import infer_block_tokens

CHARACTERS_PER_TOKEN = 4  # of ASCII text. Any other character is taken as a token.
_MAX_MADE_BLOCKS = 10_000_000

Count = Annotated[Whole, Field(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, Field(ge=0, lt=4e18, strict=True, allow_inf_nan=False)]
Ids = Annotated[list[Annotated[int, Field(ge=0, strict=True)]], BeforeValidator(lambda ids: ids or [])]
Asker = Literal["human", "user", "system", "tool", "observation"]
Answerer = Literal["gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"]


class _Mooncake(BaseModel):
    timestamp: Time
    input_length: Count
    output_length: Count
    hash_ids: Ids = []
    chat_id: int | str | None = None  # Bailian's id of the request
    parent_chat_id: int | str | None = None


class _WekaRequest(BaseModel):
    """Or a sub-agent, which has requests of its own."""

    t: Time
    input_tokens: Count | None = Field(None, alias="in")
    out: Count | None = None
    hash_ids: Ids = []
    api_time: Time | None = None
    think_time: Time | None = None
    requests: "list[_WekaRequest] | None" = None


class _Weka(BaseModel):
    block_size: int = Field(64, ge=1, le=65_536)
    hash_id_scope: str = "local"
    tool_tokens: Count = 0
    system_tokens: Count = 0
    requests: list[_WekaRequest]


class _Event(BaseModel):
    event_type: str
    timestamp: datetime | None = None


class _TraceLab(BaseModel):
    provider: str = ""
    session_id: int | str
    round_index: int
    input_tokens_total: Count | None
    prefix_tokens: Count | None
    output_tokens: Count | None
    timing_events: list[_Event]


class _Message(BaseModel):
    role: Annotated[Literal[Asker, Answerer], ANY_CASE] = Field(validation_alias=AliasChoices("from", "role"))
    value: str = Field(validation_alias=AliasChoices("value", "content"))


class _ShareGpt(BaseModel):
    conversations: list[_Message]


def read_json(files: Iterable[tuple[Path, str]], block_tokens: int | None, folder: bool = False) -> Reading:
    """The first record tells the format."""
    records = chain.from_iterable(json_records(path, text) for path, text in files)
    first = next(records)
    keys: Any = first.value if isinstance(first.value, dict) else ()
    reader = next((_READERS[key] for key in _READERS if key in keys), _mooncake)
    if keys and not {"timestamp", *_READERS} & set(keys):
        raise InputError(
            f"{first.where}: not a known trace. It needs timestamp and input_length (Mooncake, Bailian), "
            "requests (WEKA), input_tokens_total (TraceLab) or conversations (ShareGPT)."
        )
    if folder and reader is not _weka:
        raise InputError(f"{first.where}: only WEKA's sessions come as a folder. Give one file.", "trace")
    return reader(chain([first], records), block_tokens)


def _mooncake(records: Iterable[Record], block_tokens: int | None) -> Reading:
    requests = sorted((parse_record(record, _Mooncake) for record in records), key=lambda line: line.timestamp)
    bailian = "parent_chat_id" in requests[0].model_fields_set
    sizes = [(line.input_length, len(line.hash_ids)) for line in requests if line.hash_ids]
    block, notes = block_tokens or 0 if sizes else 0, []
    if sizes and not block:
        block, note = infer_block_tokens(sizes, 16 if bailian else 512)
        notes.append(note)
    roots: dict[Hashable, int] = {}
    lines: list[Line] = []
    for number, line in enumerate(requests):
        root = roots.get(line.parent_chat_id, number) if bailian else None
        if root is not None and line.chat_id is not None:
            roots[line.chat_id] = root
        blocks = tuple(line.hash_ids[: line.input_length // block + 1]) if block else ()
        lines.append((line.timestamp, line.input_length, line.output_length, blocks, root, 0.0, None))
    return Reading("Bailian" if bailian else "Mooncake", lines, "s" if bailian else "ms", block, notes=notes)


def _weka(records: Iterable[Record], block_tokens: int | None) -> Reading:
    reading = Reading("WEKA", [], block_tokens=block_tokens or 0, separate=True)
    new_ids, branches = count(), count()
    global_ids = defaultdict[int, int](new_ids.__next__)

    def add(requests: list[_WekaRequest], start_s: float, ids: dict[int, int], where: str) -> None:
        branch = next(branches)
        for request in requests:
            at_s = start_s + request.t
            if request.requests:  # its clock starts with it, or in some files is the session's
                add(request.requests, 0 if request.requests[0].t >= at_s else at_s, ids, where)
            elif request.input_tokens is not None and request.out is not None:
                blocks = tuple(map(ids.__getitem__, request.hash_ids))
                timing = request.api_time or 0.0, request.think_time
                reading.lines.append((at_s, request.input_tokens, request.out, blocks, branch, *timing))
            elif request.requests is None:
                raise InputError(f"{where}: the request at t = {request.t:g} needs `in` and `out`.")

    systems = []
    for record in records:
        session = parse_record(record, _Weka)
        reading.block_tokens = reading.block_tokens or session.block_size
        if not block_tokens and session.block_size != reading.block_tokens:
            raise InputError(f"{record.where}: block_size differs from the {reading.block_tokens} of those before it.")
        systems.append(session.tool_tokens + session.system_tokens)
        ids = global_ids
        if session.hash_id_scope != "global":  # then only the tools and the system prompt are common
            opening = next((one.hash_ids for one in session.requests if one.hash_ids), [])
            common = opening[: systems[-1] // reading.block_tokens]
            ids = defaultdict(new_ids.__next__, {id: global_ids[-1 - depth] for depth, id in enumerate(common)})
        add(session.requests, 0, ids, record.where)
    reading.system_tokens = median_low(systems)
    reading.notes.append("A sub-agent is a conversation of its own. Sessions share their tools and system prompt.")
    return reading


def _tracelab(records: Iterable[Record], block_tokens: int | None) -> Reading:
    rounds = defaultdict[tuple[str, int | str], list[tuple[int, float, float, int, int, int]]](list)
    left_out = 0
    for record in records:
        step = parse_record(record, _TraceLab)
        asked: list[float] = []
        answered: list[float] = []
        for event in step.timing_events:
            if at := event.timestamp:
                is_input = event.event_type in ("user_message", "tool_result")
                (asked if is_input else answered).append(at.replace(tzinfo=at.tzinfo or UTC).timestamp())
        if not (step.input_tokens_total and step.output_tokens and asked + answered):
            left_out += 1
            continue
        # A round is sent when its last input is in, and ends with its last output.
        at_s = max((at_s for at_s in asked if at_s <= min(answered or [at_s])), default=min(answered or asked))
        lengths = step.input_tokens_total, step.output_tokens, step.prefix_tokens or 0
        rounds[step.provider, step.session_id].append((step.round_index, at_s, max(answered or [at_s]), *lengths))
    sessions = {key: sorted(steps) for key, steps in rounds.items()}
    # What a first round found cached is its agent's system prompt, but for the few sessions that were resumed.
    system = {
        provider: median_low(steps[0][-1] for key, steps in sessions.items() if key[0] == provider)
        for provider in {provider for provider, _ in sessions}
    }
    blocks = _Blocks(block_tokens, sum(step[3] for steps in sessions.values() for step in steps))
    shared = {provider: blocks.after((), 0, tokens) for provider, tokens in sorted(system.items())}
    lines: list[Line] = []
    for key, steps in sessions.items():
        ids, sent_s = shared[key[0]], steps[0][1]
        for _, at_s, end_s, prompt, output, reused in steps:
            ids, sent_s = blocks.after(ids, reused, prompt), max(sent_s, at_s)
            lines.append((sent_s - steps[0][1], prompt, output, ids, key, end_s - at_s, None))
    notes = ["Each round reuses the prefix that its provider found cached, which that provider's own misses shorten."]
    notes += [f"{left_out:,} rounds with no tokens or no time are left out."] * bool(left_out)
    return Reading("TraceLab", lines, None, blocks.tokens, min(system.values(), default=0), separate=True, notes=notes)


def _sharegpt(records: Iterable[Record], block_tokens: int | None) -> Reading:
    turns: list[tuple[int, int, int]] = []
    unanswered = 0
    for number, record in enumerate(records):
        history, asked, before = 0, False, len(turns)
        for message in parse_record(record, _ShareGpt).conversations:
            plain = len(message.value.encode("ascii", "ignore"))
            tokens = math.ceil(plain / CHARACTERS_PER_TOKEN) + len(message.value) - plain
            is_answer = message.role in get_args(Answerer)
            if is_answer and asked:
                turns.append((number, history, tokens))
            history, asked = history + tokens, not is_answer
        unanswered += len(turns) == before
    blocks = _Blocks(block_tokens, sum(prompt for _, prompt, _ in turns))
    lines: list[Line] = []
    for number, prompt, output in turns:
        earlier = lines[-1][3] if lines and lines[-1][4] == number else ()
        lines.append((0.0, prompt, output, blocks.after(earlier, prompt, prompt), number, 0.0, None))
    notes = [
        f"Its tokens are estimated from the text, at {CHARACTERS_PER_TOKEN} ASCII characters or one other to a token.",
        "It has no times, so its users pause only if --think-s is given.",
    ]
    notes += [f"{unanswered:,} conversations with no answered question are left out."] * bool(unanswered)
    return Reading("ShareGPT", lines, block_tokens=blocks.tokens, timed=False, separate=True, notes=notes)


_READERS = {"input_length": _mooncake, "requests": _weka, "input_tokens_total": _tracelab, "conversations": _sharegpt}


class _Blocks:
    """Makes ids for a format that gives only the length of a reused prefix. A large trace gets larger blocks."""

    def __init__(self, tokens: int | None, prompt_tokens: int) -> None:
        smallest = 2 ** (prompt_tokens // _MAX_MADE_BLOCKS).bit_length()
        if tokens and tokens < smallest:
            raise InputError(f"this trace needs blocks of at least {smallest} tokens.", "trace_block_tokens")
        self.tokens = tokens or max(16, smallest)
        self._new: Iterator[int] = count()

    def after(self, earlier: tuple[int, ...], reused_tokens: int, prompt_tokens: int) -> tuple[int, ...]:
        kept = earlier[: min(reused_tokens, prompt_tokens) // self.tokens]
        return kept + tuple(islice(self._new, prompt_tokens // self.tokens - len(kept)))
