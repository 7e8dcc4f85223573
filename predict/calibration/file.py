"""A calibration: fitted offsets for the step-time model, and the measurements behind them. Stored as JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from sweepfit import configs
from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.configs.engine import Engine
from sweepfit.predict.calibration.coefficients import (
    LATEST_ERA,
    LEVELS,
    NAMES,
    SPREADS,
    Array,
    era,
    groups,
    hardware_name,
    values,
)
from sweepfit.predict.deployment import Deployment, load_of

FORMAT_VERSION = 1
LIMIT_MB = 100
SHIPPED = Path(configs.__file__).parent / "data" / "calibration.json"
# What is left of a group's spread once other measurements have been fitted to it.
KNOWN_SHARE = 0.5
SOFTWARE = ("engine", "engine_version", "source")
SETTINGS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")


@dataclass(frozen=True)
class Measured:
    """One of the user's deployments."""

    labels: dict[str, Any]  # its columns in the results
    hardware: str
    group: str
    points: list[dict[str, Any]]  # each one's load and SETTINGS, and the `weights` that the fit gave its metrics
    broke_at: int | None = None  # users, beyond those points, at which a measurement was left out


@dataclass(frozen=True)
class Curve:
    """A regression over one sweep's load, for a model or a device with no description."""

    labels: dict[str, Any]
    axis: str  # concurrency or request_rate
    levels: list[float]  # those measured
    grid: list[float]
    metrics: dict[str, list[list[float]]]  # low, middle and high, each along the grid
    reason: str = ""  # why the step-time model could not be used


@dataclass(frozen=True, eq=False)
class Calibration:
    about: dict[str, Any] = field(default_factory=dict)
    # For measured and unmeasured deployments, and each metric: standard deviations in half of an 80% interval.
    widths: dict[str, list[float]] = field(default_factory=lambda: {"measured": [1.28] * 3, "unmeasured": [1.28] * 3})
    measured: list[Measured] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    offsets: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by level, group and coefficient

    def group_offsets(self, d: Deployment) -> list[dict[str, float] | None]:
        """At each level; None for a group that no fit has seen."""
        found = [self.offsets.get(level, {}).get(key or "") for level, key in zip(LEVELS, groups(d), strict=True)]
        if found[-1] is None and era(d) == LATEST_ERA:
            plain = replace(d, source=None, engine=Engine(d.engine.label))
            found[-1] = self.offsets.get("deployment", {}).get(groups(plain)[-1] or "")
        return found

    def total_offsets(self, d: Deployment) -> Array:
        known = [group for group in self.group_offsets(d) if group]
        return np.array([sum(group.get(name, 0.0) for group in known) for name in NAMES], float)

    def spreads(self, d: Deployment) -> Array:
        """How far each offset may be from the truth [level, coefficient], before any points of `d` itself."""
        shares = [1 if group is None else KNOWN_SHARE for group in self.group_offsets(d)]
        shares[0], shares[-1] = KNOWN_SHARE**2 if self.offsets else 1, 1
        return np.array([spread * share for spread, share in zip(SPREADS, shares, strict=True)])

    def find(self, d: Deployment) -> Measured | None:
        """The user's measurements of this deployment: those that contradict nothing that it states."""
        same = self._by_hardware.get(hardware_name(d), [])
        if exact := [m for m in same if m.group == groups(d)[-1]]:
            return exact[0]
        fitting = [m for m in same if groups(_with_software(d, m.labels))[-1] == m.group]
        return max(fitting, key=lambda m: (not m.labels.get("engine_flags"), len(m.points)), default=None)

    def settle(self, d: Deployment) -> tuple[Deployment, SimpleNamespace]:
        """The deployment, with what it leaves open as the user ran it, and its coefficients."""
        return _settle(self, d)

    @cached_property
    def _by_hardware(self) -> dict[str, list[Measured]]:
        table: dict[str, list[Measured]] = {}
        for measured in self.measured:
            table.setdefault(measured.hardware, []).append(measured)
        return table

    def to_json(self) -> str:
        return _layout({"format_version": FORMAT_VERSION, **asdict(self)}) + "\n"


def _with_software(d: Deployment, labels: Mapping[str, Any]) -> Deployment:
    engine = Engine(
        d.engine.label or labels.get("engine"),
        d.engine.version or labels.get("engine_version"),
        d.engine.flags or labels.get("engine_flags"),
    )
    filled = {"engine": engine, "source": d.source or labels.get("source")}
    return d.changed(filled | {"kv_dtype": labels.get("kv_dtype") if d.kv_dtype in (None, "auto") else d.kv_dtype})


@lru_cache(maxsize=4096)
def _settle(calibration: Calibration, d: Deployment) -> tuple[Deployment, SimpleNamespace]:
    if measured := calibration.find(d):
        d = _with_software(d, measured.labels)
        usual = {name: {point.get(name) for point in measured.points} for name in SETTINGS}
        d = d.changed({name: getattr(d, name) or seen.pop() for name, seen in usual.items() if len(seen) == 1})
    elif not d.source:
        d = replace(d, kv_dtype=d.kv_dtype or "auto")
        stacks = {tuple(m.labels.get(name) for name in SOFTWARE) for m in calibration.measured}
        if len(stacks) == 1:
            label, version, source = stacks.pop()
            if not d.engine.label or d.engine.name == Engine(label).name:
                d = replace(d, engine=Engine(label, d.engine.version or version, d.engine.flags), source=source)
    return d, values(calibration.total_offsets(d))


def _layout(data: Any, indent: str = "") -> str:
    """JSON with each innermost record on one line."""
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    if not any(isinstance(item, dict) or (isinstance(item, list) and len(str(item)) > 80) for item in items):
        return json.dumps(data)
    keys = [f"{json.dumps(key)}: " for key in data] if isinstance(data, dict) else [""] * len(data)
    lines = ",\n".join(f"{indent} {key}{_layout(item, indent + ' ')}" for key, item in zip(keys, items, strict=True))
    return f"{{\n{lines}\n{indent}}}" if isinstance(data, dict) else f"[\n{lines}\n{indent}]"


def load_calibration(path: str | Path | Calibration | None = None) -> Calibration:
    """None gives the shipped one."""
    if path is None:
        return _shipped()
    if isinstance(path, Calibration):
        return path
    if not isinstance(path, str | Path):
        raise InputError("calibration takes the path of a file that `sweepfit fit` wrote.", "calibration")
    text = read_text(Path(path), LIMIT_MB)
    try:
        data = json.loads(text, parse_float=_finite, parse_constant=_finite)
        version = data.pop("format_version")
        if version <= FORMAT_VERSION:
            return _checked(data)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        problem = f"{path} is not a calibration, or is damaged. Write one with `sweepfit fit RESULTS --out FILE`."
        raise InputError(problem, "calibration") from error
    raise InputError(f"{path} has format version {version}, and this sweepfit reads {FORMAT_VERSION}. Upgrade it.")


@cache
def _shipped() -> Calibration:
    return load_calibration(SHIPPED)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _checked(data: dict[str, Any]) -> Calibration:
    """Raises on anything that would fail later, in the middle of an answer."""
    measured, curves = [Measured(**m) for m in data["measured"]], [Curve(**c) for c in data["curves"]]
    fitted = [group for level in data["offsets"].values() for group in level.values()]
    sound = all(name in NAMES and abs(value) < 100 for group in fitted for name, value in group.items())
    sound &= all(_positive(data["widths"][kind], (3,), 100) for kind in ("measured", "unmeasured"))
    for m in measured:
        sound &= bool(m.points) and all(isinstance(text, str) for text in (m.hardware, m.group, m.labels["model"]))
        sound &= all(isinstance(m.labels.get(name), str | None) for name in (*SOFTWARE, "engine_flags", "kv_dtype"))
        sound &= isinstance(m.broke_at, int | None)
        sound &= all(load_of(p) and _positive(np.add(p["weights"], 1e-9), (3,), 100) for p in m.points)
        sound &= all(isinstance(p.get(name), int | None) for p in m.points for name in SETTINGS)
    for c in curves:
        sound &= c.axis in ("concurrency", "request_rate") and isinstance(c.labels, dict)
        sound &= all(_positive(axis, (len(axis) or 1,), 1e15) for axis in (c.levels, c.grid))
        sound &= all(_positive(table, (3, len(c.grid)), 1e30) for table in c.metrics.values())
    if not sound:
        raise ValueError
    return Calibration(dict(data["about"]), data["widths"], measured, curves, data["offsets"])


def _positive(numbers: Any, shape: tuple[int, ...], high: float) -> bool:
    array = np.array(numbers)
    return array.shape == shape and bool(np.all((array > 0) & (array < high)))
