"""What no measurement stands behind. Each gap widens the intervals, and the answer names it."""

from collections.abc import Iterator
from typing import NamedTuple

from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.defaults import scheduler_limits


class Gap(NamedTuple):
    what: str
    kinds: tuple[str, ...]  # of the coefficients that it leaves open


def gaps(deployment: Deployment, calibration: Calibration) -> Iterator[Gap]:
    if calibration.find(deployment):
        return
    gpu, engine = deployment.gpu, deployment.engine
    if engine.name not in calibration.offsets.get("engine", ()):
        yield Gap(f"the engine {engine.label!r}, which is taken to be an average one", ("host", "launch", "scheduler"))
    if gpu.vendor not in calibration.offsets.get("vendor", ()):
        what = f"a device like {gpu.name}, which is taken to be as efficient as a GPU"
        old = "what this older calibration did not measure"  # it names no vendors
        yield Gap(what if calibration.model_version > 1 else old, ("matrix", "attention"))
    if deployment.spans_machines:
        yield Gap(f"ranks beyond one machine's {gpu.node_gpus}", ("link",))
    if deployment.pp > 1:
        yield Gap("pipelines", ("link", "form"))
    if deployment.dp > 1 and deployment.ep > deployment.tp:
        yield Gap("experts that are spread over replicas", ("experts", "link", "host"))
    if deployment.prefill_gpus:
        yield Gap("separate prefill and decode", ("link", "host", "launch"))
    if deployment.model.index_topk:
        yield Gap("sparse attention", ("attention",))
    if engine.eager:
        yield Gap("eager mode", ("launch",))


def gap_notes(deployment: Deployment, calibration: Calibration) -> list[str]:
    measured = calibration.find(deployment)
    if measured and all(point.from_production for point in measured.points):
        highest = max(point.request_rate or 0 for point in measured.points)
        note = f"This rests on production traffic of up to {highest:,.3g} requests/s for a replica."
        if not deployment.max_num_seqs:
            note += f" Metrics do not reveal max_num_seqs: give it, unless it is {scheduler_limits(deployment)[0]:,}."
        if deployment.model.experts:
            note += " Past that the experts' cost is a guess: plan on the interval's slow end, or measure a full load."
        return [note]
    missing = "; ".join(gap.what for gap in gaps(deployment, calibration))
    return [f"The interval is wider, as little or no data covers {missing}."] if missing else []
