from pathlib import Path
from typing import Annotated, Any

import typer

from sweepfit.cli.output import Format, FormatOption, cell, print_data, print_line, print_table
from sweepfit.common.values import GB, GIB

WeightDtype = Annotated[str | None, typer.Option(help="Such as fp8, int4 or q4_k_m. Default: the checkpoint's.")]
KvDtype = Annotated[str, typer.Option(help="The KV cache's format: auto (16 bits), fp8, q8_0 or q4_0.")]
DraftModel = Annotated[str | None, typer.Option(help="Speculative decoding: mtp, or a small model.")]
DraftTokens = Annotated[int, typer.Option(help="Tokens drafted in each step.")]
Acceptance = Annotated[float, typer.Option(help="The chance that a drafted token is kept.")]
CalibrationFile = Annotated[Path | None, typer.Option(help="Your own calibration, from `fit`.")]


def command(
    model: Annotated[str | None, typer.Option(help="A Hugging Face id, a config.json, or counts: 30B-A3B.")] = None,
    gpu: Annotated[list[str] | None, typer.Option(help="A name or a file. Repeat it for a desk of cards.")] = None,
    context: Annotated[str, typer.Option(help="Tokens in each sequence, such as 8192 or 32K.")] = "8192",
    sequences: Annotated[int, typer.Option(help="Sequences held at once.")] = 1,
    weight_dtype: WeightDtype = None,
    kv_dtype: KvDtype = "auto",
    engine: Annotated[str | None, typer.Option(help="vllm, or llama.cpp: the default for a desk or GGUF.")] = None,
    tp: Annotated[int, typer.Option(help="vLLM: tensor parallelism.")] = 1,
    pp: Annotated[int, typer.Option(help="vLLM: pipeline parallelism.")] = 1,
    gpu_memory_utilization: Annotated[float | None, typer.Option(help="vLLM: as its flag. Default: 0.92.")] = None,
    max_num_seqs: Annotated[int | None, typer.Option(help="vLLM: as its flag.")] = None,
    max_num_batched_tokens: Annotated[int | None, typer.Option(help="vLLM: as its flag.")] = None,
    engine_version: Annotated[str | None, typer.Option(help="vLLM: the release, whose defaults apply.")] = None,
    calibration: CalibrationFile = None,
    ram_gib: Annotated[float | None, typer.Option(help="Desk: RAM, for offload or for the CPU alone.")] = None,
    ram_gb_s: Annotated[float | None, typer.Option(help="Desk: the RAM's bandwidth. Default: 80.")] = None,
    cpu_tflops: Annotated[float | None, typer.Option(help="Desk: the CPU's peak. Default: 1.")] = None,
    llama_bench: Annotated[list[Path] | None, typer.Option(help="Desk: your own runs, to correct the speed.")] = None,
    draft_model: DraftModel = None,
    draft_tokens: DraftTokens = 3,
    acceptance: Acceptance = 0.7,
    format: FormatOption = Format.table,
    listing: Annotated[bool, typer.Option("--list", help="List the shipped models, GPUs and prices.")] = False,
) -> None:
    """Will a model fit, how fast will it run, and would another card help?

    A model or a card takes edits after commas: --gpu "rtx4090,memory_gib=48".
    """
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name not in ("format", "listing")}
    if listing:
        _print_catalog(format)
        return
    from sweepfit.commands.memory import memory

    answer = memory(**arguments)
    if not print_data(answer, format):
        _print(answer)


def _print_catalog(format: Format) -> None:
    from sweepfit.configs.accelerators import shipped_accelerators
    from sweepfit.configs.models.lookup import shipped_models
    from sweepfit.configs.prices import Price, load_prices

    models = [
        {"model": m.name, "params": m.params, "active_params": m.active_params, "weight_dtype": m.weight_dtype}
        for m in shipped_models().values()
    ]
    gpus = [
        {"gpu": name, "memory_gib": gpu.memory_gib, "bandwidth_gb_s": gpu.bandwidth_gb_s, "tflops": gpu.tflops}
        | dict(zip(Price._fields[:3], load_prices().get(name, [None] * 3), strict=False))
        for name, gpu in sorted(shipped_accelerators().items())
    ]
    if not print_data([*models, *gpus], format):
        for rows in (models, gpus):
            print_table(list(rows[0]), [list(row.values()) for row in rows])
            print_line()


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print_line(f"- {note}")


def _both(size: float) -> str:
    return f"{size / GIB:,.2f} GiB ({size / GB:,.{2 if size >= 10 * GB else 3}f} GB)"


def _layers(row: dict[str, Any]) -> str | None:
    return None if row["first_layer"] is None else f"{row['first_layer']}-{row['last_layer']}"


def _print(a: dict[str, Any]) -> None:
    if a["fits"] is not None:
        verdict = "Fits" if a["fits"] else f"Does not fit: {_both(a['missing_bytes'])} are missing"
        print_line(f"{verdict}, for {a['sequences']:,} x {a['context']:,} tokens under {a['engine']}.\n")
    active = f", {cell(a['active_params'] / 1e9)}B active" * (a["active_params"] < a["params"])
    interval = f"80% interval {cell(a['tok_s_lo'])} to {cell(a['tok_s_hi'])}; " if a["tok_s_lo"] else ""
    at_limit = ", the model's limit" * (a["max_context"] == a["model_max_context"])
    facts = {
        "model": f"{a['model']}: {cell(a['params'] / 1e9)}B parameters{active}",
        "weights": f"{_both(a['weights_bytes'])} in {a['weight_dtype']}",
        "draft's weights": a["draft_bytes"] and _both(a["draft_bytes"]),
        "KV cache": f"{_both(a['kv_bytes_per_sequence'])} for a sequence of {a['context']:,} tokens",
        "KV pool": a["kv_tokens"] and f"{a['kv_tokens']:,} tokens",
        "longest context": a["max_context"] and f"{a['max_context']:,} tokens{at_limit}",
        "sequences that fit": a["max_sequences"] and f"{a['max_sequences']:,}",
        "speed": a["tok_s"] and f"{cell(a['tok_s'])} tokens/s for each sequence ({interval}basis: {a['basis']})",
        "another card": a["another_card"] and a["another_card"]["verdict"],
    }
    for label, fact in facts.items():
        if fact:
            print_line(f"{label:20}{fact}")
    if a["devices"]:
        _print_devices(a["devices"], "GiB", GIB)
        _print_devices(a["devices"], "GB", GB)
        _print_stages(a["stages"])
        _print_contexts(a["contexts"])
    print_line()
    print_notes(a["notes"])


def _print_devices(devices: list[dict[str, Any]], unit: str, scale: int) -> None:
    parts = ("weights", "kv", "activations", "reserve", "free", "capacity")
    rows = [
        (
            f"{d['count']} x " * (d["count"] > 1) + d["name"],
            _layers(d),
            *(f"{d[f'{p}_bytes'] / scale:11.2f}" for p in parts),
        )
        for d in devices
    ]
    print_line()
    print_table((f"{unit:3} on each device", "layers", *(f"{part:>11}" for part in parts)), rows)


def _print_stages(stages: list[dict[str, Any]]) -> None:
    times = ("memory", "compute", "overhead", "transfer", "total", "elapsed")
    if rows := [(s["device"], _layers(s), *(f"{s[f'{time}_ms']:11.2f}" for time in times)) for s in stages]:
        print_line()
        print_table(("ms for one token  ", "layers", *(f"{time:>11}" for time in times)), rows)


def _print_contexts(contexts: list[dict[str, Any]]) -> None:
    rows = [
        (
            *(f"{row['context'] // 1024}K", row["fits"], row["kv_bytes"] / GIB, row["missing_bytes"] / GIB),
            *(row["max_sequences"], row["tok_s"], row["basis"], "beyond the model's limit" * row["beyond_model"]),
        )
        for row in contexts
    ]
    print_line()
    print_table(("context", "fits", "KV GiB", "missing GiB", "sequences", "tokens/s", "basis", ""), rows)
