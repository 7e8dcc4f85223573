"""A fleet's history, from Prometheus's HTTP API.

Prometheus gives each counter's last value in each third of a window, so every request is counted once and none is
extrapolated. It averages the gauges itself, over every scrape.
"""

import json
import logging
import math
import os
import re
from collections import defaultdict
from itertools import chain
from typing import Any
from urllib.parse import urlencode

import numpy as np
import orjson

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import LARGEST
from sweepfit.results.point import Point
from sweepfit.results.production.demand import iso
from sweepfit.results.production.history import histories, usable
from sweepfit.results.production.http import Address
from sweepfit.results.production.series import GAUGES, NAMES, Sample, pattern, usual_name
from sweepfit.results.production.windows import window_length_s, windows

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "PROMETHEUS_TOKEN"
TIMEOUT_S = 150  # Prometheus gives up a query after two minutes, and then says why
PAGE_STEPS, PAGE_VALUES = 10_000, 150_000  # it refuses over 11,000 steps, and the values bound our memory
BUCKETS = 25
_MATCHER = r"""\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,"'{}=~]+)\s*(?:,|$)"""


def matchers_of(selector: str) -> list[str]:
    """From `job="vllm",pod=~"a.*"`, with or without braces, and with or without the quotes that a shell takes."""
    text = selector.strip().removeprefix("{").removesuffix("}")
    if re.sub(_MATCHER, "", text).strip():
        raise InputError("""selector takes label matchers, such as 'job="vllm",pod=~"chat-.*"'.""", "selector")
    return [name + how + (v if v[0] in "\"'" else json.dumps(v)) for name, how, v in re.findall(_MATCHER, text)]


class Prometheus:
    def __init__(self, url: str, selector: str = "") -> None:
        url = re.sub(r"/(api/v1(/\w*)?|graph|query)/?$", "", url.strip())
        self.address = Address.of(url, "prometheus", TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "").strip())
        self.matchers = matchers_of(selector)

    def windows(self, since_s: float, until_s: float, window_s: float | None) -> list[Point]:
        """Whole windows only, which start at multiples of their length, so that a later import continues them."""
        names = self._names(since_s, until_s)
        anchors = [name for name in names if usual_name(name) in NAMES["running"]]
        replicas = self._replicas(anchors, since_s, until_s)
        window_s = round(window_length_s(until_s - since_s, replicas, window_s))
        start_s, end_s = since_s // window_s * window_s, until_s // window_s * window_s
        step_s = window_s / (2 if window_s % 3 else 3)
        series = []
        for name in names:
            own = {quantity for quantity, known in NAMES.items() if usual_name(name) in known}
            selected, stretch = self._selected(name), f"[{step_s * 1000:.0f}ms]"
            queries = {usual_name(name): f"{'avg' if own & GAUGES.keys() else 'last'}_over_time({selected}{stretch})"}
            if "started_s" in own:  # every process that Prometheus scrapes has one
                servers = " or ".join(f"last_over_time({self._selected(one)}{stretch})" for one in anchors)
                queries[name] += f" and on (instance) ({servers})"
            if "running" in own:
                queries["scraped_s"] = f"max without (engine, exported_engine, dp_rank) (timestamp({selected}))"
            if "requests" in own:
                queries |= {function: f"{function}({selected}{stretch})" for function in ("increase", "resets")}
            width = replicas * (BUCKETS if name.endswith("_bucket") else 2)
            for kind, query in queries.items():
                series += self._range(kind, query, start_s, end_s, step_s, width)
        where = f"{self.address.url}, from {iso(start_s)} to {iso(end_s)}"
        found = usable(read, where) if (read := histories(series)) else []
        if not (points := [point for history in found for point in windows(history, window_s, start_s)]):
            raise InputError(f"{where}: no window of {window_s} s is whole yet. Give a shorter --window.", "window")
        return points

    def _selected(self, name: str) -> str:
        """The series that describe a whole server name no model, so a choice of model must not drop them."""
        whole = usual_name(name) in (*NAMES["cache_config"], *NAMES["started_s"])
        return f"{name}{{{','.join(m for m in self.matchers if not (whole and m.startswith('model_name')))}}}"

    def _names(self, since_s: float, until_s: float) -> list[str]:
        wanted = pattern(NAMES.keys() - {"api_cpu_s"})
        query = {"match[]": f'{{__name__=~"{wanted}"}}', "start": since_s, "end": until_s}
        return [name for name in map(str, self._ask("label/__name__/values", query)) if re.fullmatch(wanted, name)]

    def _replicas(self, anchors: list[str], since_s: float, until_s: float) -> float:
        """On average, roughly."""
        step_s = math.ceil((until_s - since_s) / 200)
        counts = []
        for name in anchors:
            query = f"count(count by (instance, pod) (count_over_time({self._selected(name)}[{max(step_s, 120)}s])))"
            counts += [
                one.value.mean() for one in self._range(name, query, since_s + step_s, until_s + step_s, step_s, 1)
            ]
        if counts:
            return float(sum(counts))
        wanted = " or ".join(NAMES["running"]) + (f" with {','.join(self.matchers)}" if self.matchers else "")
        advice = "Check --selector and --since" if anchors else "Check --since, and that it scrapes vLLM or SGLang"
        problem = f"{self.address.url} has no {wanted} from {iso(since_s)} to {iso(until_s)}"
        raise InputError(f"{problem}. {advice}.", "selector" if anchors and self.matchers else "prometheus")

    def _range(
        self, kind: str, query: str, start_s: float, end_s: float, step_s: float, width: float = 1
    ) -> list[Sample]:
        """`width` is about how many series there are."""
        pages, page_s = defaultdict(list), step_s * max(1, min(PAGE_STEPS, PAGE_VALUES // width))
        for first_s in np.arange(start_s, end_s + step_s / 2, page_s).tolist():
            span = {"start": first_s, "end": min(first_s + page_s - step_s, end_s), "step": step_s}
            data = self._ask("query_range", {"query": query, **span})
            try:
                for one in data["result"]:
                    page = np.fromiter(map(float, chain.from_iterable(one["values"])), float).reshape(-1, 2)[:, ::-1]
                    labels = tuple((key, str(value)) for key, value in one["metric"].items() if key != "__name__")
                    pages[labels].append(page[(page[:, 0] >= 0) & (page[:, 0] <= LARGEST)])
            except (LookupError, TypeError, ValueError, AttributeError):
                raise self._not_prometheus() from None
        found = (Sample(kind, dict(labels), *np.concatenate(parts).T) for labels, parts in pages.items())
        return [one for one in found if len(one.value)]

    def _ask(self, route: str, parameters: dict[str, Any]) -> Any:
        body = self.address.get(f"/api/v1/{route}?{urlencode(parameters)}", TIMEOUT_S)
        try:
            answer = orjson.loads(body)
            if answer["status"] != "success":
                raise InputError(f"{self.address.url} refused the query: {self.address.quoted(answer['error'])}.")
            for warning in answer.get("warnings") or ():
                log.warning(f"{self.address.url} may have left data out: {self.address.quoted(warning)}.")
            return list(answer.get("data") or ()) if route.startswith("label") else answer["data"]
        except (LookupError, TypeError, orjson.JSONDecodeError):
            raise self._not_prometheus() from None

    def _not_prometheus(self) -> InputError:
        advice = "Give the address of its API; for a vLLM server itself, use `sweepfit watch`"
        return InputError(f"{self.address.url} does not answer as Prometheus does. {advice}.", "prometheus")
