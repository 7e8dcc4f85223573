"""The Size view: the fleet, whose headline follows the typing, and the options, which take a search."""

from dataclasses import replace
from typing import Any

from sweepfit.commands.size import SizeOptions, size
from sweepfit.common.records import plain
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import BITS
from sweepfit.predict.answer import answers
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import OperatingPoint, SizedFleet, Sizing
from sweepfit.predict.sizing.search import Detail
from sweepfit.web.prediction import around_cliff
from sweepfit.web.shown import Shown, shown_prediction

# What the search for options leaves out: the fields that describe one GPU, and what an earlier option brought.
OF_ONE_GPU = {"gpu", "tp", "pp", "usd_per_gpu_hour", "tokens_per_gpu_s", "option_weights", "option_kv", "option_draft"}


def fleet(arguments: dict[str, Any], detail: Detail) -> Any:
    """The command's answer, with the formats that are narrower than the model's own, and in full, the cliff."""
    answer, model, gpu = size(SizeOptions.of(**arguments), detail), arguments.get("model"), arguments.get("gpu")
    assert isinstance(answer, Sizing), "the form takes no budget"
    point = answer.outcome.operating_point if isinstance(answer.outcome, SizedFleet) else None
    return plain(answer) | {
        "only_gpu": gpu.name if model and isinstance(gpu, Accelerator) else None,  # the others take a search
        "narrower": [name for name, bits in BITS.items() if model and bits < BITS[model.weight_dtype]],
        "cliff": _cliff(answer.fleet, point) if detail == "all" and answer.fleet and point else [],
    }


def _cliff(fleet: Fleet, point: OperatingPoint) -> list[Shown]:
    """One replica, under more and more users."""
    if not point.users:
        return []
    load, counts = fleet.load(fleet.demand, 1), around_cliff(point.users, point.cliff_users)
    loads = [replace(load, mode="steady", rate=None, concurrency=users) for users in counts]
    predictions = answers(fleet.deployment, loads, fleet.calibration)
    return [{"concurrency": users} | shown_prediction(one) for users, one in zip(counts, predictions, strict=True)]
