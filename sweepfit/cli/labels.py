"""The arguments that `check` and `import` share: the files, and what they may not say."""

from pathlib import Path
from typing import Annotated

import typer

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Results folders, CSVs, or other tools' files.")]
Model = Annotated[str | None, typer.Option(help="The model, where a file lacks it or has only its served name.")]
Gpu = Annotated[str | None, typer.Option(help="The GPU, where a file lacks it.")]
Tp = Annotated[int | None, typer.Option(help="Tensor parallelism, where a file lacks it.")]
WeightDtype = Annotated[str | None, typer.Option(help="The weights' precision, such as fp8, where a file lacks it.")]
Concurrency = Annotated[int | None, typer.Option(help="The number of users, where a file lacks it.")]
InputTokens = Annotated[int | None, typer.Option(help="The prompt length, where a file lacks it.")]
OutputTokens = Annotated[int | None, typer.Option(help="The output length that was asked for: finds cut responses.")]
Rate = Annotated[float | None, typer.Option(help="Requests a second, where a file lacks its load; inf: all at once.")]
TimeUnit = Annotated[str | None, typer.Option(metavar="s|ms", help="The unit of a CSV's latencies, if it has none.")]
