"""Finding the highest load that meets a latency target."""

from collections.abc import Callable, Sequence

from sweepfit.configs.workload import Level
from sweepfit.results.point import Point

MEETING_SHARE = 0.95
GROWING_QUEUE_DRIFT = 0.25
RESOLUTION = 0.1
MAX_STEPS = 8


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
