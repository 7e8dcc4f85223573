"""The time from a keystroke in the calculator to its answer on the screen, in real Chromium.

python benchmarks/ui_latency.py
"""

import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.browser import chromium, served, watched_page  # noqa: E402

KEYSTROKES = 30
# The view, what is set first, the field that is typed in, and its first value. No value comes twice.
CASES = [
    ("size", {}, "input_tokens", 2000),
    ("size", {"percentile": "95"}, "input_tokens", 2100),
    ("size", {"gpu": ""}, "input_tokens", 2200),
    ("predict", {}, "input_tokens", 1000),
    ("memory", {}, "context", 8000),
    ("results", {}, "ttft_target_ms", 500),
]
# Ends after the frame that follows the answer, in which the charts are drawn.
TYPE = """async ([name, value]) => {
  const [field, answer] = [document.querySelector(`[name=${name}]`), document.querySelector(".answer")];
  const start = performance.now();
  field.value = value;
  field.dispatchEvent(new Event("input"));
  await new Promise((done) => new MutationObserver(() => answer.ariaBusy === "false" && done())
    .observe(answer, { attributeFilter: ["aria-busy"] }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""

with chromium() as browser, served(ROOT / "results/data/h200.csv") as url:
    print("| View | Set first | Median, ms | P90, ms |\n|---|---|---:|---:|")
    for view, settings, name, first in CASES:
        with watched_page(browser, url) as page:
            page.goto(url)
            page.click(f"nav [name={view}]")
            page.wait_for_selector(".answer[aria-busy=false]")
            for setting in settings.items():
                page.evaluate(TYPE, list(setting))
            times = [page.evaluate(TYPE, [name, str(first + step)]) for step in range(1, KEYSTROKES + 1)]
        median, p90 = statistics.median(times), statistics.quantiles(times, n=10)[-1]
        print(f"| {view} | {settings or ''} | {median:.0f} | {p90:.0f} |")
