"""The results that `sweepfit ui` was given: the only ones that it reads."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from sweepfit.common.errors import InputError
from sweepfit.common.values import is_file, shown
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.pooling import hardware_name
from sweepfit.predict.deployment import Deployment, deployment_of
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points
from sweepfit.results.point import Point
from sweepfit.results.store import POINTS_FILE
from sweepfit.results.sweeps import sweeps
from sweepfit.web.findings import Findings, find
from sweepfit.web.timeline import results_folders

TOGETHER = "All together"


class Run:
    def __init__(self, paths: Sequence[Path], calibration: Calibration | None) -> None:
        self.paths, self.calibration = paths, calibration
        self.points = audit([_without_paths(point) for point in load_points(paths)])

    @cached_property
    def findings(self) -> Findings:
        return find(self.points, self.paths, self.calibration)

    @cached_property
    def by_hardware(self) -> dict[str, list[list[Point]]]:
        table: dict[str, list[list[Point]]] = {}
        for sweep in sweeps(point for point in self.points if not point.from_production):
            with suppress(InputError):
                table.setdefault(hardware(deployment_of(sweep[0])), []).append(sweep)
        return table


class Runs:
    def __init__(self, paths: Sequence[Path], calibration: Calibration | None) -> None:
        # A folder of runs is browsed run by run.
        each = [run for path in paths for run in (path.is_dir() and results_folders([path])) or [path]]
        self.paths: dict[str, tuple[Path, ...]] = {str(run): (run,) for run in each}
        self.everything = TOGETHER if len(self.paths) > 1 else next(iter(self.paths), None)
        if self.everything == TOGETHER:
            self.paths[TOGETHER] = tuple(each)
        self.calibration = calibration

    def open(self, name: str) -> Run:
        """Reads the run again if it has changed, as it does while it is being measured."""
        if name not in self.paths:
            raise InputError(f"the run {shown(name)} was not given to `sweepfit ui`. Choose another.", "run")
        files = (path / POINTS_FILE if is_file(path / POINTS_FILE) else path for path in self.paths[name])
        return _run(self.paths[name], self.calibration, tuple(is_file(f) and f.stat().st_mtime_ns for f in files))


def hardware(deployment: Deployment) -> str:
    return f"{hardware_name(deployment)}, {deployment.gpus} GPUs, KV {deployment.kv_dtype or 'auto'}"


@lru_cache(maxsize=32)
def _run(paths: tuple[Path, ...], calibration: Calibration | None, changed: object) -> Run:
    return Run(paths, calibration)


def _without_paths(point: Point) -> Point:
    """A model's or a GPU's label may name a file elsewhere, which the predictor would read."""
    for name in ("model", "gpu"):
        label = getattr(point, name) or ""
        bare = ",".join(part for part in label.split(",") if "=" not in part).strip()
        if any(is_file(Path(path, inside)) for path in (label, bare) if path for inside in ("", "config.json")):
            setattr(point, name, f"{label}, not read")
    return point
