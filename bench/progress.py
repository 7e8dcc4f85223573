"""A line on the terminal that says how the level is going, and how long is left."""

import math
import shutil
import sys
from contextlib import suppress
from time import monotonic

from sweepfit.bench.window import MIN_WINDOW_S, SETTLE_S, Window
from sweepfit.results.schema import Point

# Where stderr is a log, a line now and then.
LOG_EVERY_S = 30.0


class Progress:
    def __init__(self, levels: int) -> None:
        self.levels = levels
        self._took_s: list[float] = []
        self._began_s = self._shown_s = monotonic()
        self._live = sys.stderr.isatty()

    def update(self, window: Window, now_s: float) -> None:
        if monotonic() - self._shown_s < (0.5 if self._live else LOG_EVERY_S):
            return
        self._shown_s = monotonic()
        phase = "warming up" if now_s < window.start_s else "measuring" if now_s < window.end_s else "finishing"
        workload = window.workload
        planned_s = (workload.warmup_s or SETTLE_S) + (workload.duration_s or 1.5 * MIN_WINDOW_S) + workload.cooldown_s
        each_s = self._took_s[-1] if self._took_s else planned_s
        this_s = window.end_s if workload.duration_s and window.end_s < math.inf else each_s
        left = "" if workload.trace else self._left(max(this_s - now_s, 1) + each_s * (self._to_go() - 1))
        line = f"{self._count(1)} {window.level}: {phase}, {now_s:.0f} s, {window.tokens_per_s():,.0f} tok/s{left}"
        self._print(line[: shutil.get_terminal_size().columns - 1], end="" if self._live else "\n")

    def finished(self, level: object, point: Point) -> None:
        now_s = monotonic()
        self._took_s.append(now_s - self._began_s)
        self._began_s = self._shown_s = now_s
        figures = [f"{point['output_tok_s']:,.0f} tok/s"]
        figures += [f"{name.upper()} {ms:,.1f} ms" for name in ("ttft", "tpot") if (ms := point.get(f"{name}_mean_ms"))]
        figures += [f"{point['failed']:,} failed"] * bool(point["failed"]) + ["INVALID"] * (not point["valid"])
        left = self._left(self._took_s[-1] * self._to_go()) if self._to_go() > 0 else ""
        self._print(f"{self._count(0)} {level}: {', '.join(figures)}{left}")

    def say(self, message: str) -> None:
        self._print(message)

    def _to_go(self) -> int:
        return self.levels - len(self._took_s)

    def _count(self, running: int) -> str:
        number = len(self._took_s) + running
        return f"[{number}/{max(number, self.levels)}]"

    def _left(self, seconds: float) -> str:
        return f"; about {seconds:.0f} s left" if seconds < 90 else f"; about {seconds / 60:.0f} min left"

    def _print(self, line: str, end: str = "\n") -> None:
        with suppress(OSError):  # a terminal that has gone away must not stop the measuring
            print("\r\x1b[K" * self._live + line, end=end, file=sys.stderr, flush=True)
