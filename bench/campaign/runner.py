"""A campaign on this machine: each deployment started, its missing levels measured, and its engine stopped."""

import logging
import math
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple, TypeVar

from sweepfit.bench.client.server import Server, connect, generates
from sweepfit.bench.engine import log as engine_log
from sweepfit.bench.engine import process as engine
from sweepfit.bench.engine import telemetry
from sweepfit.bench.engine.command import launch_for, settings_flags
from sweepfit.bench.progress import Progress
from sweepfit.bench.sweep import OutOfTime, Sweep
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.campaign import CPU, Campaign, Deployment, gpu_name
from sweepfit.configs.workload import Level
from sweepfit.results import store
from sweepfit.results.schema import Point

log = logging.getLogger(__name__)

CRASHED = "the engine crashed"
# A start costs minutes, so a turn yields this many levels even if its share of the budget is spent.
LEAST_LEVELS = 3
BACKSTOP_S = 2.0
# What a campaign may leave unsaid, and must still be the same for every point of a deployment.
FOUND_COLUMNS = ("model", "gpu", "engine_version", "weight_dtype", "kv_dtype", "gpu_count", "max_model_len")

T = TypeVar("T")


class Step(NamedTuple):
    sweep: Sweep
    level: Level

    @property
    def point_id(self) -> str:
        return self.sweep.point_id(self.level)

    @property
    def load(self) -> float:
        return self.level.concurrency or self.level.request_rate or 0


# Given what is known of a deployment: the steps that are worth most, best first, and no more than the count.
Rank = Callable[[Point, list[Step], int], list[Step]]


def declared_labels(deployment: Deployment) -> Point:
    """The columns of a point that the campaign gives. What the engine says of itself takes their place."""
    dtypes = {name: value for name in ("weight_dtype", "kv_dtype") if (value := getattr(deployment, name)) != "auto"}
    labels = dtypes | {
        "model": deployment.model,
        "gpu": deployment.gpu and gpu_name(deployment.gpu),
        "tp": deployment.tp,
        "random_weights": deployment.random_weights or None,
        "usd_per_gpu_hour": deployment.usd_per_gpu_hour,
    }
    if not deployment.url:
        labels |= deployment.parallel_sizes | {
            "gpu_count": deployment.gpu_count,
            "engine_version": deployment.vllm_version,
            "engine_flags": shlex.join([*map("=".join, deployment.env.items()), *settings_flags(deployment)]) or None,
            "max_num_seqs": deployment.number("--max-num-seqs"),
            "max_model_len": deployment.number("--max-model-len"),
            "max_num_batched_tokens": deployment.number("--max-num-batched-tokens"),
        }
    return {name: value for name, value in labels.items() if value is not None}


def steps_of(campaign: Campaign, deployment: Deployment) -> list[Step]:
    """Every level, workload by workload. A point's id rests on the campaign alone, so it is the same anywhere."""
    sweeps = [Sweep(workload, {"deployment": deployment.identity}) for workload in campaign.workloads]
    steps = (Step(sweep, level) for sweep in sweeps for level in sweep.workload.levels())
    return list({step.point_id: step for step in steps}.values())


def finished(points: Sequence[Point]) -> list[Point]:
    """A level that ended in a crash is tried again by the next run."""
    return [point for point in points if not (point.get("note") or "").startswith(CRASHED)]


def missing_steps(campaign: Campaign, steps: list[Step], points: Sequence[Point]) -> tuple[list[Step], int]:
    """The steps with no point yet, and how many of them are wanted."""
    done = {point["point_id"] for point in finished(points)}
    missing = [step for step in steps if step.point_id not in done]
    return missing, max(0, min(len(steps), campaign.max_points or len(steps)) - (len(steps) - len(missing)))


def turns(items: Sequence[T], clock: Callable[[], float], deadline: float) -> Iterator[tuple[T, float]]:
    """Each item with the end of its even share of the time left, and then each again, for any time left over."""
    for index, item in enumerate(items):
        yield item, clock() + (deadline - clock()) / (len(items) - index)
    for item in items:
        yield item, deadline


@dataclass
class DeploymentRun:
    campaign: Campaign
    deployment: Deployment
    folder: Path
    rank: Rank
    deadline: float = math.inf  # a time.monotonic()
    progress: bool = False
    errors: list[SweepfitError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.steps = steps_of(self.campaign, self.deployment)
        self._given_up: set[str] = set()
        self._measured = 0

    def left(self) -> tuple[list[Step], int]:
        missing, wanted = missing_steps(self.campaign, self.steps, store.read_points(self.folder))
        missing = [step for step in missing if step.point_id not in self._given_up]
        return missing, min(wanted, len(missing))

    def measure(self, until: float) -> None:
        """Starts no new level after `until`. Raises only where no other deployment could go on either."""
        self._measured = 0
        while self._has_work(until):
            try:
                with self._serving() as (server, running):
                    while self._measure_on(server, running, until) and self._has_work(until):
                        pass  # a workload was refused, and others are picked in its place
            except (OutOfTime, subprocess.TimeoutExpired):
                self.deadline = -math.inf
            except SweepfitError as error:
                if str(error).startswith(f"cannot write {self.folder}"):
                    raise
                self._give_up(self.steps, error)

    def _has_work(self, until: float) -> bool:
        return self.left()[1] > 0 and self._has_time(until)

    def _has_time(self, until: float) -> bool:
        return time.monotonic() < (self.deadline if self._measured < LEAST_LEVELS else min(until, self.deadline))

    def _give_up(self, steps: Sequence[Step], error: SweepfitError) -> None:
        if time.monotonic() > self.deadline:
            return  # the budget is to blame
        self._given_up |= {step.point_id for step in steps}
        kind = InputError if isinstance(error, InputError) else SweepfitError
        self.errors.append(kind(f"{self.deployment}: {error}"))
        log.info(self.errors[-1])

    def _measure_on(self, server: Server, running: engine.Engine | None, until: float) -> bool:
        """False if the engine died."""
        steps, wanted = self.left()
        if wanted < len(steps) or self.deadline < math.inf:
            ranked = self.rank(server.labels, steps, wanted)
            self._given_up |= {step.point_id for step in steps if wanted > len(ranked) and step not in ranked}
            steps = ranked if self.deadline < math.inf else [step for step in steps if step in ranked]
        progress = Progress(len(steps)) if self.progress else None
        deadline = self.deadline if self.deadline < math.inf else None
        prepared: list[Sweep] = []
        for step in steps:
            if step.point_id in self._given_up or not self._has_time(until):
                continue
            step.sweep.progress = progress
            if step.sweep not in prepared:
                try:
                    step.sweep.prepare(server)
                except SweepfitError as error:
                    self._give_up([other for other in self.steps if other.sweep is step.sweep], error)
                    if not generates(server):
                        return False
                    continue
                prepared.append(step.sweep)
            point = step.sweep.measure(step.level, self.folder, deadline)
            self._measured += 1
            if (point["failed"] or not point["output_tok_s"]) and not generates(server):
                self._record_crash(step, running)
                return False
        for sweep in prepared:
            if self._has_time(until):
                sweep.measure_cold_levels_again([s.level for s in steps if s.sweep is sweep], self.folder, deadline)
        return True

    def _record_crash(self, step: Step, running: engine.Engine | None) -> None:
        why = running.why_dead() if running else "it stopped generating"
        note = f"{CRASHED} at {step.level}: {why}"
        points = store.read_points(self.folder)
        store.write_points(
            self.folder, [replace(p, note=note) if p["point_id"] == step.point_id else p for p in points]
        )
        higher = [s for s in self.steps if s.sweep.sweep_id == step.sweep.sweep_id and s.load >= step.load]
        self._given_up |= {s.point_id for s in (higher if running else self.steps)}
        then = "Higher levels were left out" if running else "Restart it, and run the same command for the rest"
        self.notes.append(f"{self.deployment}: {note}. {then}.")
        log.info(self.notes[-1])

    @contextmanager
    def _serving(self) -> Iterator[tuple[Server, engine.Engine | None]]:
        deployment, labels = self.deployment, declared_labels(self.deployment)
        if deployment.url:
            server = connect(deployment.url, deployment.model)
            here = telemetry.gpu_labels() if server.is_local else {}
            yield self._labelled(server, here | labels | server.labels), None
            return
        if deployment.on_cpu_engine:
            log.info("This is real vLLM on the CPU, with a tiny random model. Its figures say nothing about GPUs.")
        launch = launch_for(deployment, self.deadline if self.deadline < math.inf else None)
        name = re.sub(r"[^\w.-]+", "-", str(deployment.model), flags=re.ASCII)[-60:]
        path = self.folder / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{token_hex(2)}.log"
        log.info(f"Starting {deployment}. Its log: {path}")
        with engine.started(launch, path) as running, ExitStack() as cleanup:
            if self.deadline < math.inf:
                # Levels watch the deadline themselves. This ends any other wait on an engine that has frozen.
                backstop = threading.Timer(self.deadline + BACKSTOP_S - time.monotonic(), running.stop)
                cleanup.callback(backstop.cancel)
                backstop.start()
            running.wait_until(lambda: self._generates(running.url), deployment.start_s)
            server = connect(running.url, self._served_name())
            found = engine_log.settings(engine_log.read(path)) | server.labels
            if deployment.gpu != CPU and (gpus := telemetry.gpu_names()):
                found["gpu"] = gpu_name(gpus[0])
            found |= {"model": deployment.model, "command": shlex.join(launch.argv)}
            yield self._labelled(server, labels | found), running

    def _served_name(self) -> str | None:
        return self.deployment.flag("--served-model-name")

    def _generates(self, url: str) -> bool:
        if time.monotonic() > self.deadline:
            raise OutOfTime("time ran out while the engine was starting.")
        with suppress(SweepfitError):
            return generates(connect(url, self._served_name()))
        return False

    def _labelled(self, server: Server, labels: Point) -> Server:
        ours = {step.sweep.sweep_id for step in self.steps}
        for point in store.read_points(self.folder):
            for name in FOUND_COLUMNS:
                if point["sweep_id"] in ours and len({point[name], labels.get(name)} - {None}) > 1:
                    raise InputError(
                        f"its {name} is now {labels.get(name)}, and was {point[name]} for its points in {self.folder}. "
                        "Give another --out."
                    )
        return replace(server, labels=labels)
