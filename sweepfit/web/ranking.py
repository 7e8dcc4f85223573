"""Which run wins, by throughput and by tokens a dollar, and what could void that. Only like workloads compete."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
from sweepfit.web.verdict import Terms, Verdict, hardware, price_cautions, verdict

UNITS = {"output_tok_s": "output tokens", "req_s": "requests"}
_COUNTS = ("gpu_count", "tp", "pp", "dp", "decode_gpus")
_LIKE_FOR_LIKE: dict[str, Callable[["Entry"], object]] = {
    "model": lambda run: model_name(run.points[0]).lower(),
    "precision": lambda run: (run.points[0].weight_dtype, (run.points[0].kv_dtype or "auto").lower()),
    "prompts": lambda run: (run.points[0].prompt_source, bool(run.points[0].output_tokens)),
    "latency target": lambda run: run.verdict.target,
}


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
        if alike := next((one for one in workloads if same_workload(one[0].points[0], run.points[0])), None):
            alike.append(run)
        else:
            workloads.append([run])
    varies = [key for key in ("weight_dtype", "engine") if len({getattr(s[0], key) for s in sweeps}) > 1]
    contests = []
    for alike in workloads:
        # Several models, each on several set-ups, are several questions.
        by_model = group(alike, _LIKE_FOR_LIKE["model"])
        contests += [_contest(one, varies) for one in (by_model if sum(len(m) > 1 for m in by_model) > 1 else [alike])]
    contests.sort(key=lambda one: (-len(one.runs) * one.contested, not one.runs[0].verdict.best))
    on_prices = list(price_cautions([sweep[0] for sweep in sweeps], terms))
    return Ranking(_headline(contests) if contests else "", on_prices, contests, runs)


def model_name(point: Point) -> str:
    return (point.model or "").rstrip("/").rpartition("/")[2]


def _contest(runs: list[Entry], varies: Sequence[str]) -> Contest:
    models = {model_name(run.points[0]).lower() for run in runs}

    def brief(sweep: Sequence[Point]) -> str:
        first = sweep[0]
        parts = [first.run_label, model_name(first) * (len(models) > 1), hardware(first)]
        parts += [getattr(first, key) for key in varies]
        return ", ".join(filter(None, parts)) or model_name(first) or first.origin or "the run"

    for run, name in zip(runs, names([run.points for run in runs], brief), strict=True):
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
    rest = f" {others:,} more {'sweeps have' if others > 1 else 'sweep has'} other workloads."
    rest *= bool(others)
    if len(contested) < 2:
        return f"{first.title}: {sentence(first)}{rest}"
    tallies = []
    for per_usd, praise in ((False, "Fastest on target"), (True, "Cheapest")):
        firsts = [one.winners(measure) for one in contested for measure in one.places if measure.per_usd == per_usd]
        wins = Counter(_named(first) if len(first) == 1 else "a tie" if first else "no run" for first in firsts)
        tallies.append(f"{praise}: {listed([f'{name} in {times}' for name, times in wins.most_common()])}.")
    unlike = sum(bool(_differences(one)) for one in contested)
    rest = f" In {unlike} of them the runs are not like for like." * bool(unlike) + rest
    return f"There are {len(contested)} comparisons, each within one workload. {' '.join(tallies)}{rest}"


def _differences(contest: Contest) -> list[str]:
    return [what for what, key in _LIKE_FOR_LIKE.items() if len(set(map(key, contest.runs))) > 1]


def sentence(contest: Contest) -> str:
    speed, thrift = contest.places
    first, several = contest.runs[0], len(contest.runs) > 1
    if not (best := first.verdict.best) or not speed.best(first):
        return "No run has a trusted level on target." if several else f"“{first.name}” {shortfall(first, speed)}."
    if len(contest.places[speed]) == 1:
        price = f", for {cost(thrift.best(first))}" if thrift.best(first) else ""
        serves = f"serves {amount(speed.best(first))} {speed.unit} on target, at {describe_load(best)}{price}."
        return f"“{first.name}” {'alone can be ranked. It ' * several}{serves}"
    said = []
    for measure, wins in ((speed, "fastest on target"), (thrift, "cheapest")):
        if len(ranked := list(contest.places[measure])) < 2:
            said.append("Too few of them have a price to rank by cost.")
            continue
        top, second = map(measure.best, ranked[:2])
        figures = f"{cost(top)} {UNITS[measure.column]}" if measure.per_usd else f"{amount(top)} {measure.unit}"
        among = " of those with a price" * (len(ranked) < len(contest.places[speed]))
        if len(winners := contest.winners(measure)) > 1:
            said.append(f"{_named(winners)} tie as the {wins}{among}, within noise, at {figures}.")
        elif measure.per_usd:
            who = "It is also" if winners == contest.winners(speed) else f"{_named(winners)} is"
            said.append(f"{who} the {wins}{among}, at {figures}, against {_usd(1e6 / second)} for the next.")
        else:
            said.append(f"{_named(winners)} is the {wins}, at {figures}, against {amount(second)} for the next.")
    if cut_short := [run for run in contest.runs if _gap(contest, run)]:
        said.append(f"More levels of {_named(cut_short)} could change the order.")
    if differences := _differences(contest):
        said.append(f"They are not like for like: they differ in {listed(differences)}.")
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
        if gap := _gap(contest, run):
            yield f"“{run.name}” may do more on target: it has no valid level {gap}."
    if unpriced := [run for run in contest.runs if not run.verdict.usd_per_hour]:
        yield f"There is no price for {_named(unpriced)}. Give one for a GPU-hour, to see the cost."
    priced = [run for run in contest.runs if run.verdict.usd_per_hour]
    if uncounted := [run for run in priced if not any(figure(run.points[0], key) for key in _COUNTS)]:
        yield f"One GPU is assumed for {_named(uncounted)}: the results give no count. If it was more, give --tp."


def _gap(contest: Contest, run: Entry) -> str:
    """The loads that were not measured, where they might lift a run that is alone, or bring one to the top."""
    behind = [measure for measure, places in contest.places.items() if places.get(run, 1) > 1]
    if not (best := run.verdict.best) or not load_of(best) or not (behind or len(contest.runs) == 1):
        return ""
    above = next((point for point in run.points if point.valid and load_of(point) > load_of(best)), None)
    if not above:
        return "" if run.verdict.knee else f"above {describe_load(best)}, and no plateau"
    could_lead = any(one.at(run, above) > one.best(contest.winners(one)[0]) for one in behind)
    return f"between {load_of(best):g} and {describe_load(above)}" * could_lead
