"""A calibration: fitted offsets for the step-time model, and the measurements behind them. Stored as JSON.

The records are the file's schema. Their ranges refuse whatever would fail later, in the middle of an answer.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Interval, Len, MinLen

from sweepfit import configs
from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.configs.engine import Engine, engine_of
from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.coefficients import NAMES, VERSION1_OFFSETS, Coefficients, values_at
from sweepfit.predict.calibration.pooling import LEVELS, SPREADS, groups, hardware_name
from sweepfit.predict.calibration.stand_in import START_OFFSETS, WIDE_SPREADS, StandIn
from sweepfit.predict.deployment import IDENTITY, MODEL_VERSION, SETTINGS, Deployment
from sweepfit.predict.load import WORKLOAD, Load, Spread, load_of
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.step import Case, as_run

FORMAT_VERSION = 2
LIMIT_MB = 100
SHIPPED = Path(configs.__file__).parent / "data" / "calibration.json"
KNOWN_SHARE = 0.5  # what is left of a group's spread once other measurements have been fitted to it
_SAME_SPREAD = 0.1
CURVE_LABELS = (*IDENTITY, "load_mode", "max_num_seqs", "sweep_id", *WORKLOAD)

Offsets = dict[str, Annotated[float, Interval(gt=-100, lt=100)]]  # by coefficient
ByMetric = Annotated[list[Annotated[float, Interval(ge=0, lt=100)]], Len(3, 3)]  # for each of FITTED_METRICS
Variation = Annotated[float, Interval(ge=0, le=1)]
Series = Annotated[list[Annotated[float, Interval(gt=0, lt=1e30)]], MinLen(1)]


@dataclass(kw_only=True)
class MeasuredPoint(Labels):
    """The load and the SETTINGS of one of the user's points."""

    weights: ByMetric  # that the fit gave it
    spread: Variation | None = None  # as in Load. Format 1 does not state it.
    input_spread: Variation | None = None
    burstiness: Annotated[float, Interval(gt=0)] | None = None

    def __post_init__(self) -> None:
        load_of(self)

    @property
    def load(self) -> Load:
        spread, input_spread = self.spread or 0.0, self.input_spread or 0.0
        return replace(load_of(self), spread=spread, input_spread=input_spread, burstiness=self.burstiness or 1.0)

    def varies_as(self, load: Load) -> bool:
        """Users who start together stay in step only if their answers are equal, so there any spread counts."""
        if self.spread is None:
            return True
        in_step_alike = load.mode != "closed" or bool(self.spread) == bool(load.spread)
        return abs(self.spread - load.spread) < _SAME_SPREAD and in_step_alike and self.burstiness == load.burstiness


@dataclass(frozen=True)
class Measured:
    """One of the user's deployments."""

    labels: Labels
    hardware: str  # its `hardware_name`
    group: str  # its finest group
    points: Annotated[list[MeasuredPoint], MinLen(1)]
    broke_at: int | None = None  # users, beyond those points, at which a measurement was left out
    stand_in: StandIn | None = None  # for a model or a device with no description
    widths: ByMetric | None = None  # in place of `Widths.measured`, for a deployment that was validated apart

    @property
    def in_production(self) -> bool:
        return any(point.from_production for point in self.points)

    @property
    def precedence(self) -> tuple[bool, float]:
        """For a question that names no release. Those in production tie, and `fit` lists the latest first."""
        return not self.labels.engine_flags, np.inf if self.in_production else len(self.points)


@dataclass(frozen=True)
class Curve:
    """A regression over one sweep's load, for a model or a device with no description."""

    labels: Labels
    axis: Literal["concurrency", "request_rate"]
    levels: Series  # those measured
    grid: Series
    metrics: dict[str, Annotated[list[Series], Len(3, 3)]]  # low, middle and high, each along the grid
    reason: str = ""  # why the step-time model could not be used

    def __post_init__(self) -> None:
        if any(len(series) != len(self.grid) for band in self.metrics.values() for series in band):
            raise ValueError("a metric does not match the grid")


@dataclass(frozen=True)
class Widths:
    """Which draws end an 80% interval, in normal scores: 1.28 either side of 0 if the draws were just right."""

    measured: ByMetric  # half its width, for a deployment that the user measured
    unmeasured: ByMetric
    # Its middle, for one that they did not: a set-up is more often slower than it could be than faster.
    skew: Annotated[list[Annotated[float, Interval(gt=-10, lt=10)]], Len(3, 3)] = field(default_factory=lambda: [0] * 3)

    def scores(self, measured: bool) -> Array:
        """[metric, end]."""
        half, middle = (self.measured, [0.0] * 3) if measured else (self.unmeasured, self.skew)
        return np.array([(at - width, at + width) for at, width in zip(middle, half, strict=True)])


@dataclass(frozen=True, eq=False)
class Calibration:
    about: dict[str, Any]  # for people: no answer depends on it
    widths: Widths
    measured: list[Measured]
    curves: list[Curve]
    offsets: dict[str, dict[str, Offsets]]  # by level and group
    model_version: int = 1  # of the model that these are offsets to. Format 1 does not state it.
    # The fitted points, by their columns, so that `fit` can take this file as results. Format 1 has none.
    observations: list[dict[str, Any]] = field(default_factory=list)

    def group_offsets(self, deployment: Deployment) -> list[Offsets | None]:
        """At each level; None for a group that no fit has seen."""
        keys = zip(LEVELS, groups(deployment), strict=True)
        return [self.offsets.get(level, {}).get(key or "") for level, key in keys]

    def total_offsets(self, deployment: Deployment) -> Array:
        total = np.zeros(len(NAMES))
        for group in filter(None, self.group_offsets(deployment)):
            total += [group.get(name, 0.0) for name in NAMES]
        if deployment.stands_in:
            total += START_OFFSETS
        return total + VERSION1_OFFSETS if self.model_version == 1 else total

    def spreads(self, deployment: Deployment) -> Array:
        """How far each offset may be from the truth [level, coefficient], before any points of this deployment."""
        if deployment.stands_in:
            return np.vstack([0 * SPREADS[1:], WIDE_SPREADS])
        shares = [1 if group is None else KNOWN_SHARE for group in self.group_offsets(deployment)]
        shares[0], shares[-1] = KNOWN_SHARE**2 if self.offsets else 1, 1
        return np.array([spread * share for spread, share in zip(SPREADS, shares, strict=True)])

    def find(self, deployment: Deployment) -> Measured | None:
        """The user's measurements of this deployment: those that contradict nothing that it states."""
        return _find(self, deployment)

    def settle(self, deployment: Deployment) -> tuple[Deployment, Coefficients]:
        """The deployment, with what it leaves open as the user ran it, and its coefficients."""
        return _settle(self, deployment)

    def usual_spread(self, deployment: Deployment) -> Spread:
        """For a question that states none: that of the user's middle point on this deployment, or else none."""
        points = measured.points if (measured := self.find(deployment)) else []
        spreads = sorted(Spread(point.input_spread or 0.0, point.spread or 0.0) for point in points)
        return spreads[len(spreads) // 2] if spreads else Spread(0.0, 0.0)

    def case(self, deployment: Deployment, load: Load) -> tuple[Case, Coefficients]:
        """What the model takes."""
        deployment, coef = self.settle(deployment)
        return as_run(case_of(deployment, load), coef), coef

    @cached_property
    def described(self) -> list[Measured]:
        """Those whose points bear on other deployments."""
        return [measured for measured in self.measured if not measured.stand_in]

    @cached_property
    def by_hardware(self) -> dict[str, dict[str, Measured]]:
        """And then by their finest group."""
        table: dict[str, dict[str, Measured]] = {}
        for measured in self.measured:
            table.setdefault(measured.hardware, {}).setdefault(measured.group, measured)
        return table

    def to_json(self) -> str:
        parts = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return json.dumps({"format_version": FORMAT_VERSION} | parts, indent=1, default=_stored) + "\n"


def _stored(record: object) -> dict[str, Any]:
    if isinstance(record, Labels):
        return record.known()
    return {name: value for name, value in vars(record).items() if value is not None or name == "broke_at"}


def _with_software(deployment: Deployment, labels: Labels) -> Deployment:
    stated, ran = deployment.engine, engine_of(labels)
    dated = stated.dated_release or ran.dated_release
    engine = Engine(stated.label or ran.label, stated.version or ran.version, stated.flags or ran.flags, dated)
    engine = replace(engine, run_label=stated.run_label or ran.run_label)
    kv_dtype = labels.kv_dtype if deployment.kv_dtype in (None, "auto") else deployment.kv_dtype
    return replace(deployment, engine=engine, source=deployment.source or labels.source, kv_dtype=kv_dtype)


@lru_cache(maxsize=4096)
def _find(calibration: Calibration, deployment: Deployment) -> Measured | None:
    same = calibration.by_hardware.get(hardware_name(deployment), {})
    if exact := same and same.get(groups(deployment)[-1] or ""):
        return exact
    fitting = [one for one in same.values() if groups(_with_software(deployment, one.labels))[-1] == one.group]
    return max(fitting, key=lambda one: one.precedence, default=None)


@lru_cache(maxsize=4096)
def _settle(calibration: Calibration, deployment: Deployment) -> tuple[Deployment, Coefficients]:
    if calibration.model_version == 1:  # it knew of no layers that a checkpoint leaves unquantised here and there
        deployment = replace(deployment, model_version=1, model=replace(deployment.model, dense_bits=0))
    if measured := calibration.find(deployment):
        seen = {name: {getattr(point, name) for point in measured.points} for name in SETTINGS}
        usual = {name: getattr(deployment, name) or values.pop() for name, values in seen.items() if len(values) == 1}
        deployment = replace(_with_software(deployment, measured.labels), measured=True, **usual)
    elif not deployment.source:
        deployment, stated = replace(deployment, kv_dtype=deployment.kv_dtype or "auto"), deployment.engine
        # Whoever measured everything with one engine will run this with it too.
        stacks = {(one.labels.engine, one.labels.engine_version, one.labels.source) for one in calibration.described}
        if len(stacks) == 1:
            label, version, source = stacks.pop()
            if not stated.label or stated.name == Engine(label).name:
                engine = Engine(label, stated.version or version, stated.flags)
                deployment = replace(deployment, engine=engine, source=source)
    return deployment, Coefficients(*values_at(calibration.total_offsets(deployment)).tolist())


def load_calibration(path: str | Path | Calibration | None = None) -> Calibration:
    """None gives the shipped one."""
    if path is None:
        return _shipped()
    if isinstance(path, Calibration):
        return path
    if not isinstance(path, str | Path):
        raise InputError("calibration takes the path of a file that `sweepfit fit` wrote.", "calibration")
    from pydantic import TypeAdapter  # the predictor runs without it

    text = read_text(Path(path), LIMIT_MB)
    try:
        data = json.loads(text)
        version = data["format_version"]
        if version <= FORMAT_VERSION and data.get("model_version", 1) <= MODEL_VERSION:
            calibration = TypeAdapter(Calibration).validate_python(data)
            named = {name for level in calibration.offsets.values() for group in level.values() for name in group}
            if named - set(NAMES):
                raise ValueError("an unknown coefficient")
            return calibration
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        problem = f"{path} is not a calibration, or is damaged. Write one with `sweepfit fit RESULTS --out FILE`."
        raise InputError(problem, "calibration") from error
    raise InputError(f"{path} is of a later sweepfit (format version {version}). Upgrade this one.")


@cache
def _shipped() -> Calibration:
    """The tests check this file, so that no prediction waits for that."""
    data = json.loads(SHIPPED.read_bytes())
    return Calibration(data["about"], Widths(**data["widths"]), [], [], data["offsets"], MODEL_VERSION)
