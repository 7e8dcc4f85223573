"""Measuring a server that is already running."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweepfit.bench.client.server import connect
from sweepfit.bench.progress import Progress
from sweepfit.bench.search import search as search_levels
from sweepfit.bench.sweep import Sweep
from sweepfit.common.documents import explain
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.values import whole
from sweepfit.configs.workload import MAX_USERS, Level, Workload
from sweepfit.results import store
from sweepfit.results.schema import Point

MAX_PROCESSES = 256
# What shows that a server was started with other flags. Its KV cache varies a little from start to start.
SERVER_TOLERANCES = {"max_model_len": 0.0, "kv_cache_tokens": 0.15}
_DIED = "server no longer generates. Restart it, and run the same command to measure the rest."


class _ServerDied(Exception):
    pass


def bench(
    *,
    url: str,
    out: str | Path,
    model: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    weight_dtype: str | None = None,
    max_num_seqs: int | None = None,
    search: bool = False,
    retry_invalid: bool = False,
    processes: int | None = None,
    progress: bool = False,
    **workload: Any,
) -> list[Point]:
    """Measures the levels that `out` lacks, and returns the sweep's audited points.

    The other keywords are those of a campaign's workload: `concurrency`, `input_tokens`, `duration_s` and so on.
    """
    load, folder = _workload(workload), Path(out)
    if search and not ((load.ttft_target_ms or load.tpot_target_ms) and (load.rate or not load.trace)):
        raise InputError("--search needs --ttft-target-ms or --tpot-target-ms, and --rate with a trace.", "search")
    counts = {"tp": tp, "max_num_seqs": max_num_seqs}
    given = {name: whole(name, value, 1, MAX_USERS) for name, value in counts.items() if value is not None}
    labels: Point = {"gpu": gpu, "weight_dtype": weight_dtype, **given}
    processes = None if processes is None else whole("processes", processes, 1, MAX_PROCESSES)

    server = connect(url, model)
    labels["command"] = _command({"url": server.url, "model": server.model, **labels, "search": search}, load)
    labels |= {name: server.labels.get(name) for name in ("model", "engine", "engine_version", "kv_dtype")}
    labels["gpu_count"] = given.get("tp")
    sweep = Sweep(load, labels, Progress(0) if progress else None, processes)
    with store.locked(folder):
        saved = store.read_points(folder)
        done = {point["point_id"]: point for point in saved if point["valid"] or not retry_invalid}
        missing = [level for level in load.levels() if sweep.point_id(level) not in done]
        _check_same_server(server.labels, [point for point in saved if point["sweep_id"] == sweep.sweep_id], folder)
        _announce(sweep, folder, saved, len(missing))
        if missing or search:
            sweep.prepare(server)

        def measure(level: Level) -> Point:
            point = done.get(sweep.point_id(level))
            if point is None:
                point = sweep.measure(level, folder)
                if sweep.server_died(point):
                    # An invalid point tells of it in the exit status. A valid one would pass for a whole sweep.
                    raise SweepfitError(f"the {_DIED}") if point["valid"] else _ServerDied
            return point

        try:
            if search:
                search_levels(load.levels(), measure)
            else:
                for level in missing:
                    measure(level)
            sweep.measure_cold_levels_again(missing, folder)
        except _ServerDied:
            sweep.say(f"The {_DIED}")
        return [point for point in store.read_points(folder) if point["sweep_id"] == sweep.sweep_id]


def _workload(settings: dict[str, Any]) -> Workload:
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in settings.keys() & {"concurrency", "rate"}:
        if isinstance(settings[name], str):
            settings[name] = settings[name].replace(",", " ").split() or [""]
        elif not isinstance(settings[name], Sequence):
            settings[name] = [settings[name]]
    try:
        return Workload(**settings)
    except ValidationError as error:
        location, problem = explain(error, Workload)
        raise InputError(
            problem.rstrip(".?") + ("?" if problem.endswith("?") else "."), *map(str, location[:1])
        ) from None


def _command(options: dict[str, Any], workload: Workload) -> str:
    """The command line that repeats the run."""
    words = ["sweepfit", "bench"]
    for name, value in (options | workload.model_dump(mode="json", exclude_defaults=True)).items():
        if value is not None and value is not False:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += ["--" + name.removesuffix("_s").replace("_", "-"), *[text] * (value is not True)]
    return shlex.join(words)


def _check_same_server(now: Point, sweep: list[Point], folder: Path) -> None:
    for name, tolerance in SERVER_TOLERANCES.items():
        before = sweep[0].get(name) if sweep else None
        if before and name in now and not math.isclose(before, now[name], rel_tol=tolerance):
            raise InputError(
                f"{folder} was measured with {name} {before:,}, which is now {now[name]:,}. Give another --out."
            )


def _announce(sweep: Sweep, folder: Path, saved: list[Point], missing: int) -> None:
    if sweep.progress:
        sweep.progress.levels = missing
    if others := sum(point["sweep_id"] != sweep.sweep_id for point in saved):
        sweep.say(f"{folder} holds {others} points of other settings. They are kept, apart from this sweep.")
    if done := len(sweep.workload.levels()) - missing:
        sweep.say(f"{folder} has {done} of the {done + missing} levels already. To start afresh, give another --out.")
