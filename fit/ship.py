"""Rebuilds the shipped calibration: `python -m sweepfit.fit.ship SWEEPS.csv OUT.json`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweepfit import results
from sweepfit.common.files import write_text
from sweepfit.fit.observations import Observation, Sorted, sort_points
from sweepfit.fit.pooled import fit_offsets
from sweepfit.predict.calibration.file import Calibration, Widths
from sweepfit.predict.deployment import MODEL_VERSION
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points

OWN_POINTS = Path(results.__file__).parent / "data" / "h200.csv"
NO_LICENCE = "none stated"
# Chosen so that about 80% of the held-out errors in benchmarks/accuracy.py are covered, in each of its cases.
WIDTHS = Widths(measured=[1.3, 1.25, 1.3], unmeasured=[1.25, 1.33, 1.68])


def reference_points(sweeps_csv: Path) -> Sorted:
    """The public points that have a licence, and our own, which stand for a current vLLM of any version."""
    public = [replace(point, extra=point.extra | {"row": row}) for row, point in enumerate(load_points(sweeps_csv))]
    own = [replace(point, engine_version=None) for point in load_points(OWN_POINTS)]
    return sort_points(audit(own + [point for point in public if point.extra.get("licence") != NO_LICENCE]))


def from_scratch(observations: Sequence[Observation]) -> Calibration:
    """Starts from the physical guesses in `coefficients`. No deployment in it counts as the user's."""
    return replace(fit_offsets(observations, Calibration({}, WIDTHS, [], [], {}, MODEL_VERSION)), measured=[])


def ship(sweeps_csv: Path, out: Path) -> None:
    observations = reference_points(sweeps_csv).described
    public = [o.point for o in observations if o.point.extra.get("licence")]
    credit = {str(point.origin).split(":")[0].split("@")[0]: point.extra["licence"] for point in public}
    about = {"public_points": len(public), "own_points": len(observations) - len(public)}
    write_text(out, replace(from_scratch(observations), about=about | {"credit": credit}).to_json())


if __name__ == "__main__":
    ship(Path(sys.argv[1]), Path(sys.argv[2]))
