"""Makes report.png and ui.png again: python docs/images/make.py"""

import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(ROOT))

from sweepfit.api import report  # noqa: E402
from tests.support.browser import chromium, served, watched_page  # noqa: E402


def photograph(browser, address, last, name):
    """From the top of the page to the end of the element `last`."""
    with watched_page(browser, address, viewport={"width": 1280, "height": 2000}) as page:
        page.goto(address)
        page.wait_for_selector(f"{last} .canvas > svg")
        box = page.locator(last).first.bounding_box()
        page.screenshot(path=HERE / name, clip={"x": 0, "y": 0, "width": 1280, "height": box["y"] + box["height"] + 10})


with chromium() as browser, tempfile.TemporaryDirectory() as folder, served() as url:
    title = "Llama 3.1 8B and gpt-oss-20b on one H200 (vLLM 0.26, random weights)"
    written = report(ROOT / "results/data/h200.csv", out=folder, title=title)["report"]
    photograph(browser, Path(written).as_uri(), ".grid", "report.png")
    photograph(browser, url, ".grid", "ui.png")
