"""What `sweepfit run` makes of its results: a calibration, a prediction from it, and a report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.commands.predict import Answer, PredictOptions, predict
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.results.point import Point
from sweepfit.results.sweeps import sweeps

log = logging.getLogger(__name__)

# Every report has this in its head, which ends within so many bytes.
REPORT_MARK, REPORT_HEAD_BYTES = " · sweepfit</title>".encode(), 100_000


def analyse(run: CampaignRun, points: list[Point]) -> tuple[str | None, Answer | None, str | None]:
    """The results are safe by now, and no failure here may hide them or keep `on_finish` from running."""
    calibration = prediction = report = None
    if points:
        with _attempt(run, "calibration"):
            calibration = _fit(run.folder, run.folder / "calibration.json")
        if calibration:
            with _attempt(run, "prediction"):
                prediction = _predict_between(points, calibration)
        with _attempt(run, "report"):
            report = _report(run.folder, run.folder / "report.html", calibration)
    return calibration, prediction, report


@contextmanager
def _attempt(run: CampaignRun, what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        run.notes.append(f"There is no {what}: {error}")
    except Exception as error:
        run.errors.append(SweepfitError(f"the {what} failed: {error!r}. The results are intact."))


def _not_ours(path: Path) -> InputError:
    return InputError(f"{path} holds something else, and is left as it is. Move it, and run the same command.")


def _fit(folder: Path, path: Path) -> str:
    from sweepfit.commands.fit import FitOptions, fit

    log.info("Fitting.")
    with suppress(InputError):
        load_calibration(path)
        path.unlink()  # an old one must not pass for this run's
    if path.exists():
        raise _not_ours(path)
    fit(FitOptions.of(paths=folder, out=path))
    return str(path)


def _report(folder: Path, path: Path, calibration: str | None) -> str:
    from sweepfit.commands.report import ReportOptions, report

    with suppress(FileNotFoundError), path.open("rb") as file:
        if REPORT_MARK not in file.read(REPORT_HEAD_BYTES):
            raise _not_ours(path)
    report(ReportOptions.of(paths=[folder], out=path, calibration=calibration))
    return str(path)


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
