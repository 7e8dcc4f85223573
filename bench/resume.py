"""Bringing a folder up to date with one sweep: what it lacks is measured, and the rest is left as it is."""

import logging
import math
import re
from pathlib import Path

from sweepfit.bench.client.server import Server
from sweepfit.bench.search import search_levels
from sweepfit.bench.sweep import Sweep
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.secrets import shown_url
from sweepfit.configs.workload import Level
from sweepfit.results import store
from sweepfit.results.point import Point
from sweepfit.results.sweeps import settings_of

log = logging.getLogger(__name__)

# What shows that a server was started with other flags. Its KV cache varies a little from start to start.
SERVER_TOLERANCES = {"max_model_len": 0.0, "dp": 0.0, "kv_cache_tokens": 0.15}


class _ServerDied(SweepfitError):
    pass


def resume(
    sweep: Sweep, server: Server, folder: Path, search: bool = False, retry_invalid: bool = False, moved: bool = False
) -> list[Point]:
    """Returns all of the sweep's points. `moved` says that the server is the same at another URL."""
    with store.locked(folder):
        sound = _sound_points(sweep, server, folder, moved)
        done = {point.point_id: point for point in sound if point.valid or not retry_invalid}
        levels = sweep.workload.levels()
        missing = [level for level in levels if sweep.point_id(level) not in done]
        if sweep.progress:
            sweep.progress.levels = len(missing)
        if had := len(levels) - len(missing):
            sweep.say(f"{folder} has {had} of the {len(levels)} levels already. To start afresh, give another --out.")
        if missing or search:
            sweep.prepare(server)

        def measure(level: Level) -> Point:
            if sweep.point_id(level) in done:
                return done[sweep.point_id(level)]
            point = sweep.measure(level, folder)
            if sweep.server_died(point):
                message = "the server no longer generates. Restart it, and run the same command to measure the rest."
                # An invalid point tells of it in the exit status. A valid one would pass for a whole sweep.
                raise SweepfitError(message) if point.valid else _ServerDied(message)
            return point

        try:
            if search:
                search_levels(levels, measure)
            else:
                for level in missing:
                    measure(level)
            sweep.measure_cold_levels_again(missing, folder)
        except _ServerDied as death:
            sweep.say(f"Stopping: {death}")
        return [point for point in store.read_points(folder) if point.sweep_id == sweep.sweep_id]


def _check_same_server(last: Point, now: Point, folder: Path, moved: bool) -> None:
    advice = "Give another --out, or a --label"
    if last.server_url and last.server_url != now.server_url and not moved:
        problem = f"{folder} was measured at {last.server_url}, not {now.server_url}"
        raise InputError(f"{problem}. {advice}; or --skip-check url if it is the same server.", "url")
    given = re.search(r"--url '?([^\s']+)", last.command or "")
    if not (last.server_url or moved) and given and (url := shown_url(given[1])) != now.server_url:
        log.warning(f"{folder} was measured at {url}. If this is another server, give another --out.")
    changes = [
        (name, f"{before:,}", f"{after:,}")
        for name, tolerance in SERVER_TOLERANCES.items()
        if (before := getattr(last, name)) and (after := getattr(now, name))
        if not math.isclose(before, after, rel_tol=tolerance)
        if last.server_url or not now.dp or name == "max_model_len"  # release 0.1 summed the engines' caches
    ]
    if (then := settings_of(last)) and (settings := settings_of(now)):
        changes += [(name, then.get(name, "unset"), settings.get(name, "unset")) for name in then | settings]
    for name, before, after in changes:
        if before != after:
            raise InputError(f"{folder} was measured with {name} {before}, which is now {after}. {advice}.")


def _sound_points(sweep: Sweep, server: Server, folder: Path, moved: bool) -> list[Point]:
    """The sweep's saved points whose requests are whole. Refuses a server that is not the one that gave them."""
    saved = store.read_points(folder)
    if ours := [point for point in saved if point.sweep_id == sweep.sweep_id]:
        _check_same_server(ours[-1], server.revealed | server.labels, folder, moved)
    if others := len(saved) - len(ours):
        sweep.say(f"{folder} holds {others} points of other settings. They are kept, apart from this sweep.")
    sound = []
    for point in ours:
        if damage := store.damaged_requests(folder, point):
            log.warning(f"{damage}, so that level must be measured again.")
        else:
            sound.append(point)
    return sound
