"""The time from a keystroke in the calculator to its answer on the screen, and a first visit to the static site.

python benchmarks/ui_latency.py
"""

import statistics
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from sweepfit.api import ui  # noqa: E402
from tests.support.browser import chromium, served, static_host, watched_page  # noqa: E402

KEYSTROKES, VISITS = 30, 5
# The view, what is set first, the field that is typed in, and its first value. No value comes twice.
CASES = [
    ("size", {}, "input_tokens", 2000),
    ("size", {"percentile": "95"}, "input_tokens", 2100),
    ("size", {"gpu": ""}, "input_tokens", 2200),
    ("size", {"workload": "chat"}, "demand", 20),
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


def keystrokes(browser, url, view, settings, name, first):
    with watched_page(browser, url) as page:
        page.goto(url)
        page.click(f"nav [name={view}]")
        page.wait_for_selector(".answer[aria-busy=false]")
        for setting in [*settings.items(), (name, str(first))]:
            page.evaluate(TYPE, list(setting))
        times = [page.evaluate(TYPE, [name, str(first + step)]) for step in range(1, KEYSTROKES + 1)]
    return f"{statistics.median(times):.0f} ({statistics.quantiles(times, n=10)[-1]:.0f})"


def first_visit(browser, url, sent):
    """In a new profile: seconds to the example, seconds to an answer that is typed at once, and the MB sent."""
    sent.clear()
    with browser.new_context() as context:
        (page := context.new_page()).goto(url, wait_until="commit")
        page.wait_for_selector(".answer[aria-busy=false] .tile")
        example_ms = page.evaluate("performance.now()")
        page.evaluate(TYPE, ["input_tokens", "2000"])
        return (
            example_ms / 1000,
            page.evaluate("performance.now()") / 1000,
            sum(Path(f).stat().st_size for f in sent) / 1e6,
        )


with tempfile.TemporaryDirectory() as folder, chromium() as browser, static_host(folder) as (site, sent):
    ui(static=folder)
    visits = [first_visit(browser, site, sent) for _ in range(VISITS)]
    print(
        "Example {:.1f} s, first computed answer {:.1f} s, {:.1f} MB".format(
            *map(statistics.median, zip(*visits, strict=True))
        )
    )
    print("| View | Set first | Served: median (P90), ms | Static |\n|---|---|---:|---:|")
    with served(ROOT / "results/data/h200.csv") as url:
        for case in CASES:
            static = keystrokes(browser, site, *case) if case[0] != "results" else ""
            print(f"| {case[0]} | {case[1] or ''} | {keystrokes(browser, url, *case)} | {static} |", flush=True)
