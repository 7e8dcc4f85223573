"""The options that several commands take."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option, Options
from sweepfit.common.validation import ANY_CASE, AS_GIVEN, Number, Whole
from sweepfit.common.values import MAX_TEXT, Description, parse_number
from sweepfit.configs import workload
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.configs.workload import ConversationOptions
from sweepfit.results.point import Point

AtLeastOne = Annotated[Whole, Field(ge=1, le=10**12)]
AboveZero = Annotated[Number, Field(gt=0, le=1e15)]
Routing = Annotated[Literal["affinity", "random"], ANY_CASE]
NameOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]

Model = Annotated[
    Description | ModelSpec | None, AS_GIVEN, Option("A Hugging Face id, a config.json, or counts such as 30B-A3B.")
]
Gpu = Annotated[Description | Accelerator | None, AS_GIVEN, Option("A name such as H100, or your own file.")]
WeightDtype = Annotated[str | None, Option("Such as fp8, nvfp4, awq or q4_k_m. [the checkpoint's]")]
# In Python, also a calibration that is loaded already.
CalibrationFile = Annotated[Path | None, AS_GIVEN, Option("Your own calibration, from `sweepfit fit`.")]


Ranks = Annotated[Whole, Field(ge=1, le=4096)]


def split_gpus(gpu: Description | Accelerator | None, files: bool = True) -> list[Description | Accelerator]:
    """The GPUs of "h100,h200,memory_gib=100", where an edit belongs to the name before it."""

    def known(text: str) -> bool:
        with suppress(InputError):
            return bool(load_accelerator(text, files=files))
        return False

    if not isinstance(gpu, str) or "," not in gpu or len(gpu) > MAX_TEXT or known(gpu):
        return [gpu] if gpu else []
    parts = dict.fromkeys(filter(None, (part.strip(", ") for part in re.split(r",(?![^,]*=)", gpu))))
    return [*parts] if any(known(part.split(",")[0]) or known(part) for part in parts) else [gpu]


class NetworkOptions(Options):
    network_gb_s: Annotated[
        Number | None, Field(ge=0.01, le=1e4), Option("Between machines, for each GPU: 400 Gb/s is 50. [50]")
    ] = None


class LayoutOptions(NetworkOptions):
    """The layouts of large models, beside tp and pp. Each is a label of the same name."""

    ep: Annotated[Ranks | None, Option("Ranks that the experts are spread over: tp, or up to tp x dp.")] = None
    dp: Annotated[Ranks | None, Option("Replicas, or with a larger ep than tp, data-parallel attention.")] = None
    prefill_gpus: Annotated[Ranks | None, Option("GPUs that only read prompts.")] = None
    decode_gpus: Annotated[Ranks | None, Option("GPUs that only decode, which tp, ep and dp then describe.")] = None
    prefill_tp: Annotated[Ranks | None, Option("The prefill pool's tp. [as tp]")] = None
    prefill_ep: Annotated[Ranks | None, Option("The prefill pool's ep. [as ep]")] = None


class PriceOptions(Options):
    usd_per_gpu_hour: Annotated[Number | None, Field(ge=1e-4, le=1e4), Option("Your price for the GPU.")] = None
    prices: Annotated[Path | None, Option("Your prices: a CSV of gpu and usd_per_gpu_hour.")] = None


class DeploymentLabels(Options):
    model: Annotated[NameOrPath | None, Option("The model, where a file lacks it or has only its served name.")] = None
    gpu: Annotated[NameOrPath | None, Option("The GPU, where a file lacks it.")] = None
    tp: Annotated[AtLeastOne | None, Option("Tensor parallelism, where a file lacks it.")] = None
    run_label: Annotated[str | None, Option("A name for the runs that have none: they are repeats.", "--label")] = None


class ResultFiles(DeploymentLabels):
    """Results to read, and what they may not say."""

    paths: Annotated[object, Argument("results folders, CSVs, or other tools' files.", many=True)]
    weight_dtype: Annotated[str | None, Option("The weights' precision, such as fp8, where a file lacks it.")] = None
    concurrency: Annotated[AtLeastOne | None, Option("The number of users, where a file lacks it.")] = None
    rate: Annotated[
        Annotated[float, Field(gt=0, allow_inf_nan=True), BeforeValidator(parse_number)] | None,
        Option("Requests a second, where a file lacks its load; inf: all at once."),
    ] = None
    input_tokens: Annotated[AboveZero | None, Option("The prompt length, where a file lacks it.")] = None
    output_tokens: Annotated[AboveZero | None, Option("The output length that was asked: finds cut responses.")] = None
    time_unit: Annotated[
        Literal["s", "ms"] | None, ANY_CASE, Option("s or ms, for a CSV whose latencies lack one.")
    ] = None

    @classmethod
    def of(cls, **given: Any) -> Self:
        try:
            return super().of(**given)
        except InputError as error:
            if error.field == "rate":
                error.field = "request_rate"  # callers know it by the column that it fills in
            raise

    def load(self, visit: Callable[[Path, Point], None] | None = None) -> list[Point]:
        """The labelled points, not yet audited."""
        from sweepfit.results.load import load_points

        labels = {name: getattr(self, name) for name in ResultFiles.model_fields}
        return load_points(**labels, visit=visit)


class CacheOptions(ConversationOptions):
    """Conversations, and where their histories are kept."""

    kv_offload_gib: Annotated[
        Number | None, Field(ge=0, le=1e6), Option("A replica's second cache, in host memory.")
    ] = None
    routing: Annotated[Routing | None, Option("Of turns to replicas: affinity or random. [affinity]")] = None


Lengths = Annotated[
    workload.Lengths | None,
    Option("How lengths vary, as in `bench`: fixed, jitter, uniform or lognormal. [as measured, or fixed]"),
]
