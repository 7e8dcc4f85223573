"""Short levels against long ones on a simulated batching server. A simulation, not a measurement of any GPU.

usage: python benchmarks/short_levels_simulated.py
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from sweepfit.configs.workload import DEFAULT_LEVELS

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.simulated_server import Engine, simulate

SERVERS = {
    "8B": {},
    "32B": {"weights_ms": 24.0, "token_ms": 0.11, "kv_token_ms": 9.7e-5, "kv_cache_tokens": 45_000},
}
METRICS = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")
SEEDS = range(1, 6)


def measure(server, users, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return simulate(Engine(**server), Path(folder), concurrency=[users], **settings)[0].as_row()


print("server  users  seconds  worst error of 5 seeds, %: tok/s TPOT TTFT   intervals that held: tok/s TPOT")
for name, server in SERVERS.items():
    for users in DEFAULT_LEVELS:
        truth = measure(server, users, warmup_s=600 if server else 120, duration_s=900 if server else 400)
        runs = [measure(server, users, seed=seed) for seed in SEEDS]
        worst = [max((100 * (run[m] / truth[m] - 1) for run in runs), key=abs) for m in METRICS]
        held = [sum(run[f"{m}_lo"] <= truth[m] <= run[f"{m}_hi"] for run in runs) for m in METRICS[:2]]
        figures = " ".join(f"{error:+6.1f}" for error in worst)
        note = f"{runs[0]['latency_basis']}{', KV cache full' if truth['preemptions'] else ''}"
        print(
            f"{name:>6} {users:6} {fmean(run['spent_s'] for run in runs):8.0f}  {figures}   {held}  {note}", flush=True
        )
