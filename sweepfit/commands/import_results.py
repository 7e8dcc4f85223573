"""`sweepfit import`: bring other tools' results, or a fleet's own metrics, into a results folder."""

import time
from pathlib import Path
from typing import Annotated

from sweepfit.commands.shared import ResultFiles
from sweepfit.common.errors import InputError
from sweepfit.common.options import Argument, Option
from sweepfit.configs.labels import Labels
from sweepfit.results.grouping import name_sweeps
from sweepfit.results.identity import merged
from sweepfit.results.point import Point
from sweepfit.results.production.times import Moment, WindowLength

USUAL_DAYS, MAX_DAYS = 7, 400
_OF_PROMETHEUS = ("since", "until", "selector")
_OF_FILES = ("concurrency", "rate", "input_tokens", "output_tokens", "time_unit")


class ImportOptions(ResultFiles):
    paths: Annotated[object, Argument("results folders, CSVs, other tools' files, /metrics dumps.", many=True)] = None
    out: Annotated[Path, Option("The results folder to add to.")]
    prometheus: Annotated[
        str | None, Option("Read a fleet's metrics from here. A token goes in PROMETHEUS_TOKEN.", metavar="URL")
    ] = None
    since: Annotated[Moment | None, Option("A time ago, such as 36h, or a date. [7d]", metavar="TIME")] = None
    until: Annotated[Moment | None, Option("The end, likewise. [now]", metavar="TIME")] = None
    selector: Annotated[str | None, Option("""Which servers, such as 'job="vllm"'. [all]""", metavar="LABELS")] = None
    window: Annotated[
        WindowLength | None, Option("The time that one point covers, such as 5m. [by the span]", metavar="TIME")
    ] = None


def import_results(options: ImportOptions) -> list[Point]:
    """Adds the points to the folder `out`, each once, and returns all of its points, audited."""
    from sweepfit.results import store
    from sweepfit.results.audit import audit
    from sweepfit.results.load import sources_of
    from sweepfit.results.production.dumps import dumps_in
    from sweepfit.results.production.folder import added, labelled

    sources = [(source, dumps_in(source)) for source in sources_of([] if options.paths is None else options.paths)]
    dumps, files = [dump for _, own in sources for dump in own], [source for source, own in sources if not own]
    _refuse_unused(options, bool(dumps), bool(files))
    incoming = options.model_copy(update={"paths": files}).load(visit=_record_origin) if files else []
    given = Labels(model=options.model, gpu=options.gpu, tp=options.tp, weight_dtype=options.weight_dtype)
    windows = _windows(options, dumps)
    with store.locked(options.out):
        points = store.read_points(options.out)
        for point in points:
            point.extra = {name: value for name, value in point.extra.items() if value is not None}
        points = added(points, labelled(windows, given, points), given)
        del windows  # those that the folder had already
        points = audit(name_sweeps(merged(points, incoming)))
        store.write_points(options.out, _one_type_to_a_column(points))
    return points


def _refuse_unused(options: ImportOptions, dumps: bool, files: bool) -> None:
    if not (dumps or files or options.prometheus):
        raise InputError("no path was given. Give results or dumps to import, or --prometheus.", "paths")
    for names, needed, what in (
        (_OF_PROMETHEUS, options.prometheus, "--prometheus"),
        (["window"], options.prometheus or dumps, "--prometheus or dumps"),
        (_OF_FILES, files, "a benchmark's files: a server's metrics state their own load"),
    ):
        for name in (name for name in names if getattr(options, name) is not None and not needed):
            raise InputError(f"--{name.replace('_', '-')} goes only with {what}.", name)
    if dumps and options.prometheus:
        raise InputError("dumps and --prometheus may hold the same traffic. Import one at a time.", "paths")


def _windows(options: ImportOptions, dumps: list[Path]) -> list[Point]:
    from sweepfit.results.production.dumps import dump_windows
    from sweepfit.results.production.folder import usual_length_s
    from sweepfit.results.production.prometheus import Prometheus

    if not options.prometheus:
        return dump_windows(dumps, options.window or usual_length_s(options.out)) if dumps else []
    until_s = min(options.until or time.time(), time.time())
    since_s = until_s - USUAL_DAYS * 86_400 if options.since is None else options.since
    if not 0 < until_s - since_s <= MAX_DAYS * 86_400 + 60:
        raise InputError(f"--since must be before --until and now, by at most {MAX_DAYS} days.", "since")
    prometheus = Prometheus(options.prometheus, options.selector or "")
    return prometheus.windows(since_s, until_s, options.window or usual_length_s(options.out))


def _record_origin(file: Path, point: Point) -> None:
    """Also for our own measurements, whose requests stay where they are."""
    point.origin = point.origin or str(file)


def _one_type_to_a_column(points: list[Point]) -> list[Point]:
    """Parquet needs that of the users' own columns too."""
    text = {name for point in points for name, value in point.extra.items() if not isinstance(value, float)}
    return [
        point | Point(extra={name: str(point.extra[name]) for name in text & point.extra.keys()}) if text else point
        for point in points
    ]
