"""`sweepfit tune`: the engine's settings that serve a workload best within latency targets, by measuring."""

import math
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from sweepfit.commands.compare import Percentile
from sweepfit.commands.run import BLANK_IS_NONE, MachineOptions, RunResult, carry_out, default_folder
from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import Number, Whole, validated
from sweepfit.configs.campaign import Campaign, CampaignFile
from sweepfit.configs.server import CPU, ServerSpec
from sweepfit.configs.traces import TraceOptions
from sweepfit.configs.tuning import TAIL_WINDOW_S, Setting, Tuning
from sweepfit.configs.workload import Workload

if TYPE_CHECKING:
    from sweepfit.bench.campaign.plan import Plan
    from sweepfit.tuning.search import Search

_UNUSED = ("concurrency", "rate", "arrivals", "repeats", "prompts", *TraceOptions.model_fields)  # of a workload's
Gpus = Annotated[Whole, Field(ge=1, le=64)]
Verdict = Literal["better", "no better", "unconfirmed", "none meets"]


class _Engine(Options):
    """Apart only so that these come first in the help."""

    model: Annotated[str, Option("A Hugging Face id or a folder.")]
    out: Annotated[Path | None, BLANK_IS_NONE, Option("Results folder. [runs/tune-MODEL]")] = None
    gpu: Annotated[str | None, Option("The card, for --sky or a dry run; or CPU.")] = None
    gpus: Annotated[Gpus | None, Option("GPUs to lay it out on. [--tp, or all here; 1 elsewhere]")] = None
    tp: Annotated[Gpus | None, Option("Tensor-parallel size of the defaults. [the widest]")] = None
    flags: Annotated[str | None, Option("Your flags for vllm serve: the defaults to beat.", metavar="FLAGS")] = None
    command: Annotated[str | None, Option("What starts the engine, as in a campaign.", metavar="COMMAND")] = None
    allow_fp8_cache: Annotated[bool, Option("Try an FP8 KV cache, which can change the model's answers.")] = False
    starts: Annotated[Whole, Field(ge=2, le=50), Option("Settings to measure, before the best is confirmed.")] = 5
    percentile: Annotated[Percentile | None, Option("Of the targets: 50, 95 or 99. [the mean]")] = None
    usd_per_gpu_hour: Annotated[Number | None, Option("Your price, for --budget-usd.")] = None


class TuneOptions(MachineOptions, Workload, _Engine):
    @classmethod
    def marks(cls) -> dict[str, Option | Argument]:
        marks = {name: mark for name, mark in super().marks().items() if name not in _UNUSED}
        return marks | {f"{name.lower()}_target_ms": Option(f"The {name} to stay under.") for name in ("TTFT", "TPOT")}


@dataclass
class Trial:
    """One engine start, at the edge of the targets."""

    flags: str
    purpose: Literal["search", "confirm"]
    output_tok_s: float
    users: int
    remark: str | None


@dataclass
class TuneResult(RunResult):
    verdict: Verdict
    command: str | None  # to use: the defaults', unless another is better
    leader: str  # the command that did best in the search
    changes_answers: bool  # the leader has an FP8 cache
    output_tok_s: float  # of `command`, as is `users`
    users: int
    gain: float | None  # of the leader over the defaults, as a share, with its 95% interval
    gain_lo: float | None
    gain_hi: float | None
    trials: list[Trial]


def tune(options: TuneOptions) -> "TuneResult | Plan":
    """Measures the most promising settings, and confirms the best. docs/tune.md lists the keys returned."""
    began = time.monotonic()
    from sweepfit.bench.campaign.machines import Machine
    from sweepfit.bench.campaign.resume import check_same_campaign
    from sweepfit.bench.remote.dispatch import check_place
    from sweepfit.results import store
    from sweepfit.tuning.search import Search
    from sweepfit.tuning.starts import tune_here

    campaign, folder = _campaign(options), options.out or default_folder("tune", options.model, options.gpu)
    check_place(campaign, options.host, options.sky)
    search = Search(Machine(campaign))
    if folder.is_dir():
        check_same_campaign(folder, campaign)
        search.take(store.read_points(folder))
    if options.dry_run:
        return _plan(search, folder, here=not (options.host or options.sky))
    finished = search.points and not search.next_start()
    result = carry_out(options, campaign, folder, began, None if finished else tune_here)
    search.take(result.points)
    return _conclude(search, result)


def _campaign(options: TuneOptions) -> Campaign:
    from sweepfit.bench.engine.telemetry import gpu_names
    from sweepfit.configs.models.lookup import load_model

    if unused := [name for name in _UNUSED if getattr(options, name) != Workload.model_fields[name].default]:
        raise InputError(f"tune chooses its own levels, of generated prompts. Leave out {unused[0]}.", unused[0])
    if not options.has_target:
        raise InputError("tune needs a target. Give --ttft-target-ms, --tpot-target-ms or both.", "tpot_target_ms")
    if not (options.budget_minutes or options.budget_usd or options.dry_run):
        raise InputError("tune needs a budget. Give --budget-minutes or --budget-usd.", "budget_minutes")
    budgets = options.model_dump(include={"budget_minutes", "budget_usd"})
    file = validated(CampaignFile, budgets | {"skip_checks": options.skips})
    keys = {"model", "gpu", "flags", "command", "random_weights", "usd_per_gpu_hour"}
    defaults = validated(ServerSpec, options.model_dump(include=keys, exclude_none=True))
    if defaults.gpu_count > 1 or defaults.engine_name != "vllm":
        raise InputError("tune starts vLLM, and chooses its layout. Give that with --gpus and --tp.", "flags")
    here = not (options.host or options.sky or defaults.gpu == CPU)
    gpus = options.gpus or options.tp or (here and len(gpu_names())) or 1
    tp = options.tp or gpus
    if tp > 1 and not options.tp:
        with suppress(InputError):  # vLLM starts only if its ranks share the heads evenly
            tp = math.gcd(gpus, load_model(options.model).heads)
    replicas, spare = divmod(gpus, tp)
    if spare:
        raise InputError(f"--tp must divide the {gpus} GPUs, and {tp} does not.", "tp")
    flags = f"{defaults.flags} --data-parallel-size {replicas}".strip() if replicas > 1 else defaults.flags
    defaults = defaults.model_copy(update={"tp": tp if tp > 1 else None, "flags": flags})
    load = options.model_dump(include=set(Workload.model_fields))
    if options.percentile in TAIL_WINDOW_S and not options.model_fields_set & {"duration_s", "max_duration_s"}:
        load["duration_s"] = max(TAIL_WINDOW_S[options.percentile], options.max_duration_s)
    workload = Workload(**load)
    tuning = Tuning(options.percentile, options.starts, options.allow_fp8_cache)
    return Campaign("tune", (defaults,), (workload,), **budgets, skip_checks=file.skip_checks, tuning=tuning)


def _plan(search: "Search", folder: Path, here: bool) -> "Plan":
    """As if the predictor were right."""
    from sweepfit.bench.campaign.machines import Machine, this_machine
    from sweepfit.bench.campaign.plan import plan_campaign
    from sweepfit.tuning.search import FIRST_USERS

    campaign = search.machine.campaign
    search.machine = this_machine(campaign) if here and not campaign.deployments[0].gpu else Machine(campaign)
    forecast = search.forecast()
    guesses = {one: forecast.guess(one) for one in search.candidates(forecast)}
    ranked = dict.fromkeys([search.defaults, *search.searched, *sorted(guesses, key=guesses.__getitem__, reverse=True)])
    users = (first := forecast.guess(search.defaults)).users or FIRST_USERS
    levels = tuple(dict.fromkeys(max(round(users * share), 1) for share in (0.85, 1, 1.15)))
    likely = replace(
        campaign,
        deployments=tuple(search.deployments[one] for one in ranked)[: search.tuning.starts],
        workloads=(campaign.workloads[0].model_copy(update={"concurrency": levels}),),
    )
    plan = plan_campaign(likely, folder, here)
    if not any(guess.users for guess in (first, *guesses.values())) and plan.levels[0].pred_output_tok_s:
        plan.notes.append("No setting is predicted to meet the targets, even for one user. Check them first.")
    plan.notes.append("Each result changes what is measured next. Confirming a gain takes 2 or 4 starts more.")
    return plan


def _conclude(search: "Search", result: RunResult) -> TuneResult:
    from sweepfit.bench.engine.command import settings_flags
    from sweepfit.tuning.search import MAX_ROUNDS

    def flags(setting: Setting) -> list[str]:
        return settings_flags(search.deployments[setting].model_copy(update={"random_weights": False}))

    def command(setting: Setting) -> str:
        return shlex.join(["vllm", "serve", str(search.deployments[setting].model), *flags(setting)])

    leader, defaults = search.leader(), search.defaults
    gain, fresh = search.gain(leader), range(1, MAX_ROUNDS + 1)
    usable = {one for one, edge in search.searched.items() if edge.users} - search.crashed
    verdict: Verdict = "unconfirmed"
    if leader in usable and (gain.low > 0 if gain else defaults not in usable and search.found(leader, fresh)):
        verdict = "better"
    elif gain or (leader == defaults and usable and sum(edge.found for edge in search.searched.values()) > 1):
        verdict = "no better"
    elif not usable and all(edge.found for edge in search.searched.values()):
        verdict = "none meets"
    chosen = leader if verdict == "better" or defaults not in usable else defaults
    edges = (search.found(chosen, fresh) or [search.searched[chosen]]) if chosen in usable else []
    trials = []
    for (setting, repeat), edge in search.edges.items():
        remarks = {"crashed": setting in search.crashed, "at least": not edge.found, "FP8 cache": setting.fp8_cache}
        remark = ", ".join(name for name, holds in remarks.items() if holds) or None
        name = "the defaults" if setting == defaults else shlex.join(flags(setting))
        trials.append(Trial(name, "confirm" if repeat else "search", edge.output_tok_s, edge.users, remark))
    value, low, high = gain or (None, None, None)
    return TuneResult(
        **vars(result),
        verdict=verdict,
        command=command(chosen) if edges else None,
        leader=command(leader),
        changes_answers=leader.fp8_cache,
        output_tok_s=fmean([edge.output_tok_s for edge in edges] or [0]),
        users=min([edge.users for edge in edges] or [0]),
        gain=value,
        gain_lo=low,
        gain_hi=high,
        trials=trials,
    )
