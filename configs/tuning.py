"""The settings that `sweepfit tune` chooses among."""

import itertools
import shlex
from typing import NamedTuple

from sweepfit.configs.server import ServerSpec

SEQS = (None, *(2**power for power in range(5, 12)))
BATCHED_TOKENS = (None, *(2**power for power in range(7, 16)))
# By percentile. The stop rule watches throughput, and would close a window with a handful of requests in its tail.
TAIL_WINDOW_S: dict[int | None, float] = {95: 60, 99: 120}


class Setting(NamedTuple):
    """None is as in the defaults."""

    tp: int
    fp8_cache: bool = False
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class Tuning(NamedTuple):
    percentile: int | None  # of the targets, which are the workload's
    starts: int  # of the search. Those that confirm its result come after.
    allow_fp8_cache: bool

    def settings(self, defaults: ServerSpec) -> dict[Setting, ServerSpec]:
        """The defaults first. Every layout has the same GPUs, so that their throughputs compare."""
        tp, _, dp = defaults.parallel_sizes.values()
        sizes = dict.fromkeys([tp, *(size for size in range(1, tp * dp + 1) if tp * dp % size == 0)])
        caches = (False, True) if self.allow_fp8_cache else (False,)
        found = {}
        for setting in itertools.starmap(Setting, itertools.product(sizes, caches, SEQS, BATCHED_TOKENS)):
            size, fp8, seqs, tokens = setting
            flags = {"--max-num-seqs": seqs, "--max-num-batched-tokens": tokens}
            flags["--data-parallel-size"] = tp * dp // size if size != tp else None
            words = [f"{flag} {value}" for flag, value in flags.items() if value]
            kept = _without(defaults.flags, {flag for flag, value in flags.items() if value})
            changes = {"flags": " ".join([kept, *words]).strip(), "tp": size if size > 1 else None}
            found[setting] = defaults.model_copy(update=changes | ({"kv_dtype": "fp8"} if fp8 else {}))
        return found | {Setting(tp): defaults}


def _without(flags: str, names: set[str]) -> str:
    words, kept = iter(shlex.split(flags)), []
    for word in words:
        if word.partition("=")[0].replace("_", "-") not in names:
            kept.append(word)
        elif "=" not in word:
            next(words, None)
    return shlex.join(kept)
