"""The KV pool of a server that did not report one, from the hit rates of its conversations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sweepfit.fit.observations import Observation
from sweepfit.predict.answer import means
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import kv_pool_tokens
from sweepfit.predict.model.case import case_of

_SHARES = np.geomspace(1, 0.1, 30)  # of the counted pool
_POINTS = 8  # at most
_GAIN = 0.03  # in the mean error of the hit rate, for which another pool is believed
_EXPLAINED = 0.08  # the error that may be left. With prefix caching off, no pool explains the hits.


def with_pools_from_hits(observations: Sequence[Observation], start: Calibration) -> list[Observation]:
    """Speeds alone would not do: to a robust fit, the points past an unexpected cliff are outliers."""
    pools: dict[Deployment, Deployment] = {}
    for deployment in {one.deployment for one in observations if one.load.conversations}:
        own = [one for one in observations if one.deployment == deployment and one.load.conversations]
        own = [one for one in own if one.point.cache_hit_measured is not None][:: len(own) // _POINTS + 1]
        if not own or deployment.kv_cache_tokens or not (counted := kv_pool_tokens(deployment)):
            continue
        longest = max(one.load.conversations.longest_tokens for one in own if one.load.conversations)
        tried = [replace(deployment, kv_cache_tokens=max(round(counted * share), longest)) for share in _SHARES]
        hits = np.array([[means(pooled, one.load, start).cache_hit for one in own] for pooled in tried])
        errors = abs(hits - [one.point.cache_hit_measured for one in own]).mean(axis=1)
        if errors.min() < min(errors[0] - _GAIN, _EXPLAINED):
            pools[deployment] = tried[errors.argmin()]
    return [
        one._replace(deployment=pooled, case=case_of(pooled, one.load))
        if (pooled := pools.get(one.deployment))
        else one
        for one in observations
    ]
