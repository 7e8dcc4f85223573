"""The calculator as static files: real Pyodide in real Chromium, on a host that only sends files."""

import csv
import gzip
import hashlib
import json
import shlex
import shutil
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import pytest
from playwright.sync_api import expect

from sweepfit.api import InputError, SweepfitError, ui
from sweepfit.web.forms import example
from sweepfit.web.runtime import fetched
from tests.support import SAMPLES
from tests.support.browser import NARROW, chromium, downloaded, overflows, static_host, watched_page
from tests.web.test_forms import FILES
from tests.web.test_ui import CONFIG, CONFIGURATIONS, SAMPLE, field, go, tile

H200 = files("sweepfit.results") / "data" / "h200.csv"
AGENTS = {"model": "Qwen/Qwen3-32B", "gpu": "H200", "workload": "agent", "demand": "40", "demand_unit": "concurrency"}
QUESTIONS = [(view, example(view)) for view in ("size", "predict", "memory")]
QUESTIONS += [(saved["view"], saved["inputs"]) for saved in CONFIGURATIONS if saved["view"] != "results"]
# These count past 2^31, which is where the browser's numpy and `range` end.
QUESTIONS += [
    ("predict", AGENTS),
    ("size", AGENTS | {"ttft_target_ms": "5000", "percentile": "95"}),
    ("size", example("size") | {"demand": "100T", "demand_unit": "tokens_per_month"}),
    ("memory", example("memory") | {"context": "100k", "sequences": "64", "ram_gib": "4000"}),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """In a folder of a host's, with a team's fit baked in."""
    root = tmp_path_factory.mktemp("host")
    shutil.copy(SAMPLES / "calibration-v2.json", root / "team.json")
    ui(static=root / "our tools" / "sizing", calibration=root / "team.json")
    return root


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser, site):
    """Its host has gone: all that follows is offline."""
    with ExitStack() as watching:
        with static_host(site) as (host, _):
            home = f"{host}our%20tools/sizing/"
            page = watching.enter_context(watched_page(browser, home, viewport=NARROW))
            page.goto(home)
            expect(page.locator("#python")).to_contain_text("offline too", timeout=120_000)
        page.goto("about:blank")
        page.goto(home + (SAMPLES / "ui-link-v1.txt").read_text().strip())
        yield page


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}/{key}").items()}


def assert_as_on_the_command_line(page, cli, view, inputs):
    asked = {"view": view, "inputs": inputs}
    reply = json.loads(page.evaluate("async (asked) => JSON.stringify(await send('/answer', asked))", asked))
    assert "error" not in reply, reply
    printed = leaves(json.loads(cli(*shlex.split(reply["command"])[1:], "--format", "json").stdout))
    shown = leaves([reply["answer"]["row"]] if view == "predict" else reply["answer"])
    figures = {name: value for name, value in shown.items() if isinstance(value, int | float)}
    assert len(figures) > 10
    assert figures == pytest.approx({name: printed[name] for name in figures}, rel=1e-6)


@pytest.mark.browser
def test_the_first_formats_link_and_file_open_offline_on_a_phone(page):
    expect(tile(page, "KV cache")).to_have_text("1 GiB", timeout=120_000)
    go(page, "size")
    expect(tile(page, "GPUs")).to_have_text("2")
    page.locator(".save [type=file]").set_input_files(SAMPLE)
    expect(page.get_by_role("row").filter(has_text="Own figure")).to_contain_text("772")
    field(page, "demand").fill("1,234")
    expect(page.locator(".answer > section:last-child code")).to_contain_text(" 1234 ")
    assert not overflows(page)
    assert b"--calibration team.json" in downloaded(page, page.get_by_role("button", name="Download report"))


@pytest.mark.browser
@pytest.mark.parametrize(("view", "inputs"), QUESTIONS)
def test_its_answers_are_the_command_lines(page, cli, site, view, inputs):
    shutil.copy(site / "team.json", ".")
    assert_as_on_the_command_line(page, cli, view, inputs)


@pytest.mark.browser
def test_its_answers_on_the_users_files_are_the_command_lines(page, cli):
    inputs = {"gpu": "H100"}
    for kind, (name, content) in FILES.items():
        Path(name).write_bytes(content)
        bring = "([name, bytes]) => bringFile(name, new Blob([new Uint8Array(bytes)]))"
        inputs[kind] = page.evaluate(bring, [name, list(content)])["id"]
    assert_as_on_the_command_line(page, cli, "size", inputs)


@pytest.mark.browser
def test_the_example_needs_no_python_and_a_damaged_part_is_named(browser, site, tmp_path):
    shutil.copytree(site / "our tools" / "sizing", tmp_path, dirs_exist_ok=True)
    [wasm] = tmp_path.glob("*-wasm-*")
    wasm.write_bytes(wasm.read_bytes()[:1000])
    with static_host(tmp_path) as (home, _), watched_page(browser, home) as page:
        page.goto(home)
        for view in ("size", "predict", "memory"):
            go(page, view)
            expect(page.locator(".answer:not([inert]) .tile").first).to_be_visible()
        field(page, "context").fill("1000")
        expect(page.locator(".callout.bad[role=alert]")).to_contain_text(f"{wasm.name} is cut short")


@pytest.mark.slow
def test_a_site_is_rewritten_but_no_other_folder(site, tmp_path):
    shutil.copytree(site / "our tools" / "sizing", folder := tmp_path / "site")
    assert sum(path.stat().st_size for path in folder.iterdir()) < 12e6
    [old] = folder.glob("*-own-*")
    (folder / "CNAME").write_text("example.org")
    ui(static=folder)
    assert (folder / "CNAME").exists() and not old.exists() and len(list(folder.glob("*-own-*"))) == 1
    with pytest.raises(InputError, match="not a sweepfit site"):
        ui(static=tmp_path)
    with pytest.raises(InputError, match="holds no results"):
        ui("runs", static=folder)


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a.whl").write_bytes(b"wheel")
    sha256 = hashlib.sha256(b"wheel").hexdigest()
    with static_host(tmp_path) as (home, sent):
        with pytest.raises(SweepfitError, match=f"has the SHA-256 {sha256}"):
            fetched(f"{home}a.whl", "0" * 64)
        with pytest.raises(SweepfitError, match=r"cannot download .*b\.whl"):
            fetched(f"{home}b.whl", sha256)
        assert fetched(f"{home}a.whl", sha256) == fetched(f"{home}a.whl", sha256) == b"wheel"
    assert len(sent) == 2


@pytest.mark.slow
def test_a_teams_fit_answers_the_examples_and_publishes_no_key_nor_column_of_theirs(cli, caplog):
    """Its release leaves less room than the default one, and its first model is a path."""
    Path("tuned").mkdir()
    Path("tuned/config.json").write_text(json.dumps(CONFIG))
    rows = [row for row in csv.DictReader(H200.read_text().splitlines()) if "8B" in row["model"]]
    rows = [row | {"model": "./tuned"} for row in rows] + rows
    with Path("ours.csv").open("w") as file:
        (writer := csv.DictWriter(file, [*rows[0], "customer", "engine_flags"])).writeheader()
        writer.writerows(row | {"customer": "PRIVATE", "engine_flags": "--api-key PRIVATE"} for row in rows)
    cli("fit", "ours.csv", "--out", "fit.json")
    fitted = Path("fit.json").read_text()
    assert "PRIVATE" in fitted and "--api-key [key]" in fitted
    ui(static="site", calibration="fit.json")
    assert "opens on an error" not in caplog.text
    [own] = Path("site").glob("*-own-*")
    assert b"PRIVATE" not in gzip.decompress(own.read_bytes()) + Path("site/index.html").read_bytes()
    Path("fit.json").write_text(fitted.replace("[key]", "PRIVATE"))
    with pytest.raises(InputError, match="hold a key"):
        ui(static="site", calibration="fit.json")
