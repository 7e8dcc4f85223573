"""All that a report shows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.fit.calibrate import fit_points
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.rows import predict_rows
from sweepfit.results.point import Point
from sweepfit.results.production.overview import overviews
from sweepfit.results.store import damaged_requests
from sweepfit.results.sweeps import DEPLOYMENT, WORKLOAD, is_open, load_of, names, sweeps, title
from sweepfit.web.markup import tag, to_html
from sweepfit.web.production import fleet_sentence, shown_fleet
from sweepfit.web.ranking import Ranking, file_name, listed, model_name, rank
from sweepfit.web.shown import Shown, shown_point, shown_prediction
from sweepfit.web.standings import standings
from sweepfit.web.timeline import Timeline, evenly, requests_files, timeline
from sweepfit.web.verdict import Terms, Verdict, hardware

# A fit's cost grows faster than its points, and nobody reads more curves than this.
MAX_MODELLED_SWEEPS = 50
CURVE_STEPS = 24
MAX_MEASURED_STEPS = 100  # a curve also passes through this many of the measured loads
_METHOD = (
    *DEPLOYMENT,
    *("max_model_len", "kv_cache_tokens", "random_weights", "server_url", "engine_settings"),
    *WORKLOAD,
    *("input_tokens", "output_tokens", "duration_s", "warmup_s", "seed", "source", "origin", "date", "client_version"),
)


class SweepFindings(NamedTuple):
    name: str
    points: list[Point]  # by rising load
    predictions: list[Shown]  # for each point, as are the timelines
    timelines: list[Timeline | None]
    curve: list[Shown]

    def judged(self, found: Verdict) -> Shown:
        points = {}
        for point, predicted, requests in zip(self.points, self.predictions, self.timelines, strict=True):
            points[id(point)] = shown_point(point, found.usd_per_hour) | predicted | {"timeline": requests}
        return {
            "name": self.name,
            "axis": _axis(self.points[0]) if load_of(self.points[-1]) else None,
            "points": list(points.values()),
            "curve": self.curve,
            "method": _method(self.points),
            "commands": list(dict.fromkeys(point.command for point in self.points if point.command)),
            **{name: points.get(id(value), value) for name, value in found._asdict().items()},
        }


class Findings(NamedTuple):
    """The slow part, which no target or price changes."""

    sweeps: list[SweepFindings]
    model: str  # what drew the curves, in words
    notes: list[str]
    fleets: list[Shown]  # in production, one for each model
    title: str

    def ranking(self, terms: Terms) -> Ranking:
        return rank([sweep.points for sweep in self.sweeps], terms)

    def judged(self, terms: Terms, ranking: Ranking | None = None) -> Shown:
        ranking = ranking or self.ranking(terms)
        lead = [tag("p.lead", text) for text in (*map(fleet_sentence, self.fleets), ranking.sentence) if text]
        lead += [tag("p.callout.warn", text) for text in (*ranking.cautions, *self.notes)]
        return self._asdict() | {
            "sweeps": [sweep.judged(run.verdict) for sweep, run in zip(self.sweeps, ranking.runs, strict=True)],
            "leaders": [run.index for contest in ranking.contests[:1] for run in contest.runs],
            "verdict_html": to_html(*lead, *([standings(ranking)] if self.sweeps else [])),
        }


def find(points: list[Point], paths: Sequence[Path], calibration: Calibration | None) -> Findings:
    """From audited points. With no calibration, one is fitted to them. `paths` may hold their requests."""
    model, notes = "The calibrated model" if calibration else "The model fitted to these points", _cautions(points)
    given, fleets = bool(calibration), overviews(points)
    benchmarks = sweeps(point for point in points if not point.from_production)
    ordered = sorted((sorted(sweep, key=load_of) for sweep in benchmarks), key=len, reverse=True)
    modelled = {id(point) for sweep in ordered[:MAX_MODELLED_SWEEPS] for point in sweep}
    modelled |= {id(window) for fleet in fleets for window in fleet.windows}
    if len(ordered) > MAX_MODELLED_SWEEPS:
        notes.append(
            f"The model covers only the {MAX_MODELLED_SWEEPS} longest of these {len(ordered):,} sweeps. "
            "Report on fewer at once to see the others' curves."
        )
    try:
        calibration = calibration or fit_points(point for point in points if id(point) in modelled).calibration
    except InputError as error:
        notes.append(f"No curve is fitted: {error}")
    found, files = [], requests_files(paths)

    def requests_of(point: Point) -> Timeline | None:
        own = files.get(point.point_id, []) if point.flags else []
        if len(own) > 1:
            own = [file for file in own if not damaged_requests(file.parents[1], point)]
        try:
            return timeline(own[0]) if own else None
        except InputError as error:
            notes.append(f"A timeline is missing: {error}")
            return None

    titles = names(ordered, lambda one: title(one, hardware(one[0])), file_name)
    for name, sweep in zip(titles, ordered, strict=True):
        predicted, curve = _modelled(sweep, calibration if id(sweep[0]) in modelled else None)
        found.append(SweepFindings(name, sweep, predicted, list(map(requests_of, sweep)), curve))
    shown = [shown_fleet(one, calibration, given) for one in fleets]
    heading = f"{'Benchmark' if found else 'Production'} report: {_subject(points, paths)}"
    return Findings(found, model, list(dict.fromkeys(notes)), shown, heading)


def _subject(points: Sequence[Point], paths: Sequence[Path]) -> str:
    def few(values: Iterable[str | None], plural: str) -> str:
        distinct = list(dict.fromkeys(filter(None, values)))
        return f"{len(distinct)} {plural}" if len(distinct) > 4 else listed(distinct) if distinct else ""

    models = few(map(model_name, points), "models") or few((path.resolve().name for path in paths), "files")
    return " on ".join(filter(None, [models or "a table", few((point.gpu for point in points), "kinds of GPU")]))


def _modelled(sweep: Sequence[Point], calibration: Calibration | None) -> tuple[list[Shown], list[Shown]]:
    """A prediction for each point, and the curve."""
    if not calibration:
        return [{} for _ in sweep], []
    along = _along_curve(sweep)
    predicted = list(map(shown_prediction, predict_rows([*sweep, *along], calibration)))
    pairs = zip(along, predicted[len(sweep) :], strict=True)
    return predicted[: len(sweep)], [{_axis(row): load_of(row)} | figures for row, figures in pairs if figures]


def _axis(point: Point) -> str:
    return "request_rate" if is_open(point) else "concurrency"


def _along_curve(sweep: Sequence[Point]) -> list[Point]:
    """Over the valid loads only: beyond them, the curve would lend its credit to the invalid ones."""
    valid = [point for point in sweep if point.valid and load_of(point)]
    if not valid:
        return []
    measured = np.array([load_of(point) for point in valid])
    steps = np.geomspace(measured[0], measured[-1], CURVE_STEPS)
    rows = []
    some_measured = evenly(np.unique(measured), MAX_MEASURED_STEPS)
    for load in np.union1d(some_measured, steps if is_open(valid[0]) else steps.round().astype(int)).tolist():
        near = valid[abs(np.log(measured / load)).argmin()]
        requests = near.num_requests and max(1, round(near.num_requests * load / load_of(near)))
        rows.append(replace(near, num_requests=requests, **{_axis(near): load}))
    return rows


def _method(sweep: Sequence[Point]) -> dict[str, str]:
    method = {}
    for column in _METHOD:
        if values := sorted({getattr(point, column) for point in sweep} - {None}):
            ends = (f"{round(end, 2):,.10g}" if isinstance(end, float) else str(end) for end in (values[0], values[-1]))
            method[column] = " to ".join(dict.fromkeys(ends))
    return method | {key: str(value) for key in ("lengths", "start") if (value := sweep[0].workload_setting(key))}


def _cautions(points: Sequence[Point]) -> list[str]:
    cautions = []
    if any(str(point.gpu).lower().startswith("cpu") for point in points):
        cautions.append("Figures measured on a CPU say nothing about GPUs.")
    if any(point.random_weights for point in points):
        cautions.append("Measured with random weights: a real model may route experts and accept drafts differently.")
    return cautions
