"""How much load one replica carries within the latency targets, and so how many replicas a demand needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepfit.predict.answer import Means, answers, capacity, means
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import MAX_USERS, Load
from sweepfit.predict.model.scheduler import tail_ratios
from sweepfit.predict.sizing.demand import Demand, costs
from sweepfit.predict.sizing.replica import Replica

# At capacity itself, the queue of an open load grows without end.
MOST_OF_CAPACITY = 0.98
IDLE_SHARE = 1e-3
# The shares of the ceiling at which tails are simulated. Being fixed, they keep the answers to all targets in order.
TAIL_SHARES = (IDLE_SHARE, 0.02, 0.05, 0.15, 0.35, 0.6, 0.85, 1.0)
TRUST = ("measured", "interpolated", "extrapolated", "transferred", "specifications")


class Fleet:
    """Identical replicas. A level is one replica's load: users for a concurrency, and otherwise requests a second."""

    def __init__(self, replica: Replica, demand: Demand, calibration: Calibration) -> None:
        self.replica, self.demand, self.calibration = replica, demand, calibration
        self.closed = demand.kind == "concurrency"
        self._levels: dict[Demand, float] = {}
        self._tail_loads: dict[float, Load] = {}  # by their share of the ceiling
        self._tails: dict[float, tuple[float, float]] = {}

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
        return MOST_OF_CAPACITY * capacity(self.replica.deployment, self._load(demand, 1), self.calibration)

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

    def worst_miss(self) -> tuple[float, str, float, float]:
        """Of an idle replica: the largest latency over its target, its name, the latency and the target."""
        demand, ceiling = self.demand, self.ceiling(self.demand)
        idle = self.latencies_ms(demand, self._steps(ceiling)[0], ceiling)
        named = zip(("TTFT", "TPOT"), idle, (demand.ttft_target_ms, demand.tpot_target_ms), strict=True)
        return max((latency / target, name, latency, target) for name, latency, target in named if target)

    def replicas(self, demand: Demand, slower: float = 1) -> float | None:
        """Before rounding and spares. `slower` stretches every time, which fewer requests a second make up for."""
        level = self.highest_level(demand) / (1 if self.closed else slower)
        return demand.level * demand.peak_to_mean / (level * demand.utilization) if level else None

    def describe(self, price: float | None) -> dict[str, Any]:
        """The fleet for a feasible demand. Its operating point is at the peak, with no spare."""
        demand, replica, exact = self.demand, self.replica, self.replicas(self.demand)
        assert exact
        count = demand.whole_replicas(exact)
        peak = demand.level * demand.peak_to_mean / (count - demand.spares)
        peak = min(math.ceil(peak - 1e-9), self.highest_level(demand)) if self.closed else peak
        found, fullest = self._means(demand, peak), self._means(demand, self.highest_level(demand))
        # Intervals come from the same batch in a closed loop: an open one puts out what it is sent, at any speed.
        users = [
            replace(self._load(demand, 1), mode="steady", rate=None, concurrency=max(1, round(m.running)))
            for m in (found, fullest)
        ]
        loads = [self._load(demand, peak), self._load(demand, demand.level / count), *users]
        at_peak, at_mean, alike, at_limit = answers(replica.deployment, loads, self.calibration)
        ttft_ms, tpot_ms = self.latencies_ms(demand, peak, self.ceiling(demand))
        trusted = min(at_peak, alike, key=lambda row: TRUST.index(row["basis"]))
        req_s = demand.level * at_mean["pred_req_s"] / (loads[1].concurrency or 1) if self.closed else demand.level
        power_w = at_mean["pred_power_w"] and count * at_mean["pred_power_w"]
        return {
            "feasible": True,
            "gpus": count * replica.gpus,
            "gpus_lo": self._gpus_at(at_limit, "_lo", "_hi"),
            "gpus_hi": self._gpus_at(at_limit, "_hi", "_lo"),
            "replicas": count,
            "basis": trusted["basis"],
            "basis_note": trusted["basis_note"],
            "limit": at_peak["limit"],
            "operating_point": {
                "req_s": found.req_s,
                "running": found.running,
                "output_tok_s": found.output_tok_s,
                "output_tok_s_per_gpu": found.output_tok_s / replica.gpus,
                "ttft_ms": ttft_ms,
                "tpot_ms": tpot_ms or None,
                "percentile": demand.percentile,
                "share_of_highest_load": peak / self.highest_level(demand),
            },
            **costs(demand, req_s, count * replica.gpus, price, power_w),
        }

    def _gpus_at(self, row: dict[str, Any], latency_end: str, speed_end: str) -> int | None:
        """The fleet if every figure is at one end of its interval, or None if the targets are then out of reach."""
        targets = {}
        for name in ("ttft", "tpot"):
            target, usual = getattr(self.demand, f"{name}_target_ms"), row[f"pred_{name}_mean_ms"]
            targets[f"{name}_target_ms"] = (
                target and usual and target * usual / row[f"pred_{name}_mean_ms{latency_end}"]
            )
        slower = row["pred_output_tok_s"] / row[f"pred_output_tok_s{speed_end}"]
        exact = self.replicas(replace(self.demand, **targets), slower)
        return None if exact is None else self.replica.gpus * self.demand.whole_replicas(exact)

    def _solve(self, demand: Demand) -> float:
        if not self.replica.takes(demand.context):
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
        if not (shares := list(self._tail_loads)):
            return 1, 1
        place = round(float(np.interp(share, shares, range(len(shares)))), 6)
        near = shares[math.floor(place)], shares[math.ceil(place)]
        for new in set(near) - self._tails.keys():
            ratios = tail_ratios(self.replica.deployment, self._tail_loads[new], self.calibration)
            self._tails[new] = ratios[f"ttft_p{self.demand.percentile}"], ratios[f"tpot_p{self.demand.percentile}"]
        return [low + (high - low) * (place % 1) for low, high in zip(*map(self._tails.__getitem__, near), strict=True)]

    def _load(self, demand: Demand, level: float) -> Load:
        users, rate = (
            (max(1, min(round(level), MAX_USERS)), None) if self.closed else (None, min(max(level, 1e-6), 1e6))
        )
        return Load(demand.input_tokens, demand.output_tokens, users, rate, demand.cache_hit, spread=demand.spread)

    def _means(self, demand: Demand, level: float) -> Means:
        return means(self.replica.deployment, self._load(demand, level), self.calibration)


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
