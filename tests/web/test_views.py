"""The calculator's answers, without a browser."""

import json
import logging
import re
import shlex
from pathlib import Path

import pytest

from sweepfit.predict import answer as predictor
from sweepfit.predict.sizing import sized
from sweepfit.web.forms import Inputs, example
from sweepfit.web.page import to_json
from sweepfit.web.views import LISTED_PRICES, Views
from tests.web.test_forms import FILES, ask, bring
from tests.web.test_report import write_run
from tests.web.test_ui import CONFIGURATIONS

SMALL = {"model": "meta-llama/Llama-3.1-8B"}
AGENTS = SMALL | {"workload": "agent", "demand": "60", "demand_unit": "concurrency", "ttft_target_ms": ""}
SPILLING = {"model": "Qwen3-32B", "context": "64k", "ram_gib": "32", "cards": [{"gpu": "RTX 4090"}]}


@pytest.fixture(scope="module")
def views():
    return Views([], None)


def figures(value, path=""):
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: one for key, part in parts for name, one in figures(part, f"{path}/{key}").items()}
    return {path: value} if isinstance(value, int | float) else {}


def assert_as_printed(cli, reply):
    printed = figures(json.loads(cli(*shlex.split(reply["command"])[1:], "--format", "json").stdout))
    shown = figures(reply["answer"].get("rows", reply["answer"]))
    assert len(printed) > 10 and printed.items() <= shown.items()
    assert all(re.search("^/cliff/|usd", name) for name in shown.keys() - printed.keys())


@pytest.mark.parametrize(
    ("view", "inputs"),
    [(view, example(view)) for view in ("size", "predict", "memory")]
    + [(saved["view"], saved["inputs"]) for saved in CONFIGURATIONS if saved["view"] != "results"]
    + [
        ("size", example("size") | {"cache_hit": "70%", "utilization": "80 %", "demand": "1,000"}),
        ("predict", example("predict") | {"gpu": "h100, h200", "cache_hit": "70%"}),
        ("memory", example("memory") | SPILLING),
    ],
)
def test_the_command_that_a_view_shows_gives_the_same_figures(cli, views, view, inputs):
    full = json.loads(to_json(views.answer(view, Inputs(**inputs, full=True))))
    assert_as_printed(cli, full)
    quick = json.loads(to_json(views.answer(view, Inputs(**inputs))))
    assert figures(quick).items() - {("/partial", True)} <= figures(full).items()


def test_the_command_that_results_shows_gives_the_same_verdict(cli, tmp_path):
    run = write_run(tmp_path / "my run")
    reply = ask(Views([run], None), "results", run=str(run), tpot_target_ms="50 ms", usd_per_gpu_hour="$2.50")
    cli(*shlex.split(reply["command"])[1:], "--out", tmp_path / "report.html", status=3)  # a point is invalid
    assert reply["answer"]["verdict_html"] in (tmp_path / "report.html").read_text()


def test_typing_waits_for_no_range_and_no_simulation(views, monkeypatch):
    monkeypatch.delattr(sized, "level_factors")
    monkeypatch.delattr(predictor, "tail_ratios")
    for view in ("size", "predict"):
        assert ask(views, view, demand="31")["partial"]


def test_a_fleet_of_conversations_has_its_cliff_where_it_says(views):
    fleet = ask(views, "size", **AGENTS, full=True)["answer"]
    hits = {one["concurrency"]: one["pred_cache_hit"] for one in fleet["cliff"]}
    at, idle = fleet["operating_point"], hits[min(hits)]
    assert hits[round(at["users"])] == pytest.approx(at["cache_hit"], rel=1e-5)
    assert 0.8 * idle < hits[round(at["cliff_users"])] < 0.97 * idle and hits[max(hits)] < idle / 2


def test_an_option_gives_its_own_figure_and_binds_no_later_search(views):
    inputs = example("size") | SMALL | {"weight_dtype": ""}
    found = views.answer("options", Inputs(**inputs))
    best = found["answer"]["options"][0]
    chosen = {"gpu": best["gpu"], "option_weights": best["weight_dtype"], "option_kv": best["settings"]["kv_dtype"]}
    assert ask(views, "size", **inputs | chosen)["answer"]["usd_per_month"] == best["usd_per_month"]
    assert views.answer("options", Inputs(**inputs | chosen)) == found


def test_the_page_leaves_no_handler_to_swallow_a_programs_later_warnings(views):
    assert ask(views, "size", tokens_per_gpu_s="900", model="")["notices"]
    assert not logging.getLogger("sweepfit").handlers


def test_a_report_holds_the_options_too(views):
    fleet = views.answer("size", Inputs(**example("size") | SMALL), whole=True)["answer"]
    assert fleet["frontier"] and fleet["levers"] and fleet["sensitivity"] and fleet["search"]["answer"]["options"]


def test_a_gpu_that_is_too_small_leaves_the_others_their_curves(views):
    answer = ask(views, "predict", model="Qwen3-32B", gpu="l4,h200", full=True)["answer"]
    assert ["error" in row for row in answer["rows"]] == [True, False]
    assert [curve["name"] for curve in answer["curves"]] == ["H200 SXM"]
    assert ask(views, "predict", model="Qwen3-32B", gpu="l4,t4")["field"] == "gpu"


def test_a_rate_of_conversations_is_marked_at_the_users_that_it_makes(views):
    answer = ask(views, "predict", workload="chat", demand_unit="rate", demand="1", full=True)["answer"]
    [marked] = (one for one in answer["curves"][0]["curve"] if one["concurrency"] == answer["asked"])
    assert marked["pred_req_s"] == pytest.approx(answer["row"]["pred_req_s"], rel=0.02)


@pytest.mark.parametrize("kind", ["trace", "prices", "config"])
def test_predict_takes_the_users_files(cli, views, kind):
    name, content = FILES[kind]
    Path(name).write_bytes(content)
    reply = ask(views, "predict", gpu="h100", full=True, **{kind: bring(views, name, content)["id"]})
    assert_as_printed(cli, reply)
    assert len(reply["answer"]["curves"][0]["curve"]) > 8
    assert {one["usd_per_gpu_hour"] == 1.25 for one in reply["answer"]["curves"][0]["curve"]} == {kind == "prices"}


def test_the_cards_own_context_is_told_apart_from_the_rams_and_the_models(views):
    spilling = ask(views, "memory", **SPILLING)["answer"]
    assert spilling["cards_max_context"] == 18_529 < spilling["max_context"] and "spilling" in spilling["notes"][0]
    assert ask(views, "memory", **SPILLING | {"ram_gib": ""})["answer"]["max_context"] == 18_529
    roomy = ask(views, "memory", model="Qwen3-32B", cards=[{"gpu": "H200"}])["answer"]
    assert roomy["max_context"] == roomy["model_max_context"] < roomy["cards_max_context"]
    assert ask(views, "memory", **SPILLING | {"cards": []})["answer"]["cards_max_context"] is None


def test_a_traces_two_answers_say_which_is_the_peak(views):
    times = [*range(0, 1200, 2), *(600 + step / 10 for step in range(600))]
    lines = "Timestamp,Request tokens,Response tokens\n" + "".join(f"{time},500,50\n" for time in sorted(times))
    mean, peak = ask(views, "predict", trace=bring(views, "t.csv", lines.encode())["id"])["answer"]["rows"]
    assert (mean["load_unit"], peak["load_unit"]) == ("req/s on average", "req/s at the peak")
    assert peak["request_rate"] > 2 * mean["request_rate"]


def test_a_fleet_warns_if_most_conversations_are_cut_short(views):
    fleet = ask(views, "size", **AGENTS | {"model": "Qwen3-32B"})["answer"]
    assert "92% of conversations would outgrow" in " ".join(fleet["warnings"])
    assert sum("would outgrow" in note for note in fleet["notes"]) == 1


def test_options_say_that_a_typed_price_is_not_theirs(views):
    for price, said in (("", False), ("1.80", True)):
        found = views.answer("options", Inputs(**example("size") | SMALL | {"usd_per_gpu_hour": price}))
        assert (LISTED_PRICES in found["answer"]["notes"]) == said


@pytest.mark.parametrize("typed", ["8xH100", "2x RTX 3090", "H100 x 8"])
def test_a_count_of_cards_in_a_name_gets_no_other_card_suggested(views, typed):
    assert "Name the card alone" in ask(views, "predict", gpu=typed)["error"]
