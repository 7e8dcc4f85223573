"""The most throughput that one engine start gives within the targets, and the level that would place it better."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sweepfit.results.point import Point

MAX_LEVELS = 9
NEAR_USERS, SAME_SPEED, FAR_USERS = 1.15, 1.02, 1.3  # ratios between two levels
_UNSEEN_MS = 1e9  # no request got that far


class Edge(NamedTuple):
    output_tok_s: float
    users: int
    found: bool  # or else the figures are only a floor
    next_users: int | None  # None once the start has no more to measure


def edge_of(points: Sequence[Point], targets_ms: dict[str, float]) -> Edge:
    """`targets_ms` are by column. An invalid level tells nothing, unless requests failed in it: that is a miss."""

    def ratios(point: Point) -> list[float]:
        known = vars(point) if point.valid else {}
        return [(known.get(column) or _UNSEEN_MS) / target for column, target in targets_ms.items()]

    def edge(tok_s: float, users: int, wanted: float | None) -> Edge:
        untried = [n for n in range(max(round(wanted or 0), 1), 0, -1) if n not in tried] if wanted else []
        goes_on = untried and len(points) < MAX_LEVELS and not any(point.engine_crashed for point in points)
        return Edge(tok_s, users, not wanted, untried[0] if goes_on else None)

    tried = {point.concurrency or 0 for point in points}
    levels = {point.concurrency or 0: point for point in points if point.valid or point.failed}
    speeds = {users: point.output_tok_s or 0 for users, point in levels.items() if max(ratios(point)) <= 1}
    low = max(speeds, default=0)
    high = min((users for users in levels if users > low), default=0)
    if not low:
        over = max(ratios(levels[high])) if high else 1
        return edge(
            0,
            0,
            None if high == 1 else min(tried) * min(max(over**-1.5, 0.6 ** len(points)), NEAR_USERS ** -len(points)),
        )
    peak = max(speeds, key=speeds.__getitem__)
    if peak == min(tried) > 1 and speeds[peak] > SAME_SPEED * speeds[low]:  # more users only slow it: a cache's cliff
        return edge(speeds[peak], peak, peak / FAR_USERS)
    if not high:
        flat = any(FAR_USERS * users <= low and SAME_SPEED * speeds[users] >= speeds[low] for users in speeds)
        # Latency rises more slowly than users do, and the steps grow for as long as they find no miss.
        growth = min(max(max(ratios(levels[low])) ** -1.5, NEAR_USERS ** len(speeds)), 3)
        return edge(speeds[peak], peak, None if flat else max(math.floor(low * growth), low + 1))
    # Straight lines between the two levels. Latency curves up and throughput down, so they err on the low side.
    pairs = zip(ratios(levels[low]), ratios(levels[high]), strict=True)
    users = low + math.floor((high - low) * min((1 - met) / (missed - met) for met, missed in pairs if missed > 1))
    rise = (levels[high].output_tok_s or 0) - speeds[low]
    best = max((speeds[low] + rise * (users - low) / (high - low), users), (speeds[peak], peak))
    if high <= max(NEAR_USERS * low, low + 1) or abs(rise) < (SAME_SPEED - 1) * speeds[low]:
        return edge(*best, None)
    return edge(*best, min(max(users, low * (high / low) ** 0.35, low + 1), low * (high / low) ** 0.7))
