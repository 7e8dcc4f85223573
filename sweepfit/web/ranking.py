"""Which run wins, by throughput and by tokens a dollar, and what could void that. Only like workloads compete."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from statistics import median
from typing import NamedTuple

from sweepfit.results.gate import ASSUMED_INTERVAL, interval
from sweepfit.results.point import Point
from sweepfit.results.sweeps import (
    describe_load,
    figure,
    group,
    load_of,
    names,
    same_workload,
    throughput_column,
    workload_title,
)
from sweepfit.web.verdict import USUAL_TARGETS_MS, Terms, Verdict, hardware, price_cautions, verdict

UNITS = {"output_tok_s": "output tokens", "req_s": "requests"}
_COUNTS = ("gpu_count", "tp", "pp", "dp", "decode_gpus")
# Lengths further apart than this move throughput by more than its noise.
_LIKE_LENGTH = 1.05


@dataclass(eq=False)
class Entry:
    """A sweep in its contest."""

    index: int  # among the report's sweeps
    points: Sequence[Point]
    verdict: Verdict
    name: str = ""


class Measure(NamedTuple):
    column: str
    per_usd: bool

    @property
    def unit(self) -> str:
        return UNITS[self.column] + (" per dollar" if self.per_usd else "/s")

    def at(self, run: Entry, point: Point | None) -> float:
        """0 where it is not known."""
        each_s, usd_per_hour = figure(point, self.column) if point else 0, run.verdict.usd_per_hour
        return each_s * 3600 / (usd_per_hour or math.inf) if self.per_usd else each_s

    def best(self, run: Entry) -> float:
        return self.at(run, run.verdict.best)


class Contest(NamedTuple):
    """The runs of one workload."""

    title: str
    runs: list[Entry]  # the fastest first
    places: dict[Measure, dict[Entry, int]]  # the best first: 1, and 1 more for each run that leads beyond noise

    @property
    def contested(self) -> bool:
        """A one-token answer only probes prefill, so it makes no headline."""
        return len(self.runs) > 1 and self.runs[0].points[0].output_tokens != 1

    def winners(self, measure: Measure) -> list[Entry]:
        return [run for run, place in self.places[measure].items() if place == 1]


class Ranking(NamedTuple):
    sentence: str
    cautions: list[str]  # beside those of each contest
    contests: list[Contest]  # the largest first
    runs: list[Entry]  # in the sweeps' order


def rank(sweeps: Sequence[Sequence[Point]], terms: Terms) -> Ranking:
    runs = [Entry(index, sweep, verdict(sweep, terms)) for index, sweep in enumerate(sweeps)]
    workloads: list[list[Entry]] = []
    for run in runs:
        # With each of them, as a run of unstated lengths is like any other.
        fitting = (one for one in workloads if all(same_workload(other.points[0], run.points[0]) for other in one))
        if alike := next(fitting, None):
            alike.append(run)
        else:
            workloads.append([run])
    varies = [key for key in ("weight_dtype", "engine") if len({getattr(s[0], key) for s in sweeps}) > 1]
    contests = []
    for alike in workloads:
        # Several models, each on several set-ups, are several questions.
        by_model = group(alike, lambda run: model_name(run.points[0]).lower())
        contests += [_contest(one, varies) for one in (by_model if sum(len(m) > 1 for m in by_model) > 1 else [alike])]
    contests.sort(key=lambda one: (-len(one.runs) * one.contested, not one.runs[0].verdict.best))
    on_prices = list(price_cautions([sweep[0] for sweep in sweeps], terms))
    return Ranking(_headline(contests) if contests else "", on_prices, contests, runs)


def model_name(point: Point) -> str:
    """Without its owner or its folders. A slash in any other kind of label stays."""
    return re.sub(r"^[\w.~/-]*/(?=[^/])", "", point.model or "").rstrip("/")


def file_name(point: Point) -> str:
    """With its folder, as many tools give every file one name."""
    return "/".join(PurePath(point.origin or "").parts[-2:])


def _contest(runs: list[Entry], varies: Sequence[str]) -> Contest:
    models = {model_name(run.points[0]).lower() for run in runs}

    def brief(sweep: Sequence[Point]) -> str:
        first = sweep[0]
        parts = [first.run_label, model_name(first) * (len(models) > 1), hardware(first)]
        if len(runs) > 1 and not any(parts):
            parts = [file_name(first)]
        parts += [getattr(first, key) for key in varies]
        return ", ".join(filter(None, parts)) or model_name(first) or file_name(first) or "the run"

    for run, name in zip(runs, names([run.points for run in runs], brief, file_name), strict=True):
        run.name = name
    column, places = throughput_column([point for run in runs for point in run.points]), {}
    noise = {run: _noise(run, column) for run in runs}
    for measure in (Measure(column, False), Measure(column, True)):
        logs = {run: math.log(best) for run in sorted(runs, key=measure.best)[::-1] if (best := measure.best(run))}
        places[measure] = {
            run: 1 + sum(logs[other] - own > math.hypot(noise[run], noise[other]) for other in logs)
            for run, own in logs.items()
        }
    parts = [model_name(runs[0].points[0]) * (len(models) == 1), workload_title(runs[0].points)]
    fastest_first = sorted(runs, key=Measure(column, False).best, reverse=True)
    return Contest(", ".join(filter(None, parts)) or "An unstated workload", fastest_first, places)


def _noise(run: Entry, column: str) -> float:
    """Half the best level's 95% interval, as a share of it, or how far its repeats lie from it if that is more."""
    if not (best := run.verdict.best) or not figure(best, column):
        return 0
    repeats = (figure(point, column) for point in run.points if point.valid and load_of(point) == load_of(best))
    scatter = max(abs(math.log(one / figure(best, column))) for one in repeats if one)
    return max(interval(best, column, []) or ASSUMED_INTERVAL, scatter)


def amount(value: float) -> str:
    if value >= 999_500:
        return f"{amount(value / 1e6)} million"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _usd(usd: float) -> str:
    return f"${usd:{',.0f' if usd >= 100 else '.2f' if usd >= 1 else '#.3g'}}"


def cost(per_usd: float) -> str:
    return f"{_usd(1e6 / per_usd)} a million"


def listed(words: Sequence[str], most: int = 4) -> str:
    *first, last = [*words[: most - 1], f"{len(words) - most + 1} more"] if len(words) > most else words
    # A name may have commas of its own.
    return f"{('; ' if ',' in ''.join(first) else ', ').join(first)} and {last}" if first else last


def _named(runs: Sequence[Entry]) -> str:
    return listed([f"“{run.name}”" for run in runs])


def _headline(contests: Sequence[Contest]) -> str:
    contested = [one for one in contests if one.contested]
    first = contests[0]
    others = sum(len(one.runs) for one in contests if one is not first and not one.contested)
    sweeps_have = "sweeps have other workloads, and are" if others > 1 else "sweep has another workload, and is"
    rest = f" {others:,} more {sweeps_have} not ranked." * bool(others)
    if len(contested) < 2:
        return f"{first.title}. {sentence(first)}{rest}"
    said = [f"There are {len(contested)} comparisons, each within one workload."]
    for per_usd, praise in ((False, "Fastest on target"), (True, "Cheapest")):
        ranked = ((one, by) for one in contested for by, places in one.places.items() if len(places) > 1)
        firsts = [one.winners(by) for one, by in ranked if by.per_usd == per_usd]
        if wins := Counter(_named(first) if len(first) == 1 else "a tie" for first in firsts):
            said.append(f"{praise}: {listed([f'{name} in {times}' for name, times in wins.most_common()])}.")
    if undecided := sum(len(next(iter(one.places.values()))) < 2 for one in contested):
        said.append(f"In {undecided} of them, too few runs are on target to rank.")
    if unlike := sum(bool(_differences(one)) for one in contested):
        said.append(f"In {unlike} of them, the runs are not like for like.")
    return " ".join(said) + rest


def _differences(contest: Contest) -> list[str]:
    firsts = [run.points[0] for run in contest.runs]

    def lengths_differ(column: str) -> bool:
        lengths = [median(figure(point, column) for point in run.points) for run in contest.runs]
        return max(lengths) > _LIKE_LENGTH * min(lengths)

    differ = {
        "model": len({model_name(point).lower() for point in firsts}) > 1,
        "lengths": lengths_differ("input_tokens") or lengths_differ("output_tokens"),
        "precision": len({point.weight_dtype for point in firsts} - {None}) > 1
        or len({(point.kv_dtype or "auto").lower() for point in firsts}) > 1,
        "prompts": len({point.prompt_source for point in firsts} - {None}) > 1,
        "how latency is judged": len({run.verdict.target for run in contest.runs if run.verdict.best}) > 1,
    }
    return [what for what, differs in differ.items() if differs]


def sentence(contest: Contest) -> str:
    speed, thrift = contest.places
    first, several = contest.runs[0], len(contest.runs) > 1
    if not (best := first.verdict.best) or not speed.best(first):
        return "No run has a trusted level on target." if several else f"“{first.name}” {shortfall(first, speed)}."
    timed = any(len(run.verdict.unjudged) < len(USUAL_TARGETS_MS) for run in contest.runs)
    on_target = " on target" * timed
    if len(contest.places[speed]) == 1:
        price = f", for {cost(thrift.best(first))}" if thrift.best(first) else ""
        serves = f"serves {amount(speed.best(first))} {speed.unit}{on_target}, at {describe_load(best)}{price}."
        return f"“{first.name}” {'alone can be ranked. It ' * several}{serves}"
    # First, so that nobody reads a winner without it.
    said = [f"Not like for like: the runs differ in {listed(unlike, 5)}."] if (unlike := _differences(contest)) else []
    for measure, wins in ((speed, f"fastest{on_target}"), (thrift, "cheapest")):
        if len(ranked := list(contest.places[measure])) < 2:
            said.append("Too few of them have a price to rank by cost.")
            continue
        top, second = map(measure.best, ranked[:2])
        figures = f"{cost(top)} {UNITS[measure.column]}" if measure.per_usd else f"{amount(top)} {measure.unit}"
        among = " of those with a price" * (len(ranked) < len(contest.places[speed]))
        if len(winners := contest.winners(measure)) > 1:
            said.append(f"{_named(winners)} tie as the {wins}{among}, within noise, at {figures}.")
        else:
            who = "It is also" if measure.per_usd and winners == contest.winners(speed) else f"{_named(winners)} is"
            runner_up = _usd(1e6 / second) if measure.per_usd else amount(second)
            runner_up += f" for {_named(ranked[1:2])}" if len(contest.runs) > 2 else " for the other"
            said.append(f"{who} the {wins}{among}, at {figures}, against {runner_up}.")
    if unranked := [run for run in contest.runs if run not in contest.places[speed]]:
        said.append(f"{_named(unranked)} cannot be ranked.")
    if cut_short := [run for run in contest.runs if _gap(contest, run)]:
        said.append(f"More levels of {_named(cut_short)} could change the order.")
    return " ".join(said)


def shortfall(run: Entry, measure: Measure) -> str:
    """Why it has no place."""
    return run.verdict.unmet or f"has no figure for {measure.unit}"


def cautions(contest: Contest) -> Iterator[str]:
    """What leaves a run out, and what could change the order."""
    speed = next(iter(contest.places))
    for run in contest.runs:
        if run not in contest.places[speed] and len(contest.runs) > 1:
            yield f"“{run.name}” is not ranked: it {shortfall(run, speed)}."
        if (best := run.verdict.best) and best.flags:
            yield f"“{run.name}” has a warning at {describe_load(best)}: {best.flags[0].evidence.rstrip('.')}."
    for alike in group(contest.runs, lambda run: _gap(contest, run)):
        if gap := _gap(contest, alike[0]):
            yield f"{_named(alike)} may do more on target: there is no valid level {gap}."
    for alike in group((run for run in contest.runs if run.verdict.unjudged), lambda run: run.verdict.unjudged):
        yield f"No {' or '.join(alike[0].verdict.unjudged)} was measured for {_named(alike)}, so it may be too slow."
    unsized = [run for run in contest.runs if not (run.points[0].input_tokens and run.points[0].output_tokens)]
    if unsized and contest.contested:
        yield f"Lengths are missing for {_named(unsized)}, so the work may differ."
    if unpriced := [run for run in contest.runs if not run.verdict.usd_per_hour]:
        yield f"There is no price for {_named(unpriced)}. Give one for a GPU-hour, to see the cost."
    priced = [run for run in contest.runs if run.verdict.usd_per_hour]
    at_list = [run for run in priced if run.verdict.list_price]
    if at_list and len({run.points[0].gpu for run in priced}) > 1:
        yield f"The cost of {_named(at_list)} is at a list price. Your own prices may change the order."
    if uncounted := [run for run in priced if not any(figure(run.points[0], key) for key in _COUNTS)]:
        yield f"One GPU is assumed for {_named(uncounted)}: the results give no count. If it was more, give --tp."


def _gap(contest: Contest, run: Entry) -> str:
    """The loads that were not measured, where they might lift a run that is alone, or put one alone at the top."""
    behind = [one for one, places in contest.places.items() if run in places and contest.winners(one) != [run]]
    if not (best := run.verdict.best) or not load_of(best) or not (behind or len(contest.runs) == 1):
        return ""
    above = next((point for point in run.points if point.valid and load_of(point) > load_of(best)), None)
    if not above:
        return "" if run.verdict.knee else f"above {describe_load(best)}, and no plateau"
    could_lead = any(one.at(run, above) > one.best(contest.winners(one)[0]) for one in behind)
    return f"between {load_of(best):g} and {describe_load(above)}" * could_lead
