"""Sorts series into replicas: each server once, however many engines it has and however many jobs scrape it."""

import hashlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.configs.conversations import MAX_TOKENS
from sweepfit.predict.model.number import Array
from sweepfit.results.point import Point
from sweepfit.results.production.series import NAMES, REPEATS, Sample, cache_labels, totals
from sweepfit.results.sweeps import group

log = logging.getLogger(__name__)

_ENGINES = ("engine", "exported_engine", "dp_rank")
_INSIDE_A_SERVER = {*_ENGINES, *REPEATS, "engine_type", "model_name"}
_POOL_SIZES = {"num_gpu_blocks", "num_cpu_blocks", "kv_cache_size_tokens", "kv_cache_max_concurrency"}
_NEEDED = ("requests", "prompt_tokens", "ttft_sum", "itl_sum", "itl_count")
_WANTED = {"cache_hits": "the hit rate is taken as 0", "output_bucket": "the spread of lengths is not known"}
START_JITTER_S = 2


@dataclass
class History:
    """One replica's readings, in order of time."""

    replica: str
    labels: dict[str, str]  # of its gauge of running requests, which every reading has
    engine: str
    due_s: Array  # when each reading was asked for. Prometheus answers with the last scrape before that
    values: dict[str, Array]  # by quantity; 0 where there was none
    cache_configs: list[Sample]

    def __getitem__(self, quantity: str) -> Array:
        return self.values[quantity] if quantity in self.values else np.zeros(len(self.due_s))

    @property
    def tokens(self) -> Array:
        return self["output_tokens"] + self["finished_tokens"]

    def setups(self) -> list[Point]:
        """What the server was at each reading. Readings that are alike share one."""
        drafted = np.round(self["draft_tokens"] / self["drafts"].clip(1) + self["draft_steps"])
        present = (np.isfinite(config.value) for config in self.cache_configs)
        pools = self["kv_cache_tokens"] / self["engines"].clip(1)
        states = np.column_stack([self["engines"], pools, drafted, *present]).astype(int)
        distinct, which = np.unique(states, axis=0, return_inverse=True)
        setups = [self._setup(*state) for state in distinct.tolist()]
        return [setups[index] for index in which]

    def _setup(self, engines: int, pool: int, drafted: int, *present: int) -> Point:
        configs = [config.labels for config, there in zip(self.cache_configs, present, strict=True) if there]
        latest = list({tuple(map(labels.get, _ENGINES)): labels for labels in configs}.values())
        ignored = self.labels.keys() | _INSIDE_A_SERVER | _POOL_SIZES  # pools differ a little from start to start
        stated = sorted({item for labels in latest for item in labels.items() if item[0] not in ignored})
        image = re.search(rf"{self.engine}[^:]*:v?(\d+\.\d+[\w.]*)", self.labels.get("image", ""))
        version = self.labels.get("engine_version") or self.labels.get(f"{self.engine}_version") or (image and image[1])
        setup = Point(replica=self.replica, served_name=self.labels.get("model_name"), kv_cache_tokens=pool or None)
        setup.engine, setup.engine_version, setup.dp = self.engine, version, engines if engines > 1 else None
        setup.spec_decode = f"tokens={drafted}" if drafted else None
        setup.server_settings = digest(stated, version, engines, setup.served_name)[:6]
        # vLLM's size is int(max_model_len x concurrency). With windows or states, it means nothing without that length.
        with suppress(LookupError, ValueError, ArithmeticError):
            ratio = float(latest[0]["kv_cache_size_tokens"]) / float(latest[0]["kv_cache_max_concurrency"])
            setup.max_model_len = math.ceil(ratio - 1e-6) if 1 < ratio < MAX_TOKENS * 10 else None
        return setup | cache_labels(latest[:1])  # the predictor counts one engine's pool

    def lacks(self, quantities: Iterable[str]) -> list[str]:
        """The names of their series that never came. SGLang has none until its first request."""
        have = {key.split()[0] for key in self.values}
        own = (next(name for name in NAMES[q] if name.startswith(self.engine)) for q in quantities if q not in have)
        return list(own) if self.engine == "vllm" or self["running"].any() else []


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def over_time(samples: Iterable[Sample]) -> list[Sample]:
    """Single readings, gathered into a series for each name and set of labels."""
    alike = group(sorted(samples, key=lambda one: one.at_s), lambda one: (one.name, *one.labels.items()))
    return [Sample(s[0].name, s[0].labels, *np.array([(one.value, one.at_s) for one in s]).T) for s in alike]


def histories(series: Sequence[Sample]) -> list[History]:
    """A server is known by the labels of its gauge of running requests, which its other series share."""
    anchors = [one for one in series if one.name in NAMES["running"]]
    keys = sorted({key for one in anchors for key in one.labels} - _INSIDE_A_SERVER)
    by_target = defaultdict(list)
    for one in sorted(series, key=lambda one: one.at_s[0]):
        by_target[tuple(map(one.labels.get, keys))].append(one)
    found: list[History] = []
    for own in group(anchors, lambda one: tuple(map(one.labels.get, [*keys, "model_name"]))):
        labels, due_s = own[0].labels, np.unique(np.concatenate([one.at_s for one in own]))
        target, model = by_target[tuple(map(labels.get, keys))], labels.get("model_name")
        aligned = [_at(due_s, one) for one in target if one.labels.get("model_name") in (None, model)]
        parts = labels.get("cluster"), labels.get("namespace"), labels.get("pod") or labels.get("instance")
        name = "/".join(filter(None, parts))
        configs = [one for one in aligned if one.name in NAMES["cache_config"]]
        found.append(History(name or "server", labels, own[0].name.split(":")[0], due_s, totals(aligned), configs))
    return _each_once(found)


def _at(times_s: Array, series: Sample) -> Sample:
    index = np.searchsorted(series.at_s, times_s).clip(max=len(series.at_s) - 1)
    values = np.where(series.at_s[index] == times_s, series.value[index], np.nan)
    return Sample(series.name, series.labels, values, times_s)


def _each_once(found: list[History]) -> list[History]:
    kept: list[History] = []
    for one in sorted(found, key=lambda one: (-len(one.values), -len(one.due_s), one.replica, str(one.labels))):
        # Series that follow each other, as when a label changes, share one reading at most.
        meeting = [k for k in kept if min(k.due_s[-1], one.due_s[-1]) > max(k.due_s[0], one.due_s[0])]
        if twin := next((other for other in meeting if _same_server(other, one)), None):
            log.warning(f"{twin.replica} is scraped twice, and counts once.")
            _fill_in(twin, one)
            continue
        if any(other.replica == one.replica for other in meeting):
            one.replica += f" ({digest(sorted(one.labels.items()))[:4]})"
        kept.append(one)
    return kept


def _same_server(one: History, other: History) -> bool:
    """Not of two pods, they share an address, a name or a start, and each count lies between two of the other's."""
    pods = {one.labels.get("pod"), other.labels.get("pod")} - {None}
    alike = any(one.labels.get(key, 0) == other.labels.get(key) for key in ("instance", "pod"))
    if len(pods) > 1 or not (alike or 0 < one["started_s"].max() == other["started_s"].max()):
        return False

    def of_other(values: Array) -> Any:
        return _at(one.due_s, Sample("", {}, values, other.due_s)).value

    ours, theirs = one.tokens, of_other(other.tokens)
    between = (np.r_[0, ours[:-1]] <= theirs) & (theirs <= np.r_[ours[1:], np.inf])
    # Two servers that share a load evenly pass that too, but for the moment of each scrape.
    lead_s, rates = of_other(other["scraped_s"]) - one["scraped_s"], np.gradient(ours, one.due_s)
    in_step = abs(theirs - ours - lead_s * rates) <= abs(lead_s * rates) + 0.01 * np.gradient(ours)
    same_model = one.labels.get("model_name") == other.labels.get("model_name")
    return same_model and (between & in_step).sum() > 0.5 * np.isfinite(theirs).sum()


def _fill_in(one: History, other: History) -> None:
    due_s, index = np.unique(np.r_[one.due_s, other.due_s], return_index=True)
    one.values = {key: np.r_[one[key], other[key]][index] for key in one.values}
    one.cache_configs = [_at(due_s, config) for config in (*one.cache_configs, *other.cache_configs)]
    one.due_s = due_s


def usable(found: list[History], where: str) -> list[History]:
    """Those that are of one server each, and have the series that a window needs."""
    faults = {id(one): fault for one in found if (fault := _fault(one))}
    if len(faults) == len(found):
        raise InputError(f"{where}: {next(iter(faults.values()))}")
    for fault in list(faults.values())[:5]:
        log.warning(f"{len(faults)} of {len(found)} replicas are left out, with their traffic: {fault}")
    found = [one for one in found if id(one) not in faults]
    for quantity, effect in _WANTED.items():
        if names := [name for one in found if one.engine == "vllm" for name in one.lacks([quantity])]:
            log.warning(f"{len(names)} of {len(found)} replicas have no {names[0]}, so {effect}.")
    return found


def _fault(one: History) -> str | None:
    if missing := one.lacks([*_NEEDED, "output_tokens" if one.engine == "vllm" else "finished_tokens"]):
        return f"{one.replica} has no {', '.join(missing)}. See that no relabelling or filter drops them."
    if one.labels.get("engine_type") in ("prefill", "decode"):
        return f"{one.replica} runs only {one.labels['engine_type']}. Windows describe servers that run both phases."
    return jumps(one)


def jumps(one: History) -> str | None:
    """Behind a load balancer each scrape finds another server, whose whole count would pass for new traffic."""
    starts_s, falls = one["started_s"][one["started_s"] > 0], (np.diff(one.tokens) < 0) & (one.tokens[1:] > 0)
    if (np.diff(starts_s) < -START_JITTER_S).any() or falls.sum() > max(1, len(falls) / 5):
        return f"the counters of {one.replica} jump back and forth, as behind a load balancer. Read each server itself."
    return None
