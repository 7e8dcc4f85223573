"""A campaign: deployments by workloads. docs/campaigns.md describes the file."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from sweepfit.common.documents import Document, Location
from sweepfit.common.errors import InputError
from sweepfit.common.validation import Whole, first_fault
from sweepfit.common.values import is_file
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.server import STRICT, Amount, ServerSpec, Text
from sweepfit.configs.tuning import Tuning
from sweepfit.configs.workload import Workload

FORMAT_VERSION = 1
MAX_SWEEPS = 2000
SHIPPED = Path(__file__).parent / "data" / "campaigns"
_LOAD_KEYS = ("concurrency", "rate")  # their lists are the levels of one sweep
Check = Literal["driver", "gpus", "compiler", "engine", "access", "disk", "model"]


class CampaignFile(BaseModel):
    model_config = STRICT

    format_version: int = FORMAT_VERSION
    description: Text | None = None
    deployments: list[dict[str, Any]] = Field([{}], min_length=1)
    workloads: list[dict[str, Any]] = Field([{}], min_length=1)
    max_points: Annotated[Whole, Field(ge=1)] | None = None
    budget_minutes: float | None = Field(None, gt=0, le=1e6)  # no Number, in which 1m is a million
    budget_usd: Amount | None = None
    skip_checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class Campaign:
    name: str
    deployments: tuple[ServerSpec, ...]
    workloads: tuple[Workload, ...]
    max_points: int | None = None  # for each deployment
    budget_minutes: float | None = None
    budget_usd: float | None = None
    on_other_gpus: tuple[ServerSpec, ...] = ()  # left out by --gpu, yet their points belong in the same folder
    skip_checks: tuple[Check, ...] = ()  # their problems stop nothing
    tuning: Tuning | None = None  # with it, the one deployment is the defaults, and the levels are chosen as it runs

    @property
    def alternatives(self) -> tuple[ServerSpec, ...]:
        return tuple(self.tuning.settings(self.deployments[0]).values()) if self.tuning else ()


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_campaign(name: str | Path) -> Path:
    for path in (Path(name), *(SHIPPED / f"{known}.yaml" for known in shipped_names() if known == str(name))):
        if is_file(path):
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
    skips = (*file.skip_checks, *given.pop("skip_checks", ()))
    _check_flags(CampaignFile, budgets | {"skip_checks": skips})
    for key, value in given.items():
        _check_flags(ServerSpec, {"model": "tiny", key: value})

    gpu = given.pop("gpu", None)
    deployments = [
        document.validate(ServerSpec, {"gpu": gpu} | entry, where)
        for where, entry in _multiply(document, "deployments", [{}] if "url" in given else file.deployments, given)
    ]
    others = tuple(spec for spec in deployments if gpu and not same_gpu(str(spec.gpu), gpu))
    if len(others) == len(deployments):
        named = ", ".join(dict.fromkeys(str(spec.gpu) for spec in deployments))
        raise InputError(f"{document.path.name} has no deployment on {gpu}. Give --gpu one of: {named}.", "gpu")
    workloads = [
        _with_files(document, where, document.validate(Workload, entry, where))
        for where, entry in _multiply(document, "workloads", file.workloads, {})
    ]
    if len(deployments) * len(workloads) > MAX_SWEEPS:
        raise document.error([], f"deployments by workloads is over the limit of {MAX_SWEEPS:,}. Split the campaign")
    distinct = tuple({spec.identity: spec for spec in deployments if spec not in others}.values())
    return Campaign(
        document.path.stem,
        distinct,
        tuple(workloads),
        file.max_points,
        **budgets,
        on_other_gpus=others,
        skip_checks=skips,
    )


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
        raise InputError(f"{first_fault(error, model).problem}. Correct that argument.") from None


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
            chosen = zip(choices, combination, strict=True)
            yield [section, index], {key: value for key, value in chosen if value is not None}


def _with_files(document: Document, where: Location, workload: Workload) -> Workload:
    """Paths count from the campaign file."""
    paths = {}
    for key in ("prompts", "trace"):
        if path := getattr(workload, key):
            paths[key] = document.path.parent.absolute() / os.path.expanduser(path)  # noqa: PTH111 (never raises)
            if not is_file(paths[key]):
                raise document.error([*where, key], f"there is no file {paths[key]}. Paths count from the campaign")
    return workload.model_copy(update=paths)
