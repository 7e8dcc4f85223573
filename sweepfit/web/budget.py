"""A budget in plain words and tables, and as a page with no scripts."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from string import Template
from xml.etree.ElementTree import Element

from sweepfit import __version__
from sweepfit.common.errors import InputError
from sweepfit.common.files import write_text
from sweepfit.predict.sizing.budget import Budget, Plan, Planned
from sweepfit.predict.sizing.demand import MONTH_HOURS
from sweepfit.predict.sizing.records import SizedFleet
from sweepfit.web.markup import bullets, tag, to_html

Table = tuple[Sequence[str], Sequence[Sequence[object]]]

_MARK = '<meta name="generator" content="sweepfit size">'
_SCOPE = (
    "Costs are of GPUs alone, for 30 days: staff, storage and network are extra. A range is meant to hold 8 times in "
    "10. It covers the doubt in the GPUs' speed, and none in the demand or the prices."
)
_WORDS = {
    "kv_offload_gib": "GiB of cache in host memory:",
    "think_s": "Seconds between turns",
    "weight_dtype": "Weights in",
    "kv_dtype": "Cache in",
    "draft_model": "Guessing tokens ahead, with",
    "rate": "Arrivals a second",
    "concurrency": "Users",
    "peak_to_mean": "Peak over mean",
    "ttft_target_ms": "Wait allowed for the first token, ms",
    "tpot_target_ms": "Time allowed for each later token, ms",
    "cache_hit": "Cached share of prompts",
}


def _plainly(text: str) -> str:
    plain = " ".join(_WORDS.get(word, word.replace("_", " ")) for word in text.split())
    return plain[:1].upper() + plain[1:]


def _usd(usd: float | None) -> str:
    return "-" if usd is None else f"${usd:,.{2 * (usd < 100)}f}"


def _figure(value: float) -> str:
    for suffix, unit in ((" trillion", 1e12), (" billion", 1e9), (" million", 1e6), ("", 1)):
        if value >= unit * 0.9995 or not suffix:
            break
    return f"{value / unit:,.0f}{suffix}" if value >= 100 * unit else f"{value / unit:.3g}{suffix}"


def _span(lo: float | None, hi: float | None, unit: str = "") -> str:
    return "-" if not lo else f"{unit}{lo:,.0f} " + (f"to {unit}{hi:,.0f}" if hi else "or more")


def _cost(plan: Plan) -> str:
    lo, hi = plan.usd_per_month_lo, plan.usd_per_month_hi
    return f"{_usd(plan.usd_per_month)} a month" + f" ({_span(lo, hi, '$')})" * (lo != hi)


def headline(answer: Planned | Budget) -> str:
    if isinstance(answer, Budget):
        if not answer.plans:
            return "There is no total: no workload has both a fleet and a price."
        fleet = " and ".join(f"{count:,} x {gpu}" for gpu, count in answer.gpus.items())
        fleet += f" (likely {_span(answer.gpus_lo, answer.gpus_hi)} GPUs together)" * (answer.gpus_lo != answer.gpus_hi)
        scope = f"Without {', '.join(answer.left_out)}" if answer.left_out else "In all"
        return f"{scope}, the fleet is {fleet}, at {_cost(answer.plans[0])}."
    if not isinstance(one := answer.outcome, SizedFleet):
        return f"No fleet meets this demand. {one.obstacle}"
    doubt = f"likely {_span(one.gpus_lo, one.gpus_hi)} GPUs" if one.gpus_lo != one.gpus_hi else "across its range"
    doubt = "by your own figure for their speed, so with no range" if answer.method == "arithmetic" else doubt
    cost = f"at {_cost(answer.plans[0])}" if one.price else "with no price given"
    return f"This demand takes {one.gpus:,} x {one.gpu or 'GPU'} ({doubt}), {cost}."


def plan_table(answer: Planned | Budget) -> Table:
    plans = answer.plans
    header = ["way to pay", "GPU-hours a day", "a month", "80% range"]
    # A total has no one demand at which it breaks even.
    against_api = plans[-1].plan == "API" and plans[0].usd_per_month and isinstance(answer, Planned)
    rows = []
    for plan in plans:
        lo, hi = plan.usd_per_month_lo, plan.usd_per_month_hi
        row = [plan.plan, plan.gpu_hours_per_day, _usd(plan.usd_per_month), _span(lo, hi, "$") if lo != hi else "-"]
        rows.append(row + [_break_even(plan)] * bool(against_api))
    return header + ["breaks even with the API"] * bool(against_api), rows


def _break_even(plan: Plan) -> str:
    lo, hi = (_figure(end) if end else "never" for end in (plan.break_even_lo, plan.break_even_hi))
    if not (plan.break_even and plan.break_even_tokens_per_month):
        return "-" if plan.plan == "API" else "never" + f" (at best, at {lo} times this demand)" * (lo != hi)
    tokens = f"{_figure(plan.break_even_tokens_per_month)} tokens a month"
    return f"at {_figure(plan.break_even)}{f' ({lo} to {hi})' * (lo != hi)} times this demand: {tokens}"


def workload_table(budget: Budget) -> Table:
    rows: list[Sequence[object]] = []
    for name, one in budget.workloads.items():
        if isinstance(fleet := one.outcome, SizedFleet):
            usd = {plan.plan: _usd(plan.usd_per_month) for plan in one.plans}
            costs = (usd.get(total.plan, "-") for total in budget.plans)
            rows.append((name, fleet.gpu, fleet.gpus, _span(fleet.gpus_lo, fleet.gpus_hi), *costs))
        else:
            rows.append((name, "infeasible", None, None, *[None] * len(budget.plans)))
    return ["workload", "GPU", "GPUs", "80% range", *(f"{plan.plan}, a month" for plan in budget.plans)], rows


def check_replaceable(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"report takes a name that ends in .html, not {path}.", "report")
    if path.exists() and not (path.is_file() and _MARK.encode() in _head(path)):
        raise InputError(f"{path} exists, and `size` did not write it. Move it, or give another name.", "report")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1000)


def write_page(path: Path, answer: Planned | Budget) -> None:
    from sweepfit.web.page import asset

    title, lead, *parts = _several(answer) if isinstance(answer, Budget) else _one("GPU budget", answer)
    made = tag("p.note", f"{_SCOPE} Made by sweepfit {__version__} on {datetime.now(UTC):%Y-%m-%d}.")
    body = to_html(tag("main.document", [title, lead, made, *parts]))
    write_text(path, Template(asset("budget.html")).substitute(mark=_MARK, style=asset("style.css"), body=body))


def _several(budget: Budget) -> Iterator[Element]:
    yield from (tag("h1", "GPU budget"), tag("p.lead", headline(budget)), _table(workload_table(budget)))
    yield from [_table(plan_table(budget))] * (len(budget.plans) > 1)
    yield bullets(budget.notes)
    for name, one in budget.workloads.items():
        yield from _one(name, one)


def _one(title: str, answer: Planned) -> Iterator[Element]:
    fleet, notes = answer.outcome, [note for note in answer.notes if note not in answer.warnings]
    yield from (tag("h1", title), tag("p.lead", headline(answer)))
    if not isinstance(fleet, SizedFleet):
        yield bullets(notes)
        return
    yield from (tag("p.callout.warn", warning) for warning in answer.warnings)
    if isinstance(answer.calibrated, Planned):
        yield tag("p.callout.info", f"sweepfit's own model says: {headline(answer.calibrated)}")
    yield from (tag("h2", "The working"), bullets(_working(fleet, answer)))
    if len(answer.plans) > 1:
        yield from (tag("h2", "Ways to pay"), _table(plan_table(answer)))
        yield from _day(answer.gpus_by_hour, fleet.gpus) if answer.gpus_by_hour else ()
        yield bullets(answer.plan_notes)
    if answer.options or answer.levers or answer.frontier:
        yield tag("h2", "The options")
        yield from (_table(table) for table in _options(answer) if table[1])
    if answer.gpus_if_unshared not in (None, fleet.gpus):
        count = answer.gpus_if_unshared or "no number of"
        notes.insert(0, f"Cached tokens are taken as shared. If each request has its own, it takes {count} GPUs.")
    yield from (
        tag("h2", "The risks"),
        bullets([f"What the speed rests on: {fleet.basis_note or fleet.basis}.", *notes]),
    )
    moves = [
        (
            _plainly(name),
            *(_figure(low), at_low or "out of reach", _figure(high), at_high or "out of reach"),
        )
        for name, low, high, at_low, at_high in answer.what_ifs.sensitivity
    ]
    yield _table((["if this input is off", "at", "GPUs", "at", "GPUs"], moves))
    if fleet.command:
        yield from (tag("h2", "For the engineers"), tag("pre.card", fleet.command))


def _working(fleet: SizedFleet, answer: Planned) -> Iterator[str]:
    demand, each = fleet.asked, fleet.gpus // fleet.replicas
    if demand.output_tokens:
        lengths = f"{demand.input_tokens:,.0f} tokens in and {demand.output_tokens:,.0f} out"
        yield f"{demand.level:,.4g} {demand.unit} on average, and a request has {lengths}."
    yield f"A replica is one running copy of {fleet.model or 'the model'}, here on {each} GPU{'s' * (each > 1)}."
    yield from answer.working
    if point := fleet.operating_point:
        whose = f"{point.percentile}% of requests wait at most" if point.percentile else "users wait on average"
        later = f", and {_figure(point.tpot_ms)} ms for each later one" if point.tpot_ms else ""
        yield f"At the peak, {whose} {_figure(point.ttft_ms)} ms for the first token{later}."
    if today := answer.headroom:
        growth = f"{today.growth:.2f} times today's peak ({today.growth_lo:.2f} to {today.growth_hi:.2f})"
        yield f"Today's {today.gpus:,} GPUs can carry {growth} within the targets."
    if price := fleet.price:
        source = ", ".join(filter(None, (price.provider, price.as_of)))
        yield (
            f"{fleet.gpus:,} x ${price.usd_per_gpu_hour:g} an hour ({source}) x {MONTH_HOURS} hours = "
            f"{_usd(fleet.cost.usd_per_month)} a month, or ${fleet.cost.usd_per_million_tokens:,.3f} a million tokens."
        )


def _options(answer: Planned) -> Iterator[Table]:
    fleets = [
        (
            *(f"{rank}. {one.gpu}", _formats(one), one.gpus, _span(one.gpus_lo, one.gpus_hi)),
            *(_usd(one.cost.usd_per_month), "can change" if one.changes_answers else "unchanged", one.basis),
        )
        for rank, one in enumerate(answer.options, 1)
    ]
    yield ["GPU", "weights, cache", "GPUs", "80% range", "a month", "the model's answers", "rests on"], fleets
    levers = [
        (_plainly(name), "yes" if in_use else "no", on or "out of reach", off or "out of reach", caveat)
        for name, in_use, on, off, caveat in answer.levers
    ]
    yield ["choice", "in this plan", "GPUs with it", "without", "the catch"], levers
    speeds = [(at.request_tok_s, at.gpu, at.gpus, _usd(at.usd_per_month)) for at in answer.frontier]
    yield ["for this speed a user, in tokens a second", "GPU", "GPUs", "a month"], speeds


def _formats(fleet: SizedFleet) -> str:
    apart = "; prompts on GPUs of their own" * ("prefill_gpus" in fleet.settings)
    ahead = "; guessing tokens ahead" * ("draft_model" in fleet.settings)
    return f"{fleet.weight_dtype}, {fleet.settings.get('kv_dtype', '16 bits')}{apart}{ahead}"


def _day(by_hour: Sequence[int | None], fixed: int) -> Iterator[Element]:
    marks = []
    for hour, count in enumerate(by_hour):
        x, height = 30 * hour, 90 * (count or fixed) / fixed
        marks += [
            tag("rect.saved", x=x + 2, y=14, width=26, height=90),
            tag("rect", x=x + 2, y=104 - height, width=26, height=height),
            tag("text", str(count or "?"), x=x + 15, y=100 - height),
            tag("text", f"{hour}h", x=x + 15, y=117),
        ]
    caption = "GPUs in each hour when autoscaled. A fixed fleet also pays for the grey."
    yield tag("figure", [tag("svg", marks, viewBox="0 0 720 120", role="img"), tag("figcaption.note", caption)])


def _table(table: Table) -> Element:
    def shown(value: object) -> str:
        return f"{value:,.0f}" if isinstance(value, int | float) else str(value or "-")

    head = tag("thead", [tag("tr", [tag("th", heading) for heading in table[0]])])
    body = tag("tbody", [tag("tr", [tag("td", shown(value)) for value in row]) for row in table[1]])
    return tag("div.card", [tag("table", [head, body])])
