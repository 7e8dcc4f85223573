"""The ranking as HTML, which a report and the calculator both show, with scripts or without."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from sweepfit.results.sweeps import describe_load
from sweepfit.web.markup import bullets, tag
from sweepfit.web.ranking import Contest, Entry, Measure, Ranking, amount, cautions, cost, sentence

FIRST_ROWS = 12
FEW_ROWS = 6  # with no more than this, the runs that have no rival are in sight too
# The shapes are those that curves.js draws.
_MARKS = {
    "knee": ("Knee", "M0-7L7 0L0 7L-7 0Z"),
    "trusted": ("Highest trusted level", "M0-6a6 6 0 0 0 0 12a6 6 0 0 0 0-12"),
}


def standings(ranking: Ranking) -> Element:
    """One chart. Each workload has its own scale, as bars of different ones say nothing side by side."""
    contests = ranking.contests
    own_sentences = sum(contest.contested for contest in contests) > 1
    first: list[Element] = []
    rest: list[Element] = []
    rows, total = 0, len(ranking.runs)
    for contest in contests:
        wanted = contest.contested or total <= FEW_ROWS
        in_sight = not first or (wanted and rows + len(contest.runs) <= FIRST_ROWS and not rest)
        (first if in_sight else rest).append(_contest(contest, own_sentences and contest.contested))
        rows += len(contest.runs)
    keys = [tag("li", [tag("i.key"), tag("span", "Best load on target")])]
    for words, shape in _MARKS.values():
        keys.append(
            tag("li", [tag("svg.swatch", [tag("path.mark", d=shape)], viewBox="-8 -8 16 16"), tag("span", words)])
        )
    targets = dict.fromkeys(run.verdict.target for contest in contests for run in contest.runs)
    more = f"{len(rest):,} more workload{'s' * (len(rest) > 1)}, each on its own scale"
    parts = [*first, tag("ul.legend", keys), tag("p.note", f"On target: {'; or '.join(targets)}.")]
    return tag("div.card.ranking", parts + [tag("details", [tag("summary.note", more), *rest])] * bool(rest))


def _contest(contest: Contest, with_sentence: bool) -> Element:
    def levels(run: Entry, measure: Measure) -> Iterator[float]:
        return (measure.at(run, point) for point in (run.verdict.best, run.verdict.knee, run.verdict.trusted))

    ends = {one: max(value for run in contest.runs for value in levels(run, one)) or 1 for one in contest.places}
    headings = [tag("h3", contest.title), *(tag("b.unit", one.unit.capitalize()) for one in ends)]
    rows = [tag("div.standing", headings), *[tag("p", sentence(contest))] * with_sentence]
    for run in contest.runs:
        marked = (
            f"{words.lower()} {describe_load(at)}"
            for key, (words, _) in _MARKS.items()
            if (at := getattr(run.verdict, key))
        )
        invalid = [f"{run.verdict.invalid} invalid"] if run.verdict.invalid else []
        name = tag("div", [tag("strong", run.name), tag("p.note", ", ".join([*marked, *invalid]).capitalize())])
        rows.append(tag("div.standing", [name, *(_bar(contest, run, measure, end) for measure, end in ends.items())]))
    return tag("div.contest", [*rows, bullets(cautions(contest))])


def _bar(contest: Contest, run: Entry, measure: Measure, end: float) -> Element:
    def share(value: float) -> str:
        return f"{97 * value / end:.2f}%"

    found, value, places = run.verdict, measure.best(run), contest.places[measure]
    ranked = run in places and len(places) > 1
    marks = [tag("rect", width=share(value), y=3, height=10, rx=2)]
    for key, (_, shape) in _MARKS.items():
        if at := measure.at(run, getattr(found, key)):
            marks.append(tag("svg", [tag("path.mark", d=shape)], x=share(at), y=8))
    if found.best and value:
        place = f"#{places[run]}{' (tie)' * (list(places.values()).count(places[run]) > 1)}: " if ranked else ""
        words = place + amount(value) + (f" ({cost(value)})" if measure.per_usd else f" at {describe_load(found.best)}")
    elif off_target := measure.at(run, found.trusted):
        words = f"Off target: {amount(off_target)} at the highest trusted level"
    else:
        words = "No price" if measure.per_usd and not found.price else "No trusted figure"
    price = [tag("p.note", found.price)] if measure.per_usd and found.price else []
    chart = tag("svg.bar", marks, **{"aria-hidden": "true"})
    return tag(
        "div" + ".first" * (places.get(run) == 1), [tag("p", words, **{"data-unit": measure.unit}), chart, *price]
    )
