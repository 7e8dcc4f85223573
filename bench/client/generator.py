"""The load of one process: users in a closed loop, or arrivals in an open one."""

import asyncio
import gc
import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice

from sweepfit.bench.client.http import Call
from sweepfit.bench.client.server import Server
from sweepfit.bench.conversation import Conversation, Replay, Script
from sweepfit.bench.prompts import Plan, RequestMaker, arrivals_s, shares_left
from sweepfit.bench.scripts import Cached, Scripts, User, replayed
from sweepfit.configs.workload import Level
from sweepfit.results.request import FAILURES, Outcome, Request

LAG_PROBE_S = 0.02
TIMER_RESOLUTION_S = 0.001
RETRY_AFTER_FAILURE_S = 0.1
QUEUE_JOINS_AFTER_S = 0.25
OVERTAKEN_AFTER_S = 1.0
BODY_END_GRACE_S = 0.5
# New connections are opened in small groups, so that reading goes on between them.
USERS_STARTED_AT_ONCE = 32
HISTORIES_SENT_AT_ONCE = 16


@dataclass(frozen=True)
class Job:
    server: Server
    plan: Plan
    level: Level
    nonce: int
    stall_s: float
    admitted: int  # users whom the server can run at once: these start part-way
    offset: float  # see shares_left
    processes: int
    users: list[User]  # of conversations that are under way as the level starts
    cached: list[Cached]


@dataclass
class Orders:
    """From the level to each generator, at every tick. Times count from the level's start."""

    stop_s: float = math.inf  # no request is sent after this
    last_token_s: float = 0.0  # on any stream of any process
    requeue: bool = False  # part-way requests that are still queued start again as whole ones
    abandon: bool = False  # the server is dead: wait for nothing


@dataclass
class Status:
    """From a generator to the level. The totals only grow."""

    ended: list[Request] = field(default_factory=list)  # since the last tick
    first_tokens: list[tuple[float, float]] = field(default_factory=list)  # when, and the TTFT in seconds
    tokens: int = 0
    last_token_s: float = 0.0
    streaming: int = 0
    unread_prompts: int = 0  # of the users who start part-way
    conversations: int = 0  # under way
    outgrown: int = 0  # conversations that the context ended, since the last tick
    cpu_s: float = 0.0
    lag_squares_s2: float = 0.0  # over a time, the mean length of the hold-up that a moment falls in
    done: bool = False


def raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 1 << 17, 10_240):  # macOS refuses its own hard limit
        with suppress(ValueError, OSError):
            if wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


class Generator:
    def __init__(self, job: Job, process: int = 0) -> None:
        self.job, self.process, self.now_s = job, process, job.server.clock.now_s
        self.maker = RequestMaker(job.plan, job.level, job.nonce, process)
        self.numbers = count(process, job.processes)
        self.orders = Orders()
        self.active: dict[Call, asyncio.Task[None]] = {}
        self.unanswered: set[Call] = set()
        self.unread = len(range(process, job.admitted, job.processes))
        self.scripts = Scripts(self.maker, job.level, job.processes) if job.plan.converses else None
        self.replayed = replayed(job.plan, job.level) if job.plan.trace and not self.scripts else None
        self.conversations = 0
        self.shortened: set[Call] = set()
        self.status = Status()
        self.ended_tokens = 0
        self.newest_answered_s = 0.0

    async def start(self, epoch_s: float) -> None:
        raise_file_limit()
        gc.freeze()  # a full collection of the imported modules would hold up the streams
        self.epoch_s, self.transport = epoch_s, self.job.server.transport()
        requests = self._closed_loop if self.job.level.concurrency else self._open_loop
        self.load = asyncio.create_task(self._talk() if self.scripts or self.replayed else requests())
        self.probe = asyncio.create_task(self._probe_lag())

    async def stop(self) -> None:
        for task in (self.load, self.probe):
            task.cancel()
        await asyncio.gather(self.load, self.probe, return_exceptions=True)
        await self.transport.aclose()
        gc.unfreeze()

    async def tick(self, orders: Orders) -> Status:
        """Ends the requests that must end, and reports."""
        if self.load.done():
            self.load.result()
        self.orders, now_s = orders, self.now_s()
        for call in [call for call in self.unanswered if call.stream.times_s]:
            self._note_answer(call)
        tokens, last_token_s = self.ended_tokens, 0.0
        for call, task in self.active.items():
            if times_s := call.stream.times_s:
                tokens += call.stream.received_tokens()
                last_token_s = max(last_token_s, times_s[-1])
            if self._must_end(call, now_s):
                task.cancel()
        status = self.status
        self.status = Status(last_token_s=status.last_token_s, lag_squares_s2=status.lag_squares_s2)
        status.last_token_s = max(status.last_token_s, last_token_s - self.epoch_s)
        status.tokens, status.unread_prompts, status.cpu_s = tokens, self.unread, self.job.server.clock.cpu_s()
        status.streaming, status.conversations = len(self.active) - len(self.unanswered), self.conversations
        status.done = not self.active and (self.load.done() or not self._is_sending())
        return status

    def _must_end(self, call: Call, now_s: float) -> bool:
        stream, orders, stall_s = call.stream, self.orders, self.job.stall_s
        stop_s, heard_s, times_s = self.epoch_s + orders.stop_s, self.epoch_s + orders.last_token_s, stream.times_s
        if stream.done_s:
            return now_s - stream.done_s > BODY_END_GRACE_S
        if times_s:
            silent_s = now_s - times_s[-1]
            # A token after the stop proves a stream healthy. One whose tokens are counted only at its end must finish.
            healthy = times_s[-1] > stop_s and (stream.counts_as_it_goes or times_s[0] > stop_s)
        else:
            # While others stream it is queued, not stalled. If later ones were served first, wait and see.
            silent_s = now_s - max(call.sent_s, heard_s)
            healthy = heard_s > stop_s and call.sent_s > self.newest_answered_s - OVERTAKEN_AFTER_S
            healthy |= orders.requeue and call in self.shortened
        if silent_s > stall_s or orders.abandon:
            stream.fail(Outcome.STALLED, f"silent for {silent_s:.1f} s after {stream.received_tokens()} tokens")
        elif now_s - call.sent_s > self.job.plan.workload.timeout_s:
            stream.fail(Outcome.TIMEOUT, f"not done after {self.job.plan.workload.timeout_s:g} s")
        elif healthy and not stream.finish_reason:
            stream.fail(Outcome.UNFINISHED, "")
        return stream.failure is not None

    def _is_sending(self) -> bool:
        return self.now_s() - self.epoch_s < self.orders.stop_s

    def _note_answer(self, call: Call) -> None:
        self.unanswered.discard(call)
        if call in self.shortened:
            self.shortened.remove(call)
            self.unread -= 1
        if times_s := call.stream.times_s:
            self.newest_answered_s = max(self.newest_answered_s, call.sent_s)
            if not call.part_way:
                ttft_s = times_s[0] - (call.scheduled_s or call.sent_s)
                self.status.first_tokens.append((times_s[0] - self.epoch_s, ttft_s))

    async def _run(self, call: Call) -> Request:
        call.sent_s = self.now_s()
        task = self.active[call] = asyncio.create_task(self.transport.send(self.job.plan.url, call))
        self.unanswered.add(call)
        try:
            await task
        except asyncio.CancelledError:
            if self.load.cancelling():
                raise
        call.end_s = call.end_s or self.now_s()
        del self.active[call]
        if call in self.unanswered:
            self._note_answer(call)
        request = call.record(self.epoch_s)
        self.status.ended.append(request)
        self.status.last_token_s = max(self.status.last_token_s, request.last_token_s or 0.0)
        self.ended_tokens += request.output_tokens
        return request

    async def _closed_loop(self) -> None:
        job = self.job
        shares = shares_left(job.admitted, job.offset)
        async with asyncio.TaskGroup() as users:
            for started, user in enumerate(range(self.process, job.level.concurrency or 0, job.processes), 1):
                if 0 < job.admitted <= user < job.admitted + job.processes:
                    await asyncio.sleep(QUEUE_JOINS_AFTER_S)
                users.create_task(self._user(shares[user] if user < job.admitted else None))
                if started % USERS_STARTED_AT_ONCE == 0:
                    await asyncio.sleep(TIMER_RESOLUTION_S)

    async def _user(self, share_left: float | None) -> None:
        # A request that joins a queue as the level starts does not wait as long as a later one: it is marked too.
        joins_at_start = self.job.admitted > 0
        while self._is_sending():
            if share_left is None:
                call = self.maker.make(next(self.numbers))
                call.part_way = joins_at_start
            else:
                call = self.maker.make_part_way(next(self.numbers), share_left)
                self.shortened.add(call)
            outcome = (await self._run(call)).outcome
            share_left, joins_at_start = None, outcome is Outcome.UNFINISHED
            if outcome in FAILURES:
                await asyncio.sleep(RETRY_AFTER_FAILURE_S)

    async def _open_loop(self) -> None:
        job = self.job
        async with asyncio.TaskGroup() as requests:
            for due_s in islice(arrivals_s(job.plan, job.level), self.process, None, job.processes):
                call = self.maker.make(next(self.numbers))
                call.scheduled_s = self.epoch_s + due_s
                if not await self._wait_until(call.scheduled_s):
                    break
                requests.create_task(self._run(call))

    async def _wait_until(self, due_s: float) -> bool:
        """Returns whether requests are still being sent."""
        await asyncio.sleep(0)
        while (wait_s := due_s - self.now_s()) > 0:  # uvloop's timers can fire early
            await asyncio.sleep(wait_s)
        return self._is_sending()

    async def _talk(self) -> None:
        job, scripts, own = self.job, self.scripts, slice(self.process, None, self.job.processes)
        async with asyncio.TaskGroup() as tasks:
            if scripts:
                talks = {user: scripts.begin(next(self.numbers)) for user in range(len(job.users))[own]}
                await self._fill_cache(scripts, talks)
                for user in range(job.level.concurrency or len(job.users))[own]:
                    resumed = (talks.pop(user), *job.users[user]) if job.users else None
                    tasks.create_task(self._talker(scripts, resumed))
                if job.level.concurrency:
                    return
            began_s = self.now_s() if job.cached else self.epoch_s
            arrivals = self.replayed or ((due_s, []) for due_s in arrivals_s(job.plan, job.level))
            for due_s, script in islice(arrivals, self.process, None, job.processes):
                number = next(self.numbers)
                talk = scripts.begin(number) if scripts else Replay(self.maker, number)
                tasks.create_task(self._converse(talk, scripts.draw() if scripts else script, due_s=began_s + due_s))
                if not await self._wait_until(began_s + due_s):
                    break

    async def _fill_cache(self, scripts: Scripts, talks: dict[int, Conversation | Replay]) -> None:
        async def send(histories: Iterator[Cached]) -> None:
            for _, turn, user in histories:
                talk = scripts.begin(next(self.numbers)) if user is None else talks[user]
                if self._is_sending() and (call := talk.ask(turn)):
                    call.part_way, call.conversation = True, talk.number
                    talk.hear(call, await self._run(call))
                self.unread -= 1

        owners = ((n if one.user is None else one.user, one) for n, one in enumerate(self.job.cached))
        ours = [one for owner, one in owners if owner % self.job.processes == self.process]
        self.unread, histories = len(ours), iter(ours)
        await asyncio.gather(*(send(histories) for _ in range(HISTORIES_SENT_AT_ONCE)))

    async def _talker(self, scripts: Scripts, resumed: tuple[Conversation | Replay, Script, int, bool] | None) -> None:
        if resumed:
            await self._converse(*resumed)
        while self.job.level.concurrency and await self._wait_until(0):
            await self._converse(scripts.begin(next(self.numbers)), scripts.draw())

    async def _converse(
        self, talk: Conversation | Replay, script: Script, first: int = 1, part_way: bool = False, due_s: float = 0.0
    ) -> None:
        """`first` is the number of the script's first turn. With `due_s`, that turn is an arrival."""
        trace, last_due_s = self.job.plan.trace, due_s
        self.conversations += 1
        for number, turn in enumerate(script, first):
            pause_s = self.scripts.pause_s(turn) if self.scripts else turn.pause_s
            next_s = due_s or max(self.now_s() + pause_s, last_due_s + turn.gap_s)
            if not (call := talk.ask(turn)):
                self.status.outgrown += 1
                break
            if not trace or trace.turns:
                call.conversation, call.turn = talk.number, number
            call.part_way, call.scheduled_s = part_way, due_s
            if not await self._wait_until(next_s):
                break
            talk.hear(call, request := await self._run(call))
            last_due_s, due_s, part_way = next_s, 0.0, False
            if request.outcome in FAILURES:
                await asyncio.sleep(RETRY_AFTER_FAILURE_S)
        self.conversations -= 1

    async def _probe_lag(self) -> None:
        while True:
            due_s = self.now_s() + LAG_PROBE_S + TIMER_RESOLUTION_S
            await asyncio.sleep(LAG_PROBE_S)
            lag_s = max(0.0, self.now_s() - due_s)
            self.status.lag_squares_s2 += lag_s**2
