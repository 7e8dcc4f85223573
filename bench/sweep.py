"""One workload against one deployment: each level measured, audited and saved."""

import hashlib
import json
import math
import os
import pickle
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from secrets import randbits
from statistics import fmean
from tempfile import TemporaryFile
from typing import IO

from sweepfit import __version__
from sweepfit.bench.client.generator import Job, raise_file_limit
from sweepfit.bench.client.server import Server, generates
from sweepfit.bench.engine.telemetry import GpuSampler, gpu_labels
from sweepfit.bench.level import LevelRun, OutOfTime
from sweepfit.bench.preflight import preflight, read_recorded
from sweepfit.bench.progress import Progress
from sweepfit.bench.prompts import RequestMaker
from sweepfit.bench.scripts import Cached, Scripts, User, within
from sweepfit.bench.window import SETTLE_S
from sweepfit.common.errors import InputError
from sweepfit.common.files import write_error
from sweepfit.common.secrets import masked
from sweepfit.configs.conversations import SETTINGS
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import MAX_USERS, Level, Workload
from sweepfit.results import store
from sweepfit.results.audit import audit
from sweepfit.results.headings import IRREGULAR
from sweepfit.results.metrics.figures import summarize
from sweepfit.results.point import Point
from sweepfit.results.request import Request
from sweepfit.results.sweeps import all_kv_tokens

BUSY_CPU_SHARE = 0.8
SPARE_FILES = 64
MIN_TOKEN_S = 1e-4
# These describe a run, and change nothing that it measures.
_NOT_IDENTITY = ("command", "note", "usd_per_gpu_hour")
# Stored only where they are given, so that other loads read as they always have.
_LATER = ("workload", "extra_body", *SETTINGS, "trace_time_unit", "trace_block_tokens")
_PAUSED = "the server paused, as it does while it compiles kernels"


class Sweep:
    """`labels` are the columns that the caller knows of the deployment. `processes` None means as many as needed."""

    def __init__(
        self, workload: Workload, labels: Labels, progress: Progress | None = None, processes: int | None = None
    ) -> None:
        self.workload, self.progress = workload, progress
        self.labels = Point() | labels
        self.processes, self.may_spread = processes or 1, processes is None
        self.recorded = read_recorded(workload)
        self.converses = workload.converses(self.recorded)
        # A setting at its default stays out, so that one added later leaves the ids of old results as they are.
        settings = workload.model_dump(
            exclude={"concurrency", "rate", "repeats", "prompts", "trace"}, exclude_defaults=True
        )
        if conversations := workload.conversations:  # spelt out, so that a preset and its settings are one sweep
            settings.pop("workload", None)
            settings |= {name: float(value) for name, value in conversations._asdict().items()}
        deployment = {name: value for name, value in self.labels.known().items() if name not in _NOT_IDENTITY}
        lines = [line if line.fields else line[:-1] for line in self.recorded]
        identity = json.dumps([deployment, settings, bool(workload.rate), lines], sort_keys=True, default=str)
        self.sweep_id = hashlib.sha256(identity.encode()).hexdigest()[:12]

    def point_id(self, level: Level) -> str:
        load = f"c{level.concurrency}" if level.concurrency else f"r{level.request_rate or 0:.10g}"
        return f"{self.sweep_id}-{load.replace('.', 'p')}-{level.repeat}"

    def prepare(self, server: Server) -> None:
        users, files = max(level.concurrency or 0 for level in self.workload.levels()), raise_file_limit()
        if users / self.processes + SPARE_FILES > files:
            raise InputError(f"{users:,} users need more than the {files:,} open files allowed. Raise `ulimit -Hn`.")
        self.server = server
        self.trial = server.clock.run(preflight(server, self.workload, self.recorded))
        self.prompt_token_s = self.trial.ttft_s / self.trial.prompt_tokens
        here = gpu_labels() if server.is_local else Labels()
        self.deployment = Point() | here | server.revealed | server.labels | self.labels
        self.deployment.model = server.revealed.model or self.deployment.model  # SGLang lists only its alias
        if self.deployment.tp and (self.deployment.dp or 1) > 1:  # --tp counts one engine's GPUs
            self.deployment.gpu_count = self.deployment.tp * (self.deployment.pp or 1) * (self.deployment.dp or 1)
        if campaign := self.deployment.extra.get("deployment"):  # it holds the URL
            self.deployment.extra["deployment"] = masked(campaign) if server.url != server.shown_url else campaign
        self.token_s, plan = max(self.trial.tpot_s, MIN_TOKEN_S), self.trial.plan
        if plan.trace:
            self.say(" ".join([f"Replaying a {plan.trace.format} trace.", *plan.trace.notes]))
            if plan.converses and self.workload.think_s is None:
                pause_s = fmean(turn.pause_s for turn in plan.trace.turns)
                self.say(
                    f"Its pauses average {pause_s:,.0f} s, in which a user sends nothing. --think-s replaces them."
                )
        elif talk := plan.conversations:
            self.say(
                f"Measuring {server.model!r} with conversations of {talk.turns:,} turns: {talk.system_tokens:,} shared "
                f"tokens, then {plan.input_tokens:,} in and {plan.output_tokens:,} out after {talk.think_s:g} s."
            )
        elif not self.recorded:
            self.say(f"Measuring {server.model!r} at {plan.input_tokens:,} tokens in and {plan.output_tokens:,} out.")

    def measure(self, level: Level, folder: Path, deadline: float = math.inf) -> Point:
        """Saves the level in `folder`, which the caller has locked. `deadline` is by the server's clock."""
        point, reason = self._measure_once(level, folder, deadline, None), None
        while reason := self._reason_to_repeat(point, paused_before=reason is _PAUSED):
            self.say(f"{level}: {reason}; measuring it again")
            try:
                point = self._measure_once(level, folder, deadline, f"measured again: {reason}")
            except OutOfTime:
                break
        if self.progress:
            self.progress.finished(level, point)
        return point

    def server_died(self, point: Point) -> bool:
        """Whether the level that gave `point` left the server unable to generate. Only a troubled level asks it."""
        return bool(point.failed or not point.output_tok_s) and not generates(self.server)

    def measure_cold_levels_again(self, levels: list[Level], folder: Path, deadline: float = math.inf) -> None:
        """Once, for those of `levels` that a jump to the next has shown to be slow. A given duration is exact."""
        slow = {point.point_id for point in store.read_points(folder) if _has_error(point, "slow_level")}
        for level in levels:
            if self.point_id(level) in slow and self.workload.duration_s is None:
                self.say(f"{level}: slower than the next level allows, as after a cold start; measuring it again")
                self._measure_once(level, folder, deadline, "measured again: it was slow at first")

    def say(self, message: str) -> None:
        if self.progress:
            self.progress.say(message)

    def _reason_to_repeat(self, point: Point, paused_before: bool) -> str | None:
        if point.failed:
            return None
        # A server on this machine needs cores too.
        cores = (os.cpu_count() or 1) // (2 if self.server.is_local else 1)
        if self.may_spread and (point.client_cpu_share or 0) > BUSY_CPU_SHARE and self.processes < cores:
            self.processes = min(2 * self.processes, cores)
            return f"the client was short of CPU, and now has {self.processes} processes"
        if _has_error(point, "server_pauses") and not paused_before and self.workload.duration_s is None:
            return _PAUSED
        return None

    def _measure_once(self, level: Level, folder: Path, deadline: float, note: str | None) -> Point:
        point = self._describe(level) | Point(note=note)
        with store.staging(folder, self.point_id(level)) as path:
            point |= self._run(level, point, folder, path, deadline)
            figures = summarize(path, point, self.workload, self.prompt_token_s)
            figures.client_lag_ms = max(figures.client_lag_ms or 0.0, point.client_lag_ms or 0.0)
            point |= figures
            point.input_tokens = point.input_tokens or point.input_tokens_measured
            if point.power_w and point.output_tok_s:
                point.joules_per_token = point.power_w / point.output_tok_s
            # A new level can change the verdict on its neighbours, so the whole folder is audited again.
            others = [old for old in store.read_points(folder) if old.point_id != point.point_id]
            store.write_points(folder, audit([*others, point]))
        # The test request ran cold, so a level may show prompts to be quicker.
        if point.ttft_p50_ms and point.input_tokens and not (self.recorded or self.workload.cache_hit or point.turns):
            self.prompt_token_s = min(self.prompt_token_s, point.ttft_p50_ms / 1e3 / point.input_tokens)
        self.token_s = (point.tpot_mean_ms or 0) / 1e3 or self.token_s
        return store.read_points(folder)[-1]

    def _run(self, level: Level, point: Point, folder: Path, path: Path, deadline: float) -> Point:
        """Writes the level's requests to `path`, and returns what else was seen."""
        gpus = GpuSampler(self.deployment.gpu_count)
        try:
            # Requests wait on disk: memory stays flat, and no Parquet is encoded while streams are being timed.
            with TemporaryFile(dir=folder) as spool:
                run = LevelRun(self._job(level), lambda ended: pickle.dump(ended, spool), self.progress, deadline)
                if self.server.is_local:
                    gpus.start()
                self.server.clock.run(run.run())
                store.write_requests(path, point, _unspool(spool))
        except OSError as error:
            raise write_error(folder, error) from error
        finally:
            gpus.stop()
        return run.evidence() | gpus.summary(run.epoch_s + run.window.start_s, run.epoch_s + run.window.end_s)

    def _job(self, level: Level) -> Job:
        plan, workload, users = self.trial.plan, self.workload, level.concurrency or 0
        shared_tokens = workload.cache_hit * plan.input_tokens
        each_tokens = (plan.input_tokens or self.trial.prompt_tokens) - shared_tokens + plan.output_tokens / 2
        room = max(1, ((all_kv_tokens(self.deployment) or math.inf) - shared_tokens) / each_tokens)
        admitted = int(min(users, room, (self.deployment.max_num_seqs or math.inf) * (self.deployment.dp or 1)))
        # The first user finishes soon after the window opens, so that even one slow user yields a TTFT.
        first_end_s = (SETTLE_S if workload.warmup_s is None else workload.warmup_s) + 0.5
        offset = min(0.5 if admitted > 1 else 1, admitted * first_end_s / (self.trial.tpot_s * plan.output_tokens or 1))
        longest = plan.conversations.longest_tokens if plan.conversations else plan.input_tokens
        longest_prompt = max([line.input_tokens for line in self.recorded if plan.fits(line.input_tokens)] or [longest])
        part_way = workload.start == "equilibrium"
        under_way, cached = self._equilibrium(level) if part_way and plan.converses else ([], [])
        return Job(
            self.server,
            plan,
            level,
            nonce=randbits(64),
            stall_s=max(workload.stall_s, 2 * self.prompt_token_s * longest_prompt),
            admitted=admitted if part_way and not plan.converses else 0,
            offset=offset,
            processes=min(self.processes, users or self.processes),
            users=under_way,
            cached=cached,
        )

    def _equilibrium(self, level: Level) -> tuple[list[User], list[Cached]]:
        known = not self.deployment.kv_offload_gib and all_kv_tokens(self.deployment)
        scripts = Scripts(RequestMaker(self.trial.plan, level, nonce=0, process=MAX_USERS), level)
        return scripts.equilibrium(self.token_s, known or math.inf)

    def _describe(self, level: Level) -> Point:
        plan, workload = self.trial.plan, self.workload
        sent = within(plan.trace, plan.limit_tokens) if plan.trace else self.recorded
        lengths = [plan.is_exact(line) * plan.length_of(line) for line in sent] or [
            plan.is_exact() * plan.output_tokens
        ]
        generated = "random_ids" if plan.token_ids else "random_text"
        point = self.deployment | Point(
            load_mode="open" if not level.concurrency else "closed" if workload.start == "together" else "steady",
            endpoint=workload.endpoint,
            prompt_source="trace" if workload.trace else "file" if workload.prompts else generated,
            input_tokens=plan.input_tokens or None,
            output_tokens=fmean(lengths) if all(lengths) else None,
            cache_hit=None if self.recorded or plan.conversations else workload.cache_hit,
            concurrency=level.concurrency,
            request_rate=level.request_rate or (None if level.concurrency else plan.trace_rate) or None,
            repeat=level.repeat,
            point_id=self.point_id(level),
            sweep_id=self.sweep_id,
            source="sweepfit",
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            client_version=__version__,
            workload=workload.model_dump_json(exclude={name for name in _LATER if getattr(workload, name) is None}),
            seed=workload.seed,
        )
        if conversations := workload.conversations:
            point |= Point(**{name: getattr(conversations, name) for name in SETTINGS})
            point.input_tokens = conversations.within(self.server.max_model_len).prompt_tokens
        elif plan.converses:
            point.extra[IRREGULAR] = "its users replayed a trace's conversations, with their pauses"
        if plan.converses and self.server.prefix_caching is not None:
            point.extra["prefix_caching"] = str(self.server.prefix_caching).lower()
        return point


def _has_error(point: Point, code: str) -> bool:
    return any((flag.code, flag.severity) == (code, "error") for flag in point.flags or ())


def _unspool(spool: IO[bytes]) -> Iterator[Request]:
    size = spool.tell()
    spool.seek(0)
    while spool.tell() < size:
        yield from pickle.load(spool)
