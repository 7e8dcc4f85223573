"""How many GPUs a demand needs and what they cost: by the calibrated model, or by arithmetic on the user's figure."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from sweepfit.configs.accelerators import Accelerator, load_accelerator, shipped_accelerators
from sweepfit.configs.errors import InputError
from sweepfit.configs.model_spec import BITS
from sweepfit.configs.models import ModelSpec, load_model, shipped_models, with_precision
from sweepfit.configs.prices import Price, load_prices
from sweepfit.configs.values import Description, choice, number, whole
from sweepfit.predict.calibration import Calibration, load_calibration
from sweepfit.predict.demand import Demand, arithmetic_gpus, costs, what_ifs
from sweepfit.predict.memory import KV_BYTES, check_parallel
from sweepfit.predict.replica import Replica
from sweepfit.predict.search import cheapest, layouts, obstacle, runs_on
from sweepfit.predict.sizing import MOST_OF_CAPACITY, TRUST, Fleet
from sweepfit.tasks.demand import demand_working, read_demand
from sweepfit.tasks.memory import draft_notes, load_draft

Answer = dict[str, Any]

OPTIONS = 8
_KEYS = """feasible method gpus gpus_lo gpus_hi replicas gpu tp pp weight_dtype basis basis_note limit obstacle
effective_tokens_per_request demand operating_point usd_per_gpu_hour price_provider price_as_of price_source
usd_per_month usd_per_million_tokens usd_per_million_output_tokens tok_s_per_usd_hour tokens_per_joule command
cache_saves_gpus cache_saves_usd_per_month calibrated""".split()  # noqa: SIM905


def size(
    *,
    rate: float | str | None = None,
    concurrency: int | str | None = None,
    tokens_per_day: float | str | None = None,
    tokens_per_month: float | str | None = None,
    trace: str | Path | None = None,
    tokens: str = "total",
    input_tokens: float | None = None,
    output_tokens: float | None = None,
    cache_hit: float | None = None,
    ttft_target_ms: float | None = None,
    tpot_target_ms: float | None = None,
    percentile: int | None = None,
    utilization: float = 1.0,
    peak_to_mean: float = 1.0,
    spares: int = 0,
    model: Description | ModelSpec | None = None,
    gpu: Description | Accelerator | None = None,
    tp: int | None = None,
    pp: int | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str = "auto",
    max_num_seqs: int | None = None,
    draft_model: Description | ModelSpec | None = None,
    draft_tokens: int = 3,
    acceptance: float = 0.7,
    tokens_per_gpu_s: float | str | None = None,
    usd_per_gpu_hour: float | None = None,
    prices: str | Path | None = None,
    calibration: str | Path | Calibration | None = None,
) -> Answer:
    """A demand that nothing can meet is an answer too, with `feasible` false. docs/sizing.md lists the keys."""
    demand, notes = read_demand(locals())
    tp, pp, max_num_seqs = (
        None if value is None else whole(name, value, 1, 100_000)
        for name, value in (("tp", tp), ("pp", pp), ("max_num_seqs", max_num_seqs))
    )
    card = None if gpu is None else load_accelerator(gpu)
    price_list = dict(load_prices(prices))
    price = price_list.get(card.name) if card else None
    if usd_per_gpu_hour is not None:
        price = Price(number("usd_per_gpu_hour", usd_per_gpu_hour, 1e-4, 1e4))
        if not card and not demand.tokens_per_gpu_s:
            raise InputError(
                "usd_per_gpu_hour is one gpu's price. Name the gpu, or give a file of prices.", "usd_per_gpu_hour"
            )
    if card and price:
        price_list[card.name] = price
    if model is None and not demand.tokens_per_gpu_s:
        raise InputError("give a model, or your own tokens_per_gpu_s.", "model")
    checkpoint = None if model is None else load_model(model)

    calibrated = None
    if checkpoint:
        check_parallel(checkpoint, tp or 1, pp or 1)
    if checkpoint and (card or not demand.tokens_per_gpu_s):
        gpus = (
            [card] if card else [shipped_accelerators()[name] for name in price_list if name in shipped_accelerators()]
        )
        kv_dtype = choice("kv_dtype", kv_dtype or "auto", KV_BYTES)
        weights = [with_precision(checkpoint, weight_dtype)] if card or weight_dtype else _precisions(checkpoint)
        bases = [
            Replica(spec, one, 1, 1, kv_dtype, load_draft(spec, draft_model, draft_tokens, acceptance), max_num_seqs)
            for spec in weights
            for one in gpus
            if card or (runs_on(spec, one) and (spec.weight_dtype != "fp8" or one.tflops_fp8 or spec is weights[0]))
        ]
        fitted = calibration if isinstance(calibration, Calibration) else load_calibration(calibration)
        calibrated = _calibrated(bases, demand, (tp, pp), fitted, price_list, checkpoint, searched=card is None)
    if not demand.tokens_per_gpu_s:
        assert calibrated
        return calibrated | {"notes": notes + calibrated["notes"]}
    answer = _arithmetic(demand, (tp or 1, pp or 1), card, price)
    return answer | {"calibrated": calibrated, "notes": notes + answer["notes"]}


def _blank(method: str, demand: Demand, price: Price | None) -> Answer:
    priced = zip(("usd_per_gpu_hour", "price_provider", "price_as_of", "price_source"), price or (), strict=False)
    answer: Answer = dict.fromkeys(_KEYS) | {key: [] for key in ("cache", "sensitivity", "options", "working", "notes")}
    return answer | dict(priced) | {"method": method, "effective_tokens_per_request": demand.effective_tokens or None}


def _arithmetic(demand: Demand, layout: tuple[int, int], card: Accelerator | None, price: Price | None) -> Answer:
    each, hourly, req_s = layout[0] * layout[1], price.usd_per_gpu_hour if price else None, demand.nominal_req_s
    exact = arithmetic_gpus(demand)
    gpus = each * demand.whole_replicas(exact / each)
    effective_tok_s = demand.tok_s(req_s, demand.effective_tokens)
    working = demand_working(demand)
    if req_s:
        working.append(
            f"{demand.input_tokens:,.0f} x (1 - {demand.cache_hit:g}) + {demand.output_tokens:,.0f} = "
            f"{demand.effective_tokens:,.0f} effective tokens a request, or {effective_tok_s:,.0f} a second."
        )
    working.append(
        f"{effective_tok_s:,.0f} tokens/s{_factors(demand)} / {demand.tokens_per_gpu_s:,.0f} a GPU = {exact:,.2f} GPUs,"
        f" so {_rounded(demand, gpus // each, each)}."
    )
    notes = ["Arithmetic takes your tokens_per_gpu_s as exact, and every effective token as equally costly."]
    if demand.kind != "concurrency" and (demand.ttft_target_ms or demand.tpot_target_ms):
        notes.append("Arithmetic cannot check a latency target: measure tokens_per_gpu_s within it.")
    answer: Answer = _blank("arithmetic", demand, price) | dict.fromkeys(("gpus", "gpus_lo", "gpus_hi"), gpus)
    answer |= {"feasible": True, "replicas": gpus // each, "gpu": card and card.name, "tp": layout[0], "pp": layout[1]}
    answer |= costs(demand, req_s, gpus, hourly, card.tdp_w * gpus if card else None)
    answer["demand"]["effective_tok_s"] = effective_tok_s
    answer |= what_ifs(demand, lambda changed: arithmetic_gpus(changed) / each, each, hourly)
    return answer | {"basis": "your figure", "working": working, "notes": notes}


def _calibrated(
    bases: list[Replica],
    demand: Demand,
    layout: tuple[int | None, int | None],
    calibration: Calibration,
    prices: Mapping[str, Price],
    checkpoint: ModelSpec,
    searched: bool,
) -> Answer:
    notes = [checkpoint.note] * bool(checkpoint.note) + draft_notes(checkpoint, bases[0].draft)
    demand = replace(demand, tokens_per_gpu_s=None)
    if not demand.output_tokens:
        demand = replace(demand, input_tokens=1000, output_tokens=1000)
        notes.append("No lengths were given, so 1,000 tokens in and 1,000 out are assumed. They matter: give yours.")
    if 0 < checkpoint.max_context < demand.input_tokens + demand.output_tokens:
        notes.append(f"A request is longer than the {checkpoint.max_context:,} tokens that the model's config allows.")
    replicas = [replica for base in bases for replica in layouts(base, demand, *layout)]
    hourly = {name: price.usd_per_gpu_hour for name, price in prices.items()}
    fleets = cheapest(replicas, demand, calibration, hourly, OPTIONS if searched else 1)
    if not fleets:
        limit, why = obstacle(replicas, demand, calibration)
        answer = _blank("calibrated", demand, None) | {"gpu": None if searched else bases[0].gpu.name}
        return answer | {"feasible": False, "limit": limit, "obstacle": why, "notes": notes}
    # What the user has measured is always in the list, however dear, so that the guesses can be set against it.
    if not any(calibration.find(fleet.replica.deployment) for fleet in fleets):
        measured = [replica for replica in replicas if calibration.find(replica.deployment)]
        fleets += cheapest(measured, demand, calibration, hourly, 1)
    options = [_option(fleet, prices.get(fleet.replica.gpu.name), checkpoint) for fleet in fleets]
    fleet, best = fleets[0], options[0]
    answer = _blank("calibrated", demand, None) | best
    answer |= what_ifs(demand, fleet.replicas, fleet.replica.gpus, best["usd_per_gpu_hour"])
    notes += _fleet_notes(fleet, best) + (_search_notes(options, checkpoint) if searched or len(options) > 1 else [])
    if unmeasured := [o["gpu"] for o in options if o["gpu"] not in calibration.offsets.get("gpu", {})]:
        notes.append(f"No measurement at all covers {', '.join(dict.fromkeys(unmeasured))}: only the data sheet does.")
    return answer | {
        "options": options if len(options) > 1 or searched else [],
        "working": _working(fleet, best),
        "notes": notes,
    }


def _precisions(checkpoint: ModelSpec) -> list[ModelSpec]:
    """The checkpoint's own; FP8, which vLLM makes as it loads; and 4-bit copies that are known to exist."""
    found = [checkpoint]
    if BITS[checkpoint.weight_dtype] == 16:
        found.append(with_precision(checkpoint, "fp8"))
    stem = checkpoint.name.rpartition("/")[2].lower()
    for other in shipped_models().values():
        tail = other.name.rpartition("/")[2].lower().removeprefix("meta-").removeprefix(stem)
        copy = other.params == checkpoint.params and tail in ("-awq", "-nvfp4", "-quantized.w4a16", "-fp4-v2")
        found += [other] * copy
    return found


def _option(fleet: Fleet, price: Price | None, checkpoint: ModelSpec) -> Answer:
    replica, model = fleet.replica, fleet.replica.model
    name, converted = model.name, model.name == checkpoint.name and model.weight_dtype != checkpoint.weight_dtype
    on_load = converted and model.weight_dtype == "fp8" and BITS[checkpoint.weight_dtype] == 16
    if name.endswith(".json"):
        name = str(Path(name).parent)
    elif "/" not in name or name.endswith("(edited)"):
        name = "<your model>"
    if converted and not on_load:
        name = f"<a {model.weight_dtype} checkpoint of {name}>"
    blank = _blank("calibrated", fleet.demand, price)
    return {
        **{"gpu": replica.gpu.name, "tp": replica.tp, "pp": replica.pp, "weight_dtype": model.weight_dtype},
        **fleet.describe(blank["usd_per_gpu_hour"]),
        **{key: blank[key] for key in ("usd_per_gpu_hour", "price_provider", "price_as_of", "price_source")},
        "command": replica.command(name, "fp8" if on_load else None),
    }


def _working(fleet: Fleet, best: Answer) -> list[str]:
    demand, replica, level = fleet.demand, fleet.replica, fleet.highest_level(fleet.demand)
    unit = "users" if fleet.closed else "requests/s"
    if level < fleet.ceiling(demand):
        bound = f"within the targets ({f'P{demand.percentile}' if demand.percentile else 'means'})"
    else:
        bound = "with none of them queueing" if fleet.closed else f"at {MOST_OF_CAPACITY:.0%} of its capacity"
    return [
        *demand_working(demand),
        f"One replica ({replica.gpus} x {replica.gpu.name}) carries {level:,.4g} {unit} {bound}.",
        f"{demand.level:,.6g} {unit}{_factors(demand)} / {level:,.4g} = {fleet.replicas(demand):,.2f} replicas, "
        f"so {_rounded(demand, best['replicas'], replica.gpus)}.",
    ]


def _factors(demand: Demand) -> str:
    peak = f" x {demand.peak_to_mean:g} at the peak" * (demand.peak_to_mean > 1)
    return peak + f" / {demand.utilization:g} utilisation" * (demand.utilization < 1)


def _rounded(demand: Demand, replicas: int, each: int) -> str:
    spares = f" (with {demand.spares} spare)" * bool(demand.spares)
    return f"{replicas:,}{spares}" + f" x {each} = {replicas * each:,} GPUs" * (each > 1)


def _fleet_notes(fleet: Fleet, best: Answer) -> list[str]:
    demand = fleet.demand
    said = {
        "No latency target was given, so replicas are filled up. Give one, or a utilization, for a service that people "
        "wait on.": not (demand.ttft_target_ms or demand.tpot_target_ms) and demand.utilization == 1,
        "At the slow end of the interval no number of replicas meets the targets: measure before you buy.": best[
            "gpus_hi"
        ]
        is None,
        "Every replica is taken to get the hit rate, which needs routing by prefix.": demand.cache_hit > 0
        and best["replicas"] > 1,
        f"{best['gpu']} has no listed price. Give usd_per_gpu_hour for costs.": best["usd_per_gpu_hour"] is None,
        f"vLLM may have no good kernels for {best['weight_dtype']} on {best['gpu']}.": not runs_on(
            fleet.replica.model, fleet.replica.gpu
        ),
    }
    return [note for note, applies in said.items() if applies]


def _search_notes(options: list[Answer], checkpoint: ModelSpec) -> list[str]:
    notes = []
    if any(option["weight_dtype"] != checkpoint.weight_dtype for option in options):
        notes.append(
            f"Quantised options change the model's answers. To keep them, give weight_dtype {checkpoint.weight_dtype}."
        )
    for (rank, above), (lower_rank, below) in combinations(enumerate(options, 1), 2):
        if TRUST.index(above["basis"]) > TRUST.index(below["basis"]):
            return [
                *notes,
                f"Option {rank} ({above['basis']}) is more of a guess than the dearer option {lower_rank} "
                f"({below['basis']}). Measure it before you prefer it.",
            ]
    if all(TRUST.index(option["basis"]) >= TRUST.index("transferred") for option in options):
        notes.append("You have measured none of these options. Where their ranges overlap, the order is not settled.")
    return notes
