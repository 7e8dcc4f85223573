"""A line on the terminal that says how the level is going, and how long is left."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sweepfit.bench.window import MIN_WINDOW_S, SETTLE_S, Window
from sweepfit.configs.workload import Level
from sweepfit.results.point import Point

REDRAW_EVERY_S = 0.5
LOG_EVERY_S = 30.0  # where stderr is no terminal


class _Terminal(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit


class Progress:
    """Errors in writing are ignored: a terminal that has gone away must not stop the measuring."""

    def __init__(self, levels: int, now_s: Callable[[], float] = monotonic) -> None:
        self.levels, self._now_s = levels, now_s
        self._finished, self._last_took_s, self._rate_unit = 0, 0.0, "req/s"
        self._began_s = self._shown_s = self._now_s()
        # It is redrawn between ticks, as a thread of its own would hold up the streams.
        self._live = Live(console=_Terminal(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)

    def update(self, window: Window, now_s: float) -> None:
        self._rate_unit = "conversations/s" if window.converses else "req/s"
        on_terminal = sys.stderr.isatty() or self._live.is_started
        if self._now_s() - self._shown_s < (REDRAW_EVERY_S if on_terminal else LOG_EVERY_S):
            return
        self._shown_s, workload = self._now_s(), window.workload
        phase = "warming up" if now_s < window.start_s else "measuring" if now_s < window.end_s else "finishing"
        planned_s = (workload.warmup_s or SETTLE_S) + (workload.duration_s or 1.5 * MIN_WINDOW_S) + workload.cooldown_s
        if window.converses and not workload.duration_s:
            planned_s += workload.max_duration_s
        each_s = self._last_took_s or planned_s
        this_s = window.end_s if workload.duration_s and window.end_s < math.inf else each_s
        left_s = 0 if window.plays_once else max(this_s - now_s, 1) + each_s * (self.levels - self._finished - 1)
        tok_s = window.tokens_per_s(LOG_EVERY_S if window.converses else 2.0)  # all the users may be thinking
        line = self._line(window.level, f"{phase}, {now_s:.0f} s, {tok_s:,.0f} tok/s", left_s)
        if not on_terminal:
            return self.say(line)
        with suppress(OSError):
            self._live.start()
            self._live.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)

    def clear(self) -> None:
        with suppress(OSError):
            self._live.stop()

    def finished(self, level: Level, point: Point) -> None:
        now_s = self._now_s()
        self._last_took_s, self._began_s, self._shown_s = now_s - self._began_s, now_s, now_s
        latencies_ms = {"TTFT": point.ttft_mean_ms, "TPOT": point.tpot_mean_ms}
        figures = [
            f"{point.output_tok_s:,.0f} tok/s",
            *(f"{name} {ms:,.1f} ms" for name, ms in latencies_ms.items() if ms),
        ]
        if point.outgrew_context is not None and point.cache_hit_measured is not None:
            figures.append(f"{point.cache_hit_measured:.0%} cached")
        if point.failed:
            figures.append(f"{point.failed:,} failed")
        if not point.valid:
            figures.append("INVALID")
        self.say(self._line(level, ", ".join(figures), self._last_took_s * (self.levels - self._finished - 1)))
        self._finished += 1

    def say(self, message: str) -> None:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)

    def _line(self, level: Level, state: str, left_s: float) -> str:
        number = self._finished + 1
        line = f"[{number}/{max(number, self.levels)}] {str(level).replace('req/s', self._rate_unit)}: {state}"
        if left_s <= 0:
            return line
        return f"{line}; about {left_s:.0f} s left" if left_s < 90 else f"{line}; about {left_s / 60:.0f} min left"
