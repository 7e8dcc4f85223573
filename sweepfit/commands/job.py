"""What `--host` and `--sky` run on the other machine: python -m ... BUNDLE RESULTS OUTCOME BEGAN_AT."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from sweepfit.bench.campaign.machines import this_machine
from sweepfit.bench.campaign.resume import finished_points, merge_points
from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.campaign.runner import measure_here
from sweepfit.bench.campaign.unattended import unattended
from sweepfit.bench.remote.agent import Outcome, as_json
from sweepfit.common.errors import SweepfitError
from sweepfit.common.files import write_text
from sweepfit.configs.campaign import load_campaign
from sweepfit.configs.tuning import Tuning
from sweepfit.results import store


def main(bundle: str, results: str, outcome: str, began_at: str) -> None:
    run = CampaignRun(Path(results), time.monotonic() - max(0, time.time() - float(began_at)), progress=True)
    try:
        with unattended(run.folder, progress=True):
            merge_points(run.folder, at_home := store.read_points(Path(bundle)))
            run.finished, run.notes = finished_points(run.folder, elsewhere={point.point_id for point in at_home})
            campaign, measure = load_campaign(Path(bundle, "campaign.json")), measure_here
            if (path := Path(bundle, "tuning.json")).exists():
                from sweepfit.tuning.starts import tune_here as measure

                campaign = replace(campaign, tuning=Tuning(*json.loads(path.read_text())))
            measure(run, this_machine(campaign))
    except SweepfitError as error:
        run.errors.append(error)
    except KeyboardInterrupt:
        run.errors.append(SweepfitError("the job was stopped there. Run the same command to go on."))
    write_text(Path(outcome), as_json(Outcome(list(map(str, run.errors)), run.notes)))


if __name__ == "__main__":
    main(*sys.argv[1:])
