"""What each setting should give within the targets, by the predictor refitted to the points so far."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.configs.campaign import Campaign
from sweepfit.configs.labels import Labels
from sweepfit.configs.tuning import Setting
from sweepfit.configs.workload import DEFAULT_TOKENS
from sweepfit.fit.calibrate import fit_points
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import SPREADS
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.results.point import Point

# Shares of the best throughput: the predictor's error in the difference between settings, and one start's noise.
MODEL_ERROR, START_NOISE = 0.15, 0.03
# Its errors are alike for settings within so many doublings of tp, the cache's precision, sequences and tokens.
_REACH = np.array([0.7, 0.7, 3, 1])


class Guess(NamedTuple):
    output_tok_s: float
    users: int


class Belief(NamedTuple):
    output_tok_s: float
    deviation: float


class Forecast:
    """`labels` are those of the defaults, as far as they are known."""

    def __init__(self, campaign: Campaign, labels: Labels, points: Mapping[Setting, list[Point]]) -> None:
        assert campaign.tuning
        self.settings = list(campaign.tuning.settings(campaign.deployments[0]))
        self.labels, self.calibration, self.stand_in = labels, load_calibration(), None
        self.limits = labels.max_num_seqs or 256, labels.max_num_batched_tokens or 2048
        self.most_users = max((point.concurrency or 0 for own in points.values() for point in own), default=np.inf)
        own = points.get(self.settings[0], [])
        try:
            self.limits = scheduler_limits(deployment_of(labels, offline=False))
            # The fit tells deployments apart by their flags. Here the settings are columns of one deployment.
            own = [self._labelled(point, setting) for setting in points for point in points[setting]]
        except InputError:  # a stand-in has one set of limits, so it is fitted to the defaults alone
            if self.most_users <= self.limits[0]:  # or it would take the few that ran at once for the limit
                own = [replace(point, max_num_seqs=self.limits[0]) for point in own]
        with suppress(InputError):
            self.calibration = fit_points(own).calibration if own else self.calibration
        for measured in self.calibration.measured:
            if measured.stand_in:
                self.stand_in, point = measured.stand_in, measured.points[0]
                self.limits = point.max_num_seqs or 0, point.max_num_batched_tokens or 0
                self.labels = labels | Labels(kv_cache_tokens=point.kv_cache_tokens)
        load = campaign.workloads[0]
        lengths = load.input_tokens or DEFAULT_TOKENS, load.output_tokens or DEFAULT_TOKENS
        self.demand = replace(
            Demand("concurrency", 1, *lengths, cache_hit=load.cache_hit, spread=SPREADS[load.lengths]),
            ttft_target_ms=load.ttft_target_ms,
            tpot_target_ms=load.tpot_target_ms,
            percentile=campaign.tuning.percentile,
        )
        if talk := load.conversations:
            talk = talk.within(labels.max_model_len)
            self.demand = replace(self.demand, input_tokens=talk.prompt_tokens, **talk._asdict())

    def limits_of(self, setting: Setting) -> tuple[int, int]:
        tokens = setting.max_num_batched_tokens or self.limits[1]
        return setting.max_num_seqs or min(self.limits[0], tokens), tokens

    def place(self, setting: Setting) -> tuple[float, ...]:
        """Limits that never bind are all alike. A step begins users / output_tokens prompts on average."""
        (seqs, tokens), demand, users = self.limits_of(setting), self.demand, self.most_users
        new_tokens = demand.turn_tokens or demand.input_tokens * (1 - demand.cache_hit)
        most = 3 * new_tokens * (1 + users / demand.output_tokens) + users
        return setting.tp, 1 + setting.fp8_cache, min(seqs, 2 * users), min(tokens, most)

    def _labelled(self, point: Point, setting: Setting) -> Point:
        seqs, tokens = self.limits_of(setting)
        return replace(point, max_num_seqs=seqs, max_num_batched_tokens=tokens, engine_flags=self.labels.engine_flags)

    def guess(self, setting: Setting, tails: bool = True) -> Guess:
        """Nothing, where it will not fit or the predictor does not know the model."""
        labels, replicas = self._labelled(Point() | self.labels, setting), (self.labels.gpu_count or 1) // setting.tp
        replicas //= labels.pp or 1
        if setting[:2] != self.settings[0][:2]:
            pool = (labels.kv_cache_tokens or 0) * (1 + setting.fp8_cache) * setting.tp // self.settings[0].tp
            labels = replace(labels, tp=setting.tp, dp=replicas, kv_cache_tokens=pool if self.stand_in else None)
            labels.kv_dtype = "fp8" if setting.fp8_cache else labels.kv_dtype
        with suppress(InputError):
            deployment = self.stand_in.deployment(labels) if self.stand_in else deployment_of(labels, offline=False)
            deployment = replace(deployment, measured=bool(labels.kv_cache_tokens))  # or else it may not fit
            fleet = Fleet(deployment, self.demand, self.calibration)
            if tails:
                fleet.simulate_tails()
            if users := round(fleet.highest_level(self.demand)):
                return Guess(fleet.means(self.demand, users).output_tok_s, users)
        return Guess(0, 0)

    def shortlist(self, settings: list[Setting]) -> list[Setting]:
        """Tails are slow to simulate, so means choose max_num_seqs: the first that is about as good as any."""
        groups: dict[Setting, dict[Setting, float]] = {}
        for setting in settings:
            if (setting.max_num_seqs or self.labels.max_num_seqs or 0) > self.limits_of(setting)[1]:
                continue  # vLLM refuses more sequences than tokens, unless it chose their number itself
            speed = self.guess(setting, tails=False).output_tok_s
            groups.setdefault(setting._replace(max_num_seqs=None), {})[setting] = speed
        return [next(one for one in same if same[one] >= 0.95 * max(same.values())) for same in groups.values()]

    def beliefs(self, guesses: Mapping[Setting, Guess], measured: Mapping[Setting, float]) -> dict[Setting, Belief]:
        """Each guess, corrected by a Gaussian process over the misses so far. It smooths the measured ones too.

        With weights w = (K + noise)^-1 k, the correction is w' misses, and its variance k(x, x) - w' k.
        """
        places = np.log2([self.place(one) for one in guesses]) / _REACH
        covariance = MODEL_ERROR**2 * np.exp(-((places[:, None] - places) ** 2).sum(axis=2) / 2)
        seen, speeds = [list(guesses).index(one) for one in measured], np.array(list(measured.values()))
        guessed = np.array([guess.output_tok_s for guess in guesses.values()], float)
        if guessed[seen].any() and speeds.any():
            guessed *= speeds.sum() / guessed[seen].sum()
        elif not guessed.any():
            guessed += speeds.mean()
        weights = np.linalg.solve(covariance[np.ix_(seen, seen)] + START_NOISE**2 * np.eye(len(seen)), covariance[seen])
        deviation = np.sqrt(MODEL_ERROR**2 - (weights * covariance[seen]).sum(axis=0))
        means = guessed + (speeds - guessed[seen]) @ weights
        return dict(zip(guesses, map(Belief, means, deviation * max(*speeds, 1)), strict=True))
