import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from sweepfit.cli.output import Format, cell, print_data, print_line, print_table, say
from sweepfit.commands.predict import Answer, PredictOptions, predict
from sweepfit.common.errors import InputError
from sweepfit.configs.conversations import PRESETS
from sweepfit.configs.labels import Labels
from sweepfit.predict.load import conversations_in
from sweepfit.predict.prediction import Estimate, Prediction, Unanswered
from sweepfit.results.sweeps import describe_load

_FIGURES = {
    "output_tok_s": "output tokens/s",
    "req_s": "requests/s",
    "request_tok_s": "tokens/s for one user",
    "ttft_mean_ms": "TTFT ms",
    "tpot_mean_ms": "TPOT ms",
    "e2e_mean_ms": "E2E ms",
}
_IN_BRIEF = ("output_tok_s", "ttft_mean_ms", "tpot_mean_ms")
_TAILS = ("p50", "p95", "p99")


def command(options: PredictOptions, format: Format) -> None:
    """Predict throughput and latency, with 80% intervals. A calibration fills in the flags that it makes clear."""
    answers = predict(options)
    if not print_data(answers, format):
        print_answers(answers)
    if errors := [answer.prediction.error for answer in answers if isinstance(answer.prediction, Unanswered)]:
        if len(errors) == len(answers):
            raise InputError(f"no row could be answered. The first: {errors[0]}")
        say(f"{len(errors):,} of {len(answers):,} rows could not be answered: see `error`.")


def print_answers(answers: Sequence[Answer]) -> None:
    if len(answers) == 1 and isinstance(answers[0].prediction, Prediction):
        _print_one(answers[0].labels, answers[0].prediction)
        if cost := answers[0].cost:
            print_line(f"{_ranged(cost.output_tokens_per_usd)} output tokens for a dollar. {_price(answers[0])}")
        return
    subjects = [_subject(answer.labels) for answer in answers]
    header = ["deployment", "load", *(f"{_FIGURES[name]} (80%)" for name in _IN_BRIEF), "limit", "basis"]
    table = [[_subject(labels), describe_load(labels), *_in_brief(prediction)] for labels, _, prediction, _ in answers]
    if len(set(subjects)) == 1:
        print_line(f"{subjects[0]}\n")
        header, table = header[1:], [row[1:] for row in table]
    elif len(but_gpu := {_subject(replace(answer.labels, gpu="each GPU")) for answer in answers}) == 1:
        print_line(f"{but_gpu.pop()}\n")
        header[0], table = "gpu", [[answer.labels.gpu, *row[1:]] for answer, row in zip(answers, table, strict=True)]
    if priced := any(answer.cost for answer in answers):
        header.insert(-2, "output tokens/$ (80%)")
        for row, answer in zip(table, answers, strict=True):
            row.insert(-2, _ranged(answer.cost and answer.cost.output_tokens_per_usd))
    predictions = [answer.prediction for answer in answers if isinstance(answer.prediction, Prediction)]
    if any(one.cliff_users for one in predictions):
        header.insert(-2, "cached (80%)")
        for row, (_, _, one, _) in zip(table, answers, strict=True):
            row.insert(-2, _hit(one) if isinstance(one, Prediction) else None)
    print_table(header, table)
    notes = [_cliff(one) for one in predictions if one.cliff_users and len(set(subjects)) == 1]
    notes += [_price(answer) for answer in answers if priced and isinstance(answer.prediction, Prediction)]
    notes += [f"Basis ({one.basis}): {one.basis_note}." for one in predictions]
    said: dict[str, dict[str, None]] = defaultdict(dict)  # the GPUs that each sentence is about
    for labels, _, one, _ in answers:
        for sentence in re.split(r"(?<=\.) ", one.assumed) if isinstance(one, Prediction) and one.assumed else ():
            said[sentence][str(labels.gpu)] = None
    everyone = len({gpu for gpus in said.values() for gpu in gpus})
    for gpus, group in groupby(said, said.__getitem__):
        notes.append(f"{', '.join(gpus)}: " * (len(gpus) < everyone) + " ".join(group))
    print_line("\n".join(["", *dict.fromkeys(notes)]))


def _price(answer: Answer) -> str:
    if not answer.cost:
        return f"No price is listed for {answer.labels.gpu}. Give yours in --prices."
    usd, provider, as_of, _ = answer.cost.price
    return f"{answer.labels.gpu} is taken at ${usd:,.2f} an hour ({', '.join(filter(None, (provider, as_of)))})."


def _in_brief(prediction: Prediction | Unanswered) -> list[str | None]:
    if isinstance(prediction, Unanswered):
        return [*(None for _ in _IN_BRIEF), None, f"error: {prediction.error}"]
    limit = "unstable" if prediction.stable is False else prediction.limit
    return [*(_ranged(prediction.figures.get(name)) for name in _IN_BRIEF), limit, prediction.basis]


def _print_one(labels: Labels, prediction: Prediction) -> None:
    print_line(f"{_subject(labels)}, {describe_load(labels)}\n")
    figures = prediction.figures
    tails = [tail for tail in _TAILS if f"e2e_{tail}_ms" in figures]
    table = []
    for name in filter(figures.get, _FIGURES):
        percentiles = [_ranged(figures[name.replace("mean", tail)]) if "mean" in name else "" for tail in tails]
        table.append([_FIGURES[name], _ranged(figures[name]), *percentiles])
    if prediction.cliff_users:
        table.append(["prompt tokens cached", _hit(prediction), *("" for _ in tails)])
    print_table(["", "mean (80% interval)", *map(str.upper, tails)], table)
    print_line()
    if prediction.stable is False:
        print_line(
            f"Unstable: the server can take {cell(prediction.capacity_req_s)} requests a second, so its queue grows."
        )
    if prediction.cliff_users:
        print_line(_cliff(prediction))
    if prediction.limit:
        print_line(f"Limit: {prediction.limit}.")
    print_line(f"Basis: {prediction.basis_note}.")
    if prediction.assumed:
        print_line(prediction.assumed)


def _subject(labels: Labels) -> str:
    parts = [f"{labels.model or 'an unnamed model'} on {labels.gpu or 'an unnamed device'}"]
    parts += [f"{name.upper()} {n}" for name in ("tp", "pp", "ep", "dp") if (n := getattr(labels, name) or 1) > 1]
    if labels.prefill_gpus:
        parts.append(f"{labels.prefill_gpus} GPUs for prefill and {labels.decode_gpus or 'the rest'} for decode")
    if labels.weight_dtype:
        parts.append(labels.weight_dtype)
    if labels.turn_tokens and (talk := conversations_in(labels)):
        lengths = f"{cell(talk.turn_tokens)} in and {cell(talk.output_tokens)} out, {cell(talk.system_tokens)} shared"
        return f"{', '.join(parts)}; {talk.turns} turn{'s' * (talk.turns > 1)} of {lengths}, {talk.think_s:g} s apart"
    if labels.workload in PRESETS and not labels.input_tokens:
        parts.append(labels.workload)
    for side, word in (("input", "in"), ("output", "out")):
        if length := getattr(labels, f"{side}_tokens") or labels.extra.get(f"nominal_{side}"):
            parts.append(f"{cell(length)} {word}")
    if labels.cache_hit:
        parts.append(f"{labels.cache_hit:.0%} cached")
    return ", ".join(parts)


def _hit(prediction: Prediction) -> str:
    hit = prediction.figures.get("cache_hit")
    return f"{hit.value:.0%} ({hit.low:.0%} to {hit.high:.0%})" if hit else "-"


def _cliff(prediction: Prediction) -> str:
    if prediction.cliff_users == math.inf:
        return "There is no cliff: the cache keeps the histories of more users than the server can keep up with."
    return f"The cliff starts at about {prediction.cliff_users:,.0f} users, where a tenth of the history is evicted."


def _ranged(estimate: Estimate | None) -> str:
    return f"{cell(estimate.value)} ({cell(estimate.low)} to {cell(estimate.high)})" if estimate else "-"
