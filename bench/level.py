"""Running one level: its generators, its window, and the server's counters beside them."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sweepfit.bench.client.counters import Reading, parse_reading, summarize_readings
from sweepfit.bench.client.generator import Generator, Job, Orders, Status
from sweepfit.bench.client.worker import Worker
from sweepfit.bench.progress import Progress
from sweepfit.bench.window import Window
from sweepfit.common.errors import SweepfitError
from sweepfit.results.point import Point
from sweepfit.results.request import Request

TICK_S = 0.1
READ_METRICS_EVERY_S = 1.0
METRICS_TIMEOUT_S = 3.0
IDLE_TIMEOUT_S = 20.0
IDLE_GUESS_S = 0.3
DEADLINE_MARGIN_S = 3.0


class OutOfTime(SweepfitError):
    """The deadline came before the level could finish."""


class ClientLoad(NamedTuple):
    """One process's running totals, at a tick. See `Status`."""

    at_s: float
    cpu_s: float
    lag_squares_s2: float


class LevelRun:
    """`keep` takes the requests as they end. `deadline` is by the server's clock."""

    def __init__(
        self, job: Job, keep: Callable[[list[Request]], None], progress: Progress | None, deadline: float
    ) -> None:
        self.job, self.keep, self.progress, self.deadline = job, keep, progress, deadline
        self.now_s = job.server.clock.now_s
        self.window = Window(job.plan.workload, job.level, job.stall_s, job.plan.converses)
        self.outgrown = 0
        self.readings: list[Reading] = []
        self.client_loads: list[list[ClientLoad]] = [[] for _ in range(job.processes)]

    async def run(self) -> None:
        async with aclosing(self.job.server.transport()) as self.transport:
            await self._wait_for_idle(IDLE_TIMEOUT_S)
            async with AsyncExitStack() as running:
                if self.progress:
                    running.callback(self.progress.clear)
                generators = await self._launch(running)
                running.callback(asyncio.create_task(self._sample()).cancel)
                await self._drive(generators)
            await self._wait_for_idle(0 if self.window.server_died else IDLE_TIMEOUT_S)

    def evidence(self) -> Point:
        """The window, and what the client and the server's counters showed in it."""
        start_s, end_s = self.window.start_s, self.window.end_s
        readings = [replace(reading, at_s=reading.at_s - self.epoch_s) for reading in self.readings]
        cpu_shares, lags_s = [], []
        for loads in self.client_loads:
            times_s, cpu_s, lag_squares_s2 = zip(*loads, strict=True)
            cpu_shares.append(np.ptp(np.interp((start_s, end_s), times_s, cpu_s)) / (end_s - start_s))
            lags_s.append(np.ptp(np.interp((start_s, end_s), times_s, lag_squares_s2)) / (end_s - start_s))
        client = Point(client_cpu_share=float(max(cpu_shares)), client_lag_ms=1e3 * float(max(lags_s)))
        client.outgrew_context = self.outgrown if self.job.plan.converses or self.job.plan.trace else None
        return (
            Point(warmup_s=start_s, duration_s=end_s - start_s) | client | summarize_readings(readings, start_s, end_s)
        )

    async def _launch(self, running: AsyncExitStack) -> Sequence[Generator | Worker]:
        if self.job.processes == 1:
            generator, self.epoch_s = Generator(self.job), self.now_s()
            await generator.start(self.epoch_s)
            running.push_async_callback(generator.stop)
            return [generator]
        workers = [running.enter_context(closing(Worker())) for _ in range(self.job.processes)]
        await asyncio.gather(*(worker.prepare(self.job, process) for process, worker in enumerate(workers)))
        self.epoch_s = self.now_s()
        await asyncio.gather(*(worker.start(self.epoch_s) for worker in workers))
        return workers

    async def _drive(self, generators: Sequence[Generator | Worker]) -> None:
        window, orders, status = self.window, Orders(), Status()
        while not status.done:
            await asyncio.sleep(TICK_S)
            parts = [await generator.tick(orders) for generator in generators]
            status, now_s = _combined(parts), self.now_s() - self.epoch_s
            self.keep(status.ended)
            for loads, part in zip(self.client_loads, parts, strict=True):
                loads.append(ClientLoad(now_s, part.cpu_s, part.lag_squares_s2))
            self.outgrown += status.outgrown * (window.start_s <= now_s < window.end_s)
            was_warm = window.start_s < math.inf
            window.update(now_s, status)
            if self.now_s() > self.deadline - DEADLINE_MARGIN_S and window.can_close_early(now_s):
                window.close(now_s)
            if self.now_s() > self.deadline and not status.done:
                raise OutOfTime(f"time ran out during the level of {self.job.level}.")
            orders = Orders(
                stop_s=window.end_s + (0 if window.server_died else window.workload.cooldown_s),
                last_token_s=status.last_token_s,
                requeue=not was_warm and window.start_s < math.inf,
                abandon=window.server_died,
            )
            if self.progress:
                self.progress.update(window, now_s)

    async def _read(self) -> Reading | None:
        page = await self.transport.page(f"{self.job.server.url}/metrics", METRICS_TIMEOUT_S)
        return parse_reading(page, self.now_s())

    async def _sample(self) -> None:
        while True:
            await asyncio.sleep(READ_METRICS_EVERY_S)
            if reading := await self._read():
                self.readings.append(reading)

    async def _wait_for_idle(self, timeout_s: float) -> None:
        """Requests left from one level must not load the next. Someone else's may never end, so the wait is bounded."""
        give_up_s = min(self.now_s() + timeout_s, self.deadline)
        reading = await self._read()
        if reading is None or reading.running is None:
            await asyncio.sleep(IDLE_GUESS_S)
        while reading and (reading.running or reading.waiting) and self.now_s() < give_up_s:
            await asyncio.sleep(TICK_S)
            reading = await self._read()
        if reading:
            self.readings.append(reading)


def _combined(parts: Sequence[Status]) -> Status:
    return Status(
        ended=[request for part in parts for request in part.ended],
        first_tokens=sorted(first for part in parts for first in part.first_tokens),
        tokens=sum(part.tokens for part in parts),
        last_token_s=max(part.last_token_s for part in parts),
        streaming=sum(part.streaming for part in parts),
        unread_prompts=sum(part.unread_prompts for part in parts),
        conversations=sum(part.conversations for part in parts),
        outgrown=sum(part.outgrown for part in parts),
        done=all(part.done for part in parts),
    )
