"""What the predictor says of a campaign before it runs: what fits, what is worth most, and what it will cost."""

import math
import re
from contextlib import suppress
from statistics import fmean
from typing import Any

from sweepfit.bench.campaign.runner import LEAST_LEVELS, Step, declared_labels, missing_steps, steps_of, turns
from sweepfit.bench.window import MIN_WINDOW_S, SETTLE_S
from sweepfit.common.errors import InputError
from sweepfit.configs.campaign import Campaign, Deployment
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.prices import load_prices
from sweepfit.configs.traces import trace_rate
from sweepfit.configs.workload import DEFAULT_TOKENS
from sweepfit.predict.answer import means
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.calibration.intervals import most_informative
from sweepfit.predict.deployment import Load, deployment_of
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.results.schema import Point

# Cold starts on an H200 took 168 and 268 s. The others are round guesses.
START_S = 220.0
CPU_START_S = 60.0
DOWNLOAD_BYTES_S = 200e6
BETWEEN_LEVELS_S = 2.0
LONGEST_BUDGET_S = 20 * 86_400.0  # the system's timers go little further
# Past this many points, the next teaches little more than any other.
MOST_PICKS = 12
MOST_CANDIDATES = 200
SHRINKS_WEIGHTS = re.compile(r"offload|quant|expert|overrides|parallel|--config|-(q|ep|tp|pp)\b")

Row = dict[str, Any]


def rank(labels: Point, steps: list[Step], count: int) -> list[Step]:
    """The `count` steps that would narrow the predictor's intervals most. With no prediction, the widest spread."""
    order, choosing = _spread_out(steps), count < len(steps)
    if choosing:
        order = [step for step in order if sum(_lengths(step)) <= labels.get("max_model_len", math.inf)] or order
    with suppress(InputError):
        deployment, calibration = deployment_of(labels), load_calibration(None)
        candidates = [step for step in order[:MOST_CANDIDATES] if not step.level.repeat]
        if choosing:
            # A level whose users queue needs minutes to settle, so it is a poor use of a few short points.
            running = {step: means(deployment, _load(step), calibration).running for step in candidates}
            candidates = [step for step in candidates if running[step] >= 0.8 * (step.level.concurrency or 0)]
        picks = most_informative([(deployment, _load(s)) for s in candidates], calibration, min(count, MOST_PICKS))
        order = list(dict.fromkeys([*(candidates[index] for index in picks), *order]))
    return order[:count]


def _spread_out(steps: list[Step]) -> list[Step]:
    """Workloads take turns, each with the load furthest from those it has had. Repeats come last."""
    places: dict[tuple[str, float], int] = {}
    for sweep_id in {step.sweep.sweep_id for step in steps}:
        loads = sorted({step.load for step in steps if step.sweep.sweep_id == sweep_id})
        distances = dict.fromkeys(range(len(loads)), math.inf)
        for place in range(len(loads)):
            del distances[chosen := max(distances, key=lambda index: distances[index])]
            distances = {index: min(distance, abs(index - chosen)) for index, distance in distances.items()}
            places[sweep_id, loads[chosen]] = place
    return sorted(steps, key=lambda step: (step.level.repeat, places[step.sweep.sweep_id, step.load]))


def _lengths(step: Step) -> tuple[float, float]:
    workload, script = step.sweep.workload, step.sweep.script
    inputs = [line.input_tokens for line in script if line.input_tokens] or [workload.input_tokens or DEFAULT_TOKENS]
    outputs = [line.output_tokens for line in script if line.output_tokens]
    return fmean(inputs), fmean(outputs or [workload.output_tokens or DEFAULT_TOKENS])


def _load(step: Step) -> Load:
    rate = None if step.level.concurrency else step.level.request_rate or trace_rate(step.sweep.script) or 1.0
    return Load(*_lengths(step), step.level.concurrency, rate, step.sweep.workload.cache_hit)


def weights_overflow(deployment: Deployment, gpu: str | None) -> str | None:
    """Why a start is hopeless, where that is certain. Anything closer is left for vLLM to try."""
    with suppress(InputError):
        known = deployment_of(declared_labels(deployment) | {"gpu": gpu})
        needed, held = weight_bytes(known.model).total, known.gpu.memory_bytes * known.tp * known.pp
        if needed > held and not _beyond_prediction(deployment):
            return (
                f"will not fit: its weights take {needed / 2**30:.0f} of {held / 2**30:.0f} GiB. Raise tp, or use fp8"
            )
    return None


def _beyond_prediction(deployment: Deployment) -> bool:
    """Whether it may fit although the predictor says not."""
    return bool(deployment.url or SHRINKS_WEIGHTS.search(f"{deployment.flags} {deployment.command}"))


def usd_per_hour(deployment: Deployment, gpu: str | None, machine_gpus: int) -> float | None:
    """The whole machine is billed, whichever of its GPUs are busy."""
    listed = load_prices().get(gpu or "")
    price = deployment.usd_per_gpu_hour or (listed.usd_per_gpu_hour if listed else None)
    return price and price * max(deployment.gpu_count, 0 if deployment.url else machine_gpus)


def budget_s(campaign: Campaign, hourly_usd: float | None) -> float:
    seconds = 60 * (campaign.budget_minutes or math.inf)
    if campaign.budget_usd:
        if not hourly_usd:
            raise InputError("a budget in dollars needs a price. Give usd_per_gpu_hour, or a budget in minutes.")
        seconds = min(seconds, 3600 * campaign.budget_usd / hourly_usd)
    return min(seconds, LONGEST_BUDGET_S) if seconds < math.inf else seconds


def plan_machine(
    campaign: Campaign, gpus: dict[str, str | None], hourly_usd: float | None, points: list[Point]
) -> list[Row]:
    """A row for each level on one machine, as a run would take them. `gpus` is by each deployment's identity."""
    clock_s, limit_s = 0.0, budget_s(campaign, hourly_usd)
    rows: list[Row] = []
    downloaded: set[str | None] = set()
    queues = [
        (d, _queue(campaign, d, gpus[d.identity], points, limit_s < math.inf, rows)) for d in campaign.deployments
    ]
    for (deployment, queue), until_s in turns([pair for pair in queues if pair[1]], lambda: clock_s, limit_s):  # noqa: B023
        start_s, count = _start_s(deployment, deployment.model in downloaded), 0
        while queue and clock_s + start_s + 60 * queue[0]["minutes"] <= limit_s:
            if count >= LEAST_LEVELS and clock_s >= until_s:
                break
            row = queue.pop(0)
            downloaded |= set() if deployment.random_weights or deployment.url else {deployment.model}
            row |= {name: row[name] + start_s / 60 for name in ("minutes", "max_minutes")}
            rows.append(row | {"usd": hourly_usd and hourly_usd * row["minutes"] / 60})
            clock_s, start_s, count = clock_s + 60 * row["minutes"], 0, count + 1
    over = {"action": "over the budget", "minutes": 0.0, "max_minutes": 0.0}
    return rows + [row | over for _, queue in queues for row in queue]


def _queue(
    campaign: Campaign, deployment: Deployment, gpu: str | None, points: list[Point], budgeted: bool, others: list[Row]
) -> list[Row]:
    """The rows to measure, in order. The rest go to `others`, each with its reason."""
    labels, steps = declared_labels(deployment) | {"gpu": gpu}, steps_of(campaign, deployment)
    missing, wanted = missing_steps(campaign, steps, points)
    ranked = rank(labels, missing, wanted) if budgeted or wanted < len(missing) else missing
    overflow = weights_overflow(deployment, gpu)
    rows = {step: _row(deployment, labels, step, overflow) for step in steps}
    for step, row in rows.items():
        if step not in ranked:
            row["action"] = "not picked" if step in missing else "done"
        if row["action"] != "measure":
            others.append(row | {"minutes": 0.0, "max_minutes": 0.0})
    return [rows[step] for step in (ranked if budgeted else steps) if rows[step]["action"] == "measure"]


def _row(deployment: Deployment, labels: Point, step: Step, overflow: str | None) -> Row:
    workload, load, level = step.sweep.workload, _load(step), step.level
    row: Row = {"deployment": str(deployment), "model": deployment.model, "gpu": labels["gpu"]}
    row |= {"input_tokens": load.input_tokens, "output_tokens": load.output_tokens, "cache_hit": load.cache_hit}
    row |= level._asdict() | {"sweep_id": step.sweep.sweep_id, "action": overflow or "measure"}
    row |= {"pred_output_tok_s": None, "usd": None}
    settle_s, window_s = SETTLE_S, 1.5 * MIN_WINDOW_S
    with suppress(InputError):
        known, calibration = deployment_of(labels, offline=False), load_calibration(None)
        try:
            mean = means(known, load, calibration)
            prompt_s = means(known, Load(load.input_tokens + load.output_tokens / 2, 2, 1), calibration).ttft_ms / 1e3
        except InputError as error:
            if not _beyond_prediction(deployment):
                row["action"] = overflow or f"will not fit: {str(error).rstrip('.')}"
        else:
            row["pred_output_tok_s"] = mean.output_tok_s
            settle_s += (
                mean.running * prompt_s if level.concurrency else min(mean.e2e_ms / 1e3, workload.max_duration_s)
            )
            if not mean.stable or mean.running < 0.8 * (level.concurrency or 0):
                window_s = workload.max_duration_s
    if (workload.input_tokens or 0) + (workload.output_tokens or 0) > labels.get("max_model_len", math.inf):
        row["action"] = f"will not fit: it is longer than --max-model-len {labels['max_model_len']}"
    if workload.start == "together" or workload.trace:
        settle_s = 0
    exact_s = workload.duration_s or (len(step.sweep.script) / load.rate if workload.trace and load.rate else None)
    around_s = max(settle_s, workload.warmup_s or 0) + workload.cooldown_s + BETWEEN_LEVELS_S
    row["minutes"] = (around_s + (exact_s or min(window_s, workload.max_duration_s))) / 60
    row["max_minutes"] = (around_s + (exact_s or workload.max_duration_s)) / 60
    return row


def _start_s(deployment: Deployment, downloaded: bool) -> float:
    if deployment.url or deployment.on_cpu_engine:
        return 0 if deployment.url else CPU_START_S
    with suppress(InputError):
        weights = weight_bytes(load_model(str(deployment.model))).total
        return START_S + (0 if deployment.random_weights or downloaded else weights / DOWNLOAD_BYTES_S)
    return START_S
