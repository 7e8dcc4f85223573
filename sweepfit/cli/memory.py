from collections.abc import Sequence
from typing import Annotated

from sweepfit.cli.output import Format, cell, print_data, print_line, print_table
from sweepfit.commands.memory import MemoryOptions, memory
from sweepfit.commands.shared import Model
from sweepfit.commands.speculation import warn_of_no_effect
from sweepfit.common.options import Option
from sweepfit.common.values import GB, GIB
from sweepfit.configs.accelerators import shipped_accelerators
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.prices import Price, load_prices
from sweepfit.predict.memory.llama_cpp import STAGE_TIMES, Stage
from sweepfit.predict.memory.placement import DeviceMemory
from sweepfit.predict.memory.verdict import AtContext, MemoryAnswer


class MemoryFlags(MemoryOptions):
    model: Model = None
    listing: Annotated[bool, Option("List the shipped models, GPUs and prices.", flag="--list")] = False


def command(options: MemoryFlags, format: Format) -> None:
    """Will a model fit, how fast will it run, and would another card help?

    A model or a card takes edits after commas: --gpu "rtx4090,memory_gib=48".
    """
    if options.listing:
        warn_of_no_effect(options, MemoryOptions.model_fields, "on --list")
        _print_catalog(format)
    elif not print_data(answer := memory(options), format):
        _print(answer)


def _print_catalog(format: Format) -> None:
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


def _in_both_units(size: float) -> str:
    return f"{size / GIB:,.2f} GiB ({size / GB:,.{2 if size >= 10 * GB else 3}f} GB)"


def _layers(layers: range) -> str | None:
    return f"{layers[0]}-{layers[-1]}" if layers else None


def _print(answer: MemoryAnswer) -> None:
    if answer.fits is not None:
        verdict = (
            f"Does not fit: {_in_both_units(answer.missing_bytes)} are missing" if answer.missing_bytes else "Fits"
        )
        print_line(f"{verdict}, for {answer.sequences:,} x {answer.context:,} tokens under {answer.engine}.\n")
    speed = answer.speed
    active = f", {cell(answer.active_params / 1e9)}B active" if answer.active_params < answer.params else ""
    interval = f"80% interval {cell(speed.tok_s_lo)} to {cell(speed.tok_s_hi)}; " if speed.tok_s_lo else ""
    at_limit = ", the model's limit" if answer.max_context == answer.model_max_context else ""
    facts = {
        "model": f"{answer.model}: {cell(answer.params / 1e9)}B parameters{active}",
        "weights": f"{_in_both_units(answer.weights_bytes)} in {answer.weight_dtype}",
        "draft's weights": answer.draft_bytes and _in_both_units(answer.draft_bytes),
        "KV cache": f"{_in_both_units(answer.kv_bytes_per_sequence)} for a sequence of {answer.context:,} tokens",
        "KV pool": answer.kv_tokens and f"{answer.kv_tokens:,} tokens",
        "longest context": answer.max_context and f"{answer.max_context:,} tokens{at_limit}",
        "sequences that fit": answer.max_sequences and f"{answer.max_sequences:,}",
        "speed": speed.tok_s and f"{cell(speed.tok_s)} tokens/s for each sequence ({interval}basis: {speed.basis})",
        "another card": answer.another_card and answer.another_card.verdict,
    }
    for label, fact in facts.items():
        if fact:
            print_line(f"{label:20}{fact}")
    if answer.devices:
        _print_devices(answer.devices, "GiB", GIB)
        _print_devices(answer.devices, "GB", GB)
        _print_stages(speed.stages)
        _print_contexts(answer.contexts)
    print_line()
    for note in answer.notes:
        print_line(f"- {note}")


def _print_devices(devices: Sequence[DeviceMemory], unit: str, scale: int) -> None:
    rows = []
    for held in devices:
        name = f"{held.copies} x {held.device.name}" if held.copies > 1 else held.device.name
        rows.append((name, _layers(held.layers), *(f"{size / scale:11.2f}" for size in held.parts.values())))
    print_line()
    print_table((f"{unit:3} on each device", "layers", *(f"{part:>11}" for part in devices[0].parts)), rows)


def _print_stages(stages: Sequence[Stage]) -> None:
    rows = [(s.device, _layers(s.layers), *(f"{getattr(s, time):11.2f}" for time in STAGE_TIMES)) for s in stages]
    if rows:
        print_line()
        print_table(
            ("ms for one token  ", "layers", *(f"{time.removesuffix('_ms'):>11}" for time in STAGE_TIMES)), rows
        )


def _print_contexts(contexts: Sequence[AtContext]) -> None:
    rows = []
    for at in contexts:
        room = at.fits, at.kv_bytes / GIB, at.missing_bytes / GIB, at.max_sequences
        remark = "beyond the model's limit" if at.beyond_model else ""
        rows.append((f"{at.context // 1024}K", *room, at.tok_s, at.basis, remark))
    print_line()
    print_table(("context", "fits", "KV GiB", "missing GiB", "sequences", "tokens/s", "basis", ""), rows)
