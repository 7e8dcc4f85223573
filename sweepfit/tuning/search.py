"""Which engine start comes next, and what the starts so far show. It all follows from the points, so it resumes."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from scipy.special import stdtrit

from sweepfit.bench.campaign.levels import levels_of
from sweepfit.bench.campaign.machines import Machine
from sweepfit.configs.tuning import Setting
from sweepfit.fit.stand_ins import MIN_LOADS
from sweepfit.results.point import Point
from sweepfit.tuning.edge import Edge, edge_of
from sweepfit.tuning.forecast import START_NOISE, Forecast

FIRST_USERS = 16  # where nothing is known
WORTH = 1.01  # a smaller ratio to the best is worth no start
MAX_ROUNDS = 2  # of confirming, each a start of the leader and one of the defaults
_PRIOR_STARTS = 2  # START_NOISE counts as so many degrees of freedom, so that two starts cannot agree by luck


class Start(NamedTuple):
    setting: Setting
    repeat: int = 0  # 0 in the search, and then the round of confirming


class Gain(NamedTuple):
    """Over the defaults, as shares, with a 95% interval."""

    value: float
    low: float
    high: float


class Search:
    def __init__(self, machine: Machine, points: Sequence[Point] = ()) -> None:
        campaign, load = machine.campaign, machine.campaign.workloads[0]
        assert campaign.tuning
        self.machine, self.tuning = machine, campaign.tuning
        self.deployments = self.tuning.settings(campaign.deployments[0])
        self.defaults = next(iter(self.deployments))
        self._by_sweep = {levels_of(campaign, spec)[0].sweep.sweep_id: one for one, spec in self.deployments.items()}
        statistic = f"p{self.tuning.percentile}" if self.tuning.percentile else "mean"
        targets = {"ttft": load.ttft_target_ms, "tpot": load.tpot_target_ms}
        self.targets_ms = {f"{name}_{statistic}_ms": ms for name, ms in targets.items() if ms}
        self.failed: set[Setting] = set()  # to start, in this run
        self.take(points)

    def take(self, points: Sequence[Point]) -> None:
        """All that there are."""
        self.points: dict[Start, list[Point]] = {}
        for point in points:
            if setting := self._by_sweep.get(str(point.sweep_id)):  # a machine may still hold an earlier campaign's
                self.points.setdefault(Start(setting, point.repeat or 0), []).append(point)
        self.edges = {start: edge_of(own, self.targets_ms) for start, own in self.points.items()}
        self.crashed = {start.setting for start, own in self.points.items() if any(p.engine_crashed for p in own)}
        self.searched = {start.setting: edge for start, edge in self.edges.items() if not start.repeat}
        self.speeds = {setting: edge.output_tok_s for setting, edge in self.searched.items()}

    def leader(self) -> Setting:
        """By the search's starts alone, so that those that confirm it are free of the luck that chose it."""
        for setting, repeat in reversed(self.points):
            if setting != self.defaults and repeat:
                return setting
            if not repeat:
                break
        sound = [one for one, edge in self.searched.items() if edge.users and one not in self.crashed]
        if len(sound) < 2:
            return next(iter(sound), self.defaults)
        forecast = self.forecast()
        beliefs = forecast.beliefs({one: forecast.guess(one) for one in self.searched}, self.speeds)
        return max(sound, key=lambda one: beliefs[one].output_tok_s * (WORTH if one == self.defaults else 1))

    def next_users(self, start: Start) -> int | None:
        """Of a start that has a point."""
        tried, users = [point.concurrency or 0 for point in self.points[start]], self.edges[start].next_users
        if not users and start == Start(self.defaults) and len(tried) < MIN_LOADS and not self.crashed:
            return min(tried) // 3 or 2 * max(tried)  # the fit needs them
        return users

    def next_start(self, may_search: bool = True) -> tuple[Start, int] | None:
        """With its first level."""
        if self.defaults in self.failed:
            return None
        if not self.points:
            return Start(self.defaults), self.forecast().guess(self.defaults).users or FIRST_USERS
        for start in self.points:
            if start.setting not in self.failed and (users := self.next_users(start)):
                return start, users
        if may_search and len(self.searched) < self.tuning.starts and (promising := self._promising()):
            return promising
        leader = self.leader()
        if leader == self.defaults or leader in self.failed | self.crashed:
            return None
        # Defaults that crash, or meet the targets at no load, leave nothing to compare with.
        pair = [one for one in (leader, self.defaults) if self.searched[one].users and one not in self.crashed]
        for repeat in range(1, MAX_ROUNDS + 1 if len(pair) > 1 else 2):
            if missing := [one for one in pair if Start(one, repeat) not in self.points]:
                return Start(missing[0], repeat), self.searched[missing[0]].users
            if (gain := self.gain(leader, repeat)) and (gain.low > 0 or 1 + gain.high < WORTH):
                break
        return None

    def forecast(self) -> Forecast:
        own = self.points.get(Start(self.defaults))
        labels = own[0] if own else self.machine.labels_of(self.deployments[self.defaults])
        points = {setting: self.points[Start(setting)] for setting in self.searched}
        return Forecast(self.machine.campaign, labels, points)

    def candidates(self, forecast: Forecast) -> list[Setting]:
        """A layout or a cache that has failed and never worked is not tried with other limits."""
        bad = {one[:2] for one in self.failed | self.crashed} - {one[:2] for one in self.searched.keys() - self.crashed}
        tried = {forecast.place(one) for one in [self.defaults, *self.searched, *self.failed]}
        layouts = {Setting(one.tp) for one in self.deployments}
        fits = {one.tp: not self.machine.weights_overflow(self.deployments[one]) for one in layouts}
        open_ = [one for one in self.deployments if one[:2] not in bad - {self.defaults[:2]} and fits[one.tp]]
        return [one for one in forecast.shortlist(open_) if forecast.place(one) not in tried]

    def _promising(self) -> tuple[Start, int] | None:
        forecast = self.forecast()
        candidates = self.candidates(forecast)
        guesses = {one: forecast.guess(one) for one in [*self.searched, *candidates]}
        beliefs = forecast.beliefs(guesses, self.speeds)
        hopes = {one: sum(beliefs[one]) for one in candidates}  # a deviation above what is expected
        # One layout's points cannot tell a slow card from a slow link, so the third start is of another.
        due = [one.tp for one in self.searched] == 2 * [self.defaults.tp]
        others = {one: hopes[one] for one in hopes if due and one.tp != self.defaults.tp and guesses[one].users}
        hopes = others or hopes
        best, leader = max(hopes, key=hopes.__getitem__, default=None), max(self.searched, key=beliefs.__getitem__)
        # Near a TTFT target the predictor's errors have long tails, so it gives up only at three deviations.
        if not best or not (others or hopes[best] + 2 * beliefs[best].deviation > WORTH * beliefs[leader].output_tok_s):
            return None
        found, guessed = self.searched[leader].users, guesses[leader].users
        users = guesses[best].users * (found / guessed if found and guessed else 1)
        return Start(best), round(users) or found or 1

    def found(self, setting: Setting, repeats: range) -> list[Edge]:
        edges = (self.edges.get(Start(setting, repeat)) for repeat in repeats)
        return [edge for edge in edges if edge and edge.found and edge.users]

    def gain(self, leader: Setting, rounds: int = MAX_ROUNDS) -> Gain | None:
        """By Student's t on the logs of the confirming starts. The scatter takes in the search's starts too."""
        pair = leader, self.defaults
        fresh = [[math.log(edge.output_tok_s) for edge in self.found(one, range(1, rounds + 1))] for one in pair]
        if leader == self.defaults or not all(fresh):
            return None
        squares, freedom = _PRIOR_STARTS * START_NOISE**2, _PRIOR_STARTS
        for setting in pair:
            logs = [math.log(edge.output_tok_s) for edge in self.found(setting, range(rounds + 1))]
            squares, freedom = squares + sum((one - fmean(logs)) ** 2 for one in logs), freedom + len(logs) - 1
        middle = fmean(fresh[0]) - fmean(fresh[1])
        half = stdtrit(freedom, 0.975) * math.sqrt(squares / freedom * sum(1 / len(logs) for logs in fresh))
        return Gain(*map(math.expm1, (middle, middle - half, middle + half)))
