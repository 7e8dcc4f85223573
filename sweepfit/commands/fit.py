"""`sweepfit fit`: calibrate the predictor on a user's results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.files import write_text
from sweepfit.fit.calibrate import calibrate
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points


def fit(
    paths: str | Path | Iterable[str | Path],
    *,
    out: str | Path = "calibration.json",
    model: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    weight_dtype: str | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    time_unit: str | None = None,
) -> dict[str, Any]:
    """Writes a calibration, and returns how the fit went. The other arguments fill in what a file does not say."""
    _check_replaceable(Path(out))
    labels: dict[str, Any] = {"model": model, "gpu": gpu, "tp": tp, "weight_dtype": weight_dtype}
    labels |= {"concurrency": concurrency, "input_tokens": input_tokens, "output_tokens": output_tokens}
    points = audit(load_points(paths, rate=rate, time_unit=time_unit, **labels))
    calibration = calibrate(points, validate=True, offline=False)
    about = calibration.about
    if not about["points"]:
        first = about["left_out"][0]["reason"] if about["left_out"] else "none were given"
        raise InputError(f"none of the {len(points)} points can be fitted. The first: {first}", "paths")
    write_text(Path(out), calibration.to_json())
    return {
        "calibration": str(out),
        "points": about["points"],
        "invalid": sum(not point["valid"] for point in points),
        "deployments": [m.labels | {"points": len(m.points)} for m in calibration.measured],
        "curves": [c.labels | {"axis": c.axis, "levels": c.levels, "reason": c.reason} for c in calibration.curves],
    } | {key: about[key] for key in ("held_out", "shipped_has_seen", "left_out", "outliers", "measure_next")}


def _check_replaceable(out: Path) -> None:
    """Measurements are costly, and `--out` is easily pointed at one of their files."""
    try:
        with out.open("rb") as file:
            start = file.read(1_000_000) if out.is_file() else b""
    except IsADirectoryError:
        raise InputError(f"{out} is a folder. Give --out a file, such as {out / 'calibration.json'}.", "out") from None
    except OSError:
        return
    if start.strip() and b'"format_version"' not in start:
        raise InputError(f"{out} exists and is not a calibration. Give --out another name.", "out")
