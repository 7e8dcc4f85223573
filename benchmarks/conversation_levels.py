"""Default levels of conversations against a long run from a cold start, on the simulated server, across its cliff.

usage: PYTHONPATH=. python benchmarks/conversation_levels.py
"""

import tempfile
from pathlib import Path

from tests.support.simulated_server import Engine, simulate

TALK = {"turns": 6, "system_tokens": 2000, "turn_tokens": 1000, "output_tokens": 200, "think_s": 5}


def measure(**settings):
    with tempfile.TemporaryDirectory() as folder:
        return simulate(Engine(kv_cache_tokens=200_000), Path(folder), **TALK, **settings)


def span(values):
    return f"{min(values):,.0f} to {max(values):,.0f}"


print("| users | long: cached, % | short | long: TTFT, ms | short | short, seconds |\n" + "|--:" * 6 + "|")
for users in (24, 40, 56, 96):
    (long,) = measure(concurrency=[users], start="together", warmup_s=300, duration_s=1800)
    shorts = measure(concurrency=[users], repeats=5)
    hits, ttfts = [100 * one.cache_hit_measured for one in shorts], [one.ttft_mean_ms for one in shorts]
    cells = f"{100 * long.cache_hit_measured:.0f}", span(hits), f"{long.ttft_mean_ms:,.0f}", span(ttfts)
    print("|", users, "|", " | ".join(cells), f"| {max(one.extra['spent_s'] for one in shorts):.0f} |", flush=True)
