"""When a level's window opens and when it closes. Times are seconds since the level began."""

import math
from array import array

import numpy as np

from sweepfit.bench.client.generator import Status
from sweepfit.configs.workload import Level, Workload
from sweepfit.results.metrics import intervals
from sweepfit.results.request import FAILURES

SETTLE_S = 2.0
MIN_WINDOW_S = 10.0
TARGET_HALF_WIDTH = 0.02
TTFT_DRIFT_LIMIT = 0.1
CHECK_EVERY_S = 1.0
HOPELESS_FAILURE_SHARE = 0.1
DEAD_AFTER_FAILURES = 20
DEAD_AFTER_S = 2.0
# For each conversation. A queue and the evictions feed each other, and take a round of turns or two to settle.
WARM_UP_TURNS, WINDOW_TURNS = 2, 3


class Window:
    def __init__(self, workload: Workload, level: Level, stall_s: float, converses: bool = False) -> None:
        self.workload, self.level, self.stall_s, self.converses = workload, level, stall_s, converses
        self.plays_once = bool(workload.trace) and not converses
        self._filled_s, self._ended_when_filled = 0.0, 0
        self.start_s = self.end_s = math.inf
        self.server_died = False
        self._times_s, self._tokens, self._ttfts_s = array("d"), array("d"), array("d")
        self._peak, self._peak_s = 0, 0.0
        self._ended = self._failed = self._failed_since_token = 0
        self._heard_s = self._checked_s = 0.0
        if self.plays_once or workload.start == "together":
            self._open(0.0, settle_s=0.0)

    def update(self, now_s: float, status: Status) -> None:
        self._times_s.append(now_s)
        self._tokens.append(status.tokens)
        self._ttfts_s.extend(ttft_s for at_s, ttft_s in status.first_tokens if at_s >= self.start_s)
        if now_s >= self.end_s:
            return
        if self._is_dead(now_s, status) or status.done:
            self.server_died = not status.done
            self.close(now_s)
        elif self.start_s == math.inf:
            if self._is_warm(now_s, status):
                self._open(now_s, SETTLE_S)
        elif self._follows_stop_rule and now_s >= max(self.start_s + MIN_WINDOW_S, self._checked_s + CHECK_EVERY_S):
            self._checked_s = now_s
            enough = len(self._ttfts_s) >= WINDOW_TURNS * status.conversations
            if (enough and self._is_precise(now_s)) or self._failed > HOPELESS_FAILURE_SHARE * self._ended:
                self.close(now_s)

    def close(self, now_s: float) -> None:
        if self.start_s >= now_s or self.server_died:  # all that was seen is evidence, the first failures most of all
            self.start_s = 0.0
        self.end_s = now_s

    def can_close_early(self, now_s: float) -> bool:
        return self._follows_stop_rule and self.start_s + MIN_WINDOW_S / 2 <= now_s < self.end_s

    def tokens_per_s(self, span_s: float) -> float:
        now_s = self._times_s[-1]
        return float(self._tokens[-1] - np.interp(now_s - span_s, self._times_s, self._tokens)) / min(span_s, now_s)

    @property
    def _follows_stop_rule(self) -> bool:
        return self.workload.duration_s is None and not self.plays_once

    def _open(self, ready_s: float, settle_s: float) -> None:
        workload = self.workload
        self.start_s = ready_s + settle_s if workload.warmup_s is None else max(ready_s, workload.warmup_s)
        self.end_s = self.start_s + (workload.duration_s or (math.inf if self.plays_once else workload.max_duration_s))

    def _is_warm(self, now_s: float, status: Status) -> bool:
        """The first prompts are read, or the server has stopped taking more at once."""
        if self.converses:
            if status.unread_prompts:
                self._filled_s, self._ended_when_filled = now_s, self._ended
                return False
            settled = self._ended - self._ended_when_filled >= WARM_UP_TURNS * max(status.conversations, 1)
            waited = now_s - self._filled_s > self.workload.max_duration_s / 2
            return settled or waited or self.workload.warmup_s is not None
        if status.streaming > self._peak:
            self._peak, self._peak_s = status.streaming, now_s
        stopped_growing = status.tokens > 0 and now_s > self._peak_s + max(SETTLE_S, self._peak_s / 2)
        if self.level.concurrency:
            # With no token since the peak, the server may still be reading a long prompt.
            return status.unread_prompts == 0 or (stopped_growing and status.last_token_s > now_s - SETTLE_S / 2)
        # An open loop is still filling until its first request ends.
        settled = stopped_growing or self.workload.warmup_s is not None or now_s > self.workload.max_duration_s / 2
        return self._ended > 0 and settled

    def _is_dead(self, now_s: float, status: Status) -> bool:
        failed = sum(request.outcome in FAILURES for request in status.ended)
        self._ended += len(status.ended)
        self._failed += failed
        if status.last_token_s > self._heard_s:
            self._heard_s, self._failed_since_token = status.last_token_s, 0
        self._failed_since_token += failed
        silent_s = now_s - self._heard_s
        if self._failed_since_token >= DEAD_AFTER_FAILURES and not status.streaming and silent_s > DEAD_AFTER_S:
            return True
        # While users think, silence shows nothing.
        return self._failed_since_token > 0 and silent_s > self.stall_s and (bool(failed) or not status.conversations)

    def _is_precise(self, now_s: float) -> bool:
        edges_s = np.linspace(self.start_s, now_s, intervals.BATCHES + 1)
        half_width = intervals.relative_half_width(np.diff(np.interp(edges_s, self._times_s, self._tokens)))
        if half_width is None or half_width > TARGET_HALF_WIDTH or not self._ttfts_s:
            return False
        return abs(intervals.drift(self._ttfts_s) or 0) <= TTFT_DRIFT_LIMIT
