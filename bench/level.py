"""Running one level: its generators, its window, and the server's counters beside them."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import aiohttp
import numpy as np

from sweepfit.bench.client.counters import Reading, parse_reading, summarize_readings
from sweepfit.bench.client.generator import Generator, Job, Orders, Status
from sweepfit.bench.client.http import open_session
from sweepfit.bench.client.server import get_page
from sweepfit.bench.client.worker import Worker
from sweepfit.bench.window import Window
from sweepfit.common.errors import SweepfitError
from sweepfit.results.schema import Point

TICK_S = 0.1
READ_METRICS_EVERY_S = 1.0
IDLE_TIMEOUT_S = 20.0
IDLE_GUESS_S = 0.3
DEADLINE_MARGIN_S = 3.0


class OutOfTime(SweepfitError):
    """The deadline came before the level could finish."""


@dataclass
class LevelRun:
    job: Job
    metrics_url: str
    keep_rows: Callable[[list[dict[str, Any]]], None]
    show: Callable[[Window, float], None]
    deadline: float = math.inf  # a time.monotonic()
    epoch_s: float = 0.0
    readings: list[Reading] = field(default_factory=list)
    # At each tick: the time, then each process's CPU seconds, then its squared lags.
    client_load: list[list[float]] = field(default_factory=list)

    async def run(self) -> Window:
        job = self.job
        window = Window(job.plan.workload, job.level, job.stall_s)
        async with open_session() as session:
            before = await self._wait_for_idle(session)
            async with AsyncExitStack() as running:
                generators = await self._launch(running)
                sampler = asyncio.create_task(self._sample(session))
                running.callback(sampler.cancel)
                await self._drive(generators, window)
            after = await (self._read(session) if window.server_died else self._wait_for_idle(session))
        self.readings = [r | {"at_s": r["at_s"] - self.epoch_s} for r in (before, *self.readings, after) if r]
        return window

    def evidence(self, window: Window) -> Point:
        """What the client and the server's counters showed, beyond the requests themselves."""
        times_s, *series = np.array(self.client_load).T
        edges_s, duration_s = (window.start_s, window.end_s), window.end_s - window.start_s
        cpu_shares, lags_s = np.split(
            np.array([np.diff(np.interp(edges_s, times_s, s)) for s in series]) / duration_s, 2
        )
        client = {"client_cpu_share": float(cpu_shares.max()), "client_lag_ms": 1e3 * float(lags_s.max())}
        return summarize_readings(self.readings, *edges_s) | client

    async def _launch(self, running: AsyncExitStack) -> Sequence[Generator | Worker]:
        generators: Sequence[Generator | Worker] = [Generator(self.job)]
        if self.job.processes > 1:
            generators = workers = [Worker() for _ in range(self.job.processes)]
            await asyncio.gather(*(worker.launch(self.job, process) for process, worker in enumerate(workers)))
        self.epoch_s = monotonic()
        for generator in generators:
            await generator.start(self.epoch_s)
            running.push_async_callback(generator.stop)
        return generators

    async def _drive(self, generators: Sequence[Generator | Worker], window: Window) -> None:
        orders, status = Orders(), Status()
        while not status.done:
            await asyncio.sleep(TICK_S)
            parts = [await generator.tick(orders) for generator in generators]
            status, now_s = _combined(parts), monotonic() - self.epoch_s
            self.keep_rows(status.rows)
            self.client_load.append([now_s, *(p.cpu_s for p in parts), *(p.lag_squares_s2 for p in parts)])
            was_warm = window.start_s < math.inf
            window.update(now_s, status)
            if monotonic() > self.deadline - DEADLINE_MARGIN_S and window.can_close_early(now_s):
                window.close(now_s)
            if monotonic() > self.deadline and not status.done:
                raise OutOfTime(f"time ran out during the level of {self.job.level}.")
            cooldown_s = 0 if window.server_died else self.job.plan.workload.cooldown_s
            orders = Orders(
                stop_s=window.end_s + cooldown_s,
                last_token_s=status.last_token_s,
                requeue=not was_warm and window.start_s < math.inf,
                abandon=window.server_died,
            )
            self.show(window, now_s)

    async def _read(self, session: aiohttp.ClientSession) -> Reading:
        reading = parse_reading(await get_page(session, self.metrics_url, timeout_s=3))
        return reading and reading | {"at_s": monotonic()}

    async def _sample(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(READ_METRICS_EVERY_S)
            self.readings.append(await self._read(session))

    async def _wait_for_idle(self, session: aiohttp.ClientSession) -> Reading:
        """Requests left from one level must not load the next. Someone else's may never end, so the wait is bounded."""
        give_up_s = min(monotonic() + IDLE_TIMEOUT_S, self.deadline)
        reading = await self._read(session)
        if "running" not in reading:
            await asyncio.sleep(IDLE_GUESS_S)
        while reading.get("running", 0) + reading.get("waiting", 0) and monotonic() < give_up_s:
            await asyncio.sleep(TICK_S)
            reading = await self._read(session)
        return reading


def _combined(parts: Sequence[Status]) -> Status:
    return Status(
        rows=[row for part in parts for row in part.rows],
        first_tokens=sorted(first for part in parts for first in part.first_tokens),
        tokens=sum(part.tokens for part in parts),
        last_token_s=max(part.last_token_s for part in parts),
        streaming=sum(part.streaming for part in parts),
        unread_prompts=sum(part.unread_prompts for part in parts),
        done=all(part.done for part in parts),
    )
