"""Short levels against the usual protocol, on a server that you started. Run it on an otherwise idle machine.

usage: python benchmarks/short_levels.py URL [USERS,USERS [INPUT_TOKENS OUTPUT_TOKENS]]

Each long level (30 s of warm-up after a start together, then 180 s) runs between two short ones.
"""

import sys
import tempfile
import time

from sweepfit import api

METRICS = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")
url, levels, input_tokens, output_tokens = sys.argv[1:] + ["", "1,16,128", "1000", "1000"][len(sys.argv) - 1 :]


def measure(users, **settings):
    began_s = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        lengths = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        (point,) = api.bench(url=url, out=out, concurrency=users, **lengths, **settings)
    return point | {"spent_s": time.monotonic() - began_s}


print(
    "| users | long: tok/s | short: seconds | tok/s, % | TPOT, % | TTFT, % | tok/s interval, ±% |\n" + "|---" * 7 + "|"
)
for users in levels.split(","):
    before = measure(users, seed=1)
    long = measure(users, start="together", warmup_s=30, duration_s=180)
    shorts = [before, measure(users, seed=2)]
    cells = [users, f"{long['output_tok_s']:,.0f}", ", ".join(f"{short['spent_s']:.0f}" for short in shorts)]
    cells += [", ".join(f"{100 * (short[name] / long[name] - 1):+.1f}" for short in shorts) for name in METRICS]
    cells += [", ".join(f"{100 * (short['output_tok_s_hi'] / short['output_tok_s'] - 1):.1f}" for short in shorts)]
    print(f"| {' | '.join(cells)} |", flush=True)
