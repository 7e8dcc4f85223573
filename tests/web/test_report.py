import csv
import io
import json
import re
import xml.etree.ElementTree as ET

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from sweepfit.api import InputError, report
from sweepfit.fit.calibrate import Fit
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.results import store
from sweepfit.results.point import Point
from sweepfit.results.schema import REQUESTS
from sweepfit.web import findings
from sweepfit.web.findings import CURVE_STEPS, MAX_MEASURED_STEPS, MAX_MODELLED_SWEEPS
from sweepfit.web.timeline import MAX_DRAWN, timeline
from tests.support.browser import NARROW, chromium, downloaded, overflows, watched_page

MARKUP = '=1+1 </script><img src=x> "a|b" $data'
# Users, TPOT in ms, failed requests of 1,000. The last level drops work, and so looks the fastest.
LEVELS = [(1, 10, 0), (4, 11, 0), (16, 14, 0), (32, 20, 0), (64, 39, 0), (128, 78, 0), (256, 40, 300)]


def level(users, tpot_ms, failed, **labels):
    e2e_ms = 100 + 199 * tpot_ms
    return {
        **{"model": "meta-llama/Llama-3.1-8B", "gpu": "A100", "load_mode": "steady", "concurrency": users},
        **{"input_tokens": 500, "output_tokens": 200, "num_requests": 1000, "failed": failed, "point_id": f"p{users}"},
        **{"output_tok_s": users * 200e3 / e2e_ms, "ttft_mean_ms": 100, "tpot_mean_ms": tpot_ms, "e2e_mean_ms": e2e_ms},
        **{"ttft_p50_ms": 90, "ttft_p95_ms": 150, "ttft_p99_ms": 200, "tpot_p95_ms": 1.1 * tpot_ms},
        **{"command": "sweepfit bench --url http://127.0.0.1:8000"},
        **labels,
    }


def write_run(folder, levels=LEVELS, **labels):
    store.write_points(folder, [Point(**level(*one, **labels)) for one in levels])
    return folder


def write_requests(folder, point_id, total, failing):
    rows = [
        {"request": i, "sent_s": i / 100, "first_token_s": i / 100 + 0.1, "last_token_s": i / 100 + 1}
        | {"end_s": i / 100 + 1, "outcome": "cut" if i in failing else "ok"}
        for i in range(total)
    ]
    path = store.requests_path(folder, point_id)
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, schema=REQUESTS), path)
    return path


def embedded(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text(), re.DOTALL)[1])["answer"]


def unfitted_verdict(folder, **flags):
    """Given a calibration, a report saves the time of a fit."""
    return report(folder, calibration=load_calibration(), **flags)["sweeps"][0]


def test_the_verdict_leaves_out_the_invalid_level_though_it_looks_best(tmp_path):
    result = report(write_run(tmp_path / "run", tp=2), usd_per_gpu_hour=3)
    [sweep] = result["sweeps"]
    assert result["report"] == str(tmp_path / "run" / "report.html")
    assert [sweep[key] for key in ("highest_trusted", "knee", "best_load", "invalid")] == [128, 32, 64, 1]
    assert sweep["target"] == "P95 TTFT ≤ 2,000 ms and TPOT ≤ 50 ms (the default)"
    assert sweep["usd_per_million_output_tokens"] == pytest.approx(2 * 3 / (sweep["output_tok_s"] * 3600) * 1e6)
    curve = embedded(tmp_path / "run" / "report.html")["sweeps"][0]["curve"]
    assert (curve[0]["concurrency"], curve[-1]["concurrency"]) == (1, 128)
    assert all(row["pred_output_tok_s_lo"] < row["pred_output_tok_s"] <= row["pred_output_tok_s_hi"] for row in curve)


@pytest.mark.parametrize(
    ("labels", "flags", "best"),
    [
        ({}, {"tpot_target_ms": 21}, 16),  # at 32 users the mean meets it, and the P95 does not
        ({"tpot_p95_ms": None}, {"tpot_target_ms": 21}, 32),
        ({}, {"ttft_target_ms": 120}, None),
        ({"ttft_mean_ms": None, "ttft_p95_ms": None}, {"ttft_target_ms": 9000}, None),
        ({"workload": '{"tpot_target_ms": 13}'}, {}, 4),
        ({"workload": '{"tpot_target_ms": 13}'}, {"tpot_target_ms": 100}, 128),
        ({"workload": '{"tpot_target_ms": 100}', "req_s": 1, "goodput_req_s": 0.9, "output_tokens": None}, {}, None),
    ],
)
def test_the_best_load_meets_the_target(tmp_path, labels, flags, best):
    assert unfitted_verdict(write_run(tmp_path, model="mine", **labels), **flags)["best_load"] == best


def test_a_price_is_the_flags_then_the_runs_then_a_listed_one_with_its_date(tmp_path):
    def price(flag=None, **labels):
        return unfitted_verdict(write_run(tmp_path, model="mine", **labels), usd_per_gpu_hour=flag)["price"]

    assert "$7.00" in price(7, usd_per_gpu_hour=5)
    assert "$5.00" in price(usd_per_gpu_hour=5)
    assert re.search(r"\d{4}-\d\d-\d\d\)$", price(gpu="H100"))
    assert price(5, tp=2, prefill_gpus=4, decode_gpus=2).startswith("6 ")
    assert price(gpu="CPU") is None
    assert "say nothing about GPUs" in embedded(tmp_path / "report.html")["notes"][0]


@pytest.mark.slow
def test_a_timeline_keeps_rare_failures_and_a_damaged_one_is_named(tmp_path):
    path = write_requests(write_run(tmp_path, model="mine"), "p256", 5000, {7, 2501, 4998})
    found = timeline(path)
    assert (len(found.requests), found.total) == (MAX_DRAWN, 5000)
    assert [request["request"] for request in found.requests if request["failed"]] == [7, 2501, 4998]
    path.write_bytes(path.read_bytes()[:100])
    report(tmp_path)
    assert "p256.parquet" in embedded(tmp_path / "report.html")["notes"][0]


@pytest.mark.parametrize(
    "flags", [{"out": "points.parquet"}, {"ttft_target_ms": float("nan")}, {"usd_per_gpu_hour": -1}], ids=str
)
def test_bad_arguments_are_named_and_write_nothing(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(write_run(tmp_path))
    with pytest.raises(InputError) as error:
        report(".", **flags)
    assert error.value.field in flags
    assert [path.name for path in tmp_path.iterdir()] == ["points.parquet"]
    assert len(store.read_points(tmp_path)) == len(LEVELS)


def test_only_a_report_of_ours_is_replaced(tmp_path):
    write_run(tmp_path, LEVELS[:1], model="mine")
    report(tmp_path, title="first")
    report(tmp_path, title="second")
    assert "<title>second" in (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").write_text("<p>My notes")
    with pytest.raises(InputError, match="not a report"):
        report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "<p>My notes"


def test_a_frame_is_reported_as_its_file_is(tmp_path):
    frame = pd.DataFrame([level(*one) for one in LEVELS])
    by_frame, by_file = report(frame, out=tmp_path / "a.html"), report(write_run(tmp_path), out=tmp_path / "b.html")
    assert by_frame["sweeps"] == by_file["sweeps"]


@pytest.mark.slow
def test_only_the_longest_sweeps_are_fitted_and_drawn(tmp_path, monkeypatch):
    fitted = []

    def fit_points(points):
        fitted.extend(points)
        return Fit(load_calibration(), len(fitted), None)

    monkeypatch.setattr(findings, "fit_points", fit_points)
    rows = [level(*LEVELS[0], sweep_id=f"short{n}", point_id=f"short{n}") for n in range(MAX_MODELLED_SWEEPS + 2)]
    rows += [level(users, 10 + users / 2, 0, sweep_id="long") for users in range(1, 301)]
    report(pd.DataFrame(rows), out=tmp_path / "many.html")
    answer = embedded(tmp_path / "many.html")
    assert len({point.sweep_id for point in fitted}) == MAX_MODELLED_SWEEPS
    assert [bool(sweep["curve"]) for sweep in answer["sweeps"]] == [True] * MAX_MODELLED_SWEEPS + [False] * 3
    assert len(answer["sweeps"][0]["points"]) == 300
    assert MAX_MEASURED_STEPS <= len(answer["sweeps"][0]["curve"]) <= MAX_MEASURED_STEPS + CURVE_STEPS
    assert any("50 longest of these 53" in note for note in answer["notes"])


@pytest.mark.slow
def test_the_command_reports_many_runs_and_exits_3_for_invalid_points(cli, tmp_path):
    write_run(tmp_path / "a", model="one")
    write_run(tmp_path / "b", LEVELS[:3], model="one", kv_dtype="fp8", ttft_mean_ms=101)
    result = json.loads(cli("report", "a", "b", "--format", "json", status=3).stdout)
    assert [sweep["title"].endswith("kv_dtype fp8") for sweep in result["sweeps"]] == [False, True]
    assert (tmp_path / result["report"]).is_file()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("run"), model=MARKUP, note=MARKUP)
    write_requests(folder, "p256", 1000, set(range(0, 900, 3)))
    report(folder, title=MARKUP, usd_per_gpu_hour=2)
    return (folder / "report.html").as_uri()


def figure(page, title):
    return page.locator("figure.card", has=page.get_by_role("heading", name=title, exact=True)).first


@pytest.mark.browser
def test_an_invalid_point_looks_invalid_says_why_and_joins_no_line(browser, address):
    with watched_page(browser, address) as page:
        page.goto(address)
        expect(page.locator(".tile .value")).to_have_text(["128 users", "32 users", "64 users", "$0.341", "1 invalid"])
        chart = figure(page, "System throughput")
        expect(chart.locator(".band path")).to_have_count(1)
        expect(chart.locator(".canvas > svg")).to_contain_text("concurrent users")
        assert chart.locator(".measured-line path").get_attribute("d").count("L") + 1 == len(LEVELS) - 1
        chart.locator(".invalid-point path").hover(force=True)
        expect(chart.locator(".tip")).to_contain_text("Invalid: 300 of 1,000 requests failed")
        page.mouse.move(0, 0)
        chart.locator(".canvas").press("ArrowRight")
        expect(chart.locator(".tip strong")).to_contain_text("1 user")
        page.get_by_label("P99", exact=True).check()
        for title in (
            "Time to first token, P99",
            "Throughput for the money",
            "Outcomes by level",
            "Requests at 256 users",
        ):
            expect(figure(page, title).locator(".canvas > svg")).to_be_visible()
        expect(page.locator("code").first).to_have_text("sweepfit bench --url http://127.0.0.1:8000")


@pytest.mark.browser
def test_names_stay_text_in_the_page_and_in_what_it_saves(browser, address):
    with watched_page(browser, address, viewport=NARROW, color_scheme="dark") as page:
        page.goto(address)
        expect(page.locator("h1")).to_have_text(MARKUP)
        assert page.title().startswith(MARKUP)
        assert not page.locator("img").count()
        assert not overflows(page)

        def saved(title, kind):
            return downloaded(page, figure(page, title).get_by_role("button", name=f"as {kind}"))

        svg = saved("System throughput", "SVG").decode()
        assert any(text.startswith(MARKUP) for text in ET.fromstring(svg).itertext())
        assert "var(" not in svg
        assert saved("System throughput", "PNG").startswith(b"\x89PNG")
        rows = list(csv.DictReader(io.StringIO(saved("Levels", "CSV").decode("utf-8-sig"))))
        assert [row["Audit"] == "invalid" for row in rows] == [failed > 0 for _, _, failed in LEVELS]
        assert rows[0]["Note"] == f"'{MARKUP}"
        assert float(rows[0]["Output tokens/s"]) == level(*LEVELS[0])["output_tok_s"]
        assert r'\<img src=x\> "a\|b"' in saved("Levels", "Markdown").decode()


@pytest.mark.browser
def test_sparse_results_of_every_kind_draw_together(browser, tmp_path):
    (tmp_path / "bare.csv").write_text("model,concurrency,req_s\na,16,1.00\na,32,1.98\na,64,2.96\na,128,8.19\n")
    (tmp_path / "open.csv").write_text("model,request_rate,req_s,ttft_mean_ms\nb,0.5,0.5,80\nb,2,2,95\n")
    (tmp_path / "unloaded.csv").write_text("model,output_tok_s\nc,100\n")
    write_run(tmp_path / "ruined", LEVELS[-1:], model="d", output_tok_s=0.0)
    report(sorted(tmp_path.iterdir()), out=tmp_path)
    address = (tmp_path / "report.html").as_uri()
    with watched_page(browser, address) as page:
        page.goto(address)
        expect(figure(page, "Every sweep").locator("tbody tr")).to_have_count(4)
        expect(figure(page, "Requests served").locator(".invalid-point path")).to_have_count(1)
        for index in range(4):
            page.get_by_label("Sweep", exact=True).select_option(index=index)
            assert not re.search("NaN|undefined|null", page.locator("main").inner_text())
