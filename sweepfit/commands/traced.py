"""What a trace amounts to on one deployment, for `predict`."""

import math
from typing import Any, NamedTuple

from sweepfit.configs.conversations import SETTINGS
from sweepfit.configs.labels import Labels
from sweepfit.configs.traces import Trace
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.prediction import Estimate
from sweepfit.predict.reuse import replica_cache_tokens, scattered_hit
from sweepfit.predict.rows import find_stand_in, implied
from sweepfit.predict.sizing.trace import trace_summary
from sweepfit.predict.trace import TraceProfile

_POOL_ENDS = (0.8, 1.1)  # about the 80% interval of a pool that is only counted, over its count


class Traced(NamedTuple):
    labels: dict[str, Any]  # of the load
    rates: tuple[float, ...] = ()  # the mean, and the peak as a rate of mean requests
    notes: list[str] = []  # noqa: RUF012
    shared_tokens: float = math.inf
    hit: Estimate | None = None
    rate_factor: float = 1  # see TraceProfile


def traced(trace: Trace, asked: Labels, calibration: Calibration, own_lengths: bool) -> Traced:
    asked = implied(asked, calibration) | asked
    deployment = calibration.settle(find_stand_in(asked, calibration) or deployment_of(asked, offline=False))[0]
    profile = TraceProfile(trace, deployment.model)
    labels = {} if own_lengths else {"input_spread": profile.spread.input, "output_spread": profile.spread.output}
    if talk := profile.conversations:
        labels |= {name: getattr(talk, name) for name in (*SETTINGS, "output_tokens")}
        return Traced(labels, notes=profile.notes, rate_factor=profile.rate_factor)
    held = deployment.dp * replica_cache_tokens(deployment, profile.input_tokens, asked.kv_offload_gib or 0)
    shared, scattered = profile.shared_tokens / profile.input_tokens, deployment.dp if asked.routing == "random" else 1
    hit = Estimate(*(scattered_hit(profile.hit(held * share), shared, scattered) for share in (1, *_POOL_ENDS)))
    labels |= {"input_tokens": profile.input_tokens, "output_tokens": profile.output_tokens, "cache_hit": hit.value}
    rates = profile.req_s, profile.req_s * (profile.peak.to_mean if profile.peak else 0)
    notes = [trace_summary(profile), *profile.notes, profile.cold_cache_note(held) or ""]
    return Traced(labels, tuple(float(f"{rate:.4g}") for rate in rates if rate), notes, profile.shared_tokens, hit)
