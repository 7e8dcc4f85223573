"""What a trace asks of a fleet: its lengths, its rate, its peak, and its hit rate in a cache of any size."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sweepfit.common.errors import InputError
from sweepfit.configs.conversations import MAX_TURNS, Conversations
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.load import Spread

if TYPE_CHECKING:  # reading a trace takes pydantic, which the predictor does without
    from sweepfit.configs.recorded import RecordedRequest
    from sweepfit.configs.traces import Trace, Turn

Floats = NDArray[np.float64]

SHORTEST_PEAK_S = 60  # a shorter burst waits in the queue
OUTPUT_WEIGHT = 4  # the prompt tokens that an output token costs, about as APIs price them
NEARLY_ALL = 0.9
LONGEST_PAUSE_S = 300  # after which a user has left, rather than is thinking
WARM_BY = 1 / 3  # of a trace, by when its cache should be full


class Peak(NamedTuple):
    """The busiest stretch."""

    to_mean: float  # its work a second over the whole trace's
    start_s: float
    duration_s: float


class TraceProfile:
    """Of the requests that fit the model's context. `notes` has the trace's own, and what was judged here."""

    def __init__(self, trace: "Trace", model: ModelSpec | None = None) -> None:
        self.notes, max_context = list(trace.notes), model.max_context if model else 0
        requests, turns = self._within(trace, max_context or math.inf)
        at_s, prompts, outputs = (np.fromiter((line[n] for line in requests), float, len(requests)) for n in range(3))
        self.requests = len(requests)
        self.input_tokens, self.output_tokens = float(prompts.mean()), float(outputs.mean())
        self.longest_tokens = int((prompts + outputs).max())  # a prompt and its answer
        # With no common clock there is no rate, and no peak.
        self.duration_s = 0.0 if trace.separate else trace[-1].at_s
        self.req_s = max(len(requests) - 1, 1) / self.duration_s if self.duration_s else 0.0
        self.peak = _peak(at_s, prompts, outputs, self.duration_s)
        firsts = [line for line, turn in zip(requests, turns, strict=True) if turn.turn == 1] if turns else requests
        self.shared_tokens = trace.system_tokens or _shared_tokens(firsts, trace.block_tokens)

        # A window or a state is kept as at a prompt's end, so its answer is read again. Conversations allow for that.
        keeps_answers = trace.separate or not (model and (model.window_layers or model.state_layers))
        distances, lengths, users = _reuses(requests, turns if keeps_answers else [], trace.block_tokens)
        fresh = prompts - np.bincount(users, lengths, len(requests))
        self._seen_tokens = np.cumsum(fresh + outputs)
        self.conversations, self.rate_factor = None, 1.0  # of those conversations, for each of the trace's
        if trace.separate:
            fresh[0] = max(fresh[0] - self.shared_tokens, 0)
            self.conversations = self._conversations(turns, float(fresh.mean()), max_context)
        # Of a conversation, it is the turns' new tokens that vary.
        varied = (fresh if trace.separate else prompts, outputs)
        self.spread = Spread(*(min(float(one.std() / (one.mean() or 1)), 1) for one in varied))

        # A run at distance d hits clip(size - d, 0, length) tokens: the sum is linear between the runs' ends.
        ends = np.concatenate([[0], distances, distances + lengths])
        order = np.argsort(ends, kind="stable")
        slopes = np.cumsum(np.repeat([0, 1, -1], [1, len(lengths), len(lengths)])[order])
        self._sizes = ends[order]
        self._hits = np.append(0, np.cumsum(slopes[:-1] * np.diff(self._sizes))) / prompts.sum()

    def hit(self, cache_tokens: float) -> float:
        """The share of prompt tokens that an LRU prefix cache of this size serves, starting empty. It may be inf."""
        return float(np.interp(cache_tokens, self._sizes, self._hits))

    def cold_cache_note(self, cache_tokens: float) -> str | None:
        """If the trace is too short for a cache of this size to warm up."""
        full_at = np.searchsorted(self._seen_tokens, cache_tokens) / self.requests
        if full_at <= WARM_BY or not self._hits[-1]:
            return None
        when = "never fills" if full_at >= 1 else f"is full only {full_at:.0%} of the way through"
        return (
            f"The trace is too short to warm a cache of {cache_tokens:,.0f} tokens, which {when}. "
            f"A longer one would probably hit more than {self.hit(cache_tokens):.0%}."
        )

    def _within(self, trace: "Trace", max_context: float) -> "tuple[list[RecordedRequest], list[Turn]]":
        """What is left once each conversation has ended at its first request that is too long."""
        fits = trace.fitting(max_context)
        ended = {turn.conversation for turn, sent in zip(trace.turns, fits, strict=False) if not sent}
        if not any(fits):
            raise InputError(f"no conversation of the trace starts within a context of {max_context:,}.", "trace")
        if not all(fits):
            self.notes.append(
                f"The trace outgrows the context of {max_context:,} tokens: "
                + f"{len(ended):,} of its conversations are ended there, and " * bool(ended)
                + f"{fits.count(False):,} of its {len(trace):,} requests are left out."
            )
        return list(compress(trace, fits)), list(compress(trace.turns, fits))

    def _conversations(self, turns: "Sequence[Turn]", new_tokens: float, max_context: int) -> Conversations:
        """With the trace's mean prompt and new tokens, which set the cost, rather than with its mean turns.

        Real lengths have a long tail, so the mean request is of a far longer conversation than the mean one.
        """
        pauses_s = np.array([turn.pause_s for turn in turns if turn.turn > 1])
        think_s = round(float(np.minimum(pauses_s, LONGEST_PAUSE_S).mean()), 1) if len(pauses_s) else 0.0
        system, output = min(self.shared_tokens, int(self.input_tokens) - 1), round(self.output_tokens)
        # prompt = system + earlier x (new + output) + new, where the mean request has 2 (turns - 1) / 3 earlier ones.
        own = self.input_tokens - system
        count = min(1 + round(1.5 * max(own - new_tokens, 0) / (new_tokens + output)), MAX_TURNS)
        earlier = 2 * (count - 1) / 3
        new = max(round((own - earlier * output) / (earlier + 1)), 1)
        # The context cuts off the longest prompts, which more conversations must then reach.
        tried = (Conversations(min(count * n // 10, MAX_TURNS), system, new, output, think_s) for n in range(10, 31))
        talk = min((one.within(max_context) for one in tried), key=lambda one: abs(one.prompt_tokens - own - system))
        each = len(turns) / (len(turns) - len(pauses_s))
        self.rate_factor = float(f"{each / talk.mean_turns:.3g}")
        self.notes.append(
            f"The trace has no common clock, and a conversation in it averages {each:.3g} requests, with a mean prompt "
            f"of {self.input_tokens:,.0f} tokens, {new_tokens:,.0f} of them new. Conversations like that stand for it, "
            f"and a rate is multiplied by {self.rate_factor:g} to keep its requests."
        )
        if idle := int((pauses_s > LONGEST_PAUSE_S).sum()):
            self.notes.append(
                f"{idle:,} of its {len(pauses_s):,} pauses are over {LONGEST_PAUSE_S} s and count as that, as the user "
                f"had left. The mean is then {think_s:g} s, not {pauses_s.mean():,.0f}."
            )
        return talk


def _peak(at_s: Floats, prompts: Floats, outputs: Floats, span_s: float) -> Peak | None:
    """The stretch that is busiest after chance is taken off, or None if chance explains them all.

    The work of Poisson arrivals in a window has the variance sum(work^2), and the largest of k windows lies about
    sqrt(2 ln k) deviations high. One more is the margin. So the fewer the requests, the longer the window that wins.
    """
    work = prompts + OUTPUT_WEIGHT * outputs
    sums, squares = (np.append(0, np.cumsum(values)) for values in (work, work**2))
    best, peak, window_s = 1.0, None, float(SHORTEST_PEAK_S)
    while window_s <= span_s / 2:
        starts_s = np.minimum(at_s[:: len(at_s) // 100_000 + 1], span_s - window_s)
        first, last = np.searchsorted(at_s, starts_s), np.searchsorted(at_s, starts_s + window_s)
        chance = (math.sqrt(2 * math.log(span_s / window_s)) + 1) * np.sqrt(squares[last] - squares[first])
        usual = sums[-1] * window_s / span_s
        surely = (sums[last] - sums[first] - chance) / usual
        if surely[top := surely.argmax()] > best:
            best = surely[top]
            peak = Peak(float((sums[last[top]] - sums[first[top]]) / usual), float(starts_s[top]), window_s)
        window_s *= 2
    return peak


def _common_blocks(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda last: one[: last + 1] != other[: last + 1])


def _shared_tokens(requests: "Sequence[RecordedRequest]", block_tokens: int) -> int:
    """In sorted order, the middle prompt has any prefix that most have."""
    sample = sorted(requests[:: len(requests) // 2000 + 1], key=lambda line: line.blocks)
    middle = sample.pop(len(sample) // 2)
    shared = sorted(
        min(_common_blocks(line.blocks, middle.blocks) * block_tokens, line.input_tokens) for line in sample
    )
    return shared[int((1 - NEARLY_ALL) * len(shared))] if shared else 0


def _key(blocks: Sequence[int], last: int) -> tuple[int, int]:
    """Of a prefix. In a browser a hash has 32 bits, so alone it would collide in a long trace."""
    return hash(blocks[: last + 1]), blocks[last]


def _reuses(
    requests: "Sequence[RecordedRequest]", turns: "Sequence[Turn]", block_tokens: int
) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """Each run of tokens that a request reuses: its stack distance (Mattson et al., 1970), its length, and the request.

    An LRU cache holds a token if fewer distinct tokens than its size were used since. A request's tokens, its answer
    included, lie together in the stack, the first on top, as vLLM frees them from the last. Later requests take over
    its start and leave it the rest. So a run's distance is what the requests after its holder still hold.

    Ids cover prompts only. A turn is taken to resend the last answer if it has that turn's prompt, and room for both.
    """
    sizes = [line.input_tokens + (line.output_tokens or 0) for line in requests if block_tokens]
    added = [0, *accumulate(sizes)]
    taken = [0] * len(added)  # a Fenwick tree of the tokens taken over from each request, summed from the end
    holders: dict[
        tuple[int, int], int
    ] = {}  # a prefix's key -> the request whose part begins with that prefix's last block
    runs: list[tuple[float, int, int]] = []
    for number, (_, prompt, _, blocks, *_) in enumerate(requests if block_tokens else ()):
        depth, hit_tokens, found = 0, 0, []
        while depth < len(blocks) and (holder := holders.pop(_key(blocks, depth), None)) is not None:
            held = requests[holder]
            end = _common_blocks(blocks, held.blocks)
            if end < len(held.blocks):
                holders[_key(held.blocks, end)] = holder
            distance, node = added[number] - added[holder + 1], holder + 2
            while node <= number:
                distance, node = distance - taken[node], node + (node & -node)
            same = turns and turns[holder].conversation == turns[number].conversation
            resent = same and end >= held.input_tokens // block_tokens and prompt >= sizes[holder]
            reached = sizes[holder] if resent else min(end * block_tokens, prompt, held.input_tokens)
            length = max(reached - hit_tokens, 0)
            runs.append((distance, length, number))
            found.append((holder + 1, length))
            depth, hit_tokens = end, max(reached, end * block_tokens, hit_tokens)
        for node, length in found:
            while node:
                taken[node] += length
                node &= node - 1
        if blocks:
            holders[_key(blocks, 0)] = number
    distances, lengths, users = np.array(runs, float).reshape(-1, 3).T
    return distances, lengths, users.astype(np.intp)
