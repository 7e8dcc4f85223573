from collections.abc import Iterator, Sequence

from sweepfit.cli.budget import print_budget, print_plans
from sweepfit.cli.output import Format, cell, print_data, print_line, print_table, say
from sweepfit.commands.size import SizeOptions, size
from sweepfit.configs.prices import Price
from sweepfit.predict.sizing.budget import Budget
from sweepfit.predict.sizing.records import FrontierPoint, Headroom, Lever, Obstacle, SizedFleet, Sizing

_SHORT = {"kv_dtype": "KV", "draft_model": "draft", "max_num_seqs": "seqs", "max_num_batched_tokens": "tokens"}


def command(options: SizeOptions, format: Format) -> None:
    """How many GPUs does a demand need, and what do they cost? Give one demand."""
    answer = size(options)
    if isinstance(answer, Budget):
        print_budget(answer, format)
    elif format is Format.csv and answer.options:
        print_data(answer.options, format)
        say("\n".join(answer.notes))  # the rows have no place for them, and they qualify the ranking
        if len(answer.plans) > 1:
            say("--format json has the autoscaled fleet's and the API's costs.")
    elif not print_data(answer, format):
        _print(answer)


def _print(answer: Sizing) -> None:
    if answer.headroom:
        _print_headroom(answer.headroom)
    if isinstance(answer.outcome, Obstacle):
        print_line(f"No deployment meets this. {answer.outcome.obstacle}")
    else:
        _print_fleet(answer.outcome, answer)
    for note in (note for note in answer.notes if note not in answer.warnings):
        print_line(f"- {note}")
    if answer.calibrated:
        print_line("\nThe calibrated model, in which a prompt token and an output token differ in cost:\n")
        _print(answer.calibrated)


def _print_fleet(fleet: SizedFleet, answer: Sizing) -> None:
    headline = f"{fleet.gpus:,} x {fleet.gpu}" if fleet.gpu else _gpus(fleet.gpus)
    if answer.method == "arithmetic":
        print_line(f"{headline}, by arithmetic.\n")
    else:
        print_line(f"{headline} (80% range: {_range(fleet)}), as {fleet.replicas:,} x ({_replica(fleet)}).")
        print_line("\n".join([*_beside_headline(fleet, answer), ""]))
    print_line("\n".join([*answer.working, ""]))
    for label, fact in _facts(fleet, answer).items():
        if fact:
            print_line(f"{label:19} {fact}".replace("\n", "\n" + 20 * " "))
    print_plans(answer)
    if answer.levers:
        print_line()
        print_table(("choice", "in use", "GPUs with", "without", "saves", ""), list(map(_lever, answer.levers)))
    if answer.options:
        _print_options(answer.options)
    if answer.frontier:
        print_line()
        points = [(at.request_tok_s, at.gpus, at.gpu, _replica(at), at.usd_per_month) for at in answer.frontier]
        print_table(("mean tokens/s a user", "GPUs", "gpu", "replica", "$ a month"), points)
    print_line()
    moves = [
        (row.input, row.low, row.gpus_at_low or "none", row.high, row.gpus_at_high or "none")
        for row in answer.what_ifs.sensitivity
    ]
    print_table(("what moves it most", "at", "GPUs", "at", "GPUs"), moves)
    print_line()


def _beside_headline(fleet: SizedFleet, answer: Sizing) -> Iterator[str]:
    point = fleet.operating_point
    yield from (f"! {warning}" for warning in answer.warnings)
    if answer.gpus_if_unshared is not None:
        count = _gpus(answer.gpus_if_unshared) if answer.gpus_if_unshared else "no number of them"
        yield (
            f"That takes the cached tokens as one prefix that all share. If each request has its own, it takes "
            f"{count}, and the hit rate may not hold: describe such traffic with --workload or --turns."
        )
    if point and point.users and not point.cliff_users:
        yield "There is no cliff: a replica's cache keeps the histories of more users than it can keep up with."
    elif point and point.users and point.cliff_users:
        at = f"A replica has {cell(point.users)} users, and the cliff starts at {cell(point.cliff_users)}"
        margin = point.cliff_users / point.users - 1
        if margin > 0:
            yield f"{at}: {margin:.0%} more traffic would evict a tenth of the history."
        else:
            yield f"{at}. It meets the demand past the cliff, by computing evicted histories again."


def _print_headroom(today: Headroom) -> None:
    fleet = f"Today's {_gpus(today.gpus)}"
    if not today.growth:
        return print_line(f"{fleet} cannot meet the targets at any load.\n")
    carried = f"{today.growth:.2f} times today's peak of {cell(today.peak_req_s)} requests/s"
    print_line(f"{fleet} can carry {carried} (80% range: {today.growth_lo:.2f} to {today.growth_hi:.2f}).\n")


def _lever(lever: Lever) -> tuple[object, ...]:
    name, in_use, on, off, caveat = lever
    return name, in_use, on or "none", off or "none", max(off - on, 0) if on and off else None, caveat or ""


def _replica(fleet: SizedFleet | FrontierPoint) -> str:
    layout = f"tp {fleet.tp}, pp {fleet.pp}" if fleet.pp > 1 else f"tp {fleet.tp}"
    settings = dict(fleet.settings)
    if prefill := settings.pop("prefill_gpus", None):
        tp, ep = settings.pop("prefill_tp"), settings.pop("prefill_ep")
        own = f"tp {tp}" + f", ep {ep}" * (ep != 1)
        layout = f"{prefill} prefill GPUs ({own}) + {settings.pop('decode_gpus')} decode, {layout}"
    shown = (f"{_SHORT.get(name, name)} {value}" for name, value in settings.items())
    return ", ".join([layout, str(fleet.weight_dtype), *shown])


def _facts(fleet: SizedFleet, answer: Sizing) -> dict[str, str | None]:
    cost, what_ifs = fleet.cost, answer.what_ifs
    facts: dict[str, str | None] = {}
    if point := fleet.operating_point:
        cached = f", {point.cache_hit:.0%} cached" if point.cache_hit else ""
        facts["a replica, at peak"] = (
            f"{cell(point.req_s)} requests/s, {cell(point.running)} running, "
            f"{cell(point.output_tok_s)} output tokens/s{cached}; limit: {fleet.limit}"
        )
        statistic = f"P{point.percentile}" if point.percentile else "means"
        facts["latency"] = f"TTFT {cell(point.ttft_ms)} ms, TPOT {cell(point.tpot_ms)} ms ({statistic})"
    facts["basis"] = fleet.basis_note
    if fleet.price:
        facts["a GPU-hour"] = _price(fleet.price)
        facts["cost"] = f"${cell(cost.usd_per_month)} a month; ${cell(cost.usd_per_million_tokens)} a million tokens"
        if cost.demand.tokens == "total" and cost.usd_per_million_output_tokens:
            facts["cost"] = f"{facts['cost']}, or ${cell(cost.usd_per_million_output_tokens)} a million output tokens"
        facts["tokens/s per $/hour"] = cell(cost.tok_s_per_usd_hour)
    if cost.tokens_per_joule:
        facts["tokens per joule"] = f"{cell(cost.tokens_per_joule)} (from the GPUs' rated power)"
    facts["GPUs by cache hit"] = ", ".join(f"{cell(at.gpus or 'none')} at {at.cache_hit:.0%}" for at in what_ifs.cache)
    if what_ifs.cache_saves_gpus:
        monthly = f", ${cell(what_ifs.cache_saves_usd_per_month)} a month" if fleet.price else ""
        facts["the cache saves"] = f"{_gpus(what_ifs.cache_saves_gpus)}{monthly}, with the same GPU and layout"
    facts["GPUs by hour"] = " ".join(f"{count or '-'}" for count in answer.gpus_by_hour)
    facts["command"] = fleet.command
    return facts


def _print_options(options: Sequence[SizedFleet]) -> None:
    header = ["#", "gpu", "replica", "GPUs", "80% range", "$ a GPU-hour", "$ a month", "TTFT ms", "TPOT ms", "basis"]
    rows = []
    for rank, fleet in enumerate(options, 1):
        point, price = fleet.operating_point, fleet.price and fleet.price.usd_per_gpu_hour
        assert point, "only the model lists options"
        replica = _replica(fleet) + " *" * fleet.changes_answers
        figures = fleet.gpus, _range(fleet), price, fleet.cost.usd_per_month, point.ttft_ms, point.tpot_ms
        rows.append((rank, fleet.gpu, replica, *figures, fleet.basis))
    print_line()
    print_table(header, rows)
    marked = "* can change the model's answers. " * any(fleet.changes_answers for fleet in options)
    print_line(f"{marked}--format csv has each option's command, and the source of its price.")


def _gpus(count: int) -> str:
    return f"{count:,} GPUs" if count > 1 else f"{count} GPU"


def _range(fleet: SizedFleet) -> str:
    return f"{fleet.gpus_lo:,} to {fleet.gpus_hi:,}" if fleet.gpus_hi else f"{fleet.gpus_lo:,} or more"


def _price(price: Price) -> str:
    return f"${price.usd_per_gpu_hour:g} ({', '.join(filter(None, (price.provider, price.as_of)))})"
