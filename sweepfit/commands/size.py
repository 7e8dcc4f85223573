"""`sweepfit size`: the GPUs that a demand needs, and their cost. By the calibrated model, or by plain arithmetic."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sweepfit.commands.shared import CalibrationFile, Gpu, Lengths, Model, WeightDtype
from sweepfit.commands.speculation import SpeculationOptions, warn_of_no_effect
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import ANY_CASE, Number, Share, Whole
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.labels import Labels
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import ModelSpec, with_precision
from sweepfit.configs.prices import Price, load_prices
from sweepfit.predict.calibration.file import Calibration, load_calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import MAX_TOKENS, SPREADS
from sweepfit.predict.memory.caveats import VLLM_KV_DTYPES
from sweepfit.predict.memory.vllm import check_parallel
from sweepfit.predict.model.simulation import MAX_PERCENTILE
from sweepfit.predict.rows import find_stand_in
from sweepfit.predict.sizing.arithmetic import size_by_arithmetic
from sweepfit.predict.sizing.calibrated import size_by_model
from sweepfit.predict.sizing.demand import PERIOD_S, Demand
from sweepfit.predict.sizing.records import Sizing
from sweepfit.predict.sizing.search import Search, weight_formats
from sweepfit.predict.sizing.trace import trace_demand

KINDS = ("rate", "concurrency", "tokens_per_day", "tokens_per_month", "trace")


def _supported(percentile: float) -> float:
    if not 1 <= percentile <= MAX_PERCENTILE:
        raise ValueError(
            f"should be from 1 to {MAX_PERCENTILE}, as in 95 or p99: the simulation resolves no rarer tail"
        )
    return int(percentile) if percentile.is_integer() else percentile


Percentile = Annotated[
    Number,
    BeforeValidator(lambda text: text.strip().lower().removeprefix("p").rstrip("%") if isinstance(text, str) else text),
    AfterValidator(_supported),
]
Tokens = Annotated[Number, Field(ge=1, le=1e18)]
Length = Annotated[Number, Field(ge=1, le=MAX_TOKENS)]
Target = Annotated[Number, Field(ge=0.01, le=1e9)]
Setting = Annotated[Whole, Field(ge=1, le=100_000)]
KvDtype = Annotated[Literal[*VLLM_KV_DTYPES, ""], ANY_CASE]  # type: ignore[valid-type]


class _Demand(Options):
    rate: Annotated[Number | None, Field(ge=1e-6, le=1e9), Option("Demand: requests a second.")] = None
    concurrency: Annotated[Whole | None, Field(ge=1, le=10**9), Option("Demand: users with a request in flight.")] = (
        None
    )
    tokens_per_day: Annotated[Tokens | None, Option("Demand: such as 500M or 2B.")] = None
    tokens_per_month: Annotated[Tokens | None, Option("Demand: such as 1T, in 30 days.")] = None
    trace: Annotated[Path | None, Option("Demand: a trace of requests, as `bench` takes.")] = None
    tokens: Annotated[
        Literal["total", "output"], ANY_CASE, Option("What tokens count: total (prompt and output) or output.")
    ] = "total"
    input_tokens: Annotated[Length | None, Option("The mean prompt length.")] = None
    output_tokens: Annotated[Length | None, Option("The mean output length.")] = None
    lengths: Lengths = None
    cache_hit: Annotated[Share | None, Option("The cached share of a prompt: 0.7 or 70%.")] = None
    ttft_target_ms: Annotated[Target | None, Option("The longest time to the first token.")] = None
    tpot_target_ms: Annotated[Target | None, Option("The longest time for each later token.")] = None
    percentile: Annotated[Percentile | None, Option(f"Of the targets, up to {MAX_PERCENTILE}. [the mean]")] = None
    utilization: Annotated[Share, Field(ge=0.001), Option("The share of a replica's highest load to use.")] = 1.0
    peak_to_mean: Annotated[Number, Field(ge=1, le=1000), Option("Size for a peak this many times the demand.")] = 1.0
    spares: Annotated[Whole, Field(ge=0, le=10**6), Option("Replicas to add.")] = 0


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


class SizeOptions(SpeculationOptions, _Supply, _Demand):
    """The bases' flags are listed from last to first."""


def size(options: SizeOptions) -> Sizing:
    """A demand that nothing can meet is an answer too, with `feasible` false. docs/sizing.md lists the keys."""
    demand, notes = _demand(options)
    checkpoint, gpu, stand_in = _named(options)
    prices, price = _prices(options, gpu)
    tp, pp = (stand_in.tp, stand_in.pp) if stand_in else (options.tp or 1, options.pp or 1)
    if checkpoint:
        check_parallel(checkpoint, tp, pp)

    if not demand.tokens_per_gpu_s:
        if not checkpoint:
            raise InputError("give a model, or your own tokens_per_gpu_s.", "model")
        answer = size_by_model(demand, _search(options, checkpoint, gpu, prices, stand_in))
        return replace(answer, notes=notes + answer.notes)
    answer = size_by_arithmetic(demand, tp, pp, gpu, price)
    if checkpoint and gpu:
        answer = replace(answer, calibrated=size_by_model(demand, _search(options, checkpoint, gpu, prices, stand_in)))
    else:
        unused = ["model", "weight_dtype", "kv_dtype", "max_num_seqs", "percentile", "spec_decode", "draft_model"]
        unused.append("lengths")
        if not isinstance(options.calibration, Calibration):  # one that is loaded serves a whole session
            unused.append("calibration")
        warn_of_no_effect(options, unused, "on arithmetic. With both model and gpu, a calibrated answer uses it")
    return replace(answer, notes=notes + answer.notes)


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


def _demand(options: SizeOptions) -> tuple[Demand, list[str]]:
    """With notes on what was assumed."""
    kinds = [kind for kind in KINDS if getattr(options, kind)]
    if len(kinds) != 1:
        raise InputError(f"give exactly one demand: {', '.join(KINDS)}.", kinds[-1] if kinds else "rate")
    stated = options.model_dump(include={field.name for field in fields(Demand)}, exclude_none=True)
    if options.lengths:
        stated["spread"] = SPREADS[options.lengths]
    if options.trace:
        from sweepfit.configs.traces import TRACE_BLOCK_TOKENS, read_trace, trace_rate

        if not (rate := trace_rate(trace := read_trace(options.trace))):
            raise InputError(f"{options.trace} spans no time, so it has no rate. Give different timestamps.", "trace")
        traced, notes = trace_demand(trace, rate, TRACE_BLOCK_TOKENS, hit_is_given=options.cache_hit is not None)
        if options.input_tokens or options.output_tokens:
            traced = replace(traced, longest_tokens=0)
        return replace(traced, **stated), notes
    demand = Demand(kinds[0], getattr(options, kinds[0]), **stated)
    if demand.kind not in PERIOD_S or demand.input_tokens or demand.output_tokens or demand.cache_hit:
        for name in sorted({"input_tokens", "output_tokens"} - stated.keys()):
            raise InputError(f"{name} is needed too: a request's mean length, from 1 to {MAX_TOKENS:,}.", name)
    if options.concurrency and demand.tokens_per_gpu_s and not demand.tpot_target_ms:
        raise InputError(
            "tpot_target_ms is needed: arithmetic on users must know how fast each is served.", "tpot_target_ms"
        )
    return demand, []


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
