"""Chat and agent traffic: users who resend their history with each turn, and think in between."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice, number

MAX_TURNS = 10_000
MAX_TOKENS = 10_000_000
MAX_THINK_S = 86_400


class Conversations(NamedTuple):
    """The defaults are what a user who names no workload leaves out."""

    turns: int = 6  # on average: a conversation has from 1 to 2 x turns - 1, evenly
    system_tokens: int = 0  # a prefix that all conversations share
    turn_tokens: float = 1000  # of new prompt
    output_tokens: float = 200
    think_s: float = 0  # the mean of an exponential pause before each turn
    max_context: int = 0  # a conversation ends before it would outgrow this. 0 is no limit.

    @property
    def growth_tokens(self) -> float:
        """What a turn adds to the history."""
        return self.turn_tokens + self.output_tokens

    @property
    def max_turns(self) -> int:
        fitting = (self.max_context - self.system_tokens) // self.growth_tokens if self.max_context else math.inf
        return int(min(2 * self.turns - 1, fitting))

    @property
    def longest_tokens(self) -> int:
        """A prompt and its answer."""
        return math.ceil(self.system_tokens + max(self.max_turns, 1) * self.growth_tokens)

    @property
    def ended_share(self) -> float:
        """Of the conversations, those that `max_context` ends early."""
        return 1 - self.max_turns / (2 * self.turns - 1)

    def reach(self) -> list[float]:
        """The chance that a conversation has a first turn, a second, and so on."""
        return [1 - earlier / (2 * self.turns - 1) for earlier in range(self.max_turns)]

    @property
    def mean_turns(self) -> float:
        """Fewer than `turns` where `max_context` ends some early."""
        return sum(self.reach())

    @property
    def prompt_tokens(self) -> float:
        """Of the average request."""
        reach = self.reach()
        earlier = sum(turn * chance for turn, chance in enumerate(reach)) / sum(reach)
        return self.system_tokens + earlier * self.growth_tokens + self.turn_tokens

    def within(self, max_context: int | None) -> "Conversations":
        """Raises InputError if not even a first turn fits."""
        limited = self._replace(max_context=min(filter(None, (self.max_context, max_context)), default=0))
        if limited.max_turns < 1:
            raise InputError(
                f"a first turn takes {limited.longest_tokens:,} tokens, and the context holds {limited.max_context:,}. "
                "Lower system_tokens, turn_tokens or output_tokens.",
                "turn_tokens",
            )
        return limited


# docs/conversations.md gives each figure's source.
PRESETS = {
    "chat": Conversations(turns=6, system_tokens=512, turn_tokens=161, output_tokens=338, think_s=20),
    "agent": Conversations(turns=48, system_tokens=15_000, turn_tokens=2700, output_tokens=218, think_s=10),
    "rag": Conversations(turns=2, system_tokens=512, turn_tokens=7800, output_tokens=352, think_s=20),
}
SETTINGS = ("turns", "system_tokens", "turn_tokens", "think_s")  # any of these makes a load one of conversations
_RANGES = {
    "turns": (1, MAX_TURNS),
    "system_tokens": (0, MAX_TOKENS),
    "turn_tokens": (1, MAX_TOKENS),
    "output_tokens": (1, MAX_TOKENS),
    "think_s": (0, MAX_THINK_S),
}


def conversations_of(settings: Mapping[str, Any]) -> Conversations | None:
    """From flags, a campaign's keys or a row's columns. None for a load of single requests."""
    preset = settings.get("workload")
    if preset and str(preset).lstrip().startswith("{"):  # a point of `bench` holds its settings there
        preset = None
    if not preset and all(settings.get(name) is None for name in SETTINGS):
        return None
    given: dict[str, Any] = {name: settings[name] for name in _RANGES if settings.get(name) is not None}
    for name, value in given.items():
        number(name, value, *_RANGES[name])
    return (PRESETS[choice("workload", preset, PRESETS)] if preset else Conversations())._replace(**given)
