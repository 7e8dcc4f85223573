"""Time as the load generator knows it. A simulation brings a clock of its own."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


class Clock:
    now_s: Callable[[], float] = staticmethod(time.monotonic)  # uvloop's own time counts only whole milliseconds
    cpu_s: Callable[[], float] = staticmethod(time.process_time)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs on uvloop; in a thread where a loop is running already, as in a notebook."""
        if asyncio._get_running_loop() is None:
            return uvloop.run(work)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: uvloop.run(work)).result()
