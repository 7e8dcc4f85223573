"""`sweepfit fit`: calibrate the predictor on a user's results."""

import os
from pathlib import Path
from typing import Annotated, NamedTuple

from sweepfit.commands.shared import ResultFiles
from sweepfit.common.errors import InputError
from sweepfit.common.files import write_text
from sweepfit.common.options import Option
from sweepfit.fit.report import Findings
from sweepfit.predict.calibration.file import Curve, Measured, load_calibration


class FitOptions(ResultFiles):
    out: Annotated[str | Path, Option("The calibration to write.", metavar="FILE")] = "calibration.json"


class FitReport(NamedTuple):
    calibration: str  # the file that was written
    points: int  # those that were fitted
    invalid: int
    deployments: list[Measured]
    curves: list[Curve]
    findings: Findings

    def as_row(self) -> dict[str, object]:
        deployments = [one.labels.known() | {"points": len(one.points)} for one in self.deployments]
        curves = [c.labels.known() | {"axis": c.axis, "levels": c.levels, "reason": c.reason} for c in self.curves]
        counts = {"calibration": self.calibration, "points": self.points, "invalid": self.invalid}
        return {**counts, "deployments": deployments, "curves": curves, **vars(self.findings)}


def fit(options: FitOptions) -> FitReport:
    """Writes a calibration, and returns how the fit went. The other arguments fill in what a file does not say."""
    from sweepfit.fit.calibrate import fit_points
    from sweepfit.results.audit import audit

    out = Path(options.out)
    _check_replaceable(out)
    points = audit(options.load())
    calibration, fitted, findings = fit_points(points, validate=True, offline=False)
    if not fitted:
        raise InputError(
            f"none of the {len(points)} points can be fitted. The first: {findings.left_out[0].reason}", "paths"
        )
    write_text(out, calibration.to_json())
    invalid = sum(not (point.valid or point.from_production) for point in points)  # production always has such times
    return FitReport(str(options.out), fitted, invalid, calibration.measured, calibration.curves, findings)


def _check_replaceable(out: Path) -> None:
    """Measurements are costly, and `--out` is easily pointed at one of their files."""
    if not os.path.exists(out):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return
    if not out.is_file():
        raise InputError(f"{out} is a folder or a device. Give --out a file, such as calibration.json.", "out")
    try:
        if out.stat().st_size:
            load_calibration(out)
    except InputError:
        raise InputError(f"{out} exists and is not a calibration. Give --out another name.", "out") from None
