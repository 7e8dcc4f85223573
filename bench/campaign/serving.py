"""A deployment's server, for as long as it is measured: reached or started, and labelled with what it really is."""

import logging
import math
import re
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex

from sweepfit.bench.campaign.levels import declared_labels
from sweepfit.bench.client.server import Server, connect, generates
from sweepfit.bench.engine import sglang_log, telemetry
from sweepfit.bench.engine.command import launch_for
from sweepfit.bench.engine.identity import other_model, read_page
from sweepfit.bench.engine.process import EngineProcess, running_engine
from sweepfit.bench.engine.vllm_log import logged_settings, read_log
from sweepfit.bench.level import OutOfTime
from sweepfit.common.errors import SweepfitError
from sweepfit.configs.campaign import gpu_name
from sweepfit.configs.labels import Labels
from sweepfit.configs.server import CPU, ServerSpec
from sweepfit.results.point import Point

log = logging.getLogger(__name__)

BACKSTOP_S = 2.0


@contextmanager
def serving(deployment: ServerSpec, logs: Path, deadline: float) -> Iterator[tuple[Server, EngineProcess | None]]:
    """The server, and its process if we started it. `deadline` is a time.monotonic()."""
    declared = declared_labels(deployment)
    if deployment.url:
        server = connect(deployment.url, deployment.model, deployment.headers)
        here = telemetry.gpu_labels() if server.is_local else Labels()
        yield replace(server, labels=here | declared | server.labels), None
        return
    if deployment.on_cpu_engine:
        log.info("This is real vLLM on the CPU, with a tiny random model. Its figures say nothing about GPUs.")
    launch, served_name = launch_for(deployment, deadline), deployment.flag("--served-model-name")
    name = re.sub(r"[^\w.-]+", "-", str(deployment.model), flags=re.ASCII)[-60:]
    path = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{token_hex(2)}.log"
    log.info(f"Starting {deployment}. Its log: {path}")
    with running_engine(launch, path) as engine, ExitStack() as cleanup:
        if deadline < math.inf:
            # Levels watch the deadline themselves. This ends any other wait on an engine that has frozen.
            backstop = threading.Timer(deadline + BACKSTOP_S - time.monotonic(), engine.stop)
            cleanup.callback(backstop.cancel)
            backstop.start()
        engine.wait_until(lambda: _is_ready(engine.url, served_name, deadline), deployment.start_s)
        server = connect(engine.url, served_name)
        logged = (
            _sglang_settings(server, path) if deployment.engine_name == "sglang" else logged_settings(read_log(path))
        )
        labels = Point(command=shlex.join(launch.argv)) | declared | logged | server.labels
        labels.model = deployment.model
        labels.spec_decode = declared.spec_decode or labels.spec_decode  # the log names only the method
        if deployment.gpu != CPU and (gpus := telemetry.gpu_names()):
            labels.gpu, labels.gpu_driver = gpu_name(gpus[0]), telemetry.driver_version()
        yield replace(server, labels=labels), engine


def check_model(deployment: ServerSpec, server: Server) -> set[str]:
    """Raises if it runs another model, and gives a note if it may. At a url, a name with no slash is only an alias."""
    asked = str(deployment.model)
    if deployment.url and not ("/" in asked and server.labels.model == asked):
        return set()
    root = other_model(server, asked)
    # SGLang's root is the name that it serves under.
    if not root or (deployment.engine_name == "sglang" and root == deployment.flag("--served-model-name")):
        return set()
    if deployment.url and re.match(r"[/.~]|\w+://", root) and "/models--" not in root:  # a folder may have any name
        return {f"{deployment}: the server loaded {root}. Check that this is {asked}, which its points say."}
    raise SweepfitError(
        f"the server runs {root}, not {asked}. Correct that, or add --skip-check model if they are the same."
    )


def _sglang_settings(server: Server, path: Path) -> Point:
    """Its log has no version."""
    info = read_page(server, "/server_info") or read_page(server, "/get_server_info")
    version = re.search(r'"version"\s*:\s*"([\w.+-]{1,60})"', info)
    return sglang_log.logged_settings(read_log(path)) | Point(engine_version=version and version[1])


def _is_ready(url: str, model: str | None, deadline: float) -> bool:
    if time.monotonic() > deadline:
        raise OutOfTime("time ran out while the engine was starting.")
    with suppress(SweepfitError):
        return generates(connect(url, model))
    return False
