"""What `--host` and `--sky` run on the other machine: python -m ... BUNDLE RESULTS OUTCOME BEGAN_AT."""

import json
import sys
import time
from pathlib import Path

from sweepfit.bench.campaign.machines import Session, merge_points, this_machine
from sweepfit.bench.campaign.unattended import unattended
from sweepfit.common.errors import SweepfitError
from sweepfit.common.files import write_text
from sweepfit.configs.campaign import load_campaign
from sweepfit.results import store


def main(bundle: str, results: str, outcome: str, began_at: str) -> None:
    session = Session(Path(results), time.monotonic() - max(0, time.time() - float(began_at)), progress=True)
    try:
        with unattended(session.folder, progress=True):
            merge_points(session.folder, store.read_points(Path(bundle)))
            machine, session.notes = this_machine(load_campaign(Path(bundle, "campaign.json")))
            session.measure_here(machine)
    except SweepfitError as error:
        session.errors.append(error)
    except KeyboardInterrupt:
        session.errors.append(SweepfitError("the job was stopped there. Run the same command to go on."))
    write_text(Path(outcome), json.dumps({"errors": list(map(str, session.errors)), "notes": session.notes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
