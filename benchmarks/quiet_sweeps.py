"""Sound sweeps on a simulated server, for false_alarms.py to count the warnings of. No measurement of any GPU.

usage: python benchmarks/quiet_sweeps.py FOLDER [SEED]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.simulated_server import Engine, simulate

# No level overloads the server or fills its cache, which would deserve a warning.
LOADS = {
    "closed": {"concurrency": [1, 4, 8, 16, 32, 64, 128, 256]},
    "spread": {"concurrency": [1, 4, 16, 64, 128], "lengths": "lognormal", "output_tokens": 300},
    "open": {"rate": [0.5, 1, 2, 4, 8], "output_tokens": 300},
    "chat": {"concurrency": [2, 4, 8, 16, 32], "turns": 4, "turn_tokens": 500, "output_tokens": 100, "think_s": 5},
    "chat-open": {"rate": [0.2, 0.5, 1], "turns": 4, "turn_tokens": 500, "output_tokens": 100, "think_s": 5},
}
folder, seed = [*sys.argv[1:], "0"][:2]
for name, load in LOADS.items():
    simulate(Engine(), Path(folder, f"{name}-{seed}"), seed=seed, **load)
