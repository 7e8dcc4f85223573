"""A campaign from start to end: measure, audit, fit and report."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from sweepfit.bench.campaign import plan
from sweepfit.bench.campaign.machines import Machine, Session, check_unmixed, machines_by_gpu, this_machine
from sweepfit.bench.campaign.unattended import record, unattended
from sweepfit.bench.engine import telemetry
from sweepfit.bench.remote import skypilot
from sweepfit.bench.remote import ssh as remote
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.campaign import CPU, Campaign, load_campaign
from sweepfit.results import store
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import sweeps

log = logging.getLogger(__name__)


def run(
    campaign: str | Path,
    *,
    out: str | Path | None = None,
    model: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    url: str | None = None,
    random_weights: bool = False,
    budget_minutes: float | None = None,
    budget_usd: float | None = None,
    dry_run: bool = False,
    host: str | None = None,
    sky: str | None = None,
    on_finish: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Measures what `out` lacks of a campaign, a file or a shipped name. docs/campaigns.md lists the keys returned."""
    began = time.monotonic()
    campaign = campaign if host or url or gpu == CPU else _for_this_machine(campaign)
    budget = {"budget_minutes": budget_minutes, "budget_usd": budget_usd}
    loaded = load_campaign(
        campaign, model=model, gpu=gpu, tp=tp, url=url, random_weights=random_weights or None, **budget
    )
    folder = Path(out) if out else _default_folder(loaded.name, model or url, gpu, tp and f"tp{tp}")
    _check_place(loaded, host, sky)
    if dry_run:
        return _dry_run(loaded, folder, here=not (host or sky))

    session = Session(folder, began, progress)
    measure = _measurer(session, loaded, host, sky)
    with unattended(folder, progress):
        check_unmixed(loaded, folder)
        try:
            measure()
        except SweepfitError as error:
            if host:  # the machine may hold results that did not get here, so on_finish must not end it
                raise type(error)(f"{error} {_still_up(host, on_finish)}") from error
            session.errors.append(error)
        except Exception:  # a fault of ours must not leave the bill running
            if not host:
                _finish(session, on_finish)
            raise
        points = store.read_points(folder)
        result = {"out": str(folder), "points": points} | _analyse(session, points)
        _finish(session, on_finish)
    if host and not on_finish:
        session.notes.append(_still_up(host, None))
    if not points:
        raise _nothing_measured(session)
    return result | {"errors": list(map(str, session.errors)), "notes": session.notes}


def measure_campaign(campaign: str | Path, out: str | Path | None = None, progress: bool = False) -> list[Point]:
    """`sweepfit bench CAMPAIGN`: the measuring alone. If a deployment fails, it raises once the others are done."""
    loaded = load_campaign(_for_this_machine(campaign))
    session = Session(Path(out) if out else _default_folder(loaded.name), time.monotonic(), progress)
    measure = _measurer(session, loaded, None, None)
    with unattended(session.folder, progress):
        check_unmixed(loaded, session.folder)
        measure()
        if not (points := store.read_points(session.folder)):
            raise _nothing_measured(session)
        for note in [*session.notes, f"Results are in {session.folder}"]:
            log.info(note)
    if session.errors:
        raise SweepfitError(" ".join(map(str, session.errors)))
    return points


def _for_this_machine(campaign: str | Path) -> str | Path:
    return "quickstart-gpu" if campaign == "quickstart" and telemetry.gpu_names() else campaign


def _default_folder(*parts: object) -> Path:
    name = "-".join(str(part).partition("://")[2] or str(part) for part in parts if part)
    return Path("runs", re.sub(r"[^\w.]+", "-", name).strip("-.")[:120])


def _check_place(campaign: Campaign, host: str | None, sky: str | None) -> None:
    if host is not None and sky is not None:
        raise InputError("--host and --sky are two ways to reach a machine. Give one.", "host")
    if host is not None:
        remote.check_host(host)
    if sky is not None and not re.fullmatch(r"\w[\w./:@*-]*", sky):
        raise InputError("--sky takes SkyPilot's name for a cloud, such as runpod, lambda, aws or k8s, or any.", "sky")
    if sky and any(deployment.url or deployment.gpu in (None, CPU) for deployment in campaign.deployments):
        raise InputError("--sky rents a GPU for each deployment, so each needs a gpu and no url. Give --gpu.", "gpu")


def _measurer(session: Session, campaign: Campaign, host: str | None, sky: str | None) -> Callable[[], None]:
    """Raises now for whatever is wrong with the request, while nothing has been started."""
    if host:
        return lambda: session.measure_on_host(campaign, host)
    if sky:
        skypilot.find_sky()
        machines = machines_by_gpu(campaign)
        return lambda: session.measure_on_sky(machines, sky)
    machine, session.notes = this_machine(campaign)
    plan.budget_s(campaign, machine.usd_per_hour)
    return lambda: session.measure_here(machine)


def _dry_run(campaign: Campaign, folder: Path, here: bool) -> dict[str, Any]:
    machines: list[Machine] = []
    notes: list[str] = []
    if here and telemetry.gpu_names():
        with suppress(InputError):
            machine, notes = this_machine(campaign)
            machines = [machine]
    points = []
    if folder.is_dir():
        check_unmixed(campaign, folder)
        points = store.read_points(folder)
    levels, max_minutes = [], 0.0
    for machine in machines or machines_by_gpu(campaign):
        gpus = {deployment.identity: machine.gpu_of(deployment) for deployment in machine.campaign.deployments}
        levels += (rows := plan.plan_machine(machine.campaign, gpus, machine.usd_per_hour, points))
        limit_s = plan.budget_s(machine.campaign, machine.usd_per_hour)
        max_minutes += min(sum(row["max_minutes"] for row in rows), limit_s / 60)
        notes += filter(None, [machine.price_note()])
    measured = [level for level in levels if level["action"] == "measure"]
    if any(level["pred_output_tok_s"] is None for level in measured):
        notes.append("Where no tok/s is shown, fit is not checked and the time is a guess. A known model and GPU help.")
    priced = all(level["usd"] for level in measured)
    if not priced:
        notes.append("No price is known for some of it. Give the deployments usd_per_gpu_hour.")
    totals = {"minutes": sum(level["minutes"] for level in measured), "max_minutes": max_minutes}
    usd = sum(level["usd"] for level in measured) if priced else None
    return {"out": str(folder), "levels": levels, **totals, "usd": usd, "notes": notes}


def _analyse(session: Session, points: list[Point]) -> dict[str, Any]:
    """The results are safe by now, and no failure here may hide them or keep `on_finish` from running."""
    found: dict[str, Any] = {"calibration": None, "prediction": None, "report": None}

    @contextmanager
    def attempt(what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            session.notes.append(f"There is no {what}: {error}")
        except Exception as error:
            session.errors.append(SweepfitError(f"the {what} failed: {error!r}. The results are intact."))

    if points:
        with attempt("calibration"):
            from sweepfit.commands.fit import fit

            log.info("Fitting.")
            path = session.folder / "calibration.json"
            path.unlink(missing_ok=True)  # an old one must not pass for this run's
            fit(session.folder, out=path)
            found["calibration"] = str(path)
        if found["calibration"]:
            with attempt("prediction"):
                found["prediction"] = _predict_between(points, found["calibration"])
        with attempt("report"):
            from sweepfit.commands.report import report

            found["report"] = report(session.folder, calibration=found["calibration"])["report"]
    return found


def _predict_between(points: list[Point], calibration: str) -> dict[str, Any] | None:
    """For a level that was not measured, in the middle of the first sweep that has room for one."""
    from sweepfit.commands.predict import predict

    for sweep in sweeps(point for point in points if point["valid"] and point["concurrency"]):
        measured = sorted({point["concurrency"] for point in sweep})
        tried = {point["concurrency"] for point in points if point["sweep_id"] == sweep[0]["sweep_id"]}
        if gaps := [users for low, high in pairwise(measured) if (users := (low + high) // 2) not in tried]:
            names = ("model", "gpu", "tp", "weight_dtype", "kv_dtype", "input_tokens", "output_tokens", "cache_hit")
            known = {name: sweep[0][name] for name in names if sweep[0][name] is not None}
            return predict(**known, concurrency=gaps[len(gaps) // 2], calibration=calibration)[0]
    return None


def _finish(session: Session, command: str | None) -> None:
    # The command may end this machine before anything more is printed.
    record(session.folder, [*(f"error: {error}" for error in session.errors), *session.notes])
    if command:
        log.info("The results are saved. Running the --on-finish command.")
        env = os.environ | {"SWEEPFIT_OUT": str(session.folder.absolute())}
        if status := subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=2, env=env).returncode:
            session.errors.append(
                SweepfitError(f"--on-finish exited with status {status}. The machine may still be up.")
            )


def _still_up(host: str, on_finish: str | None) -> str:
    advice = "--on-finish was not run." if on_finish else "Shut it down, or have --on-finish do that next time."
    return f"{host} is still up, and billing if it is rented. {advice}"


def _nothing_measured(session: Session) -> SweepfitError:
    kind = InputError if session.errors and all(isinstance(e, InputError) for e in session.errors) else SweepfitError
    return kind(" ".join([*map(str, session.errors), *session.notes]) or "nothing was measured.")
