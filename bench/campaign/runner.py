"""A campaign on this machine: each deployment in turn has its missing levels measured."""

import logging
import math
import subprocess
import time
from collections.abc import Iterable

from sweepfit.bench.campaign.doctor import ready_here
from sweepfit.bench.campaign.levels import SweepLevel, levels_of, missing_levels, sweep_ids
from sweepfit.bench.campaign.machines import MIN_LEVELS, Machine, needs_gpu, time_slices
from sweepfit.bench.campaign.priority import best_levels
from sweepfit.bench.campaign.resume import check_same_gpu, check_same_server, record_crash
from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.campaign.serving import check_model, serving
from sweepfit.bench.client.server import Server, generates
from sweepfit.bench.engine.process import EngineProcess
from sweepfit.bench.level import OutOfTime
from sweepfit.bench.progress import Progress
from sweepfit.bench.sweep import Sweep
from sweepfit.common.errors import InputError, SweepfitError, WriteError
from sweepfit.configs.campaign import Campaign
from sweepfit.configs.server import ServerSpec
from sweepfit.results.point import Point

log = logging.getLogger(__name__)


def measure_here(run: CampaignRun, machine: Machine) -> None:
    campaign, deadline = machine.campaign, run.began + machine.budget_s()
    run.notes += machine.left_out
    if machine.gpus:
        check_same_gpu(run.folder, sweep_ids(campaign, filter(needs_gpu, campaign.deployments)), machine.gpus[0])
    ready = ready_here(run, run.work_left(machine).campaign)
    runners = [DeploymentRunner(run, campaign, deployment, deadline) for deployment in ready]
    for runner, until in time_slices(runners, time.monotonic, deadline):
        runner.measure(until)
    if left := sum(runner.left()[1] for runner in runners):
        run.notes.append(f"The budget ran out with {left} levels left. The same command measures them.")


class DeploymentRunner:
    """Times are readings of time.monotonic()."""

    def __init__(self, run: CampaignRun, campaign: Campaign, deployment: ServerSpec, deadline: float) -> None:
        self.run, self.campaign, self.deployment, self.deadline = run, campaign, deployment, deadline
        self.levels = levels_of(campaign, deployment)
        # Both hold the ids of points.
        self._done = {point.point_id for point in run.finished}
        self._given_up: set[str] = set()
        self._slice_end, self._measured_in_slice = deadline, 0

    def left(self) -> tuple[list[SweepLevel], int]:
        """The levels that could still be measured, and how many of them are wanted."""
        missing, wanted = missing_levels(self.campaign, self.levels, self._done)
        missing = [level for level in missing if level.point_id not in self._given_up]
        return missing, min(wanted, len(missing))

    def measure(self, until: float) -> None:
        """Starts no new level after `until`. Raises only where no other deployment could go on either."""
        self._slice_end, self._measured_in_slice = until, 0
        while self._has_work():
            try:
                with serving(self.deployment, self.run.folder / "logs", self.deadline) as (server, engine):
                    if "model" not in self.campaign.skip_checks:
                        self.run.notes += check_model(self.deployment, server) - set(self.run.notes)
                    check_same_server(self.run.folder, {sweep.sweep_id for sweep, _ in self.levels}, server.labels)
                    prepared: list[Sweep] = []
                    while self._measure_on(server, engine, prepared) and self._has_work():
                        pass  # a workload was refused, and others are picked in its place
            except (OutOfTime, subprocess.TimeoutExpired):
                self.deadline = -math.inf
            except WriteError:
                raise
            except SweepfitError as error:
                self._fail(self.levels, error)

    def _has_work(self) -> bool:
        return self.left()[1] > 0 and self._has_time()

    def _has_time(self) -> bool:
        now = time.monotonic()
        return now < self.deadline and (now < self._slice_end or self._measured_in_slice < MIN_LEVELS)

    def _give_up(self, levels: Iterable[SweepLevel]) -> None:
        self._given_up |= {level.point_id for level in levels}

    def _fail(self, levels: list[SweepLevel], error: SweepfitError) -> None:
        if time.monotonic() > self.deadline:
            return  # the budget is to blame
        self._give_up(levels)
        kind = InputError if isinstance(error, InputError) else SweepfitError
        self.run.errors.append(kind(f"{self.deployment}: {error}"))
        log.info(self.run.errors[-1])

    def _pick(self, server: Server) -> list[SweepLevel]:
        """Under a budget the best come first. Otherwise they keep the campaign's order."""
        (levels, wanted), budgeted = self.left(), self.deadline < math.inf
        if wanted == len(levels) and not budgeted:
            return levels
        best = best_levels(server.labels, levels, wanted)
        if len(best) < wanted:  # the others are too long for the server
            self._give_up(set(levels) - set(best))
        return best if budgeted else [level for level in levels if level in best]

    def _measure_on(self, server: Server, engine: EngineProcess | None, prepared: list[Sweep]) -> bool:
        """False if the engine died. It adds to `prepared`, the sweeps that have sent their test request."""
        picked, folder = self._pick(server), self.run.folder
        progress = Progress(len(picked)) if self.run.progress else None
        for sweep, level in picked:
            if sweep.point_id(level) in self._given_up or not self._has_time():
                continue
            sweep.progress = progress
            if sweep not in prepared:
                try:
                    sweep.prepare(server)
                except SweepfitError as error:
                    self._fail([other for other in self.levels if other.sweep is sweep], error)
                    if not generates(server):
                        return False
                    continue
                prepared.append(sweep)
            point = sweep.measure(level, folder, self.deadline)
            self._measured_in_slice += 1
            if sweep.server_died(point):
                self._after_crash(SweepLevel(sweep, level), point, engine)
                return False
            self._done.add(point.point_id)
        for sweep in prepared:
            if self._has_time():
                levels = [level for its_sweep, level in picked if its_sweep is sweep]
                sweep.measure_cold_levels_again(levels, folder, self.deadline)
        return True

    def _after_crash(self, crashed: SweepLevel, point: Point, engine: EngineProcess | None) -> None:
        note = f"the engine crashed at {crashed.level}: {engine.why_dead() if engine else 'it stopped generating'}"
        record_crash(self.run.folder, point, note)
        if engine:
            same_sweep = [other for other in self.levels if other.sweep.sweep_id == point.sweep_id]
            self._give_up(other for other in same_sweep if other.level.load >= crashed.level.load)
        else:
            self._give_up(self.levels)
        then = "Higher levels were left out" if engine else "Restart it, and run the same command for the rest"
        self.run.notes.append(f"{self.deployment}: {note}. {then}.")
        log.info(self.run.notes[-1])
