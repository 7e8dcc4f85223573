"""How near the closed form's conversations are to a real prefix cache, and how long a fleet of them takes to size.

    python -m benchmarks.conversations ../shared [ours] [vllm] [windowed] [timing]

Each of the first three takes minutes. Only seed 0 was looked at while the closed form was written.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.scheduler import table
from sweepfit.predict.model.serving import serve
from tests.support.real_scheduler import COEF
from tests.support.scenes import Scene, real

SHARES = (0.7, 0.9, 1.1, 1.4, 2.0)  # of the users at the predicted cliff
FLEET = "size --workload agent --concurrency 500 --model llama-3.3-70b --ttft-target-ms 2000 --percentile 95"


def runs_of(scenes, requests):
    cliffs = {scene: Scene(*scene).cliff_users() for scene in scenes}
    levels = {scene: [round(cliff * share) for share in SHARES] for scene, cliff in cliffs.items() if 4 < cliff < 600}
    return [(scene, n, max(requests, 12 * n * scene[3])) for scene, users in levels.items() for n in users]


def cliff_of(scene, users, hits):
    """Where the hit rate has lost a tenth of what the histories give."""
    case = scene.case(1)
    lost = (1 - case.prefill_tokens / case.input_tokens - np.array(hits)) * case.input_tokens / case.history_tokens
    return np.interp(0.1, np.maximum.accumulate(lost), users)


def row(title, runs, truths):
    found = [Scene(*scene).predicted(users) for scene, users, _ in runs]
    hits = np.array([[one["hit"] for one in side] for side in (found, truths)]).reshape(2, -1, len(SHARES))
    users = np.array([users for _, users, _ in runs]).reshape(-1, len(SHARES))
    scenes = [Scene(*scene) for scene, _, _ in runs[:: len(SHARES)]]
    cliffs = [
        scene.cliff_users() / cliff_of(scene, n, hit) - 1 for scene, n, hit in zip(scenes, users, hits[1], strict=True)
    ]
    points = 100 * abs(hits[0] - hits[1])
    cells = [f"{np.median(points):.1f} ({points.max():.1f}); {(points > 5).sum()} of {points.size} over 5"]
    cells.append(
        f"{np.median(np.abs(cliffs)):.0%} ({max(cliffs, key=abs):+.0%}); {(np.abs(cliffs) > 0.1).sum()} over 10%"
    )
    for name in ("tokens/s", "TPOT", "TTFT", "TTFT P95"):
        errors = [abs(ours[name] / truth[name] - 1) for ours, truth in zip(found, truths, strict=True)]
        cells.append(f"{np.median(errors):.0%} ({np.percentile(errors, 90):.0%})")
    return [title, str(len(scenes)), *cells]


HEADER = [
    "against",
    "workloads",
    "hit rate, points (worst)",
    "cliff (worst)",
    "tokens/s (P90)",
    "TPOT",
    "TTFT",
    "TTFT P95",
]


def ours(_shared):
    kinds = {
        "our scheduler": [(seed, 400, False, 1) for seed in range(1000, 1040)],
        "our scheduler, random routing over 2 to 8": [
            (seed, 100, False, 2 ** (1 + seed % 3)) for seed in range(2000, 2012)
        ],
    }
    runs = {title: runs_of(scenes, 12_000) for title, scenes in kinds.items()}
    table(HEADER, [row(title, own, [Scene(*s).simulated(*rest) for s, *rest in own]) for title, own in runs.items()])


def quick(scenes):
    """Those that take the fewest steps and tokens for each request, as vLLM's scheduler is slow."""

    def cost(scene):
        scene = Scene(*scene)
        running = serve(scene.case(round(min(max(scene.cliff_users(), 1), 600))), COEF).batch.running
        return scene.talk.output_tokens / running + scene.talk.prompt_tokens / 1000

    return sorted((scene for scene in scenes if 8 < Scene(*scene).cliff_users() < 100), key=cost)


def vllm(shared):
    runs = runs_of([(0, 60, False, 1), *quick((seed, 60, False, 1) for seed in range(3000, 3200))[:7]], 2000)
    table(HEADER, [row("vLLM's scheduler", runs, real(shared / "peers", runs))])


def windowed(shared):
    runs = runs_of(quick((seed, 30, True, 1) for seed in range(4200, 4400))[:3], 1000)
    table(HEADER, [row("vLLM's scheduler, windowed models", runs, real(shared / "peers", runs))])


def timing(_shared):
    def seconds(*words):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sweepfit", *FLEET.split(), *words], check=True, capture_output=True)
        return time.perf_counter() - started

    for title, words in (("one GPU's fleet", ["--gpu", "h200"]), ("a search", [])):
        print(f"{title}: {min(seconds(*words) for _ in range(3)):.1f} s")


if __name__ == "__main__":
    parts = {"ours": ours, "vllm": vllm, "windowed": windowed, "timing": timing}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]).resolve())
