"""What a results folder holds already: which points stand, and what must not be mixed with them."""

from collections.abc import Container
from pathlib import Path

from sweepfit.bench.campaign.levels import sweep_ids
from sweepfit.common.errors import InputError
from sweepfit.configs.campaign import Campaign
from sweepfit.configs.labels import Labels
from sweepfit.results import store
from sweepfit.results.audit import audit
from sweepfit.results.point import Point

# What a campaign may leave unsaid, and must still be the same for every point of a deployment.
FOUND_COLUMNS = ("model", "gpu", "engine_version", "weight_dtype", "kv_dtype", "gpu_count", "max_model_len")


def engine_crashed(point: Point) -> bool:
    if point.engine_crashed is None:  # release 0.1 had no column, and wrote this note
        return (point.note or "").startswith("the engine crashed")
    return point.engine_crashed


def record_crash(folder: Path, point: Point, note: str) -> None:
    merge_points(folder, [point | Point(note=note, engine_crashed=True)])


def merge_points(folder: Path, points: list[Point]) -> None:
    if points:
        merged = {point.point_id: point for point in [*store.read_points(folder), *points]}
        store.write_points(folder, audit(list(merged.values())))


def finished_points(folder: Path, elsewhere: Container[str | None] = ()) -> tuple[list[Point], list[str]]:
    """The points that have their requests and did not end in a crash, with a note if any requests are lost.

    `elsewhere` are the ids of points whose requests are kept on another machine.
    """
    finished, damage = [], []
    for point in store.read_points(folder):
        if point.point_id not in elsewhere and (problem := store.damaged_requests(folder, point)):
            damage.append(problem)
        elif not engine_crashed(point):
            finished.append(point)
    others = f" (and so for {len(damage) - 1} more)" if len(damage) > 1 else ""
    return finished, [f"{problem}{others}, so its level is to be measured again." for problem in damage[:1]]


def check_same_campaign(folder: Path, campaign: Campaign) -> None:
    """A campaign may grow by levels, workloads and deployments. Any other change needs a new folder."""
    ours = sweep_ids(campaign, campaign.deployments + campaign.on_other_gpus + campaign.alternatives)
    if foreign := [point for point in store.read_points(folder) if point.sweep_id not in ours]:
        raise InputError(
            f"{folder} holds {len(foreign)} points of other settings than this campaign's, the first on "
            f"{foreign[0].model}. Give another --out, or undo the change.",
            "out",
        )


def check_same_gpu(folder: Path, sweeps: set[str], gpu: str) -> None:
    for point in store.read_points(folder):
        if point.sweep_id in sweeps and point.gpu not in (gpu, None):
            raise InputError(f"this machine has {gpu}, and {folder} is of {point.gpu}. Give another --out.")


def check_same_server(folder: Path, sweeps: set[str], labels: Labels) -> None:
    for point in store.read_points(folder):
        for name in FOUND_COLUMNS:
            now, before = getattr(labels, name), getattr(point, name)
            if point.sweep_id in sweeps and None not in (now, before) and now != before:
                raise InputError(
                    f"its {name} is now {now}, and was {before} for its points in {folder}. Give another --out."
                )
