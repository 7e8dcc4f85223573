"""A trace as every format gives it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sweepfit.configs.recorded import RecordedRequest

MAX_MB = 1000
MAX_REQUESTS = 6_000_000
HOW_TO_CUT = "Keep its start with `head -n 1000000 FILE > part`, or some of a folder's files or an array's items."

# A request as its file has it: the time in the file's unit, prompt and output tokens, and block ids. Then its
# conversation, the seconds that its answer took, and the pause before it. A plain tuple, as there are millions.
Line = tuple[float, int, int, tuple[int, ...], Hashable | None, float, float | None]


@dataclass
class Reading:
    format: str
    lines: list[Line]
    time_unit: str | None = None  # the format's own, where its times are bare numbers
    block_tokens: int = 0
    system_tokens: int = 0
    timed: bool = True
    separate: bool = False
    notes: list[str] = field(default_factory=list)


class Turn(NamedTuple):
    conversation: int  # from 0, in order of their first requests
    turn: int  # from 1
    pause_s: float  # since the last answer ended; since it was asked for, where the file has no durations


class Trace(list[RecordedRequest]):
    """The requests in order of time, from 0. Their `blocks` cover a prompt's start; the last may be partial."""

    def __init__(self, requests: Iterable[RecordedRequest], turns: list[Turn], reading: Reading) -> None:
        super().__init__(requests)
        self.turns = turns  # one for each request, or none if the format has no conversations
        self.format = reading.format
        self.block_tokens = reading.block_tokens  # 0 if it does not say what prompts share
        self.system_tokens = reading.system_tokens  # the prefix that all conversations share, if it states one
        self.timed = reading.timed  # if not, every `at_s` is 0
        self.separate = reading.separate  # conversations with no common clock: each file or session starts at 0
        self.notes = reading.notes  # for the user

    def fitting(self, max_context: float) -> list[bool]:
        """Whether each request is sent, as the first that is too long ends its conversation."""
        fits = [line.input_tokens + (line.output_tokens or 0) <= max_context for line in self]
        ended: set[int] = set()
        for index, turn in enumerate(self.turns):
            if not fits[index] or turn.conversation in ended:
                fits[index] = False
                ended.add(turn.conversation)
        return fits


def trace_rate(trace: list[RecordedRequest]) -> float:
    """Requests a second, or 0 if all come at once."""
    return (len(trace) - 1) / trace[-1].at_s if trace[-1].at_s else 0.0
