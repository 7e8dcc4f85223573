"""`sweepfit watch`: windows from servers' own `/metrics`, with no Prometheus and no load."""

import logging
import math
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from sweepfit.commands.shared import AtLeastOne, NameOrPath
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.options import Option, Options
from sweepfit.configs.labels import Labels
from sweepfit.results.point import Point
from sweepfit.results.production.history import histories, jumps, over_time, usable
from sweepfit.results.production.http import Address
from sweepfit.results.production.series import NAMES, Sample, parse_page
from sweepfit.results.production.times import Duration, WindowLength
from sweepfit.results.production.windows import LENGTHS_S, windows

log = logging.getLogger(__name__)

SCRAPE_S, MIN_SCRAPES, TIMEOUT_S = 5, 6, 5
MAX_RECENT = 200  # windows that are written again at each scrape


class WatchOptions(Options):
    url: Annotated[
        list[str],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1, max_length=50),
        Option("A vLLM or SGLang server. Repeat it for each replica.", repeats=True, metavar="URL"),
    ]
    out: Annotated[Path, Option("The results folder to add to.")]
    duration: Annotated[Duration | None, Option("Such as 30m or 2d. [until Ctrl-C]", metavar="TIME")] = None
    window: Annotated[WindowLength | None, Option("The time that one point covers. [1m]", metavar="TIME")] = None
    model: Annotated[NameOrPath | None, Option("The model, where the server calls it by an alias.")] = None
    gpu: Annotated[NameOrPath | None, Option("The GPU, which the server does not say.")] = None
    tp: Annotated[AtLeastOne | None, Option("Tensor parallelism, likewise.")] = None
    weight_dtype: Annotated[str | None, Option("The weights' precision, such as fp8. [the checkpoint's]")] = None


class _Server:
    """One replica, with its readings since the last window closed."""

    def __init__(self, url: str) -> None:
        from sweepfit.bench.client.http import KEY_VARIABLES, api_key

        url = re.sub(r"/(metrics|v1(/[a-z/]*)?)/?$", "", url.strip())
        self.address = Address.of(url, "url", KEY_VARIABLES[0], api_key())
        self.labels = {"instance": self.address.url.partition("://")[2]}
        self.pages: list[list[Sample]] = []
        self.answering = False

    def scrape(self) -> None:
        sent_s = time.time()
        samples = parse_page(self.address.get("/metrics", TIMEOUT_S).decode(errors="replace"))
        at_s = (sent_s + time.time()) / 2
        if not any(one.name in NAMES["running"] for one in samples):
            advice = "Start vLLM without --disable-log-stats, or SGLang with --enable-metrics"
            raise InputError(f"{self.address.url}/metrics has no {' or '.join(NAMES['running'])}. {advice}.", "url")
        if not self.answering:  # it may have come back as another release
            with suppress(SweepfitError):
                if version := re.search(rb'"version"\s*:\s*"([\w.+-]{1,60})"', self.address.get("/version", TIMEOUT_S)):
                    self.labels = self.labels | {"engine_version": version[1].decode()}
        self.pages.append([Sample(one.name, one.labels | self.labels, one.value, at_s) for one in samples])
        self.answering = True

    def try_scrape(self) -> None:
        try:
            self.scrape()
        except SweepfitError as error:
            if self.answering:
                log.warning(f"{error} Watching goes on.")
            self.answering = False

    def windows(self, window_s: float) -> list[Point]:
        """The open one; or two, if the release changed."""
        found = histories(over_time(sample for page in self.pages for sample in page))
        for fault in filter(None, map(jumps, found)):
            raise InputError(fault, "url")
        return [window for history in found for window in windows(history, window_s)]


def watch(options: WatchOptions) -> list[Point]:
    """Adds the servers' windows to the folder `out` until `duration` or an interrupt, and returns all of its points."""
    from sweepfit.results import store
    from sweepfit.results.audit import audit
    from sweepfit.results.production.folder import labelled

    servers = list({server.address.url: server for server in map(_Server, options.url)}.values())
    given = Labels(model=options.model, gpu=options.gpu, tp=options.tp, weight_dtype=options.weight_dtype)
    window_s = options.window or min(LENGTHS_S[0], options.duration or math.inf)
    scrapes = max(MIN_SCRAPES, round(window_s / SCRAPE_S))  # in a window
    for server in servers:
        server.scrape()
        usable(histories(over_time(server.pages[0])), server.address.url)
    with store.locked(options.out):
        saved, closed = store.read_points(options.out), list[Point]()
        store.write_points(options.out, saved)
        began_s, scrape_s, tick = time.monotonic(), window_s / scrapes, 0
        last_tick = max(1, round(options.duration / scrape_s)) if options.duration else math.inf
        with suppress(KeyboardInterrupt):
            while tick < last_tick:
                before, tick = tick, max(tick + 1, math.ceil((time.monotonic() - began_s) / scrape_s))
                time.sleep(max(0, began_s + tick * scrape_s - time.monotonic()))
                for server in servers:
                    server.try_scrape()
                try:
                    found = [window for server in servers for window in server.windows(window_s)]
                except InputError:
                    store.write_points(options.out, [*saved, *closed])  # the open window is of several servers
                    raise
                recent = [*closed, *audit(labelled(found, given, saved))]
                store.write_points(options.out, recent, store.RECENT_FILE)
                if tick // scrapes > before // scrapes:
                    closed = recent
                    for server in servers:
                        del server.pages[:-1]
                if len(closed) >= MAX_RECENT:
                    saved, closed = [*saved, *closed], []
                    store.write_points(options.out, saved)
        store.write_points(options.out, points := store.read_points(options.out))
    return points
