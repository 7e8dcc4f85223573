"""Results that come from another machine. A point enters the folder only together with its own requests."""

import shutil
import threading
from dataclasses import dataclass, field
from pathlib import Path

from sweepfit.bench.campaign.resume import merge_points
from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.common.files import replacing
from sweepfit.results import store

_merging = threading.Lock()  # machines work side by side


@dataclass
class Inbox:
    run: CampaignRun
    scratch: Path  # where requests wait for their point
    sweep_ids: set[str]  # of the work that the machine was given
    refused: list[str] = field(default_factory=list)  # what is wrong with each point that could not be taken

    def keep(self, name: str, content: bytes) -> None:
        with replacing((self.run.folder if name.startswith("logs/") else self.scratch) / name) as draft:
            draft.write_bytes(content)
        if name == store.POINTS_FILE:
            with _merging:
                self._take_points()

    def _take_points(self) -> None:
        folder, known, self.refused = self.run.folder, [], []
        finished_on = {point.point_id: point.date or "" for point in self.run.finished}
        for point in store.read_points(self.scratch):
            # The machine may still hold an older try at a level that has since been measured elsewhere.
            if point.sweep_id not in self.sweep_ids or (point.date or "") < finished_on.get(point.point_id, ""):
                continue
            if not store.damaged_requests(self.scratch, point):
                with store.staging(folder, str(point.point_id)) as staged:
                    with replacing(staged) as draft:
                        shutil.move(store.requests_path(self.scratch, str(point.point_id)), draft)
                    merge_points(folder, [point])
            elif not store.damaged_requests(folder, point):
                known.append(point)  # its requests came earlier, and it may have been marked as a crash since
            elif point.point_id not in finished_on:
                self.refused.append(f"{point.point_id} came without its requests. The same command measures it again.")
        merge_points(folder, known)
