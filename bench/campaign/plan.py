"""A dry run: what the predictor says of a campaign's levels, whether they fit, and what they will cost."""

import math
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from sweepfit.bench.campaign.levels import SweepLevel, levels_of, missing_levels
from sweepfit.bench.campaign.machines import (
    MIN_LEVELS,
    Machine,
    machines_by_gpu,
    may_fit_anyway,
    this_machine,
    time_slices,
)
from sweepfit.bench.campaign.priority import best_levels, has_queue, load_at
from sweepfit.bench.campaign.resume import check_same_campaign, finished_points
from sweepfit.bench.engine import telemetry
from sweepfit.bench.window import MIN_WINDOW_S, SETTLE_S, WARM_UP_TURNS
from sweepfit.common.errors import InputError
from sweepfit.configs.campaign import Campaign
from sweepfit.configs.labels import Labels
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.server import ServerSpec
from sweepfit.predict.answer import means
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import Load
from sweepfit.predict.memory.pool import kv_cache
from sweepfit.predict.memory.vllm import weight_bytes

# Cold starts on an H200 took 168 and 268 s. The others are round guesses.
START_S = 220.0
CPU_START_S = 60.0
DOWNLOAD_BYTES_S = 200e6
BETWEEN_LEVELS_S = 2.0
USUAL_WINDOW_S = 1.5 * MIN_WINDOW_S
# The engine's flags that a prediction applies, and those that change neither speed nor memory.
_APPLIED = re.compile(
    r"--(max-(num-seqs|num-batched-tokens|model-len)|(pipeline|data)-parallel-size|gpu-memory-utilization"
    r"|enforce-eager|enable-prefix-caching|spec(ulative)?-(config.*|method|model|tokens)|num-speculative-tokens)|-(pp|dp|sc.*)"
)
_HARMLESS = re.compile(
    r"--(trust-remote-code|served-model-name|host|seed|download-dir|(code-|tokenizer-)?revision|tokenizer(-mode)?"
    r"|chat-template.*|.*-parser|enable-auto-tool-choice|.*-log-.*|(override-)?generation-config)"
)


class Action(StrEnum):
    MEASURE = "measure"
    DONE = "done"
    NOT_PICKED = "not picked"
    OVER_BUDGET = "over the budget"
    WILL_NOT_FIT = "will not fit"


@dataclass
class PlannedLevel:
    deployment: str
    model: str | None
    gpu: str | None
    input_tokens: float
    output_tokens: float
    cache_hit: float | None  # as asked. For conversations, as predicted.
    concurrency: int | None
    request_rate: float | None
    repeat: int
    sweep_id: str
    converses: bool = False  # so its rate is of conversations
    action: Action = Action.MEASURE
    reason: str | None = None  # why it will not fit
    pred_output_tok_s: float | None = None
    usd: float | None = None
    minutes: float = 0.0  # with the engine's start, if it is the first level after one
    max_minutes: float = 0.0  # if its window runs to the limit

    def skip(self, action: Action, reason: str | None = None) -> None:
        self.action, self.reason, self.minutes, self.max_minutes = action, reason, 0.0, 0.0

    @property
    def verdict(self) -> str:
        return f"{self.action}: {self.reason}" if self.reason else self.action.value

    def as_row(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "reason"} | {"action": self.verdict}


@dataclass
class Plan:
    out: str
    levels: list[PlannedLevel] = field(default_factory=list)
    minutes: float = 0.0  # summed over the machines
    max_minutes: float = 0.0
    usd: float | None = None  # where every level has a price
    notes: list[str] = field(default_factory=list)


def plan_campaign(campaign: Campaign, folder: Path, here: bool) -> Plan:
    """For this machine, if it is to run `here` and has a GPU that suits. Or else for a machine of each GPU named."""
    plan, machines, done = Plan(str(folder)), [], set()
    if here and telemetry.gpu_names():
        with suppress(InputError):
            machines = [this_machine(campaign)]
    if folder.is_dir():
        check_same_campaign(folder, campaign)
        finished, plan.notes = finished_points(folder)
        done = {point.point_id for point in finished}
    for machine in machines or machines_by_gpu(campaign):
        levels = _plan_machine(machine, done)
        plan.levels += levels
        plan.max_minutes += min(sum(level.max_minutes for level in levels), machine.budget_s() / 60)
        plan.notes += filter(None, [*machine.left_out, machine.price_note()])
        plan.notes += _prediction_notes(machine, levels)
    measured = [level for level in plan.levels if level.action is Action.MEASURE]
    plan.minutes = sum(level.minutes for level in measured)
    if any(level.pred_output_tok_s is None for level in measured):
        plan.notes.append(
            "Where no tok/s is shown, fit is not checked and the time is a guess. A known model and GPU help."
        )
    if all(level.usd for level in measured):
        plan.usd = sum(level.usd or 0 for level in measured)
    else:
        plan.notes.append("No price is known for some of it. Give the deployments usd_per_gpu_hour.")
    return plan


def _prediction_notes(machine: Machine, levels: list[PlannedLevel]) -> list[str]:
    """What the predictions of these levels leave out, or assume."""
    predicted = {level.deployment for level in levels if level.pred_output_tok_s}
    deployments = [deployment for deployment in machine.campaign.deployments if str(deployment) in predicted]
    ignored = []
    for deployment in deployments:
        words = (word.partition("=")[0].replace("_", "-") for word in shlex.split(deployment.flags))
        flags = (word for word in words if re.match("--?[a-zA-Z]", word))
        ignored += [flag for flag in flags if not (_APPLIED.fullmatch(flag) or _HARMLESS.fullmatch(flag))]
        ignored += [name for name in deployment.env if name.startswith(("VLLM_", "NCCL_"))]
        ignored += ["the flags inside its command"] if " -" in deployment.command else []
    notes = []
    if ignored:
        notes.append(f"The predictions ignore what may change speed or memory: {', '.join(dict.fromkeys(ignored))}.")
    for version in {machine.labels_of(each).engine_version for each in deployments if not each.vllm_version} - {None}:
        notes.append(f"This driver or GPU is too old for the usual vLLM, so the predictions are for {version}.")
    if any(machine.labels_of(deployment).spec_decode for deployment in deployments):
        notes.append("Speculation is predicted at a typical acceptance and draft cost, without the draft's memory.")
    return notes


def _plan_machine(machine: Machine, done: set[str | None]) -> list[PlannedLevel]:
    """The levels that are skipped, then the others as a run would take them, then those that the budget leaves."""
    planned, queues = [], []
    for deployment in machine.campaign.deployments:
        skipped, queue = _plan_deployment(machine, deployment, done)
        planned += skipped
        if queue:
            queues.append((deployment, queue))
    clock_s, limit_s, usd_per_hour = 0.0, machine.budget_s(), machine.usd_per_hour
    downloaded: set[str | None] = set()
    slices = time_slices(queues, lambda: clock_s, limit_s)
    for (deployment, queue), until_s in slices:
        start_s, count = _start_s(deployment, deployment.model in downloaded), 0
        while queue and clock_s + start_s + 60 * queue[0].minutes <= limit_s:
            if count >= MIN_LEVELS and clock_s >= until_s:
                break
            planned.append(level := queue.pop(0))
            level.minutes += start_s / 60
            level.max_minutes += start_s / 60
            level.usd = usd_per_hour * level.minutes / 60 or None
            clock_s, start_s, count = clock_s + 60 * level.minutes, 0, count + 1
            if not (deployment.random_weights or deployment.url):
                downloaded.add(deployment.model)
    left = [level for _, queue in queues for level in queue]
    for level in left:
        level.skip(Action.OVER_BUDGET)
    return planned + left


def _plan_deployment(
    machine: Machine, deployment: ServerSpec, done: set[str | None]
) -> tuple[list[PlannedLevel], list[PlannedLevel]]:
    """The levels to skip, and those to measure, in order."""
    labels, levels = machine.labels_of(deployment), levels_of(machine.campaign, deployment)
    missing, wanted = missing_levels(machine.campaign, levels, done)
    budgeted, overflow = machine.budget_s() < math.inf, machine.weights_overflow(deployment)
    picked = best_levels(labels, missing, wanted) if budgeted or wanted < len(missing) else missing
    planned = {level: _plan_level(deployment, labels, level, overflow) for level in levels}
    for level in set(levels) - set(picked):
        planned[level].skip(Action.NOT_PICKED if level in missing else Action.DONE)
    queue = [planned[level] for level in (picked if budgeted else levels) if planned[level].action is Action.MEASURE]
    return [level for level in planned.values() if level.action is not Action.MEASURE], queue


def _plan_level(deployment: ServerSpec, labels: Labels, target: SweepLevel, overflow: str | None) -> PlannedLevel:
    (sweep, level), workload = target, target.sweep.workload
    try:
        load = load_at(target, labels.max_model_len)
    except InputError as error:
        load, overflow = load_at(target), str(error).partition(". ")[0]
    talk, plays_once = load.conversations, workload.trace and not sweep.converses
    columns = load.input_tokens, load.output_tokens, load.cache_hit, level.concurrency, level.request_rate, level.repeat
    planned = PlannedLevel(str(deployment), labels.model, labels.gpu, *columns, sweep.sweep_id, sweep.converses)
    settle_s, window_s = SETTLE_S, USUAL_WINDOW_S
    if sweep.converses:  # pauses are too random for the stop rule
        settle_s, window_s, planned.cache_hit = workload.max_duration_s / 2, workload.max_duration_s, None
    with suppress(InputError):  # the model, the GPU or the load is not known
        known, calibration = deployment_of(labels, offline=False), load_calibration(None)
        if sweep.converses and not talk:
            raise InputError("a Load cannot describe a trace's pauses.")
        try:
            mean = means(known, load, calibration)
            # Users start part-way through their answers, so on average each first reads its prompt and half of one.
            prompt_s = means(known, Load(load.input_tokens + load.output_tokens / 2, 2, 1), calibration).ttft_ms / 1e3
        except InputError as error:
            if not (overflow or may_fit_anyway(deployment)):
                overflow = str(error).rstrip(".")
        else:
            planned.pred_output_tok_s = mean.output_tok_s
            # An open loop is steady after one request's life.
            life_s = min(mean.e2e_ms / 1e3, workload.max_duration_s)
            if talk:  # the histories that the cache holds are read, and then each user takes some turns
                planned.cache_hit, turn_s = mean.cache_hit, life_s + talk.think_s
                room = kv_cache(known).pool_bytes / kv_cache(known).stored.at(load.input_tokens)
                filling_s = min(level.concurrency or mean.req_s * turn_s, room) * prompt_s
                settle_s = SETTLE_S + filling_s + min(WARM_UP_TURNS * turn_s, settle_s)
            else:
                settle_s += mean.running * prompt_s if level.concurrency else life_s
            if not mean.stable or has_queue(load, mean):
                window_s = workload.max_duration_s
    if workload.start == "together" or plays_once:
        settle_s = 0
    exact_s = workload.duration_s or (len(sweep.recorded) / load.rate if plays_once and load.rate else None)
    around_s = max(settle_s, workload.warmup_s or 0) + workload.cooldown_s + BETWEEN_LEVELS_S
    planned.minutes = (around_s + (exact_s or min(window_s, workload.max_duration_s))) / 60
    planned.max_minutes = (around_s + (exact_s or workload.max_duration_s)) / 60
    if (workload.input_tokens or 0) + (workload.output_tokens or 0) > (labels.max_model_len or math.inf):
        overflow = f"it is longer than --max-model-len {labels.max_model_len}"
    if overflow:
        planned.skip(Action.WILL_NOT_FIT, overflow)
    return planned


def _start_s(deployment: ServerSpec, downloaded: bool) -> float:
    if deployment.url or deployment.on_cpu_engine:
        return 0 if deployment.url else CPU_START_S
    with suppress(InputError):
        weights = weight_bytes(load_model(str(deployment.model))).total
        return START_S + (0 if deployment.random_weights or downloaded else weights / DOWNLOAD_BYTES_S)
    return START_S
