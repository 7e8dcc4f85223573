"""How well half an hour of light traffic predicts full load, on vLLM's scheduler with step times that are not told.

    python -m benchmarks.production_accuracy ../shared [CACHE_FOLDER]

It takes about ten minutes, or seconds with the scheduler's runs in the folder. Errors are ours over theirs, less one.
"""

import json
import sys
import tempfile
from pathlib import Path

from sweepfit import api
from tests.support.unseen_server import CASES, at_full_load, imported, observed_on_vllm

TARGET = 0.07


def main(shared, cache=None):
    print("| step time, traffic | users | tokens/s (80%) | TPOT (80%) | target |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            run, calibration = Path(cache or folder, f"{name}.json"), Path(folder, "calibration.json")
            if not run.exists():
                run.write_text(json.dumps(observed_on_vllm(Path(shared, "peers"), name)))
            truth, scrapes = json.loads(run.read_text())
            api.fit(imported(case, scrapes, Path(folder)), out=calibration)
            answer = at_full_load(case, calibration)
        errors = [[answer[f"pred_{key}{end}"] / truth[key] - 1 for end in ("", "_lo", "_hi")] for key in truth]
        met = all(abs(error) <= TARGET and low < 0 < high for error, low, high in errors)
        cells = [f"{error:+.1%} ({low:+.0%} to {high:+.0%})" for error, low, high in errors]
        print("|", " | ".join([name, str(case.users), *cells, "met" if met else "missed"]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
