"""Saved copies of /metrics, vLLM's and SGLang's."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.results.production.demand import iso
from sweepfit.results.production.history import histories, over_time
from sweepfit.results.production.series import NAMES, Sample, parse_page
from sweepfit.results.production.windows import windows
from sweepfit.results.values import checked
from tests.support import SAMPLES
from tests.support.production import MONDAY_S
from tests.support.prometheus import Server

NAMINGS = {
    "unix": lambda replica, at_s: f"{replica}-{at_s}.prom",
    "date": lambda replica, at_s: f"{replica}/{iso(at_s)}.txt",
    "none": lambda replica, at_s: f"{replica}/metrics{at_s % 1000}",
}


def save(folder, name, text, at_s=0):
    (folder / name).parent.mkdir(exist_ok=True, parents=True)
    (folder / name).write_text(text)
    os.utime(folder / name, (at_s, at_s))


@pytest.mark.parametrize("naming", NAMINGS)
def test_dumps_of_two_replicas_with_more_coming_later(tmp_path, out, naming):
    for seconds in ([0, 20, 40, 60, 80], [100, 120]):
        for replica, rate in (("a", 5), ("b", 8)):
            server = Server({}, -21, 200, lambda at_s, rate=rate: rate + 0 * at_s, scrape_s=20)
            for at_s in seconds:
                name = NAMINGS[naming](replica, MONDAY_S + at_s)
                save(tmp_path / "dumps", name, server.page(at_s), MONDAY_S + at_s if naming == "none" else 0)
        found = api.import_results(tmp_path / "dumps", out=out, gpu="H100")
    figures = sorted((one["replica"][-1], one["date"][14:], one["duration_s"], one["request_rate"]) for one in found)
    assert figures == [("a", "00:00Z", 60, 5), ("a", "01:00Z", 60, 5), ("b", "00:00Z", 60, 8), ("b", "01:00Z", 60, 8)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_dumps_saved_on_windows(tmp_path, out, encoding):
    (tmp_path / "dumps").mkdir()
    for minute in range(3):
        page = Server({}, -21, 200, scrape_s=20).page(60 * minute).replace("\n", "\r\n")
        (tmp_path / "dumps" / f"2026-12-14T00.0{minute}.00.{minute}234567Z.txt").write_bytes(page.encode(encoding))
    assert [one["request_rate"] for one in api.import_results(tmp_path / "dumps", out=out)] == [5, 5]


def sglang_page(done):
    """With the labels that SGLang 1.0 gives: two ranks of one engine, priorities, and streamed or not."""
    lines = []
    for rank in "01":
        ranked = f'engine_type="unified",tp_rank="{rank}",pp_rank="0",moe_ep_rank="0",priority='
        lines += [f'num_running_reqs{{{ranked}""}} 12', f'num_running_reqs{{{ranked}"1"}} 7']
        lines += [f'token_usage{{{ranked}""}} 0.25', f'max_total_num_tokens{{{ranked}""}} 90000']
    for streamed, ttft_s in (("true", 0.05), ("false", 0.6)):
        each = {"num_requests_total": 1, "prompt_tokens_total": 800, "generation_tokens_total": 101}
        each |= {"time_to_first_token_seconds_count": 1, "time_to_first_token_seconds_sum": ttft_s}
        lines += [f'{name}{{is_streaming="{streamed}",}} {done / 2 * value}' for name, value in each.items() if done]
    each = {"inter_token_latency_seconds_count{": 100, "inter_token_latency_seconds_sum{": 2}
    each |= {'cached_tokens_total{cache_source="device"': 150, 'cached_tokens_total{cache_source="host"': 50}
    lines += [f"{name}}} {done * value}" for name, value in each.items() if done]
    return "".join("sglang:" + line.replace("{", '{model_name="m",') + "\n" for line in lines)


def test_sglang_from_before_its_first_request(tmp_path, out):
    for minute in range(2):
        save(tmp_path / "dumps", f"{MONDAY_S + 60 * minute}.txt", sglang_page(600 * minute))
    (window,) = api.import_results(tmp_path / "dumps", out=out)
    truth = {"request_rate": 10, "input_tokens": 800, "output_tokens": 101, "cache_hit_measured": 0.25}
    truth |= {"tpot_mean_ms": 20, "ttft_mean_ms": 50, "engine_running": 12, "kv_usage": 0.25, "kv_cache_tokens": 90_000}
    assert {name: window[name] for name in truth} == pytest.approx(truth)
    assert (window["engine"], window["dp"], window["valid"]) == ("sglang", None, True)


def test_under_speculation_tpot_is_of_a_token_and_not_of_a_step(tmp_path, out):
    each = {"num_requests_running": 0, "time_to_first_token_seconds_count": 1, "time_to_first_token_seconds_sum": 0.1}
    each |= {"prompt_tokens_total": 50, "generation_tokens_total": 101, "inter_token_latency_seconds_sum": 1}
    each |= {"inter_token_latency_seconds_count": 40, "spec_decode_num_drafts_total": 40}
    each |= {"spec_decode_num_draft_tokens_total": 120}
    for minute in (1, 2):
        page = "".join(f"vllm:{name} {60 * minute * value}\n" for name, value in each.items())
        save(tmp_path / "dumps", f"{MONDAY_S + 60 * minute}.txt", page)
    (window,) = api.import_results(tmp_path / "dumps", out=out)
    assert (window["tpot_mean_ms"], window["itl_mean_ms"], window["spec_decode"]) == (10, 25, "tokens=3")


def test_one_dump_is_too_few_and_a_stray_one_is_passed_over(cli, tmp_path, out):
    dump = SAMPLES / "wire" / "metrics-0.35.txt"
    assert "takes two dumps" in cli("import", dump, "--out", out, status=2).stderr
    assert "is a dump of /metrics" in cli("check", dump, status=2).stderr
    save(tmp_path, "both.txt", 2 * dump.read_text())
    assert "several dumps" in cli("import", "both.txt", "--out", out, status=2).stderr
    save(tmp_path, "run/mine.csv", "concurrency,output_tok_s\n1,100\n")
    shutil.copy(dump, tmp_path / "run")
    assert len(api.import_results(tmp_path / "run", out=out)) == 1


LINES = st.builds(
    '{}{{le="{}"}} {}'.format,
    st.sampled_from([names[0] for names in NAMES.values()]),
    st.sampled_from(["", "0", "1", "1.0", "5", "+Inf", "x"]),
    st.floats() | st.integers(0, 100),
)


@given(st.lists(st.lists(LINES, max_size=40), min_size=2, max_size=5))
def test_any_counters_give_points_that_can_be_stored_and_read(pages):
    texts = ("\n".join(["vllm:num_requests_running 1", *lines]) for lines in pages)
    samples = [Sample(*one[:3], MONDAY_S + 20 * at) for at, text in enumerate(texts) for one in parse_page(text)]
    found = [window for history in histories(over_time(samples)) for window in windows(history, 60, MONDAY_S)]
    assert found and all(checked(window.known(), "a window").duration_s for window in found)
