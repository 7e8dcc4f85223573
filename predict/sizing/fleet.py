"""How much load one replica carries within the latency targets, and so how many replicas a demand needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sweepfit.predict.answer import Means, capacity, means
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import MAX_RATE, MAX_USERS, MIN_RATE, Load
from sweepfit.predict.memory.budget import missing_for_one
from sweepfit.predict.model.conversations import SAFE_SHARE, limits
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.simulation import tail_ratios
from sweepfit.predict.reuse import replica_cache_tokens, scattered_hit
from sweepfit.predict.sizing.demand import Demand

# At capacity itself, the queue of an open load grows without end.
MAX_SHARE_OF_CAPACITY = 0.98
IDLE_SHARE = 1e-3
# The shares of the ceiling at which tails are simulated. Being fixed, they keep the answers to all targets in order.
TAIL_SHARES = (IDLE_SHARE, 0.02, 0.05, 0.15, 0.35, 0.6, 0.85, 1.0)
CONVERSATION_SHARES = (IDLE_SHARE, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # their tails leap near the cliff
_MAX_REPLICAS = 10**6
_UNQUEUED_MS = 500  # with no target, load may add this to the mean TTFT, or else double it
_NEARLY_IDLE = 0.1  # of the requests a second that a replica could serve
_MATTERS = 1.005
TAIL_EFFORT = 0.4  # of one prediction's, as a search takes dozens
# The list, the savings and the frontier ask about many of the same fleets.
_means, _capacity = lru_cache(maxsize=4096)(means), lru_cache(maxsize=4096)(capacity)


class Miss(NamedTuple):
    """A latency of an idle replica, against its target."""

    ratio: float
    latency: str  # TTFT or TPOT
    idle_ms: float
    target_ms: float


class Fleet:
    """Identical replicas. A level is one replica's load: users for a concurrency, and otherwise requests a second."""

    def __init__(self, deployment: Deployment, demand: Demand, calibration: Calibration) -> None:
        self.deployment, self._asked, self.calibration = deployment, demand, calibration
        self.closed = demand.kind == "concurrency"
        self.share_of_capacity = SAFE_SHARE if demand.turns else MAX_SHARE_OF_CAPACITY
        self._spread = demand.spread or calibration.usual_spread(deployment)
        self._levels: dict[Demand, float] = {}
        self._ceilings: dict[Load, float] = {}
        self._tail_loads: dict[float, Load] = {}  # by their share of the ceiling
        self._tails: dict[float, tuple[float, float]] = {}

    @property
    def demand(self) -> Demand:
        """With the hit rate that it gets from a fleet of these."""
        return self._settled(self._asked)[0]

    def takes(self, context: int) -> bool:
        return not (0 < self.deployment.model.max_context < context or missing_for_one(self.deployment, context))

    def simulate_tails(self) -> None:
        """Until this is called, the targets apply to means. Each load is simulated when it is first needed."""
        if self._asked.percentile and not self._tail_loads and self.takes(self._asked.context):
            ceiling = self.ceiling(self.demand)
            self._tail_loads = {level / ceiling: self.load(self.demand, level) for level in self._steps(ceiling)}
            self._levels.clear()

    def ceiling(self, demand: Demand) -> float:
        """The highest level with no target: near capacity, or as many users as run at once or add throughput."""
        if (load := self.load(demand, MAX_USERS)) not in self._ceilings:
            if not self.closed:
                highest = self.share_of_capacity * _capacity(self.deployment, load, self.calibration)
            elif load.conversations:
                peak_users = limits(*self.calibration.case(self.deployment, load)).peak_users
                # Scattered users wait longer and so ask less, which is no reason to take more of them.
                most = self.ceiling(replace(demand, scattered_over=1)) if demand.scattered_over > 1 else MAX_USERS
                highest = min(peak_users * self.deployment.dp, most)
            else:
                highest = self.means(demand, MAX_USERS).running
            self._ceilings[load] = max(1, math.floor(highest + 1e-6)) if self.closed else highest
        return self._ceilings[load]

    def latencies_ms(self, demand: Demand, level: float, ceiling: float) -> tuple[float, float]:
        """TTFT and TPOT, at the demand's percentile."""
        found, (ttft_ratio, tpot_ratio) = self.means(demand, level), self._tail_ratios(level / ceiling)
        return found.ttft_ms * ttft_ratio, found.tpot_ms * tpot_ratio * (demand.output_tokens > 1)

    def highest_level(self, demand: Demand) -> float:
        """0 if even an idle replica misses a target, or cannot take one request."""
        key = replace(demand, amount=0, utilization=1, peak_to_mean=1, spares=0)
        if key not in self._levels:
            self._levels[key] = self._solve(demand)
        return self._levels[key]

    def carries_more(self, other: "Fleet") -> bool:
        """On means, by enough to matter, and quicker than finding how much."""
        return self._carries(demand := other.demand, other.highest_level(demand) * _MATTERS)

    def suffices(self, gpus: float, whole: bool = True) -> bool:
        """Whether so many meet the demand, which is quicker than finding how many do."""
        if gpus == math.inf:
            return True
        demand, each = self.demand, self.deployment.gpus
        replicas = gpus // each - demand.spares if whole else gpus / each
        return replicas > 0 and self._carries(demand, demand.planned_level / replicas)

    def _carries(self, demand: Demand, level: float) -> bool:
        level = math.ceil(level - 1e-9) if self.closed else level
        return self.takes(demand.context) and level <= self.ceiling(demand) and self._excess(demand)(level) <= 0

    def barely_meets(self, demand: Demand) -> bool:
        """Whether the targets leave many replicas nearly idle."""
        settled = self._settled(demand)[0]
        used, most = (self.means(settled, level(settled)).req_s for level in (self.highest_level, self.ceiling))
        return used < _NEARLY_IDLE * most and (self.replicas(demand) or 0) > 1

    def unqueued_ttft_ms(self, demand: Demand) -> float:
        """What stands for a missing TTFT target. Users have their ceiling, which shows no queue for a prefill pool."""
        if demand.ttft_target_ms or (self.closed and not self.deployment.prefill_gpus):
            return math.inf
        idle_ms = self.means(demand, self._steps(self.ceiling(demand))[0]).ttft_ms
        return idle_ms + max(idle_ms, _UNQUEUED_MS)

    def worst_miss(self) -> Miss:
        demand, ceiling = self.demand, self.ceiling(self.demand)
        idle = self.latencies_ms(demand, self._steps(ceiling)[0], ceiling)
        named = zip(("TTFT", "TPOT"), idle, (demand.ttft_target_ms, demand.tpot_target_ms), strict=True)
        return max(Miss(ms / target, name, ms, target) for name, ms, target in named if target)

    def replicas(self, demand: Demand) -> float | None:
        """Before rounding and spares."""
        settled, too_few = self._settled(demand)
        exact = self._exact(settled)
        return max(exact, too_few + 1e-6) if exact < math.inf else None

    def gpus(self, demand: Demand) -> int | None:
        """With the spares, and at the demand's percentile."""
        self.simulate_tails()
        exact = self.replicas(demand)
        return None if exact is None else self.deployment.gpus * demand.whole_replicas(exact)

    def known_tail_ratios(self, shares: Array) -> list[Array]:
        """As `_tail_ratios`, for many shares, from the idle load and those that have been simulated already."""
        self._tail_ratios(0)
        tails = dict(sorted(self._tails.items())) or {0: (1, 1)}
        return [np.interp(shares, list(tails), ratios) for ratios in zip(*tails.values(), strict=True)]

    def _exact(self, demand: Demand) -> float:
        level = self.highest_level(demand)
        return demand.planned_level / level if level else math.inf

    def _settled(self, demand: Demand) -> tuple[Demand, int]:
        """Where the hit rate depends on the number of replicas: on the fewest that will do, and one fewer than that."""
        if not (demand.trace_hit or (demand.turns and demand.routing == "random")) or not self.takes(demand.context):
            return demand, 0

        def exact(count: int) -> float:
            return self._exact(self._among(demand, count))

        low, high = 0, 1
        while (needed := exact(high)) > high and high < _MAX_REPLICAS:
            low, high = high, 8 * high if needed == math.inf else math.ceil(needed)
        if demand.trace_hit:  # a larger cache may take fewer
            high = low + 1 + bisect_left(range(low + 1, high), True, key=lambda count: exact(count) <= count)
        return self._among(demand, high), (high - 1) * bool(demand.trace_hit)

    def _among(self, demand: Demand, replicas: int) -> Demand:
        if not demand.trace_hit:
            return replace(demand, scattered_over=replicas)
        # More traffic of the same kind would fill the caches as much sooner.
        replicas_each = replicas * self._asked.amount / demand.amount
        deployment = self.calibration.settle(self.deployment)[0]
        cache = replica_cache_tokens(deployment, demand.input_tokens, demand.kv_offload_gib)
        hit, shared = demand.trace_hit(replicas_each * cache), demand.shared_tokens / demand.input_tokens
        return replace(
            demand, cache_hit=round(scattered_hit(hit, shared, replicas if demand.routing == "random" else 1), 3)
        )

    def _solve(self, demand: Demand) -> float:
        if not self.takes(demand.context):
            return 0
        ceiling = self.ceiling(demand)
        if not demand.tpot_target_ms and (demand.ttft_target_ms or self.unqueued_ttft_ms(demand)) == math.inf:
            return ceiling
        steps, excess = self._steps(ceiling), self._excess(demand)
        if not self._tail_loads:
            return _highest(excess, steps[0], ceiling, whole=self.closed)
        # The tails give out near where the means do, so starting there takes the fewest simulations.
        on_means = self._excess(demand, tails=False)
        first_miss = bisect_left(steps, True, key=lambda level: on_means(level) > 0)
        start = first_miss
        while first_miss and excess(steps[first_miss - 1]) > 0:
            first_miss -= 1
        while start <= first_miss < len(steps) and excess(steps[first_miss]) <= 0:
            first_miss += 1
        low, high = steps[max(first_miss - 1, 0)], steps[min(first_miss, len(steps) - 1)]
        return _highest(excess, low, high, whole=self.closed)

    def _excess(self, demand: Demand, tails: bool = True) -> Callable[[float], float]:
        """For a level, the log of the latency that is furthest over its target."""
        ceiling, ttft_ms = self.ceiling(demand), demand.ttft_target_ms or self.unqueued_ttft_ms(demand)

        def excess(level: float) -> float:
            found = self.means(demand, level)
            ttft_ratio, tpot_ratio = self._tail_ratios(level / ceiling) if tails else (1, 1)
            ttft = found.ttft_ms * (ttft_ratio if demand.ttft_target_ms else 1) / ttft_ms
            tpot = found.tpot_ms * tpot_ratio * (demand.output_tokens > 1) / (demand.tpot_target_ms or math.inf)
            return math.log(max(1e-9, ttft, tpot))

        return excess

    def _steps(self, ceiling: float) -> list[float]:
        """Levels from idle up to the ceiling."""
        levels = [share * ceiling for share in (CONVERSATION_SHARES if self._asked.turns else TAIL_SHARES)]
        return sorted({1, *(max(1, round(level)) for level in levels)}) if self.closed else levels

    def _tail_ratios(self, share: float) -> Sequence[float]:
        """The percentile over the mean, for TTFT and TPOT, between those of the simulated loads on either side."""
        shares, percentile = list(self._tail_loads), self._asked.percentile
        if not shares or not percentile:
            return 1, 1
        place = round(float(np.interp(share, shares, range(len(shares)))), 6)
        near = shares[math.floor(place)], shares[math.ceil(place)]
        for new in set(near) - self._tails.keys():
            ratios = tail_ratios(self.deployment, self._tail_loads[new], self.calibration, [percentile], TAIL_EFFORT)
            self._tails[new] = ratios[f"ttft_p{percentile}"], ratios[f"tpot_p{percentile}"]
        return [low + (high - low) * (place % 1) for low, high in zip(*map(self._tails.__getitem__, near), strict=True)]

    def load(self, demand: Demand, level: float) -> Load:
        users = max(1, min(round(level), MAX_USERS)) if self.closed else None
        rate = None if self.closed else min(max(level, MIN_RATE), MAX_RATE)
        more: dict[str, Any] = {"spread": self._spread.output, "input_spread": self._spread.input}
        more["shared_tokens"] = demand.shared_tokens
        if demand.turns:
            more |= {name: getattr(demand, name) for name in ("conversations", "kv_offload_gib", "scattered_over")}
        return Load(demand.input_tokens, demand.output_tokens, users, rate, demand.cache_hit, **more)

    def means(self, demand: Demand, level: float) -> Means:
        return _means(self.deployment, self.load(demand, level), self.calibration)


def _highest(excess: Callable[[float], float], low: float, high: float, whole: bool) -> float:
    """The highest level at which a rising `excess` is not above 0, or 0 if there is none. The Illinois method."""
    below = excess(low)
    if below > 0:
        return 0
    above, last = excess(high), 0
    if above <= 0:
        return high
    for _ in range(40):
        if high - low <= (1 if whole else 1e-3 * low) or (not whole and last < 0 and below > -1e-4):
            break
        middle = low + (high - low) * min(max(below / (below - above), 0.01), 0.99)
        middle = min(max(round(middle), low + 1), high - 1) if whole else middle
        if (found := excess(middle)) > 0:
            high, above, below, last = middle, found, below / (2 if last > 0 else 1), 1
        else:
            low, below, above, last = middle, found, above / (2 if last < 0 else 1), -1
    return low
