"""What results come to: the ranking, its prices, and how it reads on a screen, on paper and without scripts."""
# ruff: noqa: RUF001

import io
import re

import pandas as pd
import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from sweepfit.api import InputError, report
from sweepfit.predict.calibration.file import SHIPPED
from sweepfit.results.audit import audit
from sweepfit.results.load import load_points
from sweepfit.results.sweeps import sweeps
from sweepfit.web.forms import Inputs
from sweepfit.web.ranking import cautions, rank
from sweepfit.web.verdict import Terms
from sweepfit.web.views import Views
from tests.support.browser import NARROW, chromium, downloaded, overflows, served, watched_page
from tests.web.test_report import LEVELS, figure, level, write_run

PRICES = {"H100": 2.5, "H200": 2, "A100": 1.5, "B200": 8}
TYPED = ",".join(f"{gpu}={usd}" for gpu, usd in PRICES.items())
NO_TPOT = dict.fromkeys(("tpot_mean_ms", "tpot_p95_ms", "e2e_mean_ms"))
NO_LENGTHS = dict.fromkeys(("input_tokens", "output_tokens"))
WINNERS = (
    "Llama-3.1-8B, 500 in, 200 out, steady. "
    "“1 × B200” is the fastest on target, at 2,162 output tokens/s, against 1,628 for “2 × H100”. "
    "“1 × H200” is the cheapest, at $0.437 a million output tokens, against $0.853 for “2 × H100”."
)


def run(gpu, slowness=1.0, levels=LEVELS, **labels):
    labels |= {"gpu": gpu, "point_id": None, "command": None}
    return [level(users, slowness * tpot_ms, failed, **labels) for users, tpot_ms, failed in levels]


def four_gpus():
    return [*run("A100", 1.3, tp=4), *run("B200", 0.75), *run("H100", tp=2), *run("H200", 1.24, levels=LEVELS[:-1])]


def ranked(*runs, **terms):
    points = audit(load_points(pd.DataFrame([row for rows in runs for row in rows])))
    return rank(sweeps(points), Terms.of(**terms))


def doubts(ranking):
    return " ".join([*ranking.cautions, *cautions(ranking.contests[0])])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    for gpu, rows in pd.DataFrame(four_gpus()).groupby("gpu"):
        for name in ("tpot_p50", "tpot_p99", "e2e_p50", "e2e_p95", "e2e_p99"):  # too many columns for one page's width
            rows[f"{name}_ms"] = rows[f"{name[:-4]}_mean_ms"] * (1 if "50" in name else 1.2)
        rows.to_csv(folder / f"{gpu}.csv", index=False)
    return folder


@pytest.fixture
def price_list(tmp_path):
    (path := tmp_path / "prices.csv").write_text("gpu,usd_per_gpu_hour\n" + TYPED.replace(",", "\n").replace("=", ","))
    return path


def test_each_run_is_ranked_under_its_own_name_and_price(folder, price_list, tmp_path):
    for prices in ({"usd_per_gpu_hour": TYPED}, {"prices": price_list}):
        written = report(folder, out=tmp_path, calibration=SHIPPED, **prices)
        assert written["verdict"].startswith(WINNERS)
        places = {one["name"]: (one["speed_rank"], one["cost_rank"]) for one in written["sweeps"]}
        assert places == {"1 × B200": (1, 3), "2 × H100": (2, 2), "1 × H200": (3, 1), "4 × A100": (4, 4)}
        for one in written["sweeps"]:
            gpus, gpu = one["name"].split(" × ")
            usd_per_token = int(gpus) * PRICES[gpu] / 3600 / one["output_tok_s"]
            assert one["usd_per_million_output_tokens"] == pytest.approx(1e6 * usd_per_token)
        assert "list price" not in str(written["cautions"])


def test_the_page_takes_prices_typed_or_in_a_file(folder, price_list):
    views = Views([folder], SHIPPED)
    for prices in ({"usd_per_gpu_hour": TYPED}, {"prices": views.own.add("prices.csv", price_list.read_bytes()).id}):
        assert WINNERS in views.answer("results", Inputs(run=str(folder), **prices))["answer"]["verdict_html"]


@pytest.mark.parametrize(
    ("typed", "doubt"),
    [
        (2, "One price, $2.00 an hour, was used for different cards"),
        ("h100=$2.50", "The cost of “1 × H200” is at a list price"),
        ("H100=2, H200=3, L4=1", "No run is on L4"),
    ],
)
def test_a_price_that_is_not_the_runs_own_is_pointed_out(typed, doubt):
    assert doubt in doubts(ranked(run("H100"), run("H200", 0.8), usd_per_gpu_hour=typed))


@pytest.mark.parametrize("typed", ["H100=2,5", "H100=2,H100=3", "H100=", "H100=-1", "H100=nan", "cheap"])
def test_a_garbled_price_is_refused(typed):
    with pytest.raises(InputError, match="H100=2"):
        Terms.of(usd_per_gpu_hour=typed)


def test_a_run_with_no_price_is_ranked_by_speed_alone():
    ranking = ranked(run("H100"), run("H200", 0.9), run("Mine", 0.8))
    assert "“1 × Mine” is the fastest" in ranking.sentence and "cheapest of those with a price" in ranking.sentence
    assert "There is no price for “1 × Mine”" in doubts(ranking)
    assert "cheapest" not in ranked(run("H100"), run("Mine", 0.8)).sentence


def test_a_lead_within_noise_is_a_tie():
    assert "tie as the fastest on target, within noise" in ranked(run("H100"), run("H200", 0.98)).sentence
    assert "“1 × H200” is the fastest" in ranked(run("H100"), run("H200", 0.9)).sentence
    scattered = [row for slowness in (0.8, 0.9, 1) for row in run("H200", slowness)]
    assert "tie as the fastest" in ranked(run("H100"), scattered).sentence


@pytest.mark.parametrize(
    ("labels", "difference"),
    [
        ({"model": "Qwen/Qwen3-8B"}, "model"),
        ({"input_tokens": 560}, "lengths"),
        ({"input_tokens": None}, "lengths"),
        ({"kv_dtype": "fp8"}, "precision"),
        (NO_TPOT, "how latency is judged"),
    ],
)
def test_a_difference_is_said_before_the_winner(labels, difference):
    assert f"steady. Not like for like: the runs differ in {difference}. “" in (
        ranked(run("H100"), run("H200", 0.8, **labels)).sentence
    )


def test_other_lengths_are_not_ranked_together_even_through_a_run_that_states_none():
    ranking = ranked(run("A100", **NO_LENGTHS), run("H100"), run("H200", 0.8, input_tokens=4000))
    assert [len(contest.runs) for contest in ranking.contests] == [2, 1]
    assert ranking.sentence.endswith("1 more sweep has another workload, and is not ranked.")
    assert "Lengths are missing for “1 × A100”" in doubts(ranking)


def test_a_run_that_is_cut_short_or_off_target_is_named_beside_the_winner():
    ruined = [(users, tpot_ms, 300 * (users > 4)) for users, tpot_ms, _ in LEVELS]
    said = ranked(run("H100"), run("B200", 0.5, ruined), run("A100", 6)).sentence
    assert "“1 × H100” is the fastest" in said and "“1 × A100” cannot be ranked" in said
    assert "More levels of “1 × B200” could change the order" in said
    # Neither was loaded enough to show a difference.
    assert "could change the order" in ranked(run("H100", 1, LEVELS[:2]), run("Mine", 1, LEVELS[:2])).sentence


def test_several_comparisons_count_only_those_that_have_a_rival():
    others = run("H100", input_tokens=4000), run("H200", 6, input_tokens=4000)
    assert ranked(run("H100"), run("Mine", 0.8), *others).sentence == (
        "There are 2 comparisons, each within one workload. Fastest on target: “1 × Mine” in 1. "
        "In 1 of them, too few runs are on target to rank."
    )


def test_a_latency_that_was_not_measured_passes_only_the_default_target():
    ranking = ranked(run("H100", **NO_TPOT))
    assert ranking.runs[0].verdict.best.concurrency == 128 and "a million" in ranking.sentence
    assert "No TPOT was measured" in doubts(ranking)
    assert "has no mean or P95 TPOT to judge" in ranked(run("H100", **NO_TPOT), tpot_target_ms=50).sentence
    assert "on target" not in ranked([{"gpu": "H100", "concurrency": 8, "output_tok_s": 900}]).sentence


def test_runs_that_no_label_tells_apart_are_named_by_their_files(tmp_path):
    for name, slowness in (("before", 1), ("after", 0.8)):
        (tmp_path / name).mkdir()
        pd.DataFrame(run("H100", slowness, model=None)).to_csv(tmp_path / name / "out.csv", index=False)
    said = rank(sweeps(audit(load_points(tmp_path))), Terms()).sentence
    assert "“1 × H100, after/out.csv” is the fastest" in said


@pytest.mark.parametrize(("model", "name"), [("org/m-8B", "m-8B"), ("/models/m/", "m"), ("m, 4 w/ MTP", "m, 4 w/ MTP")])
def test_a_model_loses_only_its_owner_or_folders(model, name):
    assert ranked(run("H100", model=model)).sentence.startswith(f"{name}, 500 in")


def test_a_folder_shows_files_beside_a_run_and_later_ones_and_names_a_bad_one(tmp_path):
    write_run(tmp_path / "ours")
    pd.DataFrame(run("H100")).to_csv(tmp_path / "beside.csv", index=False)
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "points.parquet").write_text("cut short")
    (tmp_path / "empty").mkdir()
    views = Views([tmp_path, tmp_path / "empty"], SHIPPED)
    pd.DataFrame(run("H200")).to_csv(tmp_path / "later.csv", index=False)
    answer = views.answer("results", Inputs(run="All together"))["answer"]
    assert answer["runs"] == ["All together", *(str(tmp_path / name) for name in ("beside.csv", "later.csv", "ours"))]
    assert len(answer["sweeps"]) == 3
    assert re.search("Not read: .*bad/points.parquet", answer["verdict_html"])
    assert "empty holds no results" in answer["verdict_html"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def address(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "four.html"
    report(folder, out=out, usd_per_gpu_hour=TYPED, calibration=SHIPPED)
    return out.as_uri()


@pytest.mark.browser
def test_the_verdict_reads_with_scripts_off(browser, address):
    with watched_page(browser, address, java_script_enabled=False, viewport=NARROW) as page:
        page.goto(address)
        expect(page.locator("h1")).to_have_text("Benchmark report: Llama-3.1-8B on A100, B200, H100 and H200")
        expect(page.locator(".lead")).to_contain_text(WINNERS)
        expect(page.locator(".standing strong")).to_have_text(["1 × B200", "2 × H100", "1 × H200", "4 × A100"])
        second = page.locator(".standing", has_text="2 × H100")
        for words in ("Knee 32 users, highest trusted level 128 users", "#2: 1,628 at 64 users", "$2.50 an hour each"):
            expect(second).to_contain_text(words)
        expect(second.locator(".mark")).to_have_count(4)
        first, next_ = (page.locator(".bar rect").nth(n).bounding_box()["width"] for n in (0, 2))
        assert first / next_ == pytest.approx(2162 / 1628, rel=0.01)


@pytest.mark.browser
def test_it_prints_whole_on_a4(browser, address):
    with watched_page(browser, address) as page:
        page.goto(address)
        assert page.locator("details.card:not([open])").count()
        pages = PdfReader(io.BytesIO(page.pdf(prefer_css_page_size=True))).pages
    assert (pages[0].mediabox.width, pages[0].mediabox.height) == pytest.approx((595, 842), abs=1)
    # Chromium shrinks a document that is too wide for its paper. A CSS pixel is 0.75 points.
    scales = []
    pages[0].extract_text(visitor_text=lambda text, matrix, *_: text.strip() and scales.append(matrix[0]))
    assert min(scales) == pytest.approx(0.75, abs=0.01)
    # Spaces do not survive extraction.
    texts = [re.sub(r"\s", "", one.extract_text()).replace("ﬁ", "fi") for one in pages]
    assert WINNERS.replace(" ", "") in texts[0]
    assert "".join(texts).count("$amillionoutputtokens") >= 1 + len(PRICES)
    for row in four_gpus():
        usd = 1e6 * row.get("tp", 1) * PRICES[row["gpu"]] / 3600 / row["output_tok_s"]
        assert f"${usd:{'.2f' if usd >= 1 else '#.3g'}}" in "".join(texts)
    charted = next(text for text in texts if "Speedforonerequest" in text)
    assert all(f"×{gpu}" in charted for gpu in PRICES) and "Highesttrustedlevel" in charted


@pytest.mark.browser
def test_no_two_lines_share_a_colour_and_sparse_results_keep_their_costs(browser, tmp_path):
    rows = [row for n in range(8) for row in run("H100", 1 + n / 50, LEVELS[:2], model=f"m{n}", **NO_TPOT)]
    # Its cost is $1,234,568 a million tokens.
    rows += [{"model": "slow", "gpu": "B200", "output_tok_s": 0.0018, "input_tokens": 1, "output_tokens": 2}]
    written = report(pd.DataFrame(rows), out=tmp_path, usd_per_gpu_hour=TYPED, calibration=SHIPPED)
    address = (tmp_path / "report.html").as_uri()
    with watched_page(browser, address, viewport=NARROW) as page:
        page.goto(address)
        (chart := figure(page, "System throughput")).scroll_into_view_if_needed()
        expect(lines := chart.locator(".measured-line path")).to_have_count(8)
        assert len(set(lines.evaluate_all("lines => lines.map((line) => getComputedStyle(line).stroke)"))) == 8
        expect(page.locator(".tile.main .value")).to_have_text("4 users")
        expect(figure(page, "Every sweep").locator("thead").first).to_contain_text("$ a million output tokens")
        page.get_by_label("Sweep", exact=True).select_option(index=len(written["sweeps"]) - 1)
        expect(page.locator(".tile.main .value")).to_have_text("an unstated load")
        cost = page.locator(".tile .value", has_text="$1,234,568")
        assert cost.bounding_box()["height"] < 30 and not overflows(page)
        assert "trace" not in page.locator("main").inner_text().replace(tmp_path.name, "")


@pytest.mark.browser
def test_the_page_keeps_the_chosen_sweep_and_titles_its_report(browser, folder):
    with served(folder, "--calibration", SHIPPED) as url, watched_page(browser, url) as page:
        page.goto(url)
        page.get_by_role("navigation").get_by_role("button", name="Results").click()
        page.get_by_label("Sweep", exact=True).select_option(index=0)
        page.locator('[name="usd_per_gpu_hour"]').fill(TYPED)
        expect(page.locator(".verdict .lead")).to_contain_text(WINNERS)
        page.locator('[name="tpot_target_ms"]').fill("17")
        expect(page.locator(".tile.main")).to_contain_text("TPOT ≤ 17 ms")
        expect(page.locator(".tile", has_text="Its cost")).to_contain_text("4 × A100 at $1.50")
        saved = downloaded(page, page.get_by_role("button", name="Download report")).decode()
        assert "<title>Benchmark report: Llama-3.1-8B on " in saved
