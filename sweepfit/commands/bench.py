"""`sweepfit bench`: measuring a server that is already running."""

import json
import logging
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.secrets import HEADER_NAME
from sweepfit.common.validation import LISTED, Whole
from sweepfit.configs.workload import Users, Workload
from sweepfit.results.point import Point
from sweepfit.results.sweeps import all_kv_tokens

if TYPE_CHECKING:
    from sweepfit.bench.client.server import Server

log = logging.getLogger(__name__)


def _headers(given: object) -> object:
    """From a mapping, or from one or several `Name: value`. No error repeats a value."""
    lines = [f"{name}: {value}" for name, value in given.items()] if isinstance(given, Mapping) else given
    lines = lines if isinstance(lines, list | tuple) else [lines]
    found = [re.fullmatch(rf"({HEADER_NAME}):(.*)", str(line), re.ASCII) for line in lines]
    if not all(found):
        raise ValueError("should each be `Name: value`, on one line")
    return {match[1]: match[2].strip() for match in found if match}


Processes = Annotated[Whole, Field(ge=1, le=256)]
Headers = Annotated[dict[str, str] | None, Field(repr=False), BeforeValidator(_headers)]
Checks = Annotated[tuple[Literal["model", "url"], ...], LISTED]


class _Target(Options):
    """Apart only so that these come first in the help."""

    url: Annotated[str, Option("The server, with or without /v1.", metavar="URL")]
    out: Annotated[Path, Option("The results folder.")]
    model: Annotated[str | None, Option("Needed only if the server has several.")] = None
    label: Annotated[
        str | None, Field(min_length=1, max_length=200), Option("Your name for this configuration of the server.")
    ] = None
    headers: Annotated[Headers, Option("`Name: value`, never stored.", "--header", repeats=True, metavar="TEXT")] = None


class BenchOptions(Workload, _Target):
    search: Annotated[bool, Option("Find the highest load that meets the targets.")] = False
    gpu: Annotated[str | None, Option("The server's GPU, for the audit and the fit.")] = None
    tp: Annotated[Users | None, Option("The server's tensor-parallel size.")] = None
    weight_dtype: Annotated[str | None, Option("The server's precision, if not the model's own.")] = None
    max_num_seqs: Annotated[Users | None, Option("The server's --max-num-seqs, if it was set.")] = None
    processes: Annotated[Processes | None, Option("Client processes. [as many as needed]")] = None
    retry_invalid: Annotated[bool, Option("Measure invalid levels again.")] = False
    skip_checks: Annotated[
        Checks, Option("model or url: it is the one that is claimed, whatever it seems.", "--skip-check", repeats=True)
    ] = ()
    progress: bool = False


def bench(options: BenchOptions) -> list[Point]:
    """Measures the levels that `out` lacks, and returns the sweep's audited points."""
    from sweepfit.bench.client.server import connect
    from sweepfit.bench.progress import Progress
    from sweepfit.bench.resume import resume
    from sweepfit.bench.search import CLIFF_LEVELS, LADDER, nearest_the_cliff
    from sweepfit.bench.sweep import Sweep

    workload = Workload(**options.model_dump(include=set(Workload.model_fields)))
    if options.search and not (workload.has_target and (workload.rate or workload.concurrency or not workload.trace)):
        raise InputError("--search needs --ttft-target-ms or --tpot-target-ms, and levels with a trace.", "search")
    server = connect(options.url, options.model, options.headers)
    if "model" not in options.skip_checks:
        _check_model(server, options.model)
    conversations, kv_tokens = workload.conversations, all_kv_tokens(server.revealed | server.labels)
    if conversations and kv_tokens and not (workload.concurrency or workload.rate):
        near = nearest_the_cliff(LADDER, conversations.within(server.max_model_len), kv_tokens)[:CLIFF_LEVELS]
        levels = {"concurrency": tuple(n for n in LADDER if n in near or (options.search and n > max(near)))}
        options, workload = options.model_copy(update=levels), workload.model_copy(update=levels)
    labels = Point(
        model=server.labels.model,
        engine=server.labels.engine,
        engine_version=server.labels.engine_version,
        kv_dtype=server.labels.kv_dtype,
        gpu=options.gpu,
        gpu_count=options.tp,
        tp=options.tp,
        weight_dtype=options.weight_dtype,
        max_num_seqs=options.max_num_seqs,
        run_label=options.label,
        command=_command(options.model_copy(update={"url": server.shown_url, "model": server.model})),
    )
    sweep = Sweep(workload, labels, Progress(0) if options.progress else None, options.processes)
    return resume(sweep, server, options.out, options.search, options.retry_invalid, "url" in options.skip_checks)


def _check_model(server: "Server", asked: str | None) -> None:
    """A name with a slash, or one that the catalog knows, claims a model. Any other is only an alias."""
    from sweepfit.bench.engine.identity import other_model
    from sweepfit.configs.models.lookup import load_model

    def known(name: str) -> object:
        with suppress(InputError):
            return load_model(name, offline=True, files=False)
        return None

    name, runs = server.model, server.revealed.model or server.labels.model
    claims = "/" in name or known(name)
    if claims and runs != name and asked != runs:
        log.warning(f"the server runs {runs} under the name {name}, and its points say so.")
    elif claims and runs == name and (root := other_model(server, name)):
        # A folder may have any name, unless it is the Hub's cache or is named for another model.
        found, named = known(Path(root).name), known(name)
        if "/models--" not in root and not (found and named and found != named):
            return log.warning(f"the server loaded {root}. Check that this is {name}, which its points say.")
        advice = "Correct that, or add --skip-check model if they are the same."
        raise InputError(f"the server runs {root} under the name {name}. {advice}", "model")


def _command(options: BenchOptions) -> str:
    """The command line that repeats the run."""
    words, given = ["sweepfit", "bench"], options.model_dump(mode="json", exclude_defaults=True)
    for name in (
        "url",
        "model",
        "label",
        "gpu",
        "weight_dtype",
        "tp",
        "max_num_seqs",
        "search",
        *Workload.model_fields,
    ):
        if (value := given.get(name)) is not None:
            words.append(getattr(options.marks()[name], "flag", None) or "--" + name.replace("_", "-"))
            if isinstance(value, dict):
                words.append(json.dumps(value))
            elif value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    words += [word for name in options.headers or () for word in ("--header", f"{name}: [key]")]
    return shlex.join([*words, *["--skip-check", "model"] * ("model" in options.skip_checks)])
