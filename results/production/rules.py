"""What the audit says of a window. An error keeps it out of a fit, and never out of the demand."""

from collections.abc import Iterator

from sweepfit.results.point import Flag, FlagCode, Point

MIN_REQUESTS = 10
STANDING_QUEUE = 0.25  # waiting requests, over running ones
# Why a window cannot be fitted: its flag, and the evidence. All but the first two are values of the column `unsteady`.
REASONS: dict[str, tuple[FlagCode, str]] = {
    "idle": ("nothing_measured", "no request arrived"),
    "few requests": ("few_samples", f"under {MIN_REQUESTS} requests arrived"),
    "changed": ("server_counter", "the server's version or settings changed"),
    "restart": ("server_counter", "the server restarted"),
    "gap": ("irregular_load", "scrapes are missing"),
    "partial": ("irregular_load", "the replica was seen for only part of the window"),
    "uneven": ("drift", "the rate, or the work in progress, changed within the window"),
}
_ROUTINE = "production has such times", "nothing: its traffic counts as demand, and `fit` leaves it out"


def reason(window: Point) -> str | None:
    if window.unsteady and window.unsteady != "uneven":
        return window.unsteady
    if not window.request_rate:
        return "idle"
    return "few requests" if round(window.request_rate * (window.duration_s or 0)) < MIN_REQUESTS else window.unsteady


def window_flags(window: Point) -> Iterator[Flag]:
    if why := reason(window):
        code, evidence = REASONS.get(why, ("irregular_load", why))
        yield Flag(code, "error", evidence, *_ROUTINE)
    if (waiting := window.engine_waiting or 0) > max(2, STANDING_QUEUE * (window.engine_running or 0)):
        cause = "the replica was full, so the demand may be more than it served"
        yield Flag("overloaded", "warning", f"{waiting:,.0f} requests were waiting, on average", cause, "add replicas")
    if window.preemptions:
        evidence = f"the server preempted requests {window.preemptions:,} times"
        yield Flag("preemption", "warning", evidence, "the KV cache was full", "add replicas, or use an FP8 cache")
