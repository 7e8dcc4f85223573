from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sweepfit.cli.output import Format, FormatOption, cell, print_data, print_line, print_table, say
from sweepfit.common.errors import InputError

_FIGURES = {
    "output_tok_s": "output tokens/s",
    "req_s": "requests/s",
    "request_tok_s": "tokens/s for one user",
    "ttft_mean_ms": "TTFT ms",
    "tpot_mean_ms": "TPOT ms",
    "e2e_mean_ms": "E2E ms",
}
_TAILS = ("p50", "p95", "p99")


def command(
    model: Annotated[str | None, Option(help="A Hugging Face id, a config.json, or counts such as 30B-A3B.")] = None,
    gpu: Annotated[str | None, Option(help="A name such as H100, or your own file.")] = None,
    concurrency: Annotated[str | None, Option(metavar="N,...", help="Users in a closed loop.")] = None,
    rate: Annotated[str | None, Option(metavar="R,...", help="Requests a second, arriving at random.")] = None,
    input_tokens: Annotated[float | None, Option(help="Mean prompt length. [default: 1000]")] = None,
    output_tokens: Annotated[float | None, Option(help="Mean output length. [default: 1000]")] = None,
    cache_hit: Annotated[float | None, Option(help="The share of each prompt that is cached, such as 0.7.")] = None,
    load_mode: Annotated[str | None, Option(help="steady, or closed for users who start together.")] = None,
    num_requests: Annotated[int | None, Option(help="How many are sent, in a closed run or at a rate.")] = None,
    tp: Annotated[int | None, Option(help="Tensor parallelism.")] = None,
    pp: Annotated[int | None, Option(help="Pipeline stages.")] = None,
    ep: Annotated[int | None, Option(help="Ranks that the experts are spread over.")] = None,
    dp: Annotated[int | None, Option(help="Replicas that share the load.")] = None,
    weight_dtype: Annotated[str | None, Option(help="Such as fp8, nvfp4 or awq. [default: the model's]")] = None,
    kv_dtype: Annotated[str | None, Option(help="auto or fp8.")] = None,
    max_num_seqs: Annotated[int | None, Option(help="The scheduler's cap on running requests.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="The most tokens in a step.")] = None,
    spec_decode: Annotated[str | None, Option(help="Such as tokens=3,acceptance=0.7,draft_cost=0.08.")] = None,
    engine: Annotated[str | None, Option(help="vllm, sglang, trtllm or another. [default: vllm]")] = None,
    engine_version: Annotated[str | None, Option(help="[default: a current one]")] = None,
    calibration: Annotated[Path | None, Option(metavar="FILE", help="From `sweepfit fit`.")] = None,
    points: Annotated[Path | None, Option(metavar="FILE.csv", help="Answer each row, with columns as above.")] = None,
    tails: Annotated[bool | None, Option("--tails/--no-tails", help="Percentiles. [default: not for --points]")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Predict throughput and latency, with 80% intervals. A calibration fills in the flags that it makes clear."""
    arguments = {name: value for name, value in locals().items() if name != "format"}
    from sweepfit.commands.predict import predict

    rows = predict(**arguments)
    if not print_data(rows, format):
        print_answers(rows)
    if failed := [row["error"] for row in rows if row.get("error")]:
        if len(failed) == len(rows):
            raise InputError(f"no row could be answered. The first: {failed[0]}")
        say(f"{len(failed):,} of {len(rows):,} rows could not be answered: see `error`.")


def print_answers(rows: Sequence[dict[str, Any]]) -> None:
    if len(rows) == 1 and "error" not in rows[0]:
        return _print_one(rows[0])
    subjects = [_subject(row) for row in rows]
    several = len(set(subjects)) > 1
    if not several:
        print_line(f"{subjects[0]}\n")
    figures = ("output_tok_s", "ttft_mean_ms", "tpot_mean_ms")
    header = ["deployment"] * several + ["load", *(f"{_FIGURES[name]} (80%)" for name in figures), "limit", "basis"]
    table = []
    for row, subject in zip(rows, subjects, strict=True):
        limit = "unstable" if row.get("stable") is False else row.get("limit")
        answer = [*(_ranged(row, name) for name in figures), limit, row.get("basis") or f"error: {row['error']}"]
        table.append([subject] * several + [_load(row), *answer])
    print_table(header, table)
    notes = [f"Basis ({row['basis']}): {row['basis_note']}." for row in rows if "basis" in row]
    print_line("\n".join(["", *dict.fromkeys(notes + [row["assumed"] for row in rows if row.get("assumed")])]))


def _print_one(row: dict[str, Any]) -> None:
    print_line(f"{_subject(row)}, {_load(row)}\n")
    tails = [tail for tail in _TAILS if f"pred_e2e_{tail}_ms" in row]
    table = [
        [title, _ranged(row, name), *(_ranged(row, name.replace("mean", t)) if "mean" in name else "" for t in tails)]
        for name, title in _FIGURES.items()
        if row.get(f"pred_{name}") is not None
    ]
    print_table(["", "mean (80% interval)", *map(str.upper, tails)], table)
    print_line()
    if row.get("stable") is False:
        print_line(
            f"Unstable: the server can take {cell(row['capacity_req_s'])} requests a second, so its queue grows."
        )
    if row.get("limit"):
        print_line(f"Limit: {row['limit']}.")
    print_line(f"Basis: {row['basis_note']}.")
    if row.get("assumed"):
        print_line(row["assumed"])


def _subject(row: dict[str, Any]) -> str:
    parts = [f"{row.get('model') or 'an unnamed model'} on {row.get('gpu') or 'an unnamed device'}"]
    parts += [f"{name.upper()} {row[name]}" for name in ("tp", "pp", "ep", "dp") if row.get(name) not in (None, 1)]
    parts += [row["weight_dtype"]] if row.get("weight_dtype") else []
    for name, word in (("input", "in"), ("output", "out")):
        length = row.get(f"{name}_tokens") or row.get(f"nominal_{name}")
        parts += [f"{cell(length)} {word}"] if length else []
    hit = row.get("cache_hit")
    return ", ".join(parts + ([f"{hit:.0%} cached"] if hit and isinstance(hit, float) else []))


def _load(row: dict[str, Any]) -> str:
    if users := row.get("concurrency"):
        return f"{users} user{'s' * (users != 1)}"
    return f"{cell(rate)} req/s" if (rate := row.get("request_rate") or row.get("rate")) else "-"


def _ranged(row: dict[str, Any], name: str) -> str:
    middle, low, high = (row.get(f"pred_{name}{end}") for end in ("", "_lo", "_hi"))
    return "-" if middle is None else f"{cell(middle)} ({cell(low)} to {cell(high)})"
