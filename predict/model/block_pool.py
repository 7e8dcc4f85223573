"""The KV cache of a simulated engine: vLLM's pool of blocks, with its prefix cache.

vLLM frees a request's blocks from the last to the first, and reuses the block that has been free the longest. So what
is cached of a run of tokens is always its start, and one length for each run stands for all of its blocks.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

BLOCK_TOKENS = 16


class Piece(NamedTuple):
    """A run of a prompt's tokens. Equal keys mean equal tokens, with equal tokens before them."""

    key: Hashable
    tokens: float


class BlockPool:
    """Sizes are in tokens. A request also takes `state_tokens`, and leaves half of its last block empty."""

    def __init__(self, tokens: float, state_tokens: float = 0) -> None:
        self.free = tokens  # held by no running request, though it may be cached
        self._overhead = state_tokens + BLOCK_TOKENS / 2
        self._holders = Counter[Hashable]()
        self._idle = OrderedDict[Hashable, float]()  # what is cached and free, the least recently used first
        self._idle_tokens = 0.0

    def needed(self, pieces: Sequence[Piece]) -> float:
        return self._overhead + sum([tokens for key, tokens in pieces if key not in self._holders])

    def allocate(self, pieces: Sequence[Piece]) -> float:
        """Returns how many of the first tokens were cached."""
        self._evict()
        self.free -= self.needed(pieces)
        cached, unbroken = 0.0, True
        for key, tokens in pieces:
            self._idle_tokens -= (idle := self._idle.pop(key, 0))
            found = tokens if key in self._holders else min(idle, tokens)
            cached, unbroken = cached + found * unbroken, unbroken and found == tokens
            self._holders[key] += 1
        return cached

    def release(self, pieces: Sequence[Piece], computed: float) -> None:
        """The first `computed` tokens stay cached, until their room is needed."""
        self._evict()
        self.free += self._overhead
        start = sum([tokens for _, tokens in pieces])
        for key, tokens in reversed(pieces):
            start -= tokens
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
            else:
                self.free += tokens
                self._idle[key] = kept = min(max(computed - start, 0), tokens)
                self._idle_tokens += kept

    def _evict(self) -> None:
        """Catches up with what the running requests have taken since the last call."""
        while self._idle and (excess := self._idle_tokens - self.free) > 0:
            oldest = next(iter(self._idle))
            if self._idle[oldest] > excess:
                self._idle[oldest] -= excess
                self._idle_tokens = self.free
            else:
                self._idle_tokens -= self._idle.pop(oldest)
