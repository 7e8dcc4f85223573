"""`sweepfit size`: the GPUs that a demand needs, and their cost. By the calibrated model, or by plain arithmetic."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from sweepfit.commands.demand import DemandOptions, demand_of
from sweepfit.commands.shared import CalibrationFile, Gpu, Model, WeightDtype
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
from sweepfit.predict.memory.caveats import VLLM_KV_DTYPES
from sweepfit.predict.memory.vllm import check_parallel
from sweepfit.predict.rows import find_stand_in
from sweepfit.predict.sizing.arithmetic import size_by_arithmetic
from sweepfit.predict.sizing.calibrated import headroom, size_by_model
from sweepfit.predict.sizing.records import Sizing
from sweepfit.predict.sizing.search import Search, weight_formats

if TYPE_CHECKING:
    from sweepfit.results.production.demand import ProductionDemand

_AS_IN_PRODUCTION = ("model", "gpu", "tp", "pp", "weight_dtype", "kv_dtype", "max_num_seqs")

Setting = Annotated[Whole, Field(ge=1, le=100_000)]
KvDtype = Annotated[Literal[*VLLM_KV_DTYPES, ""], ANY_CASE]  # type: ignore[valid-type]


class _Supply(Options):
    model: Model = None
    gpu: Annotated[Gpu, Option("A name such as H100, or your own file. [the cheapest]")] = None
    tp: Annotated[Setting | None, Option("Tensor parallelism. [the cheapest]")] = None
    pp: Annotated[Setting | None, Option("Pipeline parallelism. [only if needed]")] = None
    weight_dtype: WeightDtype = None
    kv_dtype: Annotated[KvDtype, Option("The KV cache's format: auto (16 bits) or fp8.")] = "auto"
    max_num_seqs: Annotated[Setting | None, Option("As vLLM's flag.")] = None
    tokens_per_gpu_s: Annotated[Number | None, Field(ge=1e-3, le=1e9), Option("Your own, for arithmetic.")] = None
    usd_per_gpu_hour: Annotated[Number | None, Field(ge=1e-4, le=1e4), Option("Your price for the GPU.")] = None
    prices: Annotated[Path | None, Option("Your prices: a CSV of gpu and usd_per_gpu_hour.")] = None
    calibration: CalibrationFile = None


class SizeOptions(SpeculationOptions, _Supply, DemandOptions):
    """The bases' flags are listed from last to first."""


def size(options: SizeOptions) -> Sizing:
    """A demand that nothing can meet is an answer too, with `feasible` false. docs/sizing.md lists the keys."""
    production = None
    if options.demand:
        options, production = _from_production(options)
    checkpoint, gpu, stand_in = _named(options)
    demand, notes, trace = demand_of(options, checkpoint.max_context if checkpoint else 0, production)
    prices, price = _prices(options, gpu)
    tp, pp = (stand_in.tp, stand_in.pp) if stand_in else (options.tp or 1, options.pp or 1)
    if checkpoint:
        check_parallel(checkpoint, tp, pp)
    elif not options.tokens_per_gpu_s:
        raise InputError("give a model, or your own tokens_per_gpu_s.", "model")

    modelled = None
    if checkpoint and (gpu or not options.tokens_per_gpu_s):
        search = _search(options, checkpoint, gpu, prices, stand_in)
        modelled = size_by_model(demand, search, trace)
        if production:
            today = find_stand_in(production.labels, search.calibration) or deployment_of(production.labels)
            now = replace(demand, amount=production.mean_req_s)
            modelled = replace(modelled, headroom=headroom(today, now, search.calibration, production.replicas_now))
    answer = modelled
    if options.tokens_per_gpu_s or not answer:
        answer = replace(size_by_arithmetic(demand, tp, pp, gpu, price), calibrated=modelled)
    if not modelled:
        unused = ["model", "weight_dtype", "kv_dtype", "max_num_seqs", "percentile", "spec_decode", "draft_model"]
        unused += ["lengths", "kv_offload_gib", "routing"]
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
    names = ["model"] if options.gpu or options.model not in (None, seen.labels.model) else _AS_IN_PRODUCTION
    same = {
        name: value for name in names if (value := getattr(seen.labels, name)) and name not in options.model_fields_set
    }
    if not options.calibration and not options.tokens_per_gpu_s:
        same["calibration"] = fit_points(points, offline=False).calibration
    return options.model_copy(update=same), seen


def _named(options: SizeOptions) -> tuple[ModelSpec | None, Accelerator | None, Deployment | None]:
    """The model and the GPU. If either has no description, both are those of the calibration's stand-in."""
    try:
        gpu = None if options.gpu is None else load_accelerator(options.gpu)
        return None if options.model is None else load_model(options.model), gpu, None
    except InputError:
        stated = options.model_dump(include={"model", "gpu", "tp", "pp", "weight_dtype", "kv_dtype", "max_num_seqs"})
        labels = Labels(**stated, spec_decode="draft" if options.draft_model else options.spec_decode)
        if stand_in := find_stand_in(labels, load_calibration(options.calibration)):
            return stand_in.model, stand_in.gpu, stand_in
        raise


def _prices(options: SizeOptions, gpu: Accelerator | None) -> tuple[dict[str, Price], Price | None]:
    """Each GPU's by its name, and the one that arithmetic uses."""
    prices = dict(load_prices(options.prices))
    own = Price(options.usd_per_gpu_hour) if options.usd_per_gpu_hour else None
    if not gpu and not options.tokens_per_gpu_s:
        if own:
            raise InputError(
                "usd_per_gpu_hour is one gpu's price. Name the gpu, or give a file of prices.", "usd_per_gpu_hour"
            )
        return prices, None
    price = own or (prices.get(gpu.name) if gpu else None)
    if not price or price.source != str(options.prices):
        warn_of_no_effect(options, ["prices"], "beside usd_per_gpu_hour" if own else "without a gpu that it lists")
    return {gpu.name: price} if gpu and price else {}, price


def _search(
    options: SizeOptions,
    checkpoint: ModelSpec,
    gpu: Accelerator | None,
    prices: dict[str, Price],
    stand_in: Deployment | None,
) -> Search:
    calibration = load_calibration(options.calibration)
    if stand_in:
        return Search(checkpoint, [replace(stand_in, dp=1)], gpu, stand_in.tp, stand_in.pp, prices, calibration)
    gpus = [gpu] if gpu else [load_accelerator(name, files=False) for name in prices]
    fixed_format = gpu or options.weight_dtype
    models = [with_precision(checkpoint, options.weight_dtype)] if fixed_format else weight_formats(checkpoint)
    candidates = []
    for model in models:
        speculation, draft = options.speculation_for(model)
        kv_dtype, max_num_seqs = options.kv_dtype or "auto", options.max_num_seqs
        candidates += [
            Deployment(model, one, kv_dtype=kv_dtype, max_num_seqs=max_num_seqs, speculation=speculation, draft=draft)
            for one in gpus
            if model is models[0] or model.weight_dtype != "fp8" or one.tflops_fp8
        ]
    return Search(checkpoint, candidates, gpu, options.tp, options.pp, prices, calibration)
