"""What the user's flags add to the points of a file."""

import logging
import math
from collections.abc import Mapping, Sequence

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.results.audit.point_rules import IDLE_IN_LAST_ROUND, MIN_IN_FLIGHT_SHARE, MIN_OUTPUT_SHARE
from sweepfit.results.headings import IRREGULAR
from sweepfit.results.importers.run import Run
from sweepfit.results.point import Point
from sweepfit.results.sweeps import SAME_LENGTH, describe_load, e2e_ms, load_of

ALL_AT_ONCE = ("offline_batch", "burst")
_LOAD = ("concurrency", "request_rate", "load_mode")
_ROUGH_E2E = 1.2  # the factor by which an E2E from mean TTFT and TPOT may be off


def fill_in(point: Point, given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if getattr(point, name) is None and not (name in _LOAD and load_of(point)):
            setattr(point, name, value)


def settle_labels(point: Point, labels: Labels, from_tool: bool) -> None:
    # A tool knows the model only by its served name, and the output length only as it came out.
    if from_tool and labels.model:
        point.model = labels.model
    if from_tool and (point.output_tokens or 0) < MIN_OUTPUT_SHARE * (labels.output_tokens or 0):
        point.output_tokens = labels.output_tokens
    mode = (point.load_mode or "").lower()
    if mode in ALL_AT_ONCE:
        mode, point.concurrency = "closed", point.concurrency or point.num_requests
        point.num_requests = point.concurrency if point.num_requests is None else point.num_requests
    elif mode == "open_capped":
        point.extra["client_cap"] = point.extra.get("client_cap") or point.concurrency
        mode, point.concurrency = "open", None
    elif mode not in ("", "steady", "closed", "open", "steady_batch", "trace"):
        raise InputError(f"a point's load_mode is {mode[:40]!r}. Give steady, closed or open.", "load_mode")
    elif not mode and point.request_rate and not point.concurrency:
        mode = "open"
    elif (not mode and from_tool and point.concurrency) or (
        mode == "steady" and point.workload_setting("start") == "together"
    ):
        mode = "closed"
    point.load_mode = mode or None


def add_setup(point: Point, run: Run, labels: Labels) -> None:
    """What the file says of how the run was made. Users that were only assumed go, if the run was of another kind."""
    point.cache_hit = point.cache_hit if run.cache_hit is None else min(1.0, run.cache_hit)
    point.spec_decode = point.spec_decode or run.spec_decode
    point.note = "; ".join(filter(None, [point.note, run.remark])) or None
    irregular = run.irregular
    assumed = run.users_assumed or (labels.load_mode in ALL_AT_ONCE and not load_of(run.point))
    contradiction = _not_all_at_once(point) if assumed else None
    if contradiction and not irregular and load_of(labels):
        point.load_mode = "closed" if labels.concurrency else "open"
        point.concurrency, point.request_rate = labels.concurrency, labels.request_rate
    elif contradiction or run.own_schedule:
        point.load_mode, point.concurrency, point.request_rate = "open" if run.own_schedule else None, None, None
        irregular = irregular or contradiction
    if irregular:
        point.extra[IRREGULAR] = irregular


def _not_all_at_once(point: Point) -> str | None:
    """Requests that start together are, by Little's law, in flight for a good share of the run."""
    in_flight = (point.req_s or 0) * (e2e_ms(point) or 0) / 1000
    if 0 < in_flight < (MIN_IN_FLIGHT_SHARE - IDLE_IN_LAST_ROUND) * (point.succeeded or 0) / _ROUGH_E2E:
        return f"its {point.num_requests:,} requests were not sent at once: about {in_flight:.3g} were in flight"
    return None


def warn_of_unused(labels: Labels, points: Sequence[Point], where: object) -> None:
    """Names each flag that holds for none of a file's points."""
    for name, value in labels.known().items():
        if name != "load_mode" and not any(_agree(name, value, getattr(point, name)) for point in points):
            stated = describe_load(points[0]) if name in _LOAD else getattr(points[0], name)
            flag = name.removeprefix("request_").removeprefix("run_").replace("_", "-")
            logging.getLogger(__name__).warning(
                f"--{flag} {_shown(value)} is ignored for {where}, "
                f"which has {_shown(stated)}. A flag only fills in what a file lacks: correct the file if it is wrong."
            )


def _agree(name: str, given: str | float, stated: str | float | None) -> bool:
    if isinstance(given, str) or isinstance(stated, str) or stated is None:
        return str(given).casefold() in str(stated).casefold()  # as H100 is in NVIDIA H100 80GB HBM3
    return math.isclose(given, stated, rel_tol=SAME_LENGTH - 1 if name.endswith("_tokens") else 1e-9)


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)[:80]
