"""How much load one replica carries within the latency targets, and so how many replicas a demand needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sweepfit.configs.models.spec import ModelSpec
from sweepfit.configs.prices import Price
from sweepfit.predict.answer import Means, answers, capacity, means
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import MAX_RATE, MAX_USERS, MIN_RATE, Load
from sweepfit.predict.memory.budget import missing_for_one
from sweepfit.predict.model.simulation import tail_ratios
from sweepfit.predict.prediction import BASES, Estimate, Prediction
from sweepfit.predict.sizing.demand import Demand, cost_of
from sweepfit.predict.sizing.records import OperatingPoint, SizedFleet
from sweepfit.predict.sizing.serve import serve_command

# At capacity itself, the queue of an open load grows without end.
MAX_SHARE_OF_CAPACITY = 0.98
IDLE_SHARE = 1e-3
# The shares of the ceiling at which tails are simulated. Being fixed, they keep the answers to all targets in order.
TAIL_SHARES = (IDLE_SHARE, 0.02, 0.05, 0.15, 0.35, 0.6, 0.85, 1.0)
TAIL_EFFORT = 0.4  # of one prediction's, as a search takes dozens
TRUST = list(BASES)  # the best first
# TTFT's interval is taken at this share of the fullest batch. There a smaller pool makes no queue, which would count
# as a slower prompt: its cost is in the throughput's interval already.
_UNQUEUED_SHARE = 0.25
_BARELY_MET = 0.1  # of the highest load: a target that leaves less is as good as out of reach


class Miss(NamedTuple):
    """A latency of an idle replica, against its target."""

    ratio: float
    latency: str  # TTFT or TPOT
    idle_ms: float
    target_ms: float


class Fleet:
    """Identical replicas. A level is one replica's load: users for a concurrency, and otherwise requests a second."""

    def __init__(self, deployment: Deployment, demand: Demand, calibration: Calibration) -> None:
        self.deployment, self.demand, self.calibration = deployment, demand, calibration
        self.closed = demand.kind == "concurrency"
        self._spread = demand.spread or calibration.usual_spread(deployment)
        self._levels: dict[Demand, float] = {}
        self._tail_loads: dict[float, Load] = {}  # by their share of the ceiling
        self._tails: dict[float, tuple[float, float]] = {}

    def takes(self, context: int) -> bool:
        return not (0 < self.deployment.model.max_context < context or missing_for_one(self.deployment, context))

    def simulate_tails(self) -> None:
        """Until this is called, the targets apply to means. Each load is simulated when it is first needed."""
        if self.demand.percentile and not self._tail_loads:
            ceiling = self.ceiling(self.demand)
            self._tail_loads = {level / ceiling: self._load(self.demand, level) for level in self._steps(ceiling)}
            self._levels.clear()

    def ceiling(self, demand: Demand) -> float:
        """The highest level with no target: near capacity, or as many users as run at once."""
        if self.closed:
            return max(1, math.floor(self._means(demand, MAX_USERS).running + 1e-6))
        return MAX_SHARE_OF_CAPACITY * capacity(self.deployment, self._load(demand, 1), self.calibration)

    def latencies_ms(self, demand: Demand, level: float, ceiling: float) -> tuple[float, float]:
        """TTFT and TPOT, at the demand's percentile."""
        found, (ttft_ratio, tpot_ratio) = self._means(demand, level), self._tail_ratios(level / ceiling)
        return found.ttft_ms * ttft_ratio, found.tpot_ms * tpot_ratio * (demand.output_tokens > 1)

    def highest_level(self, demand: Demand) -> float:
        """0 if even an idle replica misses a target, or cannot take one request."""
        key = replace(demand, amount=0, utilization=1, peak_to_mean=1)
        if key not in self._levels:
            self._levels[key] = self._solve(demand)
        return self._levels[key]

    def worst_miss(self) -> Miss:
        demand, ceiling = self.demand, self.ceiling(self.demand)
        idle = self.latencies_ms(demand, self._steps(ceiling)[0], ceiling)
        named = zip(("TTFT", "TPOT"), idle, (demand.ttft_target_ms, demand.tpot_target_ms), strict=True)
        return max(Miss(ms / target, name, ms, target) for name, ms, target in named if target)

    def replicas(self, demand: Demand, slower: float = 1) -> float | None:
        """Before rounding and spares. `slower` stretches every time, which fewer requests a second make up for."""
        level = self.highest_level(demand) / (1 if self.closed else slower)
        return demand.level * demand.peak_to_mean / (level * demand.utilization) if level else None

    def sized(self, price: Price | None, checkpoint: ModelSpec) -> SizedFleet:
        """For a demand that it can meet."""
        demand, deployment, highest = self.demand, self.deployment, self.highest_level(self.demand)
        count = demand.whole_replicas(self.replicas(demand) or 0)
        peak = demand.level * demand.peak_to_mean / (count - demand.spares)
        peak = min(math.ceil(peak - 1e-9), highest) if self.closed else peak
        found, fullest = self._means(demand, peak), self._means(demand, highest)
        # Intervals come from the same batch in a closed loop: an open one puts out what it is sent, at any speed.
        mean_load = self._load(demand, demand.level / count)
        as_users = [
            replace(mean_load, mode="steady", rate=None, concurrency=max(1, round(users)))
            for users in (found.running, fullest.running, fullest.running * _UNQUEUED_SHARE)
        ]
        loads = [self._load(demand, peak), mean_load, *as_users]
        at_peak, at_mean, peak_as_users, at_limit, unqueued = answers(deployment, loads, self.calibration)
        trusted = min(at_peak, peak_as_users, key=lambda prediction: TRUST.index(prediction.basis))
        req_s = demand.level
        if mean_load.concurrency and (served := at_mean.figures["req_s"]):
            req_s = demand.level * served.value / mean_load.concurrency
        ttft_ms, tpot_ms = self.latencies_ms(demand, peak, self.ceiling(demand))
        power = at_mean.power_w
        return SizedFleet(
            gpu=deployment.gpu.name,
            tp=deployment.tp,
            pp=deployment.pp,
            weight_dtype=deployment.model.weight_dtype,
            gpus=count * deployment.gpus,
            gpus_lo=self._gpus_at_end(at_limit, unqueued, slow=False),
            gpus_hi=self._gpus_at_end(at_limit, unqueued, slow=True),
            replicas=count,
            basis=trusted.basis,
            basis_note=trusted.basis_note,
            limit=at_peak.limit,
            operating_point=OperatingPoint(
                req_s=found.req_s,
                running=found.running,
                output_tok_s=found.output_tok_s,
                output_tok_s_per_gpu=found.output_tok_s / deployment.gpus,
                ttft_ms=ttft_ms,
                tpot_ms=tpot_ms or None,
                percentile=demand.percentile,
                share_of_highest_load=peak / highest,
            ),
            cost=cost_of(demand, req_s, count * deployment.gpus, price, count * power.value if power else None),
            price=price,
            command=serve_command(deployment, checkpoint, demand.context),
        )

    def _gpus_at_end(self, at_limit: Prediction, unqueued: Prediction, slow: bool) -> int | None:
        """The fleet if every figure is at one end of its interval, or None if the targets are then out of reach."""

        def scaled(target_ms: float | None, latency: Estimate | None) -> float | None:
            """A latency that is so many times longer meets its target if the usual one meets a target so much lower."""
            return (
                target_ms * latency.value / (latency.high if slow else latency.low) if target_ms and latency else None
            )

        demand = replace(
            self.demand,
            ttft_target_ms=scaled(self.demand.ttft_target_ms, unqueued.figures["ttft_mean_ms"]),
            tpot_target_ms=scaled(self.demand.tpot_target_ms, at_limit.figures["tpot_mean_ms"]),
        )
        speed = at_limit.figures["output_tok_s"]
        assert speed, "users always get a finite speed"
        exact = self.replicas(demand, slower=speed.value / (speed.low if slow else speed.high))
        if exact is None or self.highest_level(demand) < _BARELY_MET * self.highest_level(self.demand):
            return None
        return self.deployment.gpus * demand.whole_replicas(exact)

    def _solve(self, demand: Demand) -> float:
        if not self.takes(demand.context):
            return 0
        ceiling, targets = self.ceiling(demand), (demand.ttft_target_ms, demand.tpot_target_ms)
        if not any(targets):
            return ceiling

        def excess(level: float) -> float:
            pairs = zip(self.latencies_ms(demand, level, ceiling), targets, strict=True)
            return math.log(max(1e-9, *(latency / target for latency, target in pairs if target)))

        steps = self._steps(ceiling)
        if not self._tail_loads:
            return _highest(excess, steps[0], ceiling, whole=self.closed)
        first_miss = bisect_left(steps, True, key=lambda level: excess(level) > 0)
        low, high = steps[max(first_miss - 1, 0)], steps[min(first_miss, len(steps) - 1)]
        return _highest(excess, low, high, whole=self.closed)

    def _steps(self, ceiling: float) -> list[float]:
        """Levels from idle up to the ceiling."""
        levels = [share * ceiling for share in TAIL_SHARES]
        return sorted({1, *(max(1, round(level)) for level in levels)}) if self.closed else levels

    def _tail_ratios(self, share: float) -> Sequence[float]:
        """The percentile over the mean, for TTFT and TPOT, between those of the simulated loads on either side."""
        shares, percentile = list(self._tail_loads), self.demand.percentile
        if not shares or not percentile:
            return 1, 1
        place = round(float(np.interp(share, shares, range(len(shares)))), 6)
        near = shares[math.floor(place)], shares[math.ceil(place)]
        for new in set(near) - self._tails.keys():
            ratios = tail_ratios(self.deployment, self._tail_loads[new], self.calibration, [percentile], TAIL_EFFORT)
            self._tails[new] = ratios[f"ttft_p{percentile}"], ratios[f"tpot_p{percentile}"]
        return [low + (high - low) * (place % 1) for low, high in zip(*map(self._tails.__getitem__, near), strict=True)]

    def _load(self, demand: Demand, level: float) -> Load:
        users = max(1, min(round(level), MAX_USERS)) if self.closed else None
        rate = None if self.closed else min(max(level, MIN_RATE), MAX_RATE)
        load = Load(demand.input_tokens, demand.output_tokens, users, rate, demand.cache_hit)
        return replace(load, spread=self._spread.output, input_spread=self._spread.input)

    def _means(self, demand: Demand, level: float) -> Means:
        return means(self.deployment, self._load(demand, level), self.calibration)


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
