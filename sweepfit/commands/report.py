"""`sweepfit report`: one HTML file that says what the results come to."""

from pathlib import Path
from typing import Annotated, NamedTuple

from sweepfit.commands.shared import CalibrationFile, DeploymentLabels
from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, command_line
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.sizing.demand import usd_per_million
from sweepfit.results.point import Point
from sweepfit.results.sweeps import load_of, load_unit
from sweepfit.web.page import report_page, write_report
from sweepfit.web.shown import Shown
from sweepfit.web.verdict import Terms, verdict

_OF_A_FLEET = ("title", "demand", "capacity", "headroom", "drifted", "queued", "impossible")


class ReportOptions(DeploymentLabels, Terms):
    paths: Annotated[object, Argument("results folders, CSVs, or other tools' files.", many=True, starred=True)]
    out: Annotated[Path | None, Option("The file to write. [report.html, in the folder]")] = None
    title: Annotated[str | None, Option("The report's heading.", metavar="TEXT")] = None
    calibration: CalibrationFile = None


class SweepInBrief(NamedTuple):
    sweep_id: str | None
    title: str
    load_unit: str
    highest_trusted: float | None
    knee: float | None
    best_load: float | None
    output_tok_s: float | None  # at the best load, as is the cost
    usd_per_million_output_tokens: float | None
    target: str
    price: str | None
    invalid: int
    warned: int


class Report(NamedTuple):
    report: str  # its path
    sweeps: list[SweepInBrief]
    fleets: list[Shown]  # in production


def report(options: ReportOptions) -> Report:
    """Writes the report, and returns its path with the verdict on each sweep."""
    from sweepfit.results.audit import audit
    from sweepfit.results.load import load_points, sources_of
    from sweepfit.web.findings import find

    sources = sources_of(options.paths)
    paths = [source for source in sources if isinstance(source, Path)]
    target = options.out or (paths[0] if len(sources) == len(paths) == 1 and paths[0].is_dir() else Path())
    if target.is_dir():
        target /= "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"out takes a folder or a name that ends in .html, not {target}.", "out")
    points = audit(load_points(sources, **options.model_dump(include=set(DeploymentLabels.model_fields))))
    findings = find(points, paths, load_calibration(options.calibration) if options.calibration else None)
    kind = "Benchmark" if findings.sweeps else "Production"
    title = options.title or f"{kind} report: {', '.join(path.resolve().name for path in paths[:4]) or 'a table'}"
    flags = {name: value for name, value in options if name not in ("paths", "out")}
    command = command_line("report", flags, *paths)
    write_report(target, report_page(title, "results", findings.judged(options), command=command))
    fleets = [{key: fleet.get(key) for key in _OF_A_FLEET} for fleet in findings.fleets]
    return Report(str(target), [_in_brief(sweep.name, sweep.points, options) for sweep in findings.sweeps], fleets)


def _in_brief(name: str, sweep: list[Point], terms: Terms) -> SweepInBrief:
    found = verdict(sweep, terms)
    trusted, knee, best = ((point and load_of(point)) or None for point in (found.trusted, found.knee, found.best))
    tok_s = found.best.output_tok_s if found.best else None
    cost = usd_per_million(tok_s, found.usd_per_hour) if tok_s and found.usd_per_hour else None
    rest = found.target, found.price, found.invalid, found.warned
    return SweepInBrief(sweep[0].sweep_id, name, load_unit(sweep[0]), trusted, knee, best, tok_s, cost, *rest)
