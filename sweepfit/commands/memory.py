"""`sweepfit memory`: whether a model fits, where its memory goes, how fast it runs, and whether a card would help."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sweepfit.commands.shared import CalibrationFile, LayoutOptions, Model, WeightDtype
from sweepfit.commands.speculation import SpeculationOptions, warn_of_no_effect
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import ANY_CASE, AS_GIVEN, Number, Share, Whole
from sweepfit.common.values import Description
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.engine import Engine
from sweepfit.configs.labels import LAYOUT, Labels
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import GGUF_BITS, with_precision
from sweepfit.predict.calibration.file import Calibration, load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.memory.hosts import LlamaCppHost, VllmHost
from sweepfit.predict.memory.llama_cpp import cpu_device
from sweepfit.predict.memory.verdict import MAX_SEQUENCES, MemoryAnswer, on_host, without_host
from sweepfit.predict.memory.vllm import KV_BYTES, MAX_CONTEXT


def _binary_k(value: object) -> object:
    """In a context alone K is 1,024, as in every model card."""
    found = re.fullmatch(r"\s*(\d{1,7})[kK]\s*", value) if isinstance(value, str) else None
    return int(found[1]) * 1024 if found else value


def _release(version: str) -> str:
    if version and not re.match(r"v?\d{1,4}\.\d{1,4}", version):
        raise ValueError("should be a release, such as 0.35.0")
    return version


ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
PATHS = BeforeValidator(lambda value: [value] if value and isinstance(value, str | Path) else value or ())
Setting = Annotated[Whole, Field(ge=1, le=10**7)]
Cards = Annotated[list[Annotated[Description | Accelerator, AS_GIVEN]], Field(max_length=16), ONE_OR_MANY]
KvDtype = Annotated[Literal[*KV_BYTES, ""], ANY_CASE]  # type: ignore[valid-type]


class _Question(Options):
    model: Model
    gpu: Annotated[Cards | None, Option("A name or a file. Repeat it for each card of a host.", repeats=True)] = None
    context: Annotated[
        Whole, Field(ge=1, le=MAX_CONTEXT), BeforeValidator(_binary_k), Option("Tokens in a sequence, such as 32K.")
    ] = 8192
    sequences: Annotated[Whole, Field(ge=1, le=MAX_SEQUENCES), Option("Sequences held at once.")] = 1
    weight_dtype: WeightDtype = None
    kv_dtype: Annotated[KvDtype, Option("The KV cache's format: auto (16 bits), fp8, q8_0 or q4_0.")] = "auto"
    engine: Annotated[
        Literal["vllm", "llama.cpp", ""] | None, ANY_CASE, Option("vllm, or llama.cpp: the default for cards or GGUF.")
    ] = None


class _Vllm(LayoutOptions):
    tp: Annotated[Setting, Option("vLLM: tensor parallelism.")] = 1
    pp: Annotated[Setting, Option("vLLM: pipeline parallelism.")] = 1
    gpu_memory_utilization: Annotated[Share | None, Field(ge=0.01), Option("vLLM: as its flag. [its default]")] = None
    max_num_seqs: Annotated[Setting | None, Option("vLLM: as its flag.")] = None
    max_num_batched_tokens: Annotated[Setting | None, Option("vLLM: as its flag.")] = None
    engine_version: Annotated[
        Annotated[str, AfterValidator(_release)] | None, Option("vLLM: the release, whose defaults apply. [0.35]")
    ] = None
    calibration: CalibrationFile = None


class _LlamaCpp(Options):
    ram_gib: Annotated[Number | None, Field(ge=0, le=1e6), Option("llama.cpp: RAM, to offload to or alone.")] = None
    ram_gb_s: Annotated[Number | None, Field(ge=0.1, le=1e5), Option("llama.cpp: the RAM's bandwidth. [80]")] = None
    cpu_tflops: Annotated[Number | None, Field(ge=0.001, le=1e4), Option("llama.cpp: the CPU's peak. [1]")] = None
    llama_bench: Annotated[
        Sequence[Path], PATHS, Option("llama.cpp: your own runs, to correct the speed.", repeats=True)
    ] = ()


class MemoryOptions(SpeculationOptions, _LlamaCpp, _Vllm, _Question):
    """The bases' flags are listed from last to first."""


def memory(options: MemoryOptions) -> MemoryAnswer:
    """Sizes are in bytes, and speeds are one sequence's. docs/memory.md lists the keys."""
    if options.model is None:
        raise InputError("give a model: a Hugging Face id, a config.json, or counts such as 30B-A3B.", "model")
    model, kv_dtype = load_model(options.model, weight_dtype=options.weight_dtype), options.kv_dtype or "auto"
    cards = [load_accelerator(gpu) for gpu in options.gpu or ()]
    cpu = cpu_device(options.ram_gib, options.ram_gb_s, options.cpu_tflops) if options.ram_gib else None
    if not cpu:
        warn_of_no_effect(options, ("ram_gb_s", "cpu_tflops"), "without ram_gib")
    beyond_vllm = "gpu" if len(cards) > 1 else "ram_gib" if cpu else "llama_bench" if options.llama_bench else None
    on_apple = any(card.vendor == "Apple" for card in cards)
    engine = options.engine or ("llama.cpp" if beyond_vllm or on_apple or model.weight_dtype in GGUF_BITS else "vllm")
    if engine == "llama.cpp" and model.weight_dtype == "mxfp4" and model.quantized == "experts":
        model = with_precision(model, "mxfp4_moe")
    speculation, draft = options.speculation_for(model)
    answer = without_host(model, speculation, draft, kv_dtype, options.context, options.sequences, engine)

    if not cards and not cpu:
        warn_of_no_effect(options, (*_vllm_settings(options), "llama_bench"), "without gpu or ram_gib")
        answer.notes.append("Give gpu or ram_gib to see whether it fits.")
        return answer
    if engine == "llama.cpp":
        host = LlamaCppHost(model, cards, cpu, kv_dtype, speculation, draft)
        return on_host(answer, model, _checked_and_corrected(host, options, answer.notes))
    if beyond_vllm:
        raise InputError(
            f"{beyond_vllm}: vllm takes one kind of gpu, with tp and pp. Use engine llama.cpp.", beyond_vllm
        )
    layout = options.model_dump(include={"tp", "pp", "ep", "dp", *LAYOUT}, exclude_unset=True)
    deployment = replace(
        deployment_of(Labels(model=model, gpu=cards[0], **layout)),  # type: ignore[arg-type]
        kv_dtype=kv_dtype,
        speculation=speculation,
        draft=draft,
        engine=Engine(version=options.engine_version or None),
        **options.model_dump(include={"gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"}),
    )
    return on_host(answer, model, VllmHost(deployment, load_calibration(options.calibration)))


def _vllm_settings(options: MemoryOptions) -> list[str]:
    """Those that differ from their defaults. A loaded calibration serves a whole session, so it does not count."""
    changed = [name for name, field in _Vllm.model_fields.items() if getattr(options, name) not in (field.default, "")]
    return [name for name in changed if not isinstance(getattr(options, name), Calibration)]


def _checked_and_corrected(host: LlamaCppHost, options: MemoryOptions, notes: list[str]) -> LlamaCppHost:
    for name in _vllm_settings(options):
        raise InputError(f"{name} is for vllm on one kind of gpu, and this is a llama.cpp host. Drop it.", name)
    if any(card.unified for card in host.cards) and (host.cpu or len(host.cards) > 1):
        raise InputError(
            "a gpu with unified memory stands alone: its memory is the RAM. Drop ram_gib and other cards.", "gpu"
        )
    if options.llama_bench:
        from sweepfit.fit.llama_bench import measured_slowdowns

        slowdowns, runs_used = measured_slowdowns(host, options.llama_bench)
        host = replace(host, slowdowns=slowdowns)
        notes += runs_used
    if host.cpu and None in (options.ram_gb_s, options.cpu_tflops):
        notes.append(f"The CPU is taken as {host.cpu.bandwidth_gb_s:g} GB/s and {host.cpu.tflops:g} TFLOP/s.")
    return host
