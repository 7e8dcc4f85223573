"""Finds the failures that a tool counted as successes, in its own records of each request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from sweepfit.results.point import OutcomeCount, Point
from sweepfit.results.request import TIMEOUTS

# Tools that count tokens with a tokenizer of their own are off by a few.
MIN_SHARE_OF_ASKED = 0.9


class Request(NamedTuple):
    output_tokens: int
    # The length that was forced with ignore_eos; 0 if the model was free to stop; None if the file does not say.
    asked_tokens: int | None = None
    # The tool's own error. Its text is not kept, as it may quote a URL or a header with a key in it.
    error: str | None = None
    # A failure that the raw response shows.
    outcome: str | None = None


def recount(point: Point, requests: Sequence[Request], asked_tokens: float | None) -> Point:
    """The point with its true failures, and without their share of the throughput."""
    counted = [request for request in requests if not request.error]
    usual = asked_tokens or _usual_length([request.output_tokens for request in counted])
    outcomes = [_outcome(request, usual) for request in requests]
    good = [request.output_tokens for request, outcome in zip(requests, outcomes, strict=True) if outcome == "ok"]
    claimed = point.succeeded or 0
    # Some tools keep only a sample of their requests.
    succeeded = len(good) if len(requests) >= claimed or not counted else round(claimed * len(good) / len(counted))
    hidden = max(0, claimed - succeeded)
    counts = Counter(outcomes)
    point = replace(point, outcomes=[OutcomeCount(name, count) for name, count in counts.items()])
    if not hidden:
        return point
    tokens_kept = sum(good) / (sum(request.output_tokens for request in counted) or 1)
    note = f"{point.source} counted {hidden} failed requests as successes, and its latencies include them"
    return replace(
        point,
        succeeded=succeeded,
        failed=(point.failed or 0) + hidden,
        timeouts=sum(counts[name] for name in TIMEOUTS),
        req_s=point.req_s and point.req_s * succeeded / claimed,
        output_tok_s=point.output_tok_s and point.output_tok_s * tokens_kept,
        output_tokens=mean(good) if good else usual or None,
        note="; ".join(filter(None, [point.note, note])),
    )


def _usual_length(lengths: Sequence[int]) -> int:
    """The longest output, if so many reach it that all must have been asked for it."""
    longest = max(lengths, default=0)
    share = lengths.count(longest) / (len(lengths) or 1)
    return longest if lengths.count(longest) >= 3 and (share >= 0.5 or len(set(lengths) - {0}) <= 2) else 0


def _outcome(request: Request, usual: float) -> str:
    if request.error:
        words = request.error.lower()
        marks = {"timeout": ("timeout", "timed out"), "refused": ("too many requests", "service unavailable")}
        return next((name for name, signs in marks.items() if any(sign in words for sign in signs)), "tool_error")
    if request.outcome or not request.output_tokens:
        return request.outcome or "empty"
    asked = usual if request.asked_tokens is None else request.asked_tokens
    return "short" if request.output_tokens < MIN_SHARE_OF_ASKED * asked else "ok"


def summarize(requests: Sequence[Request], spans_s: Sequence[tuple[float, float]]) -> Point:
    """The counts and the throughput of a run that left nothing but its requests, and when each began and ended."""
    duration = max(end for _, end in spans_s) - min(start for start, _ in spans_s)
    lengths = [request.output_tokens for request in requests if not request.error]
    return Point(
        num_requests=len(requests),
        succeeded=len(lengths),
        failed=len(requests) - len(lengths),
        duration_s=duration,
        req_s=len(lengths) / duration,
        output_tok_s=sum(lengths) / duration,
        output_tokens=mean(lengths) if lengths else None,
        mean_in_flight=sum(end - start for start, end in spans_s) / duration,
    )
