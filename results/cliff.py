"""Whether conversations found their history in the prefix cache, and if not, whether that is because it was full."""

import math
from collections.abc import Sequence

from sweepfit.results.point import Point
from sweepfit.results.sweeps import all_kv_tokens

# Fewer turns, or less history than a few of the cache's blocks, show nothing.
MIN_REQUESTS, MIN_HISTORY_TOKENS = 10, 128
CLIFF_LOSS = 0.1  # the share of the histories that is lost at the cliff's edge, as `predict` has it
BROKEN_LOSS = 0.5  # and that no block size or template explains
ROOMY_SHARE = 0.4  # of the KV cache: histories that take no more are hardly ever evicted
PARTIAL_BLOCK_TOKENS = 32
NO_HITS = 0.005


def caching_is_off(point: Point) -> bool:
    return str(point.extra.get("prefix_caching")).lower() == "false"


def _lost_tokens(point: Point) -> tuple[float, float] | None:
    """What a turn read again, and its history. The mean prompt is the shared prefix, the history and the new tokens."""
    prompt, hit, new = point.input_tokens_measured or point.input_tokens, point.cache_hit_measured, point.turn_tokens
    turns = point.ttft_samples or point.num_requests or math.inf
    if hit is None or not (prompt and new) or turns < MIN_REQUESTS:
        return None
    history = prompt - (point.system_tokens or 0) - new
    noise = 2 * new / math.sqrt(turns) if point.workload_setting("lengths") in ("uniform", "lognormal") else 0
    return ((1 - hit) * prompt - new - noise, history) if history >= MIN_HISTORY_TOKENS else None


def history_lost(point: Point, usual_tokens: float | None = None) -> float:
    """The share of its history that a turn read again, beyond what it would with any cache. 0 if not known.

    That is a partial block, and perhaps the last answer, as its text need not make the same tokens again.
    """
    if usual_tokens is None:
        usual_tokens = PARTIAL_BLOCK_TOKENS + (point.prompt_source != "random_ids") * (point.output_tokens or 0)
    return (found[0] - usual_tokens) / found[1] if (found := _lost_tokens(point)) else 0.0


def _is_roomy(point: Point) -> bool:
    users = point.concurrency or (point.mean_in_flight or 0) + (point.req_s or 0) * (point.think_s or 0)
    held_tokens = users * ((point.input_tokens or 0) + (point.output_tokens or 0) - (point.system_tokens or 0))
    return 0 < held_tokens < ROOMY_SHARE * all_kv_tokens(point)


def past_cliff(sweep: Sequence[Point]) -> list[Point]:
    """The points that lost history for want of room: the cache works, and is not known to be ample."""
    roomy = [point for point in sweep if _is_roomy(point)]
    works = any(point.extra.get("prefix_caching") or (point.cache_hit_measured or 0) > NO_HITS for point in sweep)
    if not works or any(map(caching_is_off, sweep)) or any(history_lost(point) > BROKEN_LOSS for point in roomy):
        return []
    usual_tokens = max((max(found[0], 0) for found in map(_lost_tokens, roomy) if found), default=None)
    return [point for point in sweep if history_lost(point, usual_tokens) > CLIFF_LOSS]
