"""A request as it is stored: when its tokens came, and how it ended."""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np
from numpy.typing import NDArray


class Outcome(StrEnum):
    OK = auto()
    UNFINISHED = auto()  # healthy when the window closed; the rest are failures
    EMPTY = auto()
    ERROR_EVENT = auto()
    CUT = auto()
    DROPPED = auto()
    ABORTED = auto()
    CLIPPED = auto()
    SHORT = auto()
    OVERRUN = auto()
    UNPROVEN = auto()
    MALFORMED = auto()
    REFUSED = auto()
    HTTP_ERROR = auto()
    UNREACHABLE = auto()
    STALLED = auto()
    TIMEOUT = auto()


TIMEOUTS = (Outcome.STALLED, Outcome.TIMEOUT)
FAILURES: dict[str, str] = {
    Outcome.EMPTY: "the server answered 200 and sent no tokens",
    Outcome.ERROR_EVENT: "the stream carried an error event",
    Outcome.CUT: "the stream ended before its finish reason or [DONE]",
    Outcome.DROPPED: "the connection closed in mid-stream",
    Outcome.ABORTED: "the server aborted the request",
    Outcome.CLIPPED: "the output was cut off at a length limit below the one asked",
    Outcome.SHORT: "the model stopped before the length asked",
    Outcome.OVERRUN: "the server sent more tokens than were asked",
    Outcome.UNPROVEN: "the server sent no token count, and the chunks do not prove the length",
    Outcome.MALFORMED: "the response was not a valid event stream",
    Outcome.REFUSED: "the server refused the request as too busy (429 or 503)",
    Outcome.HTTP_ERROR: "the server answered with an HTTP error",
    Outcome.UNREACHABLE: "no connection could be made",
    Outcome.STALLED: "the stream went silent for longer than the stall limit",
    Outcome.TIMEOUT: "the request ran past its time limit",
}


@dataclass(kw_only=True, eq=False)
class Request:
    """The fields are the columns of `requests/`, in order. Times are seconds since the level began."""

    point_id: str | None = None  # these three are set as it is saved
    concurrency: int | None = None
    request: int | None = None  # its number, in order of ending
    outcome: Outcome
    error: str | None = None
    finish_reason: str | None = None
    scheduled_s: float  # when it was due
    sent_s: float
    first_token_s: float | None
    last_token_s: float | None
    end_s: float
    http_status: int | None = None
    asked_input_tokens: int  # 0 for a prompt of the user's own
    asked_output_tokens: int
    input_tokens: int | None = None  # these three are the server's counts
    output_tokens: int
    cached_tokens: int | None = None
    part_way: bool = False  # a user's first request in an equilibrium start
    reconnected: bool = False  # sent twice, as an idle connection had closed
    chunk_times_s: NDArray[np.float64]
    chunk_tokens: NDArray[np.int32]
    conversation: int | None = None  # its number in the level
    turn: int | None = None  # from 1. A request that only puts a history in the cache has none.
