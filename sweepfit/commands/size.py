"""How many GPUs a demand needs and what they cost: by the calibrated model, or by arithmetic on the user's figure."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweepfit.commands.demand import read_demand
from sweepfit.common.errors import InputError
from sweepfit.common.values import Description, choice, number, whole
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.lookup import ModelSpec, load_model, shipped_models, with_precision
from sweepfit.configs.models.spec import BITS
from sweepfit.configs.prices import Price, load_prices
from sweepfit.predict.calibration.file import Calibration, load_calibration
from sweepfit.predict.memory.draft import draft_notes, load_draft
from sweepfit.predict.memory.vllm import check_parallel
from sweepfit.predict.sizing.demand import Demand, arithmetic_gpus, costs, what_ifs
from sweepfit.predict.sizing.explain import arithmetic_working, fleet_notes, fleet_working, search_notes
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.replica import KV_DTYPES, Replica
from sweepfit.predict.sizing.search import cheapest, layouts, obstacle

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
    cache_hit: float | str | None = None,
    ttft_target_ms: float | None = None,
    tpot_target_ms: float | None = None,
    percentile: int | str | None = None,
    utilization: float | str = 1.0,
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
    kv_dtype = choice("kv_dtype", kv_dtype or "auto", KV_DTYPES)
    checkpoint = None if model is None else load_model(model)

    calibrated = None
    if checkpoint:
        check_parallel(checkpoint, tp or 1, pp or 1)
    if checkpoint and (card or not demand.tokens_per_gpu_s):
        gpus = [card] if card else [load_accelerator(name, files=False) for name in price_list]
        weights = [with_precision(checkpoint, weight_dtype)] if card or weight_dtype else _precisions(checkpoint)
        bases = [
            Replica(spec, one, 1, 1, kv_dtype, load_draft(spec, draft_model, draft_tokens, acceptance), max_num_seqs)
            for spec in weights
            for one in gpus
            if spec is weights[0] or spec.weight_dtype != "fp8" or one.tflops_fp8
        ]
        bases = [base for base in bases if base.has_kernels] or bases
        fitted = load_calibration(calibration)
        calibrated = _calibrated(bases, demand, (tp, pp), fitted, price_list, checkpoint, searched=card is None)
    if not demand.tokens_per_gpu_s:
        assert calibrated
        return calibrated | {"notes": notes + calibrated["notes"]}
    answer = _arithmetic(demand, (tp or 1, pp or 1), card, price)
    return answer | {"calibrated": calibrated, "notes": notes + answer["notes"]}


def _blank(method: str, demand: Demand) -> Answer:
    answer: Answer = dict.fromkeys(_KEYS) | {key: [] for key in ("cache", "sensitivity", "options", "working", "notes")}
    return answer | {"method": method, "effective_tokens_per_request": demand.effective_tokens or None}


def _priced(price: Price | None) -> Answer:
    keys = ("usd_per_gpu_hour", "price_provider", "price_as_of", "price_source")
    return dict(zip(keys, price or [None] * 4, strict=True))


def _arithmetic(demand: Demand, layout: tuple[int, int], card: Accelerator | None, price: Price | None) -> Answer:
    each, hourly, req_s = layout[0] * layout[1], price.usd_per_gpu_hour if price else None, demand.nominal_req_s
    gpus = each * demand.whole_replicas(arithmetic_gpus(demand) / each)
    notes = ["Arithmetic takes your tokens_per_gpu_s as exact, and every effective token as equally costly."]
    if demand.tokens == "output" and demand.input_tokens:
        notes.append("Your tokens_per_gpu_s must count prompt tokens too. If it is output alone, give cache_hit 1.")
    if demand.kind != "concurrency" and (demand.ttft_target_ms or demand.tpot_target_ms):
        notes.append("Arithmetic cannot check a latency target: measure tokens_per_gpu_s within it.")
    answer: Answer = _blank("arithmetic", demand) | _priced(price) | dict.fromkeys(("gpus", "gpus_lo", "gpus_hi"), gpus)
    answer |= {"feasible": True, "replicas": gpus // each, "gpu": card and card.name, "tp": layout[0], "pp": layout[1]}
    answer |= costs(demand, req_s, gpus, hourly, card.tdp_w * gpus if card else None)
    answer["demand"]["effective_tok_s"] = demand.tok_s(req_s, demand.effective_tokens)
    answer |= what_ifs(demand, lambda changed: arithmetic_gpus(changed) / each, each, hourly)
    return answer | {"basis": "your figure", "working": arithmetic_working(demand, gpus // each, each), "notes": notes}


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
    if not checkpoint.max_context and demand.context > 2048:
        notes.append(f"The model's own limit on context is not known. Check that it takes {demand.context:,} tokens.")
    if 0 < checkpoint.max_context < demand.longest_tokens:
        demand = replace(demand, longest_tokens=checkpoint.max_context)
        notes.append(
            f"vLLM will refuse the trace's requests of over {checkpoint.max_context:,} tokens, the model's limit."
        )
    replicas = [replica for base in bases for replica in layouts(base, demand, *layout)]
    hourly = {name: price.usd_per_gpu_hour for name, price in prices.items()}
    fleets = cheapest(replicas, demand, calibration, hourly, OPTIONS if searched else 1)
    if not fleets:
        limit, why = obstacle(replicas, demand, calibration)
        answer = _blank("calibrated", demand) | {"gpu": None if searched else bases[0].gpu.name}
        return answer | {"feasible": False, "limit": limit, "obstacle": why, "notes": notes}
    # What the user has measured is always in the list, however dear, so that the guesses can be set against it.
    if not any(calibration.find(fleet.replica.deployment) for fleet in fleets):
        measured = [replica for replica in replicas if calibration.find(replica.deployment)]
        fleets += cheapest(measured, demand, calibration, hourly, 1)
    options = [_option(fleet, prices.get(fleet.replica.gpu.name), checkpoint) for fleet in fleets]
    fleet, best = fleets[0], options[0]
    answer = _blank("calibrated", demand) | best
    answer |= what_ifs(demand, fleet.replicas, fleet.replica.gpus, best["usd_per_gpu_hour"])
    listed = searched or len(options) > 1
    notes += fleet_notes(fleet, best) + (search_notes(fleets, options, checkpoint) if listed else fleet.replica.doubts)
    if unmeasured := [o["gpu"] for o in options if o["gpu"] not in calibration.offsets.get("gpu", {})]:
        notes.append(f"No measurement at all covers {', '.join(dict.fromkeys(unmeasured))}: only the data sheet does.")
    return answer | {
        "options": options if listed else [],
        "working": fleet_working(fleet, best),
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
        found += [replace(other, max_context=other.max_context or checkpoint.max_context)] * copy
    return found


def _option(fleet: Fleet, price: Price | None, checkpoint: ModelSpec) -> Answer:
    replica = fleet.replica
    option = {"gpu": replica.gpu.name, "tp": replica.tp, "pp": replica.pp, "weight_dtype": replica.model.weight_dtype}
    option |= fleet.describe(price.usd_per_gpu_hour if price else None) | _priced(price)
    return option | {"command": replica.command(checkpoint, fleet.demand.context)}
