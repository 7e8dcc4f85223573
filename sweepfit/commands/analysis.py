"""What `sweepfit run` makes of its results: a calibration, a prediction from it, and a report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.commands.predict import Answer, PredictOptions, predict
from sweepfit.commands.report import ReportOptions, report
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results.point import Point
from sweepfit.results.sweeps import sweeps

log = logging.getLogger(__name__)


def analyse(
    run: CampaignRun, points: list[Point], predicts: bool = True
) -> tuple[str | None, Answer | None, str | None]:
    """The results are safe by now, and no failure here may hide them or keep `on_finish` from running."""
    calibration = prediction = page = None
    if points:
        with _attempt(run, "calibration"):
            calibration = _fit(run.folder)
        if calibration and predicts:
            with _attempt(run, "prediction"):
                prediction = _predict_between(points, calibration)
        with _attempt(run, "report"):
            page = report(ReportOptions.of(paths=[run.folder], calibration=calibration)).report
    return calibration, prediction, page


@contextmanager
def _attempt(run: CampaignRun, what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        run.notes.append(f"There is no {what}: {error}")
    except Exception as error:
        run.errors.append(SweepfitError(f"the {what} failed: {error!r}. The results are intact."))


def _fit(folder: Path) -> str:
    from sweepfit.commands.fit import FitOptions, fit

    log.info("Fitting.")
    path = folder / "calibration.json"
    try:
        return fit(FitOptions.of(paths=folder, out=path)).calibration
    except InputError as error:
        if error.field != "out":  # so `fit` would have replaced it: an old calibration must not pass for this run's
            path.unlink(missing_ok=True)
        raise


def _predict_between(points: list[Point], calibration: str) -> Answer | None:
    """For a level that was not measured, in the middle of the first sweep that has room for one."""
    for sweep in sweeps(point for point in points if point.valid and point.concurrency):
        measured = sorted({point.concurrency or 0 for point in sweep})
        tried = {point.concurrency for point in points if point.sweep_id == sweep[0].sweep_id}
        if gaps := [users for low, high in pairwise(measured) if (users := (low + high) // 2) not in tried]:
            names = ("model", "gpu", "tp", "weight_dtype", "kv_dtype", "input_tokens", "output_tokens", "cache_hit")
            same = {name: getattr(sweep[0], name) for name in names}
            return predict(PredictOptions.of(**same, concurrency=gaps[len(gaps) // 2], calibration=calibration))[0]
    return None
