"""The conversations of a level: what each will ask, and where their users are when it starts in equilibrium."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import compress, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from sweepfit.bench.conversation import Conversation, Replay, Script, Turn
from sweepfit.bench.prompts import GOLDEN_RATIO, Plan, RequestMaker
from sweepfit.common.errors import InputError
from sweepfit.configs.recorded import RecordedRequest
from sweepfit.configs.traces import Trace
from sweepfit.configs.workload import MAX_USERS, Level

SAMPLE_TURNS = 10_000  # from which the users' places are drawn
SHORTEST_ROUND = 4  # of pauses
LEFTOVERS_UP_TO = 0.95  # the quantile of the users' idle times: an older leftover evicts almost nobody


class User(NamedTuple):
    """Part-way through a conversation."""

    script: Script  # what is left of it
    first_turn: int  # from 1
    answering: bool  # or else thinking


class Cached(NamedTuple):
    """A history that the server would hold."""

    age_s: float
    turn: Turn  # that sends it
    user: int | None  # None for what a finished conversation left


def threads(trace: Trace) -> Iterator[list[int]]:
    """The indices of each conversation's requests, in the order in which they start."""
    grouped: dict[int, list[int]] = {}
    for index, turn in enumerate(trace.turns):
        grouped.setdefault(turn.conversation, []).append(index)
    return iter(grouped.values()) if grouped else ([index] for index in range(len(trace)))


def within(trace: Trace, limit_tokens: int | None) -> list[RecordedRequest]:
    return list(compress(trace, trace.fitting(limit_tokens or math.inf)))


def _recorded(trace: Trace, thread: list[int], stretch: float = 1.0) -> Script:
    script = []
    for last, index in pairwise([thread[0], *thread]):
        line, pause_s = trace[index], trace.turns[index].pause_s * stretch if index != last else 0.0
        gap_s = (line.at_s - trace[last].at_s) * stretch
        pause_s, gap_s = (0.0, gap_s) if math.isclose(pause_s, gap_s, abs_tol=1e-3) else (pause_s, 0.0)
        script.append(Turn(line.input_tokens, line.output_tokens or 1, pause_s, line.blocks, gap_s))
    return script


def replayed(plan: Plan, level: Level) -> Iterator[tuple[float, Script]]:
    """When each conversation of a trace is due, and its turns. A rate stretches the trace's clock."""
    trace = plan.trace
    assert trace
    stretch = plan.trace_rate / level.request_rate if level.request_rate else 1.0
    return ((trace[thread[0]].at_s * stretch, _recorded(trace, thread, stretch)) for thread in threads(trace))


class Scripts:
    """An endless supply: made up, or drawn from a trace whose conversations have no common clock."""

    def __init__(self, maker: RequestMaker, level: Level, processes: int = 1) -> None:
        self.maker, self.plan, self.level, self.processes = maker, maker.plan, level, processes
        # Each level has its own luck, so that none runs through a whole sweep.
        self.rng = np.random.default_rng([int(maker.lengths_rng.integers(2**63)), round(1e3 * level.load)])
        self.turns_share = self.rng.random()
        self.round: list[float] = []
        trace, talk = self.plan.trace, self.plan.conversations
        self.think_s = talk.think_s if talk else self.plan.workload.think_s
        self.recorded = [_recorded(trace, thread) for thread in threads(trace)] if trace else []
        openings = Counter(block for script in self.recorded for block in set(script[0].blocks))
        self.common = frozenset(block for block, conversations in openings.items() if conversations > 1)
        if trace and trace.block_tokens:  # even a single session's system prompt is everyone's
            self.common |= set(trace[0].blocks[: trace.system_tokens // trace.block_tokens])

    def begin(self, number: int) -> Conversation | Replay:
        return Replay(self.maker, number, self.common) if self.recorded else Conversation(self.maker, number)

    def pause_s(self, turn: Turn) -> float:
        """A closed loop's pauses set its throughput, so each round of them has exactly their mean.

        A round is one pause a user, from each equal slice of the exponential, shuffled. What is left of an exponential
        pause is exponential too, so a user who starts part-way through one draws likewise.
        """
        if not (self.think_s and self.level.concurrency and turn.pause_s):
            return turn.pause_s
        if not self.round:
            count = max(self.level.concurrency // self.processes, SHORTEST_ROUND)
            pauses = -np.log1p(-(self.rng.permutation(count) + self.rng.random(count)) / count)
            self.round = (pauses * self.think_s / pauses.mean()).tolist()
        return self.round.pop()

    def draw(self) -> Script:
        if conversations := self.plan.conversations:
            script, tokens = [], conversations.system_tokens
            self.turns_share = (self.turns_share + GOLDEN_RATIO) % 1  # any few in a row are evenly spread
            for _ in range(1 + int(self.turns_share * (2 * conversations.turns - 1))):
                new_tokens, output_tokens = self.maker.lengths()
                script.append(Turn(tokens + new_tokens, output_tokens))
                if not self.plan.fits(tokens := tokens + new_tokens + output_tokens):
                    break
        else:
            script = self.recorded[self.rng.integers(len(self.recorded))]
        if self.think_s is None:
            return script
        pauses_s = self.rng.exponential(self.think_s, len(script))
        pauses_s[0] *= bool(self.level.concurrency)  # an arrival is its first turn
        return [turn._replace(pause_s=s, gap_s=0.0) for turn, s in zip(script, pauses_s.tolist(), strict=True)]

    def equilibrium(self, token_s: float, room_tokens: float) -> tuple[list[User], list[Cached]]:
        """The users at a random moment of a long run, and what the cache then holds, the oldest first.

        A moment falls in a turn with a chance in proportion to its span: the pause, and the answer at `token_s` a
        token. Taking evenly spaced moments, with the turns in order of size, gives even a few users a typical load.
        """
        places: list[tuple[int, float, float, int, Script]] = []
        finished: list[Turn] = []
        while len(places) < SAMPLE_TURNS:
            script, began_s = self.draw(), 0.0
            fitting = list(takewhile(lambda turn: self.plan.fits(turn.input_tokens + turn.output_tokens), script))
            finished += fitting[-1:]
            for index, turn in enumerate(fitting):
                span_s = max(turn.gap_s, turn.pause_s + token_s * turn.output_tokens)
                places.append((turn.input_tokens, span_s, began_s, index, script))
                began_s += span_s
        places.sort(key=lambda place: place[0])
        ends_s = np.cumsum([place[1] for place in places])
        # By Little's law, an open loop holds its rate times the life of a conversation.
        count = self.level.concurrency or round(self.level.load * ends_s[-1] / len(finished))
        if count > MAX_USERS:
            raise InputError(f"that rate keeps {count:,} conversations open, over the limit of {MAX_USERS:,}.", "rate")
        users, cached, leftovers = [], [], []
        for user, place in enumerate(np.searchsorted(ends_s, (np.arange(count) + 0.5) / count * ends_s[-1])):
            _, span_s, began_s, index, script = places[place]
            turn, left_s = script[index], span_s * self.rng.random()
            said = max(0, turn.output_tokens - math.ceil(left_s / token_s))
            pause_s, age_s = max(0.0, left_s - token_s * turn.output_tokens), 0.0 if said else span_s - left_s
            rest = Turn(turn.input_tokens + said, turn.output_tokens - said, pause_s, turn.blocks)
            users.append(User([rest, *script[index + 1 :]], index + 1, answering=not pause_s))
            cached += [Cached(age_s, _resend(script[index - 1]), user)] if index else []
            leftovers.append(Cached(began_s + span_s - left_s, _resend(finished[user % len(finished)]), None))
        oldest_s = np.quantile([one.age_s for one in cached] or [0], LEFTOVERS_UP_TO)
        cached = sorted(cached + [one for one in leftovers if one.age_s < oldest_s], key=lambda one: one.age_s)
        # What would have been evicted by now is not worth sending.
        held = np.cumsum([one.turn.input_tokens - len(self.maker.prefix) for one in cached])
        return users, cached[: np.searchsorted(held, room_tokens) + 1][::-1]


def _resend(last: Turn) -> Turn:
    """The history after a turn, as a prompt."""
    return Turn(last.input_tokens + last.output_tokens - 1, 1, blocks=last.blocks)
