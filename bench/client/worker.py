"""A generator in a process of its own, for loads that one core cannot read."""

import asyncio
import pickle
import sys
from typing import Any

import uvloop

from sweepfit.bench.client.generator import Generator, Job, Orders, Status
from sweepfit.common.errors import SweepfitError


class Worker:
    """Has the methods of a Generator, and calls them in the child over its pipes."""

    child: asyncio.subprocess.Process

    async def launch(self, job: Job, process: int) -> None:
        pipe = asyncio.subprocess.PIPE
        # Its own session keeps Ctrl-C for the parent. It ends when its input closes, however the parent dies.
        self.child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, start_new_session=True
        )
        await self._call(job, process)

    async def start(self, epoch_s: float) -> None:
        await self._call("start", epoch_s)

    async def tick(self, orders: Orders) -> Status:
        status: Status = await self._call("tick", orders)
        return status

    async def stop(self) -> None:
        if self.child.returncode is None:
            self.child.kill()
        await self.child.wait()

    async def _call(self, *message: object) -> Any:
        assert self.child.stdin and self.child.stdout
        try:
            self.child.stdin.write(_framed(message))
            return await _read(self.child.stdout)
        except (asyncio.IncompleteReadError, OSError, RuntimeError):
            raise SweepfitError("a client process died, perhaps for want of memory. Run again to go on.") from None


def _framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(4) + data


async def _read(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))


async def _serve() -> None:
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    generator, reply = Generator(*await _read(reader)), None
    while True:
        try:
            sys.stdout.buffer.write(_framed(reply))
            sys.stdout.buffer.flush()
            method, argument = await _read(reader)
        except (asyncio.IncompleteReadError, BrokenPipeError):
            return await generator.stop()
        reply = await getattr(generator, method)(argument)


if __name__ == "__main__":
    uvloop.run(_serve())
