"""`sweepfit doctor`: the checks that `run` makes of a machine, and nothing else."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import AS_GIVEN, Whole

if TYPE_CHECKING:
    from sweepfit.bench.campaign.doctor import Finding

NO_MODEL = "(no model was given)"


class DoctorOptions(Options):
    campaign: Annotated[str | Path | None, AS_GIVEN, Argument("check for this campaign, as `run` takes it.")] = None
    model: Annotated[str | None, Option("Check the access to this model, and room for it.")] = None
    gpu: Annotated[str | None, Option("The GPU that it should have.")] = None
    tp: Annotated[Whole | None, Option("This tensor-parallel size.")] = None
    engine: Annotated[str | None, Option("vllm or sglang.")] = None
    host: Annotated[str | None, Option("Check there, through ssh: user@box.", metavar="HOST")] = None


def doctor(options: DoctorOptions) -> "list[Finding]":
    """Each finding has a `check`, a `status` and a `message`. A status of `problem` would stop a run."""
    from sweepfit.bench.campaign.doctor import Finding, examine
    from sweepfit.bench.remote.dispatch import examine_host
    from sweepfit.configs.campaign import load_campaign

    keys = options.model_dump(include={"model", "gpu", "tp", "engine"})
    if not (options.campaign or options.model):
        keys["model"] = NO_MODEL
    campaign = load_campaign(options.campaign or "calibration", **keys)
    findings = examine(campaign) if options.host is None else examine_host(campaign, options.host)
    unasked = Finding("access", "unknown", "Give --model or a campaign, to check the access to a model and its room.")
    return [unasked if NO_MODEL in finding.message else finding for finding in findings]
