"""The report on a fleet's windows."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from sweepfit import api
from sweepfit.predict.answer import capacity
from sweepfit.predict.calibration.file import SHIPPED, load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import load_of
from sweepfit.results import store
from sweepfit.results.production.demand import production_demand
from tests.support.browser import NARROW, chromium, overflows, watched_page
from tests.support.production import made_up_windows


@pytest.mark.browser
def test_it_shows_the_traffic_the_latencies_and_the_headroom(out):
    windows = made_up_windows(replicas=3)
    store.write_points(out, [one for one in windows if not "04" < one.date[11:] < "06"])
    written = api.report(out)
    headroom = written["fleets"][0]["headroom"]
    truth = capacity(deployment_of(windows[0]), load_of(windows[0]), load_calibration()) / 10
    assert headroom["low"] < truth < headroom["high"] and headroom["value"] == pytest.approx(truth, rel=0.15)
    with chromium() as browser, watched_page(browser, out.as_uri()) as page:
        page.goto((out / "report.html").as_uri())
        expect(page.locator(".tile").first).to_contain_text(f"{headroom['value']:.1f}×")  # noqa: RUF001
        expect(page.locator(".canvas > svg")).to_have_count(5)
        expect(page.get_by_text("1 gap with no data")).to_be_visible()
        page.set_viewport_size(NARROW)
        page.wait_for_timeout(400)
        assert not overflows(page)


@pytest.mark.slow
def test_its_size_does_not_grow_with_the_fleet(out):
    week = made_up_windows(days=7, replicas=1)
    store.write_points(
        out, [replace(one, replica=f"{n}", point_id=f"{one.point_id}-{n}") for one in week for n in range(10)]
    )
    assert api.report(out, calibration=SHIPPED)["fleets"][0]["demand"]["replicas_at_peak"] == 10
    assert (out / "report.html").stat().st_size < 700_000


@pytest.mark.slow
def test_its_headroom_is_that_of_size_with_a_windowed_models_pool_too(out):
    # vLLM's figure counts a long request's windowed layers once, so this is about 60,000 tokens in every layer.
    windowed = {"model": "gemma-3-27b-it", "gpu": "H200", "max_model_len": 131_072}
    windows = made_up_windows(days=0.7, peak_req_s=1, input_tokens=4000, **windowed)
    store.write_points(out, [replace(one, kv_cache_tokens=300_000, engine_waiting=50) for one in windows])
    calibration = api.fit(out, out=out / "fit.json")["calibration"]
    fleet = api.report(out, calibration=calibration)["fleets"][0]
    today = api.size(demand=out, calibration=calibration)["headroom"]
    assert fleet["headroom"]["value"] == pytest.approx(today["growth"]) and fleet["queued"]
    pool = load_calibration(calibration).measured[0].points[0].kv_cache_tokens
    assert 50_000 < pool < 80_000 and production_demand(store.read_points(out)).labels.kv_cache_tokens == pool


@pytest.mark.slow
def test_mixed_hardware_gets_no_headroom(out):
    windows = made_up_windows(days=0.2)
    store.write_points(out, [replace(one, gpu="H200") if one.replica == "pod-1" else one for one in windows])
    assert api.report(out, calibration=SHIPPED)["fleets"][0]["headroom"] is None
