"""One run of a campaign: where it writes, what it found there, and what it has to tell."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from sweepfit.bench.campaign.levels import levels_of, missing_levels
from sweepfit.bench.campaign.machines import Machine
from sweepfit.bench.campaign.resume import check_same_campaign, finished_points
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.campaign import Campaign
from sweepfit.results.point import Point

log = logging.getLogger(__name__)


@dataclass
class CampaignRun:
    folder: Path  # which the caller locks
    began: float  # a time.monotonic(), from which the budget counts
    progress: bool = False
    finished: list[Point] = field(default_factory=list)  # by earlier runs
    errors: list[SweepfitError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def resume(self, campaign: Campaign) -> None:
        check_same_campaign(self.folder, campaign)
        self.finished, self.notes = finished_points(self.folder)

    def work_left(self, machine: Machine) -> Machine:
        """Without the deployments that are done, or that cannot fit: neither is worth a machine or a download."""
        campaign, done, skipped = machine.campaign, {point.point_id for point in self.finished}, []
        if campaign.budget_usd and (note := machine.price_note()):
            log.info(note)
        for deployment in campaign.deployments:
            _, wanted = missing_levels(campaign, levels_of(campaign, deployment), done)
            if overflow := machine.weights_overflow(deployment):
                self.errors.append(SweepfitError(f"{deployment}: it will not fit: {overflow}."))
            elif not wanted:
                log.info(f"{deployment}: every level is in {self.folder} already. Another --out starts afresh.")
            if overflow or not wanted:
                skipped.append(deployment)
        return machine.without(skipped)

    def nothing_measured(self) -> SweepfitError:
        bad_input = self.errors and all(isinstance(error, InputError) for error in self.errors)
        message = " ".join([*map(str, self.errors), *self.notes]) or "nothing was measured."
        return InputError(message) if bad_input else SweepfitError(message)
