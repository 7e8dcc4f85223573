"""`sweepfit predict`: throughput and latency of a deployment under a load, with intervals."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from sweepfit.commands.shared import (
    AtLeastOne,
    CacheOptions,
    CalibrationFile,
    Gpu,
    LayoutOptions,
    Lengths,
    Model,
    PriceOptions,
    Ranks,
    WeightDtype,
    split_gpus,
)
from sweepfit.commands.speculation import SpeculationOptions, warn_of_no_effect
from sweepfit.commands.traced import Traced, traced
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import AS_GIVEN, LISTED, Number, Share, Whole
from sweepfit.common.values import number
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.conversations import MAX_TOKENS, SETTINGS, conversations_of
from sweepfit.configs.labels import LAYOUT, Labels
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.configs.prices import Price, load_prices
from sweepfit.configs.traces import TraceOptions
from sweepfit.predict.calibration.file import CURVE_LABELS, Calibration, load_calibration
from sweepfit.predict.deployment import Deployment, deployment_of
from sweepfit.predict.load import MAX_RATE, MAX_USERS, MIN_RATE, conversations_in
from sweepfit.predict.memory.budget import with_draft_counted
from sweepfit.predict.memory.caveats import uses_network
from sweepfit.predict.prediction import Estimate, Prediction, Unanswered
from sweepfit.predict.rows import find_curve, find_stand_in, implied, predict_rows

log = logging.getLogger(__name__)

DEFAULTS = {"input_tokens": 1000, "output_tokens": 1000, "kv_dtype": "auto"}
MAX_LOADS = 1000
# The options that are labels too, in the order of the answer's columns.
_LABELS = (
    *("model", "gpu", "weight_dtype", "kv_dtype", "tp", "pp", "ep", "dp", *LAYOUT, "spec_decode", "max_num_seqs"),
    *("max_num_batched_tokens", "engine", "engine_version", "run_label", "load_mode", "num_requests"),
    *("input_tokens", "output_tokens", "cache_hit", "workload", *SETTINGS, "kv_offload_gib", "routing"),
)
_SINGLE = ("input_tokens", "cache_hit", "load_mode", "num_requests")  # these describe single requests
_DRAFT = ("draft_model", "draft_tokens", "acceptance")

Users = Annotated[Whole, Field(ge=1, le=MAX_USERS)]
Rate = Annotated[Number, Field(ge=MIN_RATE, le=MAX_RATE)]
Tokens = Annotated[Number, Field(ge=1, le=MAX_TOKENS)]


class _Question(Options):
    """What is None may come from the calibration, or from a row of `points`."""

    model: Model = None
    gpu: Annotated[Gpu, Option("A name such as H100, several such as h100,h200, or your own file.")] = None
    concurrency: Annotated[tuple[Users, ...], LISTED, Option("Users in a closed loop, thinking ones included.")] = ()
    rate: Annotated[tuple[Rate, ...], LISTED, Option("Requests, or conversations, a second.")] = ()
    input_tokens: Annotated[Tokens | None, Option("Mean prompt length. [1000]")] = None
    output_tokens: Annotated[Tokens | None, Option("Mean output length. [1000]")] = None
    lengths: Lengths = None
    cache_hit: Annotated[Share | None, Option("The share of each prompt that is cached, such as 70%.")] = None
    load_mode: Annotated[str | None, Option("steady, or closed for users who start together.")] = None
    num_requests: Annotated[AtLeastOne | None, Option("How many are sent, in a closed run or at a rate.")] = None
    tp: Annotated[Ranks | None, Option("Tensor parallelism.")] = None
    pp: Annotated[Ranks | None, Option("Pipeline stages.")] = None
    weight_dtype: WeightDtype = None
    kv_dtype: Annotated[str | None, Option("auto or fp8.")] = None
    max_num_seqs: Annotated[AtLeastOne | None, Option("The scheduler's cap on running requests.")] = None
    max_num_batched_tokens: Annotated[AtLeastOne | None, Option("The most tokens in a step.")] = None
    engine: Annotated[str | None, Option("vllm, sglang, trtllm or another. [vllm]")] = None
    engine_version: Annotated[str | None, Option("[a current one]")] = None
    run_label: Annotated[str | None, Option("Which of the calibration's runs.", "--label")] = None
    calibration: CalibrationFile = None
    # In Python, also a DataFrame.
    points: Annotated[Path | None, AS_GIVEN, Option("Answer each row of a table, or of a results folder.")] = None
    tails: Annotated[bool | None, Option("Percentiles. [not for --points]", "--tails/--no-tails")] = None


class PredictOptions(PriceOptions, SpeculationOptions, TraceOptions, CacheOptions, LayoutOptions, _Question):
    """The bases' flags are listed from last to first."""

    def stated(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


class Cost(NamedTuple):
    """Of all the GPUs, kept at this load."""

    price: Price
    output_tokens_per_usd: Estimate

    def as_row(self) -> dict[str, object]:
        ends = zip(("", "_lo", "_hi"), self.output_tokens_per_usd, strict=True)
        tokens = {f"pred_output_tokens_per_usd{end}": value for end, value in ends}
        return {"usd_per_gpu_hour": self.price.usd_per_gpu_hour, **tokens}


class Answer(NamedTuple):
    labels: Labels  # what was asked
    cells: Mapping[str, object]  # the same, in the columns that it is echoed in
    prediction: Prediction | Unanswered
    cost: Cost | None = None

    def as_row(self) -> dict[str, object]:
        cells = {name: v.name if isinstance(v, ModelSpec | Accelerator) else v for name, v in self.cells.items()}
        return cells | self.prediction.as_row() | (self.cost.as_row() if self.cost else {})


def predict(options: PredictOptions) -> list[Answer]:
    """A row for each load asked, or for each row of `points`, whose blanks the other arguments fill.

    A row of `points` that cannot be answered gets `error`. Percentiles come by default only without `points`.
    """
    loads = options.concurrency or options.rate
    if options.concurrency and options.rate:
        raise InputError("give concurrency (users) or rate (requests a second), not both.", "rate")
    if len(loads) > MAX_LOADS:
        raise InputError(f"give at most {MAX_LOADS:,} loads, or use points.", "concurrency")
    if (loads or options.trace) and options.points is not None:
        raise InputError("points has its own loads: leave out concurrency, rate and trace.", "points")
    calibration = load_calibration(options.calibration)
    fitted = [one.labels for one in calibration.measured] + [curve.labels for curve in calibration.curves]
    runs = {labels.run_label for labels in fitted if labels.run_label}
    if options.run_label and options.run_label not in runs:
        raise InputError(f"the calibration has no such run. It has: {', '.join(sorted(runs)) or 'none'}.", "run_label")
    gpus = split_gpus(options.gpu)
    if gpus and gpus != [options.gpu]:
        answers = _for_gpus(options, gpus, calibration)
    else:
        answers = (_for_loads if options.points is None else _for_points)(options, calibration)
    if len(gpus) > 1 or options.usd_per_gpu_hour or options.prices:
        prices = load_prices(options.prices)
        answers = [priced(answer, options, prices) for answer in answers]
        if not any(answer.cost and answer.cost.price.source == str(options.prices) for answer in answers):
            warn_of_no_effect(options, ["prices"], "beside another price, or without a gpu that it lists")
    _name_what_is_ignored(options, answers)
    if options.stated(_DRAFT) and any(find_stand_in(answer.labels, calibration) for answer in answers):
        raise InputError("a draft's effect cannot be worked out with no description. Measure it.", "draft_model")
    return answers


def _for_gpus(options: PredictOptions, gpus: Sequence[object], calibration: Calibration) -> list[Answer]:
    if options.points is not None:
        raise InputError("with points, give one gpu, or a column of them.", "gpu")
    if options.usd_per_gpu_hour:
        raise InputError("usd_per_gpu_hour is one gpu's price. For several, give a file of prices.", "usd_per_gpu_hour")
    answers = []
    for one in (options.model_copy(update={"gpu": gpu}) for gpu in gpus):
        try:
            answers += _for_loads(one, calibration, among_others=True)
        except InputError as error:
            if not (options.trace and error.field == "tp"):  # a trace's hit rate needs a model that fits
                raise
            answers.append(Answer(Labels(**one.stated(_LABELS)), one.stated(_LABELS), Unanswered(str(error))))
    return answers


def priced(answer: Answer, options: PredictOptions, prices: Mapping[str, Price]) -> Answer:
    labels, prediction = answer.labels, answer.prediction
    if isinstance(prediction, Unanswered) or not (tok_s := prediction.figures.get("output_tok_s")):
        return answer
    price = Price(options.usd_per_gpu_hour) if options.usd_per_gpu_hour else None
    with suppress(InputError):  # a row's own comes first
        price = Price(number("usd_per_gpu_hour", answer.cells.get("usd_per_gpu_hour"), 1e-4, 1e4))
    with suppress(InputError):
        price = price or prices.get(load_accelerator(labels.gpu or "").name)
    gpus = prediction.gpus or labels.gpu_count or (labels.tp or 1) * (labels.pp or 1) * (labels.dp or 1)
    cost = price and Cost(price, Estimate(*(3600 * end / (gpus * price.usd_per_gpu_hour) for end in tok_s)))
    return answer._replace(cost=cost)


def _for_loads(options: PredictOptions, calibration: Calibration, among_others: bool = False) -> list[Answer]:
    stated, trace = options.stated(_LABELS), Traced({})
    if read := options.read_trace():
        trace = traced(read, Labels(**stated), calibration, own_lengths=bool(options.lengths))
        if options.conversations and trace.hit:
            raise InputError(f"trace has its own requests: leave out workload and {', '.join(SETTINGS)}.", "trace")
        warn_of_no_effect(options, ["workload"], "beside a trace")
        stated = trace.labels | stated
    rates = tuple(rate * (1 if options.turns else trace.rate_factor) for rate in options.rate)
    axis = "concurrency" if options.concurrency else "request_rate"
    if not (loads := options.concurrency or rates or trace.rates):
        raise InputError("give a load: --concurrency (users), --rate (requests a second) or --points.", "concurrency")
    stated[axis] = loads[0]
    if talk := conversations_of(stated):
        warn_of_no_effect(options, _SINGLE, "on conversations, whose lengths and hit rate follow from their turns")
        stated = {name: value for name, value in stated.items() if name not in _SINGLE}
        stated |= {name: getattr(talk, name) for name in (*SETTINGS, "output_tokens")}
    known = implied(Labels(**stated), calibration).known()
    if stated.keys() & _SINGLE:
        known = {name: value for name, value in known.items() if name not in SETTINGS}
    common: dict[str, Any] = {name: known[name] for name in CURVE_LABELS if name in known} | stated
    if conversations_of(common):
        common = {name: value for name, value in common.items() if name not in _SINGLE}
        common.setdefault("kv_dtype", "auto")
    elif not find_curve(Labels(**common), calibration):
        common |= {name: value for name, value in DEFAULTS.items() if name not in common}
    extra = options.stated(["lengths"]) | {"shared_tokens": trace.shared_tokens}
    rows = [Labels(**dict(common, **{axis: load}), extra=extra) for load in loads]
    echoed = {name: value for name, value in common.items() if name not in ("sweep_id", "source")}
    answers, predictions = [], _predictions(rows, options, calibration, tails=options.tails is not False)
    for row, load, prediction in zip(rows, loads, predictions, strict=True):
        if isinstance(prediction, Unanswered):
            if not among_others or prediction.field in ("model", "gpu"):
                raise InputError(prediction.error, prediction.field)
        elif trace.notes:
            hit = {"cache_hit": trace.hit} if trace.hit and options.cache_hit is None else {}
            assumed = " ".join(filter(None, [*trace.notes, prediction.assumed]))
            prediction = replace(prediction, figures=prediction.figures | hit, assumed=assumed)
        answers.append(Answer(row, echoed | {axis: load} | options.stated(["lengths", *_DRAFT]), prediction))
    return answers


def _for_points(options: PredictOptions, calibration: Calibration) -> list[Answer]:
    from sweepfit.results.questions import read_questions

    questions, stated = read_questions(options.points), options.stated(_LABELS)
    common = Labels(**stated, extra=options.stated(["lengths"]))
    rows, stated = [common | question.labels for question in questions], stated | common.extra
    readable = [row for row, question in zip(rows, questions, strict=True) if not question.error]
    predictions = iter(_predictions(readable, options, calibration, tails=bool(options.tails)))
    answers = []
    for row, question in zip(rows, questions, strict=True):
        cells = question.cells | {name: value for name, value in stated.items() if question.cells.get(name) is None}
        answers.append(Answer(row, cells, Unanswered(question.error) if question.error else next(predictions)))
    return answers


def _predictions(
    rows: list[Labels], options: PredictOptions, calibration: Calibration, tails: bool
) -> list[Prediction | Unanswered]:
    speculation_for = cache(options.speculation_for)

    def describe(row: Labels) -> Deployment:
        deployment = deployment_of(row, offline=False)
        if row.spec_decode != options.spec_decode or not options.stated(_DRAFT):  # a row's own speculation stands
            return deployment
        speculation, draft = speculation_for(deployment.model)
        return with_draft_counted(replace(deployment, speculation=speculation, draft=draft))

    return predict_rows(rows, calibration, tails, describe)


def _name_what_is_ignored(options: PredictOptions, answers: list[Answer]) -> None:
    answered = [(row, prediction) for row, _, prediction, _ in answers if isinstance(prediction, Prediction)]
    rows = [row for row, prediction in answered if not prediction.from_curve]
    if not rows:
        unused = ["num_requests", "max_num_batched_tokens", "lengths", *_DRAFT, *(["tails"] if options.tails else [])]
        return warn_of_no_effect(options, unused if answered else [], "on a regression curve")
    overridden = [name for name in _LABELS if all(getattr(row, name) != getattr(options, name) for row, _ in answered)]
    if all(row.extra.get("lengths") != options.lengths for row in rows):
        overridden.append("lengths")
    if all(row.spec_decode for row in rows):
        overridden.append("draft_model")
    if all(row.cache_hit_measured is not None for row in rows) and "cache_hit" not in overridden:
        overridden.append("cache_hit")
    if any(row.known().keys() & SETTINGS and not conversations_in(row) for row in rows):
        log.warning("A row with input_tokens and no turn_tokens is of single requests, whatever its turns and think_s.")
    if any(row.cache_hit and conversations_in(row) for row in rows):
        log.warning("cache_hit has no effect on a row of conversations, whose hit rate follows from their turns.")
    if not (options.trace or any(map(conversations_in, rows))):
        warn_of_no_effect(options, ["kv_offload_gib", "routing"], "without conversations. Give workload or turns")
    elif all((row.dp or 1) == 1 and not row.gpu_count for row in rows):
        warn_of_no_effect(options, ["routing"], "on one replica. Give dp")
    warn_of_no_effect(
        options, overridden if options.points is not None else [], "where every row of points has its own"
    )
    if options.rate and options.load_mode in ("steady", "closed"):
        warn_of_no_effect(options, ["load_mode"], "with a rate, which is an open load")
    if all(row.concurrency and row.load_mode in (None, "steady") for row in rows):
        warn_of_no_effect(options, ["num_requests"], "on a steady load, which never ends. Give load_mode closed too")
    if options.network_gb_s and not any(map(_uses_network, rows)):
        warn_of_no_effect(options, ["network_gb_s"], "where nothing crosses machines")
    if 1 < (options.ep or 1) <= (options.tp or 1) and not any(map(_has_experts, rows)):
        warn_of_no_effect(options, ["ep"], "on a model with no experts")


def _uses_network(row: Labels) -> bool:
    with suppress(InputError):
        return uses_network(deployment_of(row, offline=False))
    return True


def _has_experts(row: Labels) -> bool:
    return not (row.model and row.gpu) or bool(deployment_of(row, offline=False).model.experts)
