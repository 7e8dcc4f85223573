"""What to send to a server, and for how long."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from sweepfit.common.options import Option, Options
from sweepfit.common.validation import ANY_CASE, LISTED, Number, Share, Whole
from sweepfit.configs.conversations import MAX_TOKENS, MAX_TURNS, SETTINGS, Conversations, conversations_of
from sweepfit.configs.prompts import LENGTHS, STREAMING, check_fields
from sweepfit.configs.traces import Trace, TraceOptions

DEFAULT_LEVELS = (1, 4, 8, 16, 32, 64, 128, 256, 512)
DEFAULT_TOKENS = 1000
MAX_USERS = 65_536
MAX_EXTRA_BYTES = 100_000
# A field at any depth whose name says that its text is a key. In a schema, such a name holds an object.
_KEY_FIELD = re.compile(
    r'(api[_-]?key|(secret|access)[_-]?key|secret|password|authorization|(access|auth|api|hf)[_-]?token)"\s*:\s*"', re.I
)
# Users who think take turns slowly, so their window may run for so many seconds, or so many pauses if that is more.
TALK_WINDOW_S, TALK_WINDOW_PAUSES = 120, 6

Users = Annotated[Whole, Field(ge=1, le=MAX_USERS)]
Rate = Annotated[Number, Field(gt=0, le=100_000)]
Tokens = Annotated[Whole, Field(ge=1, le=MAX_TOKENS)]
# A time is no Number, in which 2m is two million.
Seconds = Annotated[float, Field(gt=0, le=86_400)]
Pause = Annotated[float, Field(ge=0, le=86_400)]
Milliseconds = Annotated[Number, Field(gt=0)]
Arrivals = Annotated[Literal["poisson", "constant", "bursty"], ANY_CASE]
Endpoint = Annotated[Literal["completions", "chat"], ANY_CASE]
# jitter: exact prompts, and outputs within 10%. uniform and lognormal spread both widely.
Lengths = Annotated[Literal["jitter", "fixed", "uniform", "lognormal"], ANY_CASE]
Preset = Annotated[Literal["chat", "agent", "rag"], ANY_CASE]
Start = Annotated[Literal["equilibrium", "together"], ANY_CASE]
UserLevels = Annotated[tuple[Users, ...], Field(max_length=200), LISTED]
RateLevels = Annotated[tuple[Rate, ...], Field(max_length=200), LISTED]


class Level(NamedTuple):
    """One load: users in a closed loop, or requests a second in an open one. A trace has neither."""

    concurrency: int | None = None
    request_rate: float | None = None
    repeat: int = 0

    @property
    def load(self) -> float:
        """Users or requests a second, whichever it has; 0 for a trace at its own pace."""
        return self.concurrency or self.request_rate or 0.0

    def __str__(self) -> str:
        if self.concurrency:
            load = "1 user" if self.concurrency == 1 else f"{self.concurrency} users"
        else:
            load = f"{self.request_rate:g} req/s" if self.request_rate else "trace"
        return f"{load} (repeat {self.repeat + 1})" if self.repeat else load


class ConversationOptions(Options):
    """`conversations_of` reads these, with `output_tokens`."""

    workload: Annotated[Preset | None, Option("Conversations: chat, agent or rag. Other flags override.")] = None
    turns: Annotated[Whole | None, Field(ge=1, le=MAX_TURNS), Option("Mean requests in a conversation. [6]")] = None
    system_tokens: Annotated[Whole | None, Field(ge=0, le=MAX_TOKENS), Option("A prefix that all share. [0]")] = None
    turn_tokens: Annotated[Tokens | None, Option("New prompt tokens in each turn. [1000]")] = None
    think_s: Annotated[Pause | None, Option("Mean seconds before each turn. [0]")] = None

    @property
    def conversations(self) -> Conversations | None:
        return conversations_of(vars(self))


class Workload(ConversationOptions, TraceOptions):
    """The `bench` flags, and a workload of a campaign file."""

    concurrency: Annotated[UserLevels, Option("Users at each level. [1,4,8,16,32,64,128,256,512]")] = ()
    rate: Annotated[RateLevels, Option("An open loop instead: requests, or conversations, a second.")] = ()
    arrivals: Annotated[Arrivals, Option("poisson, constant or bursty.")] = "poisson"
    repeats: Annotated[Whole, Field(ge=1, le=100), Option("Times to measure each level.")] = 1

    endpoint: Annotated[Endpoint, Option("completions or chat.")] = "completions"
    input_tokens: Annotated[Tokens | None, Option("Prompt length. [1000, or what fits]")] = None
    output_tokens: Annotated[Tokens | None, Option("Output length. [1000, or what fits]")] = None
    lengths: Annotated[Lengths, Option("jitter, fixed, uniform or lognormal.")] = "jitter"
    cache_hit: Annotated[Share, Option("Share of each prompt that is a common prefix.")] = 0.0
    prompts: Annotated[Path | None, Option("Your own prompts, as JSON lines.")] = None
    extra_body: Annotated[
        dict[str, Any] | None, Option("Fields for every request. null takes one out.", metavar="JSON")
    ] = None
    seed: Annotated[Whole, Field(ge=0, lt=2**63), Option("For lengths and arrivals.")] = 0

    start: Annotated[Start, Option("equilibrium or together.")] = "equilibrium"
    duration_s: Annotated[Seconds | None, Option("An exact window in seconds, with no stop rule.", "--duration")] = None
    max_duration_s: Annotated[Seconds, Option("The stop rule's limit, in seconds.", "--max-duration")] = 60.0
    warmup_s: Annotated[Pause | None, Option("Minimum seconds of warm-up. [until steady]", "--warmup")] = None
    cooldown_s: Annotated[Pause, Option("Seconds of load after the window.", "--cooldown")] = 0.0
    timeout_s: Annotated[Seconds, Option("Seconds allowed for a request.", "--timeout")] = 3600.0
    stall_s: Annotated[Seconds, Option("Seconds allowed for a silence.", "--stall")] = 30.0

    ttft_target_ms: Annotated[Milliseconds | None, Option("Count goodput under this TTFT.")] = None
    tpot_target_ms: Annotated[Milliseconds | None, Option("Count goodput under this TPOT.")] = None

    @field_validator("cache_hit", "seed", mode="before")
    @classmethod
    def _off_or_on(cls, value: object) -> object:
        """Campaign files of release 0.1 may say `cache_hit: false`."""
        return int(value) if isinstance(value, bool) else value

    @field_validator("extra_body", mode="before")
    @classmethod
    def _request_fields(cls, value: object) -> object:
        try:
            text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
            fields = from_json(text, allow_inf_nan=False) if len(text) <= MAX_EXTRA_BYTES else ""
        except (ValueError, TypeError, RecursionError):
            fields = ""
        if fields is None:
            return None
        if not isinstance(fields, dict):
            raise ValueError(f'should be a JSON object such as {{"top_p": 0.9}}, of at most {MAX_EXTRA_BYTES:,} bytes')
        for name in fields.keys() & {"prompt", "messages", *LENGTHS, *STREAMING}:
            raise ValueError(f"should not hold {name}, which the client sets. Use --prompts or --output-tokens")
        if _KEY_FIELD.search(text):
            raise ValueError("should hold no key, as it is stored with the results. Use a header")
        check_fields(fields)
        return fields or None

    @model_validator(mode="after")
    def _one_kind_of_load(self) -> Self:
        if self.concurrency and self.rate:
            raise ValueError("concurrency is a closed loop, while rate is an open one: give one kind")
        given = [name for name in ("workload", *SETTINGS) if getattr(self, name) is not None]
        if self.trace and (unused := [name for name in given if name != "think_s"]):
            raise ValueError(f"a trace has its own conversations: leave out {unused[0]}")
        if given and (unused := [name for name in ("input_tokens", "cache_hit", "prompts") if getattr(self, name)]):
            raise ValueError(f"with {given[0]}, a prompt is its history and turn_tokens: leave out {unused[0]}")
        if self.trace and self.prompts:
            raise ValueError("give prompts or a trace, not both")
        if self.cache_hit and (self.trace or self.prompts):
            raise ValueError("cache_hit needs generated prompts: a trace or a prompt file has its own hit rate")
        if (given or (self.trace and self.concurrency)) and "max_duration_s" not in self.model_fields_set:
            think_s = self.conversations.think_s if self.conversations else self.think_s or 0
            vars(self)["max_duration_s"] = float(min(max(TALK_WINDOW_S, TALK_WINDOW_PAUSES * think_s), 86_400))
        return self

    @property
    def conversations(self) -> Conversations | None:
        return None if self.trace else super().conversations

    def converses(self, recorded: object) -> bool:
        """Whether the load is an endless run of conversations, and not single requests or a trace played once."""
        drawn = isinstance(recorded, Trace) and recorded.separate and (self.concurrency or self.rate)
        return bool(self.conversations or drawn)

    @property
    def has_target(self) -> bool:
        return bool(self.ttft_target_ms or self.tpot_target_ms)

    def levels(self) -> list[Level]:
        """Each load once, in the order given, and then again for each repeat."""
        if self.rate:
            loads = [Level(request_rate=rate) for rate in self.rate]
        elif self.trace and not self.concurrency:
            loads = [Level()]
        else:
            loads = [Level(users) for users in self.concurrency or DEFAULT_LEVELS]
        return [load._replace(repeat=repeat) for repeat in range(self.repeats) for load in dict.fromkeys(loads)]
