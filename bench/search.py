"""Finding the highest load that meets a latency target, and the loads that show a cache's cliff."""

import math
from collections.abc import Callable, Iterable, Sequence

from sweepfit.configs.conversations import Conversations
from sweepfit.configs.workload import Level
from sweepfit.results.point import Point

MEETING_SHARE = 0.95
GROWING_QUEUE_DRIFT = 0.25
RESOLUTION = 0.1
MAX_STEPS = 8
LADDER = (1, *(step << power for power in range(12) for step in (2, 3)))  # of users, each about 1.4 times the last
CLIFF_LEVELS = 6
CLIFF_SHARE = 0.7  # of the users whose histories would fill the cache: those of finished conversations take room too


def nearest_the_cliff(users: Iterable[int], conversations: Conversations, kv_cache_tokens: float) -> list[int]:
    """The nearest first. Six rungs reach from about 0.3 to 1.7 times the users who would fill the cache."""
    each_tokens = conversations.prompt_tokens + conversations.output_tokens - conversations.system_tokens
    cliff = max(CLIFF_SHARE * (kv_cache_tokens - conversations.system_tokens) / each_tokens, 1)
    return sorted(users, key=lambda count: abs(math.log(count / cliff)))


def meets_target(point: Point) -> bool:
    """The point is valid, its queue is not growing, and 95% of its requests were within the targets."""
    growing = point.request_rate and (point.ttft_drift or 0) > GROWING_QUEUE_DRIFT
    met = point.goodput_req_s and point.req_s and point.goodput_req_s >= MEETING_SHARE * point.req_s
    return bool(point.valid and met and not growing)


def search_levels(levels: Sequence[Level], measure: Callable[[Level], Point]) -> None:
    """Climbs `levels` until one misses the target, then halves the step between it and the last that met it."""
    closed = levels[0].concurrency is not None
    low, high = 0.0, None
    for level in sorted({level._replace(repeat=0) for level in levels}, key=lambda level: level.load):
        if not meets_target(measure(level)):
            high = level.load
            break
        low = level.load
    for _ in range(MAX_STEPS):
        if high is None or high - low <= max(RESOLUTION * low, 1 if closed else 0):
            return
        middle = (low + high) / 2
        level = Level(int(middle)) if closed else Level(request_rate=float(f"{middle:.3g}"))
        low, high = (level.load, high) if meets_target(measure(level)) else (low, level.load)
