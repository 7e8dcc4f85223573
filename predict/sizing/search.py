"""The cheapest deployments for a demand: over GPUs, formats, layouts and the scheduler's caps."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count, product
from typing import Any, Literal

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import BITS, ModelSpec
from sweepfit.configs.prices import Price
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import missing_for_one, with_draft_counted
from sweepfit.predict.memory.caveats import has_kernels, linked_tp_sizes
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.layouts import layouts_for, servers_of, with_servers
from sweepfit.predict.sizing.variants import has_fp8_cache, variants

# How much of the answer is worked out, for a page that must keep up with typing. The fleet is the same in each.
Detail = Literal["headline", "options", "all"]

PP_SIZES = (1, 2, 4, 8)
CAPS: dict[str, tuple[Any, ...]] = {
    "max_num_seqs": (16, 32, 64, 128, 256, 512, 1024, 2048),
    "max_num_batched_tokens": (512, 1024, 2048, 4096, 8192, 16_384),
}
_ROOMY: dict[str, Any] = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}
_SHORT_STEPS: dict[str, Any] = _ROOMY | {"max_num_batched_tokens": 2048}
_LARGEST = 4  # a replica has up to this many times the fewest GPUs that hold the model, or else one machine's
_TUNING_GAIN = 0.85  # other caps are taken to leave at least this share of the cost of the default or roomy ones
_MAX_SIMULATED = 40  # fleets, in a search at a percentile


class _Costed(IntEnum):
    """How far a fleet's cost has been worked out. At equal costs, the lower goes first."""

    WHOLLY = 0
    UNROUNDED = 1  # separate pools are not yet cut to the demand
    TUNED = 2  # on means, where the targets are percentiles
    ON_MEANS = 3
    WITHOUT_TARGETS = 4


@dataclass(frozen=True)
class Search:
    """What may be chosen from. What is None, here or in a base, is left to the search."""

    checkpoint: ModelSpec  # the model as it was named
    bases: list[Deployment]  # one for each GPU, with what the user fixed
    choices: frozenset[str]  # of variants.CHOICES, those that the user left open
    tp: int | None
    pp: int | None
    prices: Mapping[str, Price]
    calibration: Calibration
    gpu: Accelerator | None  # naming just one also asks for the model as it is
    tunes: bool = True
    large_layouts: bool = True
    detail: Detail = "all"

    @property
    def open(self) -> frozenset[str]:
        """The choices that the answer itself may take."""
        return frozenset() if self.gpu else self.choices

    def deployments(self, demand: Demand) -> list[Deployment]:
        """Each way to serve the model, with the default caps."""
        candidates = [one for base in self.bases for one in variants(base, self.open)]
        return self.layouts(list(filter(has_kernels, candidates)) or candidates, demand)

    def layouts(self, candidates: Iterable[Deployment], demand: Demand) -> list[Deployment]:
        return [layout for base in candidates for layout in self._layouts_of(base, demand)]

    def _layouts_of(self, base: Deployment, demand: Demand) -> list[Deployment]:
        """Those that hold a request; or else the largest. A stated tp is the whole layout."""
        if base.gpus > 1 or base.ep > 1:  # the user's own layout
            return [self.calibration.settle(with_draft_counted(base))[0]]
        pp_sizes = [self.pp] if self.pp else [1] if self.tp else [pp for pp in PP_SIZES if pp <= base.model.layers]
        shapes = [(tp, pp) for pp in pp_sizes for tp in ([self.tp] if self.tp else linked_tp_sizes(base))]
        found: list[Deployment] = []
        for tp, pp in sorted(shapes, key=math.prod):
            if found and tp * pp > max(_LARGEST * found[0].gpus, base.gpu.node_gpus):
                break
            layout = self.calibration.settle(with_draft_counted(replace(base, tp=tp, pp=pp)))[0]
            if not missing_for_one(layout, demand.context):
                found.append(layout)
        if self.large_layouts and not (self.tp or self.pp):
            load = Fleet(layout, demand, self.calibration).load(demand, 1)
            large = layouts_for(with_draft_counted(base), load, self.calibration, demand.tpot_target_ms)
            large = [self.calibration.settle(with_draft_counted(one))[0] for one in large]
            found += [one for one in large if not missing_for_one(one, demand.context)]
        return found or [layout]

    def hourly_usd(self, deployment: Deployment) -> float:
        """A GPU with no price is ranked by its number."""
        return deployment.gpus * self.prices.get(deployment.gpu.name, Price(1)).usd_per_gpu_hour

    def cost(self, fleet: Fleet, demand: Demand, share: float = 1, whole: bool = True) -> tuple[float, int, float]:
        """Of whole replicas. Ties go to the plainer, and then by the part of them that is needed."""
        deployment, exact = fleet.deployment, (fleet.replicas(demand) or math.inf) * share
        narrowed = BITS[deployment.model.weight_dtype] < BITS[self.checkpoint.weight_dtype]
        marks = 2 * narrowed + has_fp8_cache(deployment) + bool(deployment.speculation)
        marks += deployment.gpus > deployment.tp
        each, replicas = self.hourly_usd(deployment), demand.whole_replicas(exact) if exact < math.inf else exact
        if not whole and self._resizes(deployment):  # the least that other numbers of its servers could cost
            smallest = with_servers(deployment, 1, 1).gpus / deployment.gpus
            replicas = max(exact, smallest) + demand.spares * smallest
        return round(each * replicas, 6), marks, each * exact

    def cheapest(
        self, deployments: Iterable[Deployment], demand: Demand, wanted: int = 1, quick: bool = False
    ) -> list[Fleet]:
        """The best of each GPU and weight format, cheapest first.

        Each round is slower to work out and can only raise a cost, so only the cheapest so far goes on to the next.
        After the first, or if `quick`, tails are simulated only of the pools and the single server that lead on means.
        """
        relaxed = replace(demand, ttft_target_ms=math.inf, tpot_target_ms=None)
        gain, serial = _TUNING_GAIN if self._open_caps() else 1, count()
        fleets = [Fleet(one, demand, self.calibration) for seed in deployments for one in self._starts(seed, demand)]
        first = _Costed.WITHOUT_TARGETS
        heap = sorted((self.cost(one, relaxed, gain, whole=False), first, next(serial), one) for one in fleets)

        def push(fleet: Fleet, costed: _Costed, share: float = 1) -> None:
            cost = self.cost(fleet, demand, share, whole=costed is _Costed.WHOLLY)
            heapq.heappush(heap, (cost, costed, next(serial), fleet))

        best: dict[tuple[str, str], Fleet] = {}
        fewest: dict[object, float] = defaultdict(lambda: math.inf)  # GPUs, of the fleets whose tails are known
        simulated: list[object] = []
        while heap and len(best) < wanted:
            (hourly, *_), costed, _, fleet = heapq.heappop(heap)
            kind = fleet.deployment.gpu.name, fleet.deployment.model.weight_dtype
            family = kind, bool(fleet.deployment.prefill_gpus)
            hurried = best or (quick and fewest[kind] < math.inf)
            enough = len(simulated) >= _MAX_SIMULATED or (hurried and family in simulated)
            if hourly == math.inf or kind in best or (enough and costed >= _Costed.TUNED):
                continue
            if costed is _Costed.WITHOUT_TARGETS:
                push(fleet, _Costed.ON_MEANS, gain)
            elif costed is _Costed.ON_MEANS:
                tuned = fleet if best and demand.turns else self._tuned(fleet, demand)  # too slow for the runners-up
                # Caps that are best on means may be worse in the tail than the defaults.
                for one in dict.fromkeys([tuned, *([] if best else [fleet])]):
                    push(one, _Costed.TUNED if demand.percentile else _Costed.UNROUNDED)
            elif costed is _Costed.TUNED:
                simulated.append(family)
                fleet.simulate_tails()
                # Whether it beats the best of its kind takes half the simulations that its size does.
                if fleet.suffices(fewest[kind], whole=not self._resizes(fleet.deployment)):
                    fewest[kind] = min(fewest[kind], fleet.gpus(demand) or math.inf)
                    push(fleet, _Costed.UNROUNDED)
            elif costed is _Costed.UNROUNDED:
                cut = self._resized(fleet, demand)
                if cut is not fleet and not demand.percentile:  # the other pool may now be the one to tune for
                    cut = self._resized(self._tuned(cut, demand), demand)
                push(cut, _Costed.WHOLLY)
            else:
                best[kind] = fleet
        if not best and demand.percentile and (able := [fleet for fleet in fleets if fleet.highest_level(relaxed)]):
            # The cheap ones all miss in the tail, or all miss on the mean. The one with the most time to spare may not.
            nearest = min(able, key=Fleet.worst_miss)
            nearest.simulate_tails()
            return [nearest] if nearest.highest_level(demand) else []
        return list(best.values())

    def plainest(self, fleet: Fleet, demand: Demand) -> Fleet:
        """Without each choice of the search that saves no GPU."""
        for names in (("speculation", "draft"), ["kv_dtype"], CAPS, *([name] for name in CAPS)):
            plain = replace(fleet.deployment, **{name: getattr(self.bases[0], name) for name in names})
            if (plain := self.calibration.settle(with_draft_counted(plain))[0]) != fleet.deployment:
                fleet = self._within(plain, demand, fleet.gpus(demand) or 0) or fleet
        return fleet

    def _within(self, deployment: Deployment, demand: Demand, gpus: int) -> Fleet | None:
        """Its fleet, if that takes no more than so many GPUs."""
        fleet = Fleet(deployment, demand, self.calibration)
        return fleet if fleet.suffices(gpus) and (fleet.gpus(demand) or math.inf) <= gpus else None

    def _resizes(self, deployment: Deployment) -> bool:
        return bool(deployment.prefill_gpus) and not (self.bases[0].prefill_gpus or deployment.measured)

    def _resized(self, fleet: Fleet, demand: Demand) -> Fleet:
        """A pair of pools may be dozens of GPUs, but each grows by a server at a time."""
        if not self._resizes(pools := fleet.deployment):
            return fleet
        exact, now, trials = fleet.replicas(demand) or 0, fleet.gpus(demand) or 0, {}
        for replicas in {max(math.floor(exact), 1), math.ceil(exact)}:
            # One of the pools has room to spare, and may do with a server fewer than its share.
            shares = (math.ceil(count * exact / replicas) for count in servers_of(pools))
            for counts in product(*({share, max(share - 1, 1)} for share in shares)):
                trial = with_servers(pools, *counts)
                trials[trial] = trial.gpus * (replicas + demand.spares)
        fewer = sorted((trial for trial in trials if trials[trial] < now), key=trials.__getitem__)
        return next(filter(None, (self._within(trial, demand, trials[trial]) for trial in fewer)), fleet)

    def _open_caps(self) -> list[str]:
        return [name for name in CAPS if self.tunes and not getattr(self.bases[0], name)]

    def _starts(self, deployment: Deployment, demand: Demand) -> Iterable[Deployment]:
        """Default caps can be far from the best: a small card's, and a prefill pool's, as long steps hold TTFT."""
        small = scheduler_limits(deployment) < tuple(_ROOMY.values()) and not demand.turns
        starts: list[dict[str, Any]] = [_SHORT_STEPS] if deployment.prefill_gpus else [{}, _ROOMY] if small else [{}]
        if deployment.prefill_ep == 1 and deployment.model.experts:  # a step reads them all, however short it is
            starts.append(_ROOMY)
        caps = ({name: start[name] for name in self._open_caps() if start} for start in starts)
        return dict.fromkeys(replace(deployment, **stated) for stated in caps)

    def _tuned(self, fleet: Fleet, demand: Demand) -> Fleet:
        """One setting at a time, until none helps. A trial of a cap only asks whether it beats the best so far."""
        tried = {fleet.deployment}  # the best only rises, so none of these can beat it later
        for _ in range(1 if demand.turns else 2):
            before = fleet
            for name in self._open_caps():
                for cap in CAPS[name][1::2] if demand.turns else CAPS[name]:  # conversations take longer to work out
                    trial = Fleet(replace(fleet.deployment, **{name: cap}), demand, self.calibration)
                    seqs, tokens = scheduler_limits(trial.deployment)
                    # vLLM refuses more sequences than tokens.
                    if seqs <= tokens and trial.deployment not in tried and trial.carries_more(fleet):
                        fleet = trial
                    tried.add(trial.deployment)
            if (pp := fleet.deployment.pp) > 1 and not (self.pp or self.bases[0].pp > 1 or fleet.deployment.measured):
                # vLLM splits layers unevenly, so a pipeline need not be a power of two.
                for other in {max(pp - 1, 2), min(pp + 1, PP_SIZES[-1], fleet.deployment.model.layers)} - {pp}:
                    trial = Fleet(with_draft_counted(replace(fleet.deployment, pp=other)), demand, self.calibration)
                    fleet = min(fleet, trial, key=lambda one: self.cost(one, demand))
            if fleet is before:
                break
        return fleet
