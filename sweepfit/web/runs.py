"""The results that `sweepfit ui` was given: the only ones that it reads.

What reads them is imported on first use, as the static site has no runs, and no pyarrow or scipy.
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

        self.calibration = calibration
        self.unread: list[InputError] = []
        files: dict[Path, None] = {}
        points = load_points(paths, visit=lambda file, _: files.setdefault(file), skip=self.unread.append)
        self.points, self.files = audit([_without_paths(point) for point in points]), list(files)
        self.paths = self.files if self.unread else paths  # as `sweepfit report` would take them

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
    """Looks at the disk for each question, as runs grow and arrive while the page is open."""

    def __init__(self, paths: Sequence[Path], calibration: Calibration | None) -> None:
        self.given, self.calibration = tuple(paths), calibration
        self.everything = TOGETHER if paths else None

    @property
    def paths(self) -> list[str]:
        """The runs' names. Another tool writes a file for each level, so a folder of such files is one run."""
        if not self.given:
            return []
        from sweepfit.results.store import POINTS_FILE

        files = self.open(TOGETHER).files
        ours = [file for file in files if file.name == POINTS_FILE]
        above_ours = {folder for file in ours for folder in file.parents}
        alone = {*self.given, *(file for file in files if file.parent in above_ours and file not in ours)}
        names = list(dict.fromkeys(str(file if file in alone else file.parent) for file in files))
        return [TOGETHER] * (len(names) > 1) + names

    def open(self, name: str) -> Run:
        if not self.given or (name not in (TOGETHER, *map(str, self.given)) and name not in self.paths):
            raise InputError(f"the run {shown(name)} was not given to `sweepfit ui`. Choose another.", "run")
        from sweepfit.results.load import files_in

        paths = self.given if name == TOGETHER else (Path(name),)
        files = (file for path in paths for file in (files_in(path) if path.is_dir() else [path]))
        return _run(paths, self.calibration, tuple((file, is_file(file) and file.stat().st_mtime_ns) for file in files))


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
