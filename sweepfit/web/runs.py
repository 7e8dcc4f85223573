"""The results that `sweepfit ui` was given: the only ones that it reads.

What reads results is imported late: it needs pyarrow and scipy, which the static site lacks.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from sweepfit.common.errors import InputError
from sweepfit.common.values import is_file, shown
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.pooling import hardware_name
from sweepfit.predict.deployment import Deployment, deployment_of
from sweepfit.results.point import Point
from sweepfit.results.sweeps import sweeps

if TYPE_CHECKING:
    from sweepfit.web.findings import Findings

TOGETHER = "All together"


class Run:
    def __init__(self, paths: Sequence[Path], calibration: Calibration | None) -> None:
        from sweepfit.results.audit import audit
        from sweepfit.results.load import load_points

        self.paths, self.calibration = paths, calibration
        self.points = audit([_without_paths(point) for point in load_points(paths)])

    @cached_property
    def findings(self) -> "Findings":
        from sweepfit.web.findings import find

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
        each = [run for path in paths for run in _runs_in(path)]
        self.paths: dict[str, tuple[Path, ...]] = {str(run): (run,) for run in each}
        self.everything = TOGETHER if len(self.paths) > 1 else next(iter(self.paths), None)
        if self.everything == TOGETHER:
            self.paths[TOGETHER] = tuple(each)
        self.calibration = calibration

    def open(self, name: str) -> Run:
        """Reads the run again if it has changed, as it does while it is being measured."""
        from sweepfit.results.store import POINTS_FILE

        if name not in self.paths:
            raise InputError(f"the run {shown(name)} was not given to `sweepfit ui`. Choose another.", "run")
        files = (path / POINTS_FILE if is_file(path / POINTS_FILE) else path for path in self.paths[name])
        return _run(self.paths[name], self.calibration, tuple(is_file(f) and f.stat().st_mtime_ns for f in files))


def hardware(deployment: Deployment) -> str:
    return f"{hardware_name(deployment)}, {deployment.gpus} GPUs, KV {deployment.kv_dtype or 'auto'}"


def _runs_in(path: Path) -> list[Path]:
    """A folder of runs is browsed run by run."""
    from sweepfit.web.timeline import results_folders

    return (path.is_dir() and results_folders([path])) or [path]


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
