"""All that another machine needs to run a campaign, in one folder."""

import hashlib
import json
import os
import shutil
import tomllib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import requires
from pathlib import Path

import sweepfit
from sweepfit.bench.campaign.levels import levels_of
from sweepfit.configs.campaign import FORMAT_VERSION, Campaign
from sweepfit.results import store
from sweepfit.results.point import Point

PACKAGE = Path(sweepfit.__file__).parent


def write_bundle(folder: Path, campaign: Campaign, done: Sequence[Point], identity: Campaign) -> None:
    """`done` are the points that need not be measured again, wherever they were. `identity` is the campaign that
    this is what is left of: a job that is running is the same job only if it has the same one."""
    workloads = [workload.model_dump(mode="json", exclude_defaults=True) for workload in campaign.workloads]
    copies: dict[str, str] = {}
    for workload in workloads:
        for key in {"prompts", "trace"} & workload.keys():
            if (source := workload[key]) not in copies:
                copies[source] = f"{len(copies)}-{Path(source).name}"
                shutil.copyfile(source, folder / copies[source])
            workload[key] = copies[source]
    deployments = [
        deployment.model_dump(mode="json", exclude_defaults=True, exclude={"skypilot"})
        for deployment in campaign.deployments
    ]
    work = {
        "deployments": deployments,
        "workloads": workloads,
        "max_points": campaign.max_points,
        "skip_checks": campaign.skip_checks,
    }
    budget = {"budget_minutes": campaign.budget_minutes, "budget_usd": campaign.budget_usd}
    (folder / "campaign.json").write_text(json.dumps({"format_version": FORMAT_VERSION} | work | budget, indent=1))
    point_ids = [level.point_id for deployment in identity.deployments for level in levels_of(identity, deployment)]
    if campaign.tuning:
        (folder / "tuning.json").write_text(json.dumps(campaign.tuning))
        point_ids.append(json.dumps(campaign.tuning))
    (folder / "id").write_text(hashlib.sha256("".join(sorted(point_ids)).encode()).hexdigest())
    store.write_points(folder, done)
    write_scripts(folder)
    _write_wheel(folder)


def write_scripts(folder: Path) -> None:
    for script in ("remote/agent.py", "engine/probe.py"):
        shutil.copyfile(PACKAGE / "bench" / script, folder / Path(script).name)


def _write_wheel(folder: Path) -> None:
    """This very code, however it was installed. The folder is named after its content, and so is its install."""
    release = f"sweepfit-{sweepfit.__version__}"
    info = f"{release}.dist-info"
    found = (Path(parent, name) for parent, _, names in os.walk(PACKAGE, followlinks=True) for name in names)
    paths = sorted(path for path in found if "__pycache__" not in path.parts)
    files = {f"sweepfit/{path.relative_to(PACKAGE)}": path.read_bytes() for path in paths}
    header = f"Metadata-Version: 2.1\nName: sweepfit\nVersion: {sweepfit.__version__}\n"
    files[f"{info}/METADATA"] = (header + "".join(f"Requires-Dist: {line}\n" for line in _dependencies())).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: sweepfit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"]).encode()
    folder /= f"wheel-{hashlib.sha256(b''.join(files.values())).hexdigest()[:12]}"
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{release}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)


def _dependencies() -> list[str]:
    """A checkout need not be installed, and has them in the pyproject.toml beside the package."""
    with suppress(FileNotFoundError), (PACKAGE.parent / "pyproject.toml").open("rb") as file:
        project = tomllib.load(file).get("project", {})
        if project.get("name") == "sweepfit":
            return list(project["dependencies"])
    return requires("sweepfit") or []
