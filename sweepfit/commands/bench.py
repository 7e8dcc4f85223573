"""`sweepfit bench`: measuring a server that is already running."""

import shlex
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import Whole
from sweepfit.configs.workload import Users, Workload
from sweepfit.results.point import Point

Processes = Annotated[Whole, Field(ge=1, le=256)]


class _Target(Options):
    """Apart only so that these come first in the help."""

    url: Annotated[str, Option("The server, with or without /v1.", metavar="URL")]
    out: Annotated[Path, Option("The results folder.")]
    model: Annotated[str | None, Option("Needed only if the server has several.")] = None


class BenchOptions(Workload, _Target):
    search: Annotated[bool, Option("Find the highest load that meets the targets.")] = False
    gpu: Annotated[str | None, Option("The server's GPU, for the audit and the fit.")] = None
    tp: Annotated[Users | None, Option("The server's tensor-parallel size.")] = None
    weight_dtype: Annotated[str | None, Option("The server's precision, if not the model's own.")] = None
    max_num_seqs: Annotated[Users | None, Option("The server's --max-num-seqs, if it was set.")] = None
    processes: Annotated[Processes | None, Option("Client processes. [as many as needed]")] = None
    retry_invalid: Annotated[bool, Option("Measure invalid levels again.")] = False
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
    server = connect(options.url, options.model)
    conversations, kv_tokens = workload.conversations, server.labels.kv_cache_tokens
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
        command=_command(options.model_copy(update={"url": server.url, "model": server.model})),
    )
    sweep = Sweep(workload, labels, Progress(0) if options.progress else None, options.processes)
    return resume(sweep, server, options.out, options.search, options.retry_invalid)


def _command(options: BenchOptions) -> str:
    """The command line that repeats the run."""
    words, given = ["sweepfit", "bench"], options.model_dump(mode="json", exclude_defaults=True)
    for name in ("url", "model", "gpu", "weight_dtype", "tp", "max_num_seqs", "search", *Workload.model_fields):
        if (value := given.get(name)) is not None:
            words.append(getattr(options.marks()[name], "flag", None) or "--" + name.replace("_", "-"))
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return shlex.join(words)
