"""`sweepfit report`: one HTML file that says what the results come to."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.files import write_text
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points
from sweepfit.results.sweeps import is_open, load_of
from sweepfit.web.findings import find
from sweepfit.web.forms import command_line
from sweepfit.web.page import report_page
from sweepfit.web.verdict import Terms


def report(
    *paths: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    title: str | None = None,
    calibration: str | Path | None = None,
    ttft_target_ms: float | None = None,
    tpot_target_ms: float | None = None,
    usd_per_gpu_hour: float | None = None,
    model: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
) -> dict[str, Any]:
    """Writes the report, and returns its path with the verdict on each sweep.

    `out` defaults to report.html, in the results folder where there is just one. `model`, `gpu` and `tp` fill in
    what a file does not say.
    """
    sources = [Path(one) for path in paths for one in ([path] if isinstance(path, str | Path) else path)]
    if not sources:
        raise InputError("give at least one results folder or file.", "paths")
    target = Path(out or (sources[0] if len(sources) == 1 and sources[0].is_dir() else "."))
    if target.is_dir():
        target /= "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"out takes a folder or a name that ends in .html, not {target}.", "out")
    terms = Terms(ttft_target_ms, tpot_target_ms, usd_per_gpu_hour)
    labels: dict[str, Any] = {"model": model, "gpu": gpu, "tp": tp}
    points = audit(load_points(sources, **labels))
    answer = find(points, sources, load_calibration(calibration) if calibration else None).judged(terms)
    command = command_line("report", {"title": title, "calibration": calibration} | asdict(terms) | labels, *sources)
    heading = title or f"Benchmark report: {', '.join(source.resolve().name for source in sources[:4])}"
    write_text(target, report_page(heading, "results", answer, command=command))
    return {"report": str(target), "sweeps": [_in_brief(sweep) for sweep in answer["sweeps"]]}


def _in_brief(sweep: dict[str, Any]) -> dict[str, Any]:
    first, best = sweep["points"][0], sweep["best"] or {}
    loads = {"highest_trusted": sweep["trusted"], "knee": sweep["knee"], "best_load": best}
    return {
        "sweep_id": first["sweep_id"],
        "title": sweep["name"],
        "load_unit": "req/s" if is_open(first) else "users",
        **{name: load_of(point or {}) or None for name, point in loads.items()},
        **{name: best.get(name) for name in ("output_tok_s", "usd_per_million_output_tokens")},
        **{name: sweep[name] for name in ("target", "price", "invalid", "warned")},
    }
