"""`sweepfit report`: one HTML file that says what the results come to."""

from pathlib import Path
from typing import Annotated, NamedTuple

from sweepfit.commands.shared import CalibrationFile, DeploymentLabels
from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, command_line
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.sizing.demand import usd_per_million
from sweepfit.results.sweeps import load_of, load_unit, names
from sweepfit.web.page import report_page, write_report
from sweepfit.web.ranking import Contest, Entry, cautions, sentence
from sweepfit.web.shown import Shown
from sweepfit.web.verdict import Terms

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
    name: str  # as the ranking calls it
    workload: str  # the ranks are among the sweeps that share this
    speed_rank: int | None
    cost_rank: int | None


class Report(NamedTuple):
    report: str  # its path
    sweeps: list[SweepInBrief]
    fleets: list[Shown]  # in production
    verdict: str
    cautions: list[str]


def report(options: ReportOptions) -> Report:
    """Writes the report, and returns its path with the verdict on each sweep."""
    from sweepfit.results.audit import audit
    from sweepfit.results.load import load_points, sources_of
    from sweepfit.web.findings import find
    from sweepfit.web.production import fleet_sentence

    sources = sources_of(options.paths)
    paths = [source for source in sources if isinstance(source, Path)]
    target = options.out or (paths[0] if len(sources) == len(paths) == 1 and paths[0].is_dir() else Path())
    if target.is_dir():
        target /= "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"out takes a folder or a name that ends in .html, not {target}.", "out")
    points = audit(load_points(sources, **options.model_dump(include=set(DeploymentLabels.model_fields))))
    findings = find(points, paths, load_calibration(options.calibration) if options.calibration else None)
    ranking = findings.ranking(options)
    flags = {name.removeprefix("run_"): value for name, value in options.model_dump(exclude={"paths", "out"}).items()}
    answer = findings.judged(options, ranking) | {"title": options.title or findings.title}
    write_report(target, report_page("", "results", answer, command=command_line("report", flags, *paths)))
    fleets = [{key: fleet.get(key) for key in _OF_A_FLEET} for fleet in findings.fleets]
    contests = {run: contest for contest in ranking.contests for run in contest.runs}
    titles = names([sweep.points for sweep in findings.sweeps])
    briefs = [_in_brief(title, run, contests[run]) for title, run in zip(titles, ranking.runs, strict=True)]
    said, doubts = [*map(fleet_sentence, findings.fleets), ranking.sentence], list(ranking.cautions)
    spoken_of = [one for one in ranking.contests if one.contested] or ranking.contests[:1]
    for contest in spoken_of:
        said += [f"{contest.title}. {sentence(contest)}"] * (len(spoken_of) > 1)
        doubts += [f"{contest.title}: " * (len(spoken_of) > 1) + caution for caution in cautions(contest)]
    return Report(str(target), briefs, fleets, "\n".join(filter(None, said)), doubts)


def _in_brief(title: str, run: Entry, contest: Contest) -> SweepInBrief:
    found, first = run.verdict, run.points[0]
    trusted, knee, best = ((point and load_of(point)) or None for point in (found.trusted, found.knee, found.best))
    tok_s = found.best.output_tok_s if found.best else None
    cost = usd_per_million(tok_s, found.usd_per_hour) if tok_s and found.usd_per_hour else None
    rest = found.target, found.price, found.invalid, found.warned, run.name, contest.title
    speed, thrift = (places.get(run) if len(places) > 1 else None for places in contest.places.values())
    return SweepInBrief(first.sweep_id, title, load_unit(first), trusted, knee, best, tok_s, cost, *rest, speed, thrift)
