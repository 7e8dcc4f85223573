"""`sweepfit size`: the GPUs that a demand needs, and their cost. By the calibrated model, or by plain arithmetic."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from sweepfit.commands.budget import BudgetOptions, budgeted
from sweepfit.commands.demand import DemandOptions, demand_of
from sweepfit.commands.shared import CalibrationFile, Gpu, LayoutOptions, Model, PriceOptions, WeightDtype, split_gpus
from sweepfit.commands.speculation import SpeculationOptions, warn_of_no_effect
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import ANY_CASE, Number, Whole
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.labels import Labels
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import ModelSpec, with_precision
from sweepfit.configs.prices import Price, load_prices
from sweepfit.predict.calibration.file import Calibration, load_calibration
from sweepfit.predict.deployment import Deployment, deployment_of
from sweepfit.predict.memory.caveats import VLLM_KV_DTYPES, VOCAB_PADDING
from sweepfit.predict.memory.vllm import check_parallel
from sweepfit.predict.rows import find_stand_in
from sweepfit.predict.sizing.arithmetic import size_by_arithmetic
from sweepfit.predict.sizing.budget import Budget, Planned
from sweepfit.predict.sizing.calibrated import headroom, size_by_model
from sweepfit.predict.sizing.records import Sizing
from sweepfit.predict.sizing.search import Detail, Search
from sweepfit.predict.sizing.variants import CHOICES

if TYPE_CHECKING:
    from sweepfit.results.production.demand import ProductionDemand

log = logging.getLogger(__name__)

_AS_IN_PRODUCTION = ("model", "gpu", "tp", "pp", "weight_dtype", "kv_dtype", "max_num_seqs", "max_num_batched_tokens")

Setting = Annotated[Whole, Field(ge=1, le=100_000)]
KvDtype = Annotated[Literal[*VLLM_KV_DTYPES, ""], ANY_CASE]  # type: ignore[valid-type]


class _Supply(Options):
    model: Model = None
    gpu: Annotated[Gpu, Option("One GPU, for the model as it is; or a shortlist such as h100,h200. [all]")] = None
    tp: Annotated[Setting | None, Option("Tensor parallelism, which fixes the layout. [the cheapest]")] = None
    pp: Annotated[Setting | None, Option("Pipeline parallelism. [the cheapest]")] = None
    weight_dtype: WeightDtype = None
    kv_dtype: Annotated[KvDtype | None, Option("The KV cache's format: auto (16 bits) or fp8.")] = None
    max_num_seqs: Annotated[Setting | None, Option("As vLLM's flag. [the cheapest]")] = None
    max_num_batched_tokens: Annotated[Setting | None, Option("As vLLM's flag. [the cheapest]")] = None
    tokens_per_gpu_s: Annotated[
        Number | None, Field(ge=1e-3, le=1e9), Option("Your own, for arithmetic: of uncached prompt plus output.")
    ] = None
    calibration: CalibrationFile = None


class SizeOptions(BudgetOptions, SpeculationOptions, PriceOptions, LayoutOptions, _Supply, DemandOptions):
    """The bases' flags are listed from last to first."""


def size(options: SizeOptions, detail: Detail = "all") -> Planned | Budget:
    """A demand that nothing can meet is an answer too, with `feasible` false. docs/sizing.md lists the keys."""
    return budgeted(options, lambda one: _size(one, detail))


def _size(options: SizeOptions, detail: Detail) -> Sizing:
    production = None
    if options.demand:
        options, production = _from_production(options)
    checkpoint, gpus, stand_in = _named(options)
    gpu = gpus[0] if len(gpus) == 1 else None
    demand, notes, trace = demand_of(options, checkpoint, production)
    demand = options.over_the_day(demand, notes)
    prices, price = _prices(options, gpus)
    tp, pp = (stand_in.tp, stand_in.pp) if stand_in else (options.tp or 1, options.pp or 1)
    if checkpoint:
        check_parallel(checkpoint, tp, pp)
    elif not options.tokens_per_gpu_s:
        raise InputError("give a model, or your own tokens_per_gpu_s.", "model")

    modelled = None
    if checkpoint and (gpus or not options.tokens_per_gpu_s):
        search = _search(options, checkpoint, gpus, prices, stand_in)
        search = replace(search, tunes=search.tunes and not production, detail=detail)
        modelled = size_by_model(demand, search, trace)
        if production:
            today = find_stand_in(production.labels, search.calibration) or deployment_of(production.labels)
            now = replace(demand, amount=production.mean_req_s)
            modelled = replace(modelled, headroom=headroom(today, now, search.calibration, production.replicas_at_peak))
    answer = modelled
    if options.tokens_per_gpu_s or not answer:
        answer = replace(size_by_arithmetic(demand, tp, pp, gpu, price), calibrated=modelled)
    if not modelled:
        unused = ["model", "weight_dtype", "kv_dtype", "max_num_seqs", "percentile", "spec_decode", "draft_model"]
        unused += ["lengths", "max_num_batched_tokens", "kv_offload_gib", "routing", *LayoutOptions.model_fields]
        if not isinstance(options.calibration, Calibration):  # one that is loaded serves a whole session
            unused.append("calibration")
        warn_of_no_effect(options, unused, "on arithmetic. With both model and gpu, a calibrated answer uses it")
    return replace(answer, notes=notes + answer.notes)


def _from_production(options: SizeOptions) -> "tuple[SizeOptions, ProductionDemand]":
    """What is not stated is as in production, and so is the calibration."""
    from sweepfit.fit.calibrate import fit_points
    from sweepfit.results.audit import audit
    from sweepfit.results.load import load_points
    from sweepfit.results.production.demand import production_demand

    points = audit(load_points(options.demand))
    seen = production_demand(points, options.model if isinstance(options.model, str) else None)
    for code, what in (
        ("beyond_hardware", "faster than their GPU can be, so check gpu and tp"),
        ("overloaded", "overloaded, so the real demand may be higher"),
    ):
        if count := sum(point.flagged(code) for point in points):  # type: ignore[arg-type]
            log.warning(f"{count:,} of the windows are {what}. `sweepfit check` has more.")
    names = ["model"] if options.gpu or options.model not in (None, seen.labels.model) else _AS_IN_PRODUCTION
    same = {
        name: value for name in names if (value := getattr(seen.labels, name)) and name not in options.model_fields_set
    }
    if not options.calibration and not options.tokens_per_gpu_s:
        same["calibration"] = fit_points(points, offline=False).calibration
    if "gpu" in same:
        same["tp"] = same.get("tp") or options.tp or 1
    return options.model_copy(update=same), seen


def _named(options: SizeOptions) -> tuple[ModelSpec | None, list[Accelerator], Deployment | None]:
    """The model and the GPUs. If either has no description, both are those of the calibration's stand-in."""
    try:
        gpus = list(map(load_accelerator, split_gpus(options.gpu)))
        return None if options.model is None else load_model(options.model), gpus, None
    except InputError:
        stated = options.model_dump(include=set(_AS_IN_PRODUCTION))
        labels = Labels(**stated, spec_decode="draft" if options.draft_model else options.spec_decode)
        if stand_in := find_stand_in(labels, load_calibration(options.calibration)):
            return stand_in.model, [stand_in.gpu], stand_in
        raise


def _prices(options: SizeOptions, gpus: list[Accelerator]) -> tuple[dict[str, Price], Price | None]:
    """Each GPU's by its name, and the one that arithmetic uses."""
    prices = dict(load_prices(options.prices))
    own = Price(options.usd_per_gpu_hour) if options.usd_per_gpu_hour else None
    if len(gpus) > 1 or not (gpus or options.tokens_per_gpu_s):
        if own:
            raise InputError(
                "usd_per_gpu_hour is one gpu's price. Name the gpu, or give a file of prices.", "usd_per_gpu_hour"
            )
        for name in (gpu.name for gpu in gpus if gpu.name not in prices):
            raise InputError(f"{name} has no listed price to rank it by. Give it one in a file of prices.", "prices")
        return prices, None
    price = own or (prices.get(gpus[0].name) if gpus else None)
    if not price or price.source != str(options.prices):
        warn_of_no_effect(options, ["prices"], "beside usd_per_gpu_hour" if own else "without a gpu that it lists")
    return {gpus[0].name: price} if gpus and price else {}, price


def _search(
    options: SizeOptions,
    checkpoint: ModelSpec,
    gpus: list[Accelerator],
    prices: dict[str, Price],
    stand_in: Deployment | None,
) -> Search:
    calibration, named = load_calibration(options.calibration), gpus[0] if len(gpus) == 1 else None
    for alike in calibration.by_hardware.values():
        if len(runs := sorted({one.labels.run_label or "no label" for one in alike.values()})) > 1:
            log.warning(f"only one of the runs {', '.join(runs[:10])} is used. Fit the one that you will deploy alone.")
    if stand_in:
        only = [replace(stand_in, dp=1)]
        return Search(checkpoint, only, frozenset(), stand_in.tp, stand_in.pp, prices, calibration, named, tunes=False)
    model = with_precision(checkpoint, options.weight_dtype)
    speculation, draft = options.speculation_for(model)
    if draft and abs(draft.model.vocab - model.vocab) > VOCAB_PADDING:
        log.warning(f"draft_model is left out: engines refuse {draft.model.name}, which has another vocabulary.")
        speculation = draft = None
    fixed = options.model_dump(include={"max_num_seqs", "max_num_batched_tokens", *LayoutOptions.model_fields})
    if any(fixed[name] for name in LayoutOptions.model_fields if name != "network_gb_s"):
        fixed |= {"tp": options.tp, "pp": options.pp}
    labels = Labels(**fixed, kv_dtype=options.kv_dtype or "auto")
    bases = [
        replace(deployment_of(replace(labels, model=model, gpu=gpu)), speculation=speculation, draft=draft)  # type: ignore[arg-type]
        for gpu in gpus or [load_accelerator(name, files=False) for name in prices]
    ]
    stated = vars(options) | {"draft_model": options.draft_model or options.spec_decode}
    choices = frozenset(name for name in CHOICES if not stated[name])
    return Search(checkpoint, bases, choices, options.tp, options.pp, prices, calibration, named)
