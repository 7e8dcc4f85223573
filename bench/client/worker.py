"""A generator in a process of its own, for loads that one core cannot read."""

import asyncio
import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import sweepfit
from sweepfit.bench.client.clock import Clock
from sweepfit.bench.client.generator import Generator, Job, Orders, Status
from sweepfit.common.errors import SweepfitError


class Worker:
    """Has the methods of a Generator, and calls them in the child.

    The child is no `multiprocessing.Process`, which would run the user's script again. Its own session keeps Ctrl-C
    for the parent. It ends when its connection closes, however the parent dies.
    """

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        path = os.pathsep.join(map(str, [*sys.path, Path(sweepfit.__file__).parents[1]]))  # we may not be installed
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,
            )

    async def prepare(self, job: Job, process: int) -> None:
        await asyncio.to_thread(self._call, job, process)

    async def start(self, epoch_s: float) -> None:
        await asyncio.to_thread(self._call, Generator.start, epoch_s)

    async def tick(self, orders: Orders) -> Status:
        status: Status = await asyncio.to_thread(self._call, Generator.tick, orders)
        return status

    def close(self) -> None:
        self.child.kill()
        self.child.wait()

    def _call(self, *message: object) -> Any:
        try:
            self.connection.send(message)
            return self.connection.recv()
        except (EOFError, OSError):
            raise SweepfitError("a client process died, perhaps for want of memory. Run again to go on.") from None


async def _serve(parent: Connection) -> None:
    generator, reply = Generator(*parent.recv()), None
    while True:
        try:
            parent.send(reply)
            method, argument = await asyncio.to_thread(parent.recv)
        except (EOFError, OSError):
            return await generator.stop()
        reply = await method(generator, argument)


if __name__ == "__main__":
    Clock().run(_serve(Connection(sys.stdin.fileno())))
