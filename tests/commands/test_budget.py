import json
import math
import re
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.api import InputError, size
from sweepfit.common.records import plain
from tests.support.browser import chromium
from tests.support.production import made_up_windows

# 1,000 tokens a request and a GPU-second: a GPU carries one request a second, for $720 a month.
PLAIN = {"rate": 4, "input_tokens": 800, "output_tokens": 200, "tokens_per_gpu_s": 1000, "usd_per_gpu_hour": 1}
MODEL = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "rate": 200, "input_tokens": 800, "output_tokens": 200}
DAY = [0] * 12 + [1] * 12
MARKUP = "<script>alert(1)</script> $body &amp;"


def plans(**given):
    return {plan["plan"]: plan for plan in size(**PLAIN | given)["plans"]}


def flags(given):
    return [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture
def budget(tmp_path):
    def write(workloads, **defaults):
        (path := tmp_path / "budget.yaml").write_text(
            json.dumps({"defaults": defaults, "workloads": workloads}, indent=1)
        )
        return path

    return write


def test_a_curve_sets_the_peak_and_the_autoscaled_fleet_keeps_a_floor_its_spares_and_pays_to_start():
    answer = size(**PLAIN, daily=DAY, spares=1)
    assert answer["gpus"] == 9
    assert answer["gpus_by_hour"] == [2] * 12 + [9] * 12
    fixed, scaled = answer["plans"]
    assert fixed["usd_per_month"] == answer["usd_per_month"] == 9 * 720
    assert scaled["usd_per_month"] == pytest.approx(30 * (12 * 2 + 12 * 9 + 7 / 6))


def test_a_higher_peak_gives_each_hour_room_for_bursts():
    assert size(**PLAIN, daily=[1] * 12 + [3] * 12, peak_to_mean=3)["gpus_by_hour"] == [4] * 12 + [12] * 12


def test_the_api_bills_cached_tokens_at_their_own_price_or_else_in_full():
    requests = 4 * 86_400 * 30 / 1e6
    assert plans(api_price="1,4,0.1", cache_hit=0.5)["API"]["usd_per_month"] == pytest.approx(requests * 1240)
    assert plans(api_price="1,4", cache_hit=0.5)["API"]["usd_per_month"] == pytest.approx(requests * 1600)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0.05, 3), st.integers(0, 5))
def test_break_even_is_where_the_first_whole_fleet_pays_for_itself(usd, spares):
    fixed, full = plans(api_price=[usd, usd], spares=spares)["fixed"], usd * 2592  # the API's bill for a full GPU
    if full < 720:
        assert fixed["break_even"] is None
    elif full > 730:
        working = max(1, math.ceil(720 * spares / (full - 720)))
        assert fixed["break_even"] == pytest.approx(720 * (working + spares) / (4 * full))
        assert fixed["break_even_tokens_per_month"] == pytest.approx(720 * (working + spares) / usd * 1e6)


def test_an_autoscaled_fleet_costs_what_the_api_does_where_they_break_even():
    asked = {"api_price": "0.45,0.45", "daily": DAY, "spares": 2}
    found = plans(**asked)
    assert found["fixed"]["break_even"] is None
    there = plans(**asked, growth=found["autoscaled"]["break_even"])
    assert there["autoscaled"]["usd_per_month"] == pytest.approx(there["API"]["usd_per_month"])


def test_a_curve_from_a_csv_is_put_in_the_order_of_its_hours(tmp_path):
    rows = [f"{hour:02}:00;{DAY[hour]},0" for hour in reversed(range(24))]
    (path := tmp_path / "day.csv").write_text("\n".join(["Hour;Load", *rows]))
    assert size(**PLAIN, daily=path)["gpus_by_hour"] == [1] * 12 + [8] * 12
    path.write_text("\n".join(["Hour;Load", *rows[1:], rows[1]]))
    with pytest.raises(InputError, match="line 25: give each hour from 0 to 23 once"):
        size(**PLAIN, daily=path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"daily": "1,2,3"}, "24 hourly values"),
        ({"daily": [0] * 24}, "not all 0"),
        ({"daily": "missing.csv"}, "cannot read missing.csv"),
        ({"daily": DAY, "peak_to_mean": 1.5}, "under the daily curve's own 2.00"),
        ({"api_price": 1}, "input,output"),
        ({"api_price": "1,0.1,4"}, "cached no dearer"),
        (
            {"api_price": "1,4", "rate": None, "tokens_per_day": "1B", "input_tokens": None, "output_tokens": None},
            "apart",
        ),
        ({"report": "budget.pdf"}, "ends in .html"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(InputError, match=message):
        size(**PLAIN | given)


def test_the_terminal_has_the_plans_and_their_assumptions(cli):
    text = cli("size", *flags(PLAIN), "--daily", ",".join(map(str, DAY)), "--api-price", "1,1").stdout
    assert re.search(r"autoscaled +109 +\$3,275", text) and re.search(r"API +- +\$10,368", text)
    assert "10 minutes" in text and "The autoscaled plan is the cheapest." in text


@pytest.mark.slow
def test_totals_add_the_ends_of_the_ranges_and_name_what_they_leave_out(budget, cli):
    path = budget({"a": {"daily": DAY}, "b": {"rate": 90}, "c": {"tpot_target_ms": 0.1}}, **MODEL)
    answer = size(budget=path, report=path.with_suffix(".html"))
    (a, b, _), (fixed, scaled) = answer["workloads"].values(), answer["plans"]
    for end in ("", "_lo", "_hi"):
        usd = (a[f"gpus{end}"] + b[f"gpus{end}"]) * 720 * a["usd_per_gpu_hour"]
        assert fixed[f"usd_per_month{end}"] == pytest.approx(usd)
    assert scaled["usd_per_month"] == pytest.approx(a["plans"][1]["usd_per_month"] + b["usd_per_month"])
    assert answer["left_out"] == ["c"] and "has b on a fixed fleet" in answer["notes"][1]
    assert cli("size", "--budget", path).stdout.startswith("Without c, ")
    assert "No fleet meets this demand" in path.with_suffix(".html").read_text()


def test_flags_override_workloads_which_override_defaults_and_paths_are_from_the_file(budget, tmp_path):
    (tmp_path / "day.csv").write_text("\n".join(map(str, ["load", *DAY])))
    own = {"a": {"daily": "day.csv", "growth": 5}, "b": {"spares": None}, "c": {"usd_per_gpu_hour": None}}
    answer = size(budget=budget(own, **PLAIN, spares=1), growth=2)
    assert [one["gpus"] for one in answer["workloads"].values()] == [17, 8, 9]
    assert answer["left_out"] == ["c"] and answer["plans"][0]["usd_per_month"] == 25 * 720


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"spare": 1}, r"line 11: unknown key 'spare'. Did you mean spares\?"),
        ({"spare": None}, "line 11: unknown key 'spare'"),
        ({"report": "a.html"}, "line 11: report is for the whole budget"),
        ({"concurrency": 8}, "line 11: chat: give exactly one demand"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(budget, own, message):
    with pytest.raises(InputError, match=message):
        size(budget=budget({"chat": own}, **PLAIN))


def test_the_manual_s_file_is_one_that_size_takes(tmp_path):
    text = (Path(__file__).parents[2] / "docs" / "budget.md").read_text().split("```yaml")[1].split("```")[0]
    (path := tmp_path / "budget.yaml").write_text(re.sub(r"model: [^,]+", "tokens_per_gpu_s: 5000", text))
    assert [one["gpus"] for one in size(budget=path)["workloads"].values()] == [11, 5]


def test_the_page_replaces_only_its_own(tmp_path):
    size(**PLAIN, report=(page := tmp_path / "budget.html"))
    size(**PLAIN, growth=2, report=page)
    assert "8 x GPU" in page.read_text() and "$5,760 a month" in page.read_text()
    page.write_text(theirs := "<title>Benchmark report · sweepfit</title>")
    with pytest.raises(InputError, match="did not write it"):
        size(**PLAIN, report=page)
    assert page.read_text() == theirs


@pytest.mark.slow
@pytest.mark.browser
def test_the_page_needs_no_scripts_keeps_text_as_text_and_fits_a4(budget, tmp_path):
    path = budget({MARKUP: {"daily": DAY, "api_price": [0.1, 0.1]}, "x" * 150: {"gpu": "h100,h200"}}, **MODEL)
    size(budget=path, report=tmp_path / "budget.html")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 672, "height": 1000})  # A4 less its margins
        page.emulate_media(media="print")
        page.goto((tmp_path / "budget.html").as_uri())
        assert page.locator("script").count() == 0
        assert page.locator("h1").all_inner_texts()[1] == MARKUP
        assert page.evaluate("[...document.querySelectorAll('html, .card')].every(e => e.scrollWidth <= e.clientWidth)")


@pytest.mark.slow
def test_production_brings_its_curve_and_unseen_hours_are_paid_for_in_full(tmp_path):
    windows = made_up_windows(replicas=1, peak_req_s=10)
    rows = [
        {name: value for name, value in plain(one).items() if value is not None} for one in windows[:4] + windows[8:]
    ]
    pandas.DataFrame(rows).to_csv(path := tmp_path / "points.csv", index=False)
    answer = size(demand=path, tokens_per_gpu_s=1000, usd_per_gpu_hour=1)
    hours = answer["gpus_by_hour"]
    assert hours[2:4] == [None, None] and hours[4] < hours[14] == answer["gpus"]
    assert answer["plans"][1]["gpu_hours_per_day"] > sum(filter(None, hours)) + 2 * answer["gpus"]
    assert "2 hours of the day were never seen" in answer["plan_notes"][-1]
