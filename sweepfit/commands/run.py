"""`sweepfit run`: a campaign from start to end. Measure, audit, fit and report."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.secrets import shown_url
from sweepfit.common.validation import AS_GIVEN, Number, Whole
from sweepfit.results.point import Point

if TYPE_CHECKING:
    from sweepfit.bench.campaign.plan import Plan
    from sweepfit.commands.predict import Answer
    from sweepfit.configs.campaign import Campaign

log = logging.getLogger(__name__)

SHIPPED = "quickstart, calibration, gpt-oss-20b, gemma-3, cache-hit, cliff or long-protocol"
BLANK_IS_NONE = BeforeValidator(lambda value: value or None)


class MachineOptions(Options):
    """Where a campaign runs, and for how long."""

    random_weights: Annotated[bool, Option("Download no weights.")] = False
    budget_minutes: Annotated[float | None, Option("A hard stop, in minutes.")] = None
    budget_usd: Annotated[Number | None, Option("A hard stop, in dollars.")] = None
    dry_run: Annotated[bool, Option("List what would run, its time and its cost.")] = False
    host: Annotated[str | None, Option("Measure there, through ssh: user@box.", metavar="HOST")] = None
    sky: Annotated[str | None, Option("Rent machines there with SkyPilot: runpod, any...", metavar="CLOUD")] = None
    on_finish: Annotated[str | None, Option("Run in a shell here once the results are safe.", metavar="COMMAND")] = None
    skip_check: Annotated[tuple[str, ...] | str, Option("Overrule these checks of the machine.", repeats=True)] = ()
    progress: bool = False

    @property
    def skips(self) -> list[str]:
        return re.findall(
            r"[^,\s]+", self.skip_check if isinstance(self.skip_check, str) else ",".join(self.skip_check)
        )


class _Campaign(Options):
    """What takes the place of a campaign's key is checked as that key is."""

    campaign: Annotated[str | Path, AS_GIVEN, Argument(f"a YAML file, or {SHIPPED}.")]
    out: Annotated[Path | None, BLANK_IS_NONE, Option("Results folder. [runs/CAMPAIGN]")] = None
    model: Annotated[str | None, Option("This model, in place of the campaign's.")] = None
    gpu: Annotated[str | None, Option("The GPU; deployments on others are left out.")] = None
    tp: Annotated[Whole | None, Option("This tensor-parallel size.")] = None
    engine: Annotated[str | None, Option("Start this engine: vllm or sglang.")] = None
    url: Annotated[str | None, Option("Measure this server; start none.", metavar="URL")] = None


class RunOptions(MachineOptions, _Campaign):
    pass


@dataclass
class RunResult:
    out: str
    points: list[Point]
    calibration: str | None  # the file's path, as is `report`
    prediction: "Answer | None"  # for a level that was not measured
    report: str | None
    errors: list[str]
    notes: list[str]


def run(options: RunOptions) -> "RunResult | Plan":
    """Measures what `out` lacks of a campaign, a file or a shipped name. docs/campaigns.md lists the keys returned."""
    began = time.monotonic()
    from sweepfit.bench.campaign.plan import plan_campaign
    from sweepfit.bench.campaign.runner import measure_here
    from sweepfit.bench.remote.dispatch import check_place

    campaign, folder = _load(options)
    check_place(campaign, options.host, options.sky)
    if options.dry_run:
        return plan_campaign(campaign, folder, here=not (options.host or options.sky))
    return carry_out(options, campaign, folder, began, measure_here)


def carry_out(
    options: MachineOptions, campaign: "Campaign", folder: Path, began: float, measure_here: Callable[..., None] | None
) -> RunResult:
    """With no `measure_here` the measuring is over, and no machine is reached or rented."""
    from sweepfit.bench.campaign.machines import machines_by_gpu, this_machine
    from sweepfit.bench.campaign.run import CampaignRun
    from sweepfit.bench.campaign.unattended import finish, unattended
    from sweepfit.bench.remote import dispatch, skypilot
    from sweepfit.commands.analysis import analyse
    from sweepfit.results import store

    host, sky = options.host, options.sky
    # Whatever is wrong with the request is raised now, while nothing has been started.
    work = CampaignRun(folder, began, options.progress)
    if not measure_here:
        measure = None
    elif host:
        measure = partial(dispatch.measure_on_host, work, campaign, host)
    elif sky:
        skypilot.find_sky()
        measure = partial(dispatch.measure_on_sky, work, machines_by_gpu(campaign), sky)
    else:
        measure = partial(measure_here, work, machine := this_machine(campaign))
        machine.budget_s()
    with unattended(folder, options.progress):
        work.resume(campaign)
        try:
            if measure:
                measure()
        except SweepfitError as error:
            if host:  # the machine may hold results that did not get here, so on_finish must not end it
                kind = InputError if isinstance(error, InputError) else SweepfitError
                raise kind(f"{error} {_still_up(options)}") from error
            work.errors.append(error)
        except Exception:  # a fault of ours must not leave the bill running
            if not host:
                finish(work, options.on_finish)
            raise
        points = store.read_points(folder)
        calibration, prediction, report = analyse(work, points, predicts=not campaign.tuning)
        finish(work, options.on_finish)
    if host and not options.on_finish:
        work.notes.append(_still_up(options))
    if not points:
        raise work.nothing_measured()
    return RunResult(str(folder), points, calibration, prediction, report, list(map(str, work.errors)), work.notes)


def measure_campaign(campaign: str | Path, out: str | Path | None = None, progress: bool = False) -> list[Point]:
    """`sweepfit bench CAMPAIGN`: the measuring alone. If a deployment fails, it raises once the others are done."""
    from sweepfit.bench.campaign.machines import this_machine
    from sweepfit.bench.campaign.run import CampaignRun
    from sweepfit.bench.campaign.runner import measure_here
    from sweepfit.bench.campaign.unattended import unattended
    from sweepfit.results import store

    loaded, folder = _load(RunOptions.of(campaign=campaign, out=out))
    work, machine = CampaignRun(folder, time.monotonic(), progress), this_machine(loaded)
    with unattended(folder, progress):
        work.resume(loaded)
        measure_here(work, machine)
        if not (points := store.read_points(folder)):
            raise work.nothing_measured()
        for note in [*work.notes, f"Results are in {folder}"]:
            log.info(note)
    if work.errors:
        raise SweepfitError(" ".join(map(str, work.errors)))
    return points


def _load(options: RunOptions) -> tuple["Campaign", Path]:
    """The campaign as the options change it, and its results folder."""
    from sweepfit.bench.campaign.machines import on_tpu_slices
    from sweepfit.bench.engine.telemetry import gpu_names
    from sweepfit.configs.campaign import load_campaign
    from sweepfit.configs.server import CPU

    name = options.campaign
    if name == "quickstart" and not (options.host or options.url or options.gpu == CPU) and gpu_names():
        name = "quickstart-gpu"
    keys = options.model_dump(include={"model", "gpu", "tp", "engine", "url", "budget_minutes", "budget_usd"})
    campaign = on_tpu_slices(
        load_campaign(name, random_weights=options.random_weights or None, skip_checks=options.skips, **keys)
    )
    url = options.url and shown_url(options.url)
    named = options.model or url, options.gpu, f"tp{options.tp}" if options.tp else None, options.engine
    return campaign, options.out or default_folder(campaign.name, *named)


def default_folder(*parts: str | None) -> Path:
    title = "-".join(part.partition("://")[2] or part for part in parts if part)
    return Path("runs", re.sub(r"[^\w.]+", "-", title).strip("-.")[:120])


def _still_up(options: MachineOptions) -> str:
    advice = "--on-finish was not run." if options.on_finish else "Shut it down, or have --on-finish do that next time."
    return f"{options.host} is still up, and billing if it is rented. {advice}"
