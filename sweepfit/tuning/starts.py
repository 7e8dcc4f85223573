"""A search on this machine: the campaign's runner, given one start and one level at a time."""

import time
from dataclasses import replace

from sweepfit.bench.campaign.doctor import ready_here
from sweepfit.bench.campaign.levels import SweepLevel, sweep_ids
from sweepfit.bench.campaign.machines import Machine, needs_gpu
from sweepfit.bench.campaign.resume import check_same_gpu
from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.campaign.runner import DeploymentRunner
from sweepfit.bench.client.server import Server
from sweepfit.configs.workload import Level
from sweepfit.results import store
from sweepfit.tuning.search import Search, Start

MAX_FAILURES = 3


class _StartRunner(DeploymentRunner):
    def __init__(self, run: CampaignRun, search: Search, start: Start, users: int, deadline: float) -> None:
        super().__init__(run, search.machine.campaign, search.deployments[start.setting], deadline)
        self.search, self.start, self.first_users = search, start, users

    def left(self) -> tuple[list[SweepLevel], int]:
        self.search.take(store.read_points(self.run.folder))
        users = self.search.next_users(self.start) if self.start in self.search.points else self.first_users
        if not users or self._given_up:
            return [], 0
        return [SweepLevel(self.levels[0].sweep, Level(users, repeat=self.start.repeat))], 1

    def _pick(self, server: Server) -> list[SweepLevel]:
        return self.left()[0]


def tune_here(run: CampaignRun, machine: Machine) -> None:
    campaign, deadline = machine.campaign, run.began + machine.budget_s()
    defaults, search = campaign.deployments[0], Search(machine, store.read_points(run.folder))
    if machine.gpus and needs_gpu(defaults):
        check_same_gpu(run.folder, sweep_ids(campaign, campaign.alternatives), machine.gpus[0])
        if len(machine.gpus) > defaults.gpu_count:
            run.notes.append(f"Tuned on {defaults.gpu_count} of {len(machine.gpus)} GPUs. --gpus gives it more.")
    if not ready_here(run, run.work_left(machine).campaign):
        return
    hurried = False  # so the search leaves time for the two starts that confirm its leader
    while chosen := search.next_start(may_search=not hurried and len(search.failed) < MAX_FAILURES):
        (start, users), began, own = chosen, time.monotonic(), replace(run, errors=[])
        runner = _StartRunner(own, search, start, users, deadline)
        runner.measure(deadline)
        if runner.left()[1]:
            hurried = True
            break
        if not own.errors:
            now = time.monotonic()
            hurried |= 1 < len(search.searched) < search.tuning.starts and now + 3 * (now - began) > deadline
            continue
        search.failed.add(start.setting)
        if start.setting == search.defaults:
            run.errors += own.errors
        else:
            run.notes += [f"Skipped {error}" for error in own.errors]
    if hurried:
        run.notes.append("The budget ran out before the tuning ended. The same command goes on with it.")
