"""What an importer makes of one run in a file."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweepfit.results.importers.proof import Request
from sweepfit.results.point import Point

TRACE = "requests followed the times of a trace"
CONVERSATIONS = "requests were turns of conversations, whose history the server may have cached"
SHARED_PREFIXES = "groups of prompts shared a prefix, and the file does not say how much of it was cached"


@dataclass
class Run:
    point: Point  # unchecked
    requests: Sequence[Request] = ()
    users_assumed: bool = False  # the file states no number of users, and the tool's default is all at once
    own_schedule: bool = False  # a ramp or a trace said when to send, so the run has no one load
    irregular: str | None = None  # why it was not one even load of independent requests
    cache_hit: float | None = None  # the share of a prompt that all requests have in common
    spec_decode: str | None = None
    remark: str | None = None  # a setting that is worth knowing, and spoils nothing


def prefix_share(prefix_tokens: float | None, point: Point) -> float | None:
    return max(0.0, float(prefix_tokens) / point.input_tokens) if prefix_tokens and point.input_tokens else None
