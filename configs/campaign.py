"""A campaign: deployments by workloads. docs/campaigns.md describes the file."""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from sweepfit.common.documents import Document, Location, explain
from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.workload import Seconds, Workload

FORMAT_VERSION = 1
MAX_SWEEPS = 2000
SHIPPED = Path(__file__).parent / "data" / "campaigns"
CPU = "CPU"
SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)

_STRICT = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
_SECRET_WORD = re.compile(
    r"--(?:api[-_]key|hf[-_]token)\b|\b\w*_(?:TOKEN|KEY|SECRET|PASSWORD)=[^$\s]|://[^/\s]*:[^/\s]*@"
)
# A flag for one of these would leave the plan and the labels saying something else.
_FLAG_KEYS = {"--tensor-parallel-size": "tp", "-tp": "tp", "--kv-cache-dtype": "kv_dtype", "--port": "port"}
_LAUNCH_KEYS = ("flags", "env", "vllm_version", "command", "stop_command", "port")
_LOAD_KEYS = ("concurrency", "rate")

Text = Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")]
Name = Annotated[str, Field(max_length=500)]
Amount = Annotated[float, Field(gt=0, le=1e6)]


class Deployment(BaseModel):
    model_config = _STRICT

    model: Name | None = None
    gpu: Name | None = None
    tp: Annotated[int, Field(ge=1, le=1024)] | None = None
    weight_dtype: Literal["auto", "bf16", "fp16", "fp8"] = "auto"
    kv_dtype: Literal["auto", "fp8"] = "auto"
    random_weights: bool = False
    flags: Text = ""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Text] = {}
    vllm_version: Annotated[str, Field(pattern=r"^\d[\w.+]{0,40}$")] | None = None
    command: Text = ""
    stop_command: Text = ""
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    start_s: Seconds = 1800.0
    url: Name | None = None
    usd_per_gpu_hour: Amount | None = None
    skypilot: dict[str, Any] = {}

    @field_validator("model", "gpu", "url")
    @classmethod
    def _one_line(cls, name: str | None) -> str | None:
        if name is not None and not (name.isprintable() and name.strip()[:1] not in "-"):
            raise ValueError("should be one line that does not start with a dash")
        return name and (CPU if name.upper() == CPU else name.strip())

    @field_validator("flags", "command", "stop_command", "url")
    @classmethod
    def _no_secret(cls, text: str | None, info: ValidationInfo) -> str | None:
        if _SECRET_WORD.search(text or "") or (info.field_name == "url" and re.search("[@?]", text or "")):
            raise ValueError("this is stored with the results, so keep keys and tokens in the environment")
        return text if shlex.split(text or "") else text and ""

    @field_validator("url")
    @classmethod
    def _http(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"(?i)(https?://)?(?!.*://)[\w\[][^\s#]*", url):
            raise ValueError("should be such as http://127.0.0.1:8000")
        return url

    @field_validator("env")
    @classmethod
    def _no_secret_variable(cls, env: dict[str, str]) -> dict[str, str]:
        for name in (name for name in env if SECRET_NAME.search(name) or _SECRET_WORD.search(env[name])):
            raise ValueError(f"this is stored with the results, so export {name} in your shell instead")
        return env

    @field_validator("flags")
    @classmethod
    def _whole_flags(cls, flags: str) -> str:
        words = shlex.split(flags)
        if words and not words[0].startswith("-"):
            raise ValueError('write them as one string, such as "--max-num-seqs 256". A list gives alternatives')
        for word in words:
            if key := _FLAG_KEYS.get(word.partition("=")[0].replace("_", "-")):
                raise ValueError(f"use the key {key} in place of {word}")
        return flags

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.url and (keys := [key for key in _LAUNCH_KEYS if getattr(self, key)]):
            raise ValueError(f"a server at a url is already running, so {keys[0]} cannot apply. Remove one of them")
        if not (self.url or self.model):
            raise ValueError("a deployment needs a model or a url. Add one, or give --model or --url")
        if self.command and self.vllm_version:
            raise ValueError("a command brings its own vLLM. Remove vllm_version or command")
        if self.on_cpu_engine and (self.model != "tiny" or self.vllm_version):
            raise ValueError("the CPU engine is one vLLM release with the model `tiny`. For another, give a command")
        return self

    @property
    def on_cpu_engine(self) -> bool:
        return self.gpu == CPU and not (self.url or self.command)

    @property
    def identity(self) -> str:
        """All that could change a measurement. Defaults stay out, so that a key added later changes nothing."""
        idle = {"stop_command", "port", "start_s", "usd_per_gpu_hour", "skypilot"}
        settings = self.model_dump(exclude=idle, exclude_defaults=True)
        settings |= {key: shlex.split(settings[key]) for key in settings.keys() & {"flags", "command"}}
        return json.dumps(settings, sort_keys=True)

    def flag(self, *names: str) -> str | None:
        """The last value that the flags give to any of these."""
        words = [part for word in shlex.split(self.flags) for part in word.split("=", 1)]
        values = [value for name, value in itertools.pairwise(words) if name.replace("_", "-") in names]
        return values[-1] if values else None

    def number(self, *names: str) -> int | None:
        value = self.flag(*names) or ""
        return int(value) if re.fullmatch(r"[1-9][0-9]{0,15}", value) else None

    @property
    def parallel_sizes(self) -> dict[str, int]:
        pp, dp = self.number("--pipeline-parallel-size", "-pp"), self.number("--data-parallel-size", "-dp")
        return {"tp": self.tp or 1, "pp": pp or 1, "dp": dp or 1}

    @property
    def gpu_count(self) -> int:
        return math.prod(self.parallel_sizes.values())

    def __str__(self) -> str:
        parts: list[object] = [self.model, self.gpu, self.url, self.tp and f"TP {self.tp}", self.flags]
        parts += [self.weight_dtype != "auto" and self.weight_dtype, self.kv_dtype != "auto" and f"{self.kv_dtype} KV"]
        parts += [self.random_weights and "random weights"]
        parts += [self.vllm_version and f"vLLM {self.vllm_version}", *map("=".join, self.env.items())]
        return ", ".join(part for part in parts if isinstance(part, str) and part)


class CampaignFile(BaseModel):
    model_config = _STRICT

    format_version: int = FORMAT_VERSION
    description: Text | None = None
    deployments: list[dict[str, Any]] = Field([{}], min_length=1)
    workloads: list[dict[str, Any]] = Field([{}], min_length=1)
    max_points: Annotated[int, Field(ge=1)] | None = None
    budget_minutes: Amount | None = None
    budget_usd: Amount | None = None


@dataclass(frozen=True)
class Campaign:
    name: str
    deployments: tuple[Deployment, ...]
    workloads: tuple[Workload, ...]
    max_points: int | None = None  # for each deployment
    budget_minutes: float | None = None
    budget_usd: float | None = None
    on_other_gpus: tuple[Deployment, ...] = ()  # left out by --gpu, yet their points belong in the same folder


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_campaign(name: str | Path) -> Path:
    for path in (Path(name), *(SHIPPED / f"{known}.yaml" for known in shipped_names() if known == str(name))):
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return path
    raise InputError(
        f"there is no campaign file {str(name)[:200]}. Check the path, or use {', '.join(shipped_names())}."
    )


def load_campaign(name: str | Path, **overrides: Any) -> Campaign:
    """`overrides` are keys for every deployment, or a budget. A `url` takes the place of the file's deployments,
    and a `gpu` leaves out those that name another."""
    document = Document(find_campaign(name))
    version = document.data.get("format_version") if isinstance(document.data, dict) else None
    if version is not None and str(version) != str(FORMAT_VERSION):
        raise document.error(["format_version"], f"this sweepfit reads format version {FORMAT_VERSION}. Upgrade it")
    file = document.validate(CampaignFile, document.data)
    given = {key: value for key, value in overrides.items() if value is not None}
    budgets = {key: given.pop(key, getattr(file, key)) for key in ("budget_minutes", "budget_usd")}
    _check_flags(CampaignFile, budgets)
    for key, value in given.items():
        _check_flags(Deployment, {"model": "tiny", key: value})

    gpu = given.pop("gpu", None)
    deployments = [
        document.validate(Deployment, {"gpu": gpu} | entry, where)
        for where, entry in _multiply(document, "deployments", [{}] if "url" in given else file.deployments, given)
    ]
    others = tuple(d for d in deployments if gpu and not same_gpu(str(d.gpu), gpu))
    if len(others) == len(deployments):
        named = ", ".join(dict.fromkeys(str(deployment.gpu) for deployment in deployments))
        raise InputError(f"{document.path.name} has no deployment on {gpu}. Give --gpu one of: {named}.", "gpu")
    workloads = [
        _with_files(document, where, document.validate(Workload, _with_loads(entry), where))
        for where, entry in _multiply(document, "workloads", file.workloads, {})
    ]
    if len(deployments) * len(workloads) > MAX_SWEEPS:
        raise document.error([], f"deployments by workloads is over the limit of {MAX_SWEEPS:,}. Split the campaign")
    distinct = tuple({d.identity: d for d in deployments if d not in others}.values())
    return Campaign(document.path.stem, distinct, tuple(workloads), file.max_points, **budgets, on_other_gpus=others)


def gpu_name(name: str) -> str:
    """The catalog's name for a card, where it has one."""
    try:
        return load_accelerator(name, files=False).name
    except InputError:
        return name


def same_gpu(asked: str, found: str) -> bool:
    """A bare H100 accepts any H100. The points then carry the name of the one found."""
    asked, full = asked.lower(), gpu_name(found).lower()
    return gpu_name(asked).lower() == full or (" " not in asked and full.startswith(f"{asked} "))


def _check_flags(model: type[BaseModel], values: dict[str, Any]) -> None:
    try:
        model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{explain(error, model)[1]}. Correct that argument.") from None


def _multiply(
    document: Document, section: str, entries: list[dict[str, Any]], given: dict[str, Any]
) -> Iterator[tuple[Location, dict[str, Any]]]:
    """Each entry once for every combination of its lists."""
    count = 0
    for index, entry in enumerate(entries):
        choices = {
            key: value if isinstance(value, list) and key not in _LOAD_KEYS else [value]
            for key, value in (entry | given).items()
        }
        for key, values in choices.items():
            if values in ([], [[]]):
                raise document.error([section, index, key], f"{key[:60]} is an empty list. Fill it in, or remove it")
        count += math.prod(map(len, choices.values()))
        if count > MAX_SWEEPS:
            raise document.error([section, index], f"this makes over {MAX_SWEEPS:,} {section}. Split the campaign")
        for combination in itertools.product(*choices.values()):
            yield [section, index], {k: v for k, v in zip(choices, combination, strict=True) if v is not None}


def _with_loads(entry: dict[str, Any]) -> dict[str, Any]:
    """One load needs no brackets, and `1,8,64` reads as it does on the command line."""
    loads = {key: str(entry[key]).split(",") for key in _LOAD_KEYS if not isinstance(entry.get(key, []), list)}
    return entry | loads


def _with_files(document: Document, where: Location, workload: Workload) -> Workload:
    """Paths count from the campaign file."""
    paths = {}
    for key in ("prompts", "trace"):
        if path := getattr(workload, key):
            paths[key] = document.path.parent.absolute() / os.path.expanduser(path)  # noqa: PTH111 (never raises)
            if not os.path.isfile(paths[key]):  # noqa: PTH113
                raise document.error([*where, key], f"there is no file {paths[key]}. Paths count from the campaign")
    return workload.model_copy(update=paths)
