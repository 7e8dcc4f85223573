"""Times `import --prometheus` on a week of 50 replicas in a real Prometheus, and the commands that read the result.

python benchmarks/production.py FOLDER

The history is made up, with vLLM's series scraped every 30 s. It is built in FOLDER once, which takes minutes.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from sweepfit.results.production.demand import iso
from tests.support.production import MONDAY_S, daily
from tests.support.prometheus import Server, backfill, prometheus

REPLICAS, DAYS, DAY_S = 50, 7, 86_400


def build(url):
    """Each replica restarts once a day, at a time of its own."""
    for day in range(DAYS):
        series = []
        for number in range(REPLICAS):
            labels = {"job": "vllm", "instance": f"10.0.0.{number}:8000", "pod": f"chat-{number}"}
            restart_s = day * DAY_S + 1700 * number + 300
            for start_s in (restart_s - DAY_S, restart_s):
                server = Server(labels, start_s, start_s + DAY_S - 120, lambda at_s: 12 * daily(at_s / 3600), 30)
                series += server.series(day * DAY_S - 600, (day + 1) * DAY_S - 600 * (day < DAYS - 1))
        backfill(url, series)


def timed(*words, cwd):
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "sweepfit", *words], cwd=cwd, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    figures = f"{time.perf_counter() - began:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of its own CPU"
    print(
        f"{words[0]}: {figures}, {usage.ru_maxrss / 1000:.0f} MB, exit status {os.waitstatus_to_exitcode(status)}",
        flush=True,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if not (folder / "built").exists():
        with prometheus(folder) as url:
            build(url)
        (folder / "built").touch()
        sys.exit("The history is built. Run this again to time it.")  # a child's peak memory would start from ours
    with prometheus(folder) as url, tempfile.TemporaryDirectory() as scratch:
        span = ["--since", iso(MONDAY_S), "--until", iso(MONDAY_S + DAYS * DAY_S)]
        labels = ["--model", "meta-llama/Llama-3.1-8B", "--gpu", "H100"]
        for _ in ("new", "again"):
            timed("import", "--prometheus", url, *span, *labels, "--out", "prod", cwd=scratch)
        timed("check", "prod", cwd=scratch)
        timed("fit", "prod", "--out", "calibration.json", cwd=scratch)
        timed("check", "prod", "--calibration", "calibration.json", cwd=scratch)
        timed("report", "prod", cwd=scratch)
        print(f"The report is {Path(scratch, 'prod/report.html').stat().st_size / 1e6:.2f} MB.")
