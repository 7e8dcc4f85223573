"""Times the predictor: `python -m benchmarks.accuracy_timing`, on a quiet machine."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

from benchmarks.reference import OWN_POINTS
from sweepfit.configs.labels import Labels
from sweepfit.predict.answer import answers, means
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import Load


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "sweepfit", *map(str, arguments)], capture_output=True)
    assert done.returncode in (0, 3), done.stderr


if __name__ == "__main__":
    shipped, llama = load_calibration(), deployment_of(Labels(model="Llama-3.1-8B", gpu="H100"))
    with tempfile.TemporaryDirectory() as folder:
        work = {
            "means, 32 users": (lambda: means(llama, Load(1000, 1000, 32), shipped), 1001),
            "means, 3 requests a second": (lambda: means(llama, Load(1000, 1000, rate=3), shipped), 1001),
            "30 loads with intervals": (
                lambda: answers(llama, [Load(1000, 1000, n) for n in range(1, 31)], shipped),
                21,
            ),
            "one load with percentiles": (lambda: answers(llama, [Load(1000, 1000, 32)], shipped, tails=True), 21),
            "sweepfit predict": (
                lambda: command("predict", "--model=Llama-3.1-8B", "--gpu=H100", "--concurrency=32"),
                7,
            ),
            "sweepfit fit, 35 points": (lambda: command("fit", OWN_POINTS, "--out", Path(folder) / "fit.json"), 3),
        }
        for name, (run, repeats) in work.items():
            print(f"{name}: median {1000 * median(timeit.repeat(run, number=1, repeat=repeats)):.3g} ms")
