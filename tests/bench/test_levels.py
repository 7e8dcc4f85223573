"""Windows, metrics and workloads, against a simulated batching server whose true timing is known."""

import asyncio

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from sweepfit.bench.level import OutOfTime
from sweepfit.results import store
from tests.support.simulated_server import Engine, simulate

# Every step takes 10 ms, whatever it holds.
STEADY = {"weights_ms": 10, "token_ms": 0, "kv_token_ms": 0}


def codes(point):
    return {flag.code for flag in point.flags}


@pytest.mark.slow
def test_a_short_level_agrees_with_a_long_one_and_a_start_together_does_not(tmp_path):
    load = {"concurrency": [64], "input_tokens": 4000, "output_tokens": 1000}
    (long,) = simulate(Engine(), tmp_path, **load, warmup_s=60, duration_s=200)
    (short,) = simulate(Engine(), tmp_path, **load)
    (together,) = simulate(Engine(), tmp_path, **load, start="together", lengths="fixed", warmup_s=8, duration_s=15)
    assert short.extra["spent_s"] < long.extra["spent_s"] / 4
    for name in ("output_tok_s", "tpot_mean_ms"):
        assert getattr(short, name) == approx(getattr(long, name), rel=0.03)
        assert getattr(short, f"{name}_lo") <= getattr(long, name) <= getattr(short, f"{name}_hi")
        assert getattr(together, name) != approx(getattr(long, name), rel=0.1)


def test_known_timing_and_an_exact_window(tmp_path):
    (point,) = simulate(Engine(**STEADY), tmp_path, concurrency=[8], output_tokens=100, warmup_s=3, duration_s=20)
    assert (point.warmup_s, point.duration_s, point.latency_basis) == (3, 20, "measured")
    for name in ("tpot_mean_ms", "tpot_p99_ms", "itl_mean_ms", "itl_p50_ms"):
        assert getattr(point, name) == approx(10)
    assert point.e2e_mean_ms == approx(point.ttft_mean_ms + 990, rel=0.02)
    assert point.req_s * point.e2e_mean_ms / 1e3 == approx(8, rel=0.02)
    assert sum(point.tokens_each_s) == approx(20 * point.output_tok_s)
    assert (point.valid, point.failed, point.unfinished > 0) == (True, 0, True)
    assert point.client_output_tokens == point.server_output_tokens


@pytest.mark.slow
def test_the_warm_up_stays_out_of_the_window(tmp_path):
    cold = Engine(**STEADY, freeze=lambda now_s: 0.09 * (now_s < 7))
    (point,) = simulate(cold, tmp_path, concurrency=[4], output_tokens=50, warmup_s=8, duration_s=5)
    assert (point.tpot_p99_ms, point.itl_p99_ms) == (approx(10), approx(10))
    assert point.ttft_p99_ms < 21
    assert point.e2e_p99_ms < 600


@pytest.mark.slow
def test_one_slow_user_still_gives_a_ttft(tmp_path):
    (point,) = simulate(Engine(weights_ms=80, token_ms=0, kv_token_ms=0), tmp_path, concurrency=[1], duration_s=5)
    assert (point.latency_basis, point.e2e_p50_ms) == ("derived", None)
    assert point.e2e_mean_ms == approx(80_000, rel=0.01)


@pytest.mark.parametrize("limit", [{"max_num_seqs": 16}, {"kv_cache_tokens": 24_000}])
@pytest.mark.slow
def test_a_long_queue_is_not_judged_by_its_lucky_requests(tmp_path, limit):
    load = {"concurrency": [128], "max_duration_s": 30}
    (long,) = simulate(Engine(**limit), tmp_path, **load, warmup_s=200, duration_s=400)
    (short,) = simulate(Engine(**limit), tmp_path, **load)
    assert (short.latency_basis, long.latency_basis) == ("little", "measured")
    assert (short.valid, short.failed, short.ttft_p99_ms) == (True, 0, None)
    assert long.ttft_mean_ms > 30_000  # past the stall limit: queued, not stalled
    for name in ("output_tok_s", "ttft_mean_ms", "e2e_mean_ms"):
        assert getattr(short, name) == approx(getattr(long, name), rel=0.05)
    for name in ("ttft_mean_ms", "tpot_mean_ms"):
        assert getattr(short, f"{name}_lo") <= getattr(long, name) <= getattr(short, f"{name}_hi")


@pytest.mark.slow
def test_pauses_are_found_and_long_prompts_are_not_pauses(tmp_path):
    pausing = Engine(freeze=lambda now_s: 1.2 * (now_s > 3 and now_s % 3 < 0.05))
    (point,) = simulate(pausing, tmp_path, concurrency=[128], duration_s=12)
    assert not point.valid
    assert "server_pauses" in codes(point)
    assert point.longest_pause_ms == approx(1200, abs=300)
    slow_prompts = {"input_tokens": 16_000, "output_tokens": 100, "concurrency": [1, 8], "duration_s": 20}
    assert [point.pause_share for point in simulate(Engine(token_ms=0.1), tmp_path, **slow_prompts)] == [0, 0]


@pytest.mark.slow
def test_a_level_that_paused_while_cold_is_measured_again(tmp_path):
    compiling = Engine(freeze=lambda now_s: 1.2 * (3 < now_s < 20 and now_s % 3 < 0.05))
    (point,) = simulate(compiling, tmp_path, concurrency=[32])
    assert (point.valid, point.pause_share) == (True, 0)
    assert "measured again" in point.note


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
@pytest.mark.slow
def test_open_loop_arrivals(tmp_path, arrivals, variation):
    (point,) = simulate(Engine(**STEADY), tmp_path, rate=[50], arrivals=arrivals, output_tokens=20, duration_s=60)
    gaps_s = np.diff(np.sort(pd.read_parquet(tmp_path / "requests")["scheduled_s"]))
    assert gaps_s.std() / gaps_s.mean() == approx(variation, abs=0.15)
    assert (point.load_mode, point.valid, point.req_s) == ("open", True, approx(50, rel=0.1))


@pytest.mark.slow
def test_an_open_loop_past_capacity_shows_its_queue(tmp_path):
    load = {"rate": [2, 12], "output_tokens": 100, "ttft_target_ms": 500, "duration_s": 30}
    easy, over = simulate(Engine(**STEADY, max_num_seqs=8), tmp_path, **load)
    assert easy.goodput_req_s == easy.req_s
    assert over.goodput_req_s < 0.2 * over.req_s
    assert {"overloaded", "drift"} <= codes(over)


@pytest.mark.parametrize(
    ("lengths", "variation"), [("fixed", 0), ("jitter", 0.06), ("uniform", 0.29), ("lognormal", 0.66)]
)
@pytest.mark.slow
def test_lengths_keep_their_mean(tmp_path, lengths, variation):
    load = {"concurrency": [64], "input_tokens": 200, "output_tokens": 50, "duration_s": 15}
    (point,) = simulate(Engine(**STEADY), tmp_path, **load, lengths=lengths)
    asked = pd.read_parquet(tmp_path / "requests").query("not part_way")
    assert asked["asked_input_tokens"].mean() == approx(200, rel=0.04)
    assert asked["asked_output_tokens"].mean() == approx(50, rel=0.04)
    assert asked["asked_output_tokens"].std() / 50 == approx(variation, abs=0.05)
    assert point.valid


@pytest.mark.slow
def test_a_deadline_cuts_a_window_short_or_leaves_no_point(tmp_path):
    (point,) = simulate(Engine(), tmp_path, deadline=14, concurrency=[16])
    assert 5 <= point.duration_s < 10
    with pytest.raises(OutOfTime):
        simulate(Engine(), tmp_path, deadline=14, concurrency=[16], duration_s=30)
    assert len(store.read_points(tmp_path)) == len(list((tmp_path / "requests").iterdir())) == 1


@pytest.mark.slow
def test_a_prompt_that_takes_longer_than_the_stall_limit_is_no_stall(tmp_path):
    (point,) = simulate(Engine(token_ms=5), tmp_path, concurrency=[1], input_tokens=8000, output_tokens=20)
    assert (point.failed, point.ttft_mean_ms) == (0, approx(40_000, rel=0.01))


@pytest.mark.slow
def test_an_open_loop_is_full_before_its_window_opens(tmp_path):
    (point,) = simulate(Engine(**STEADY), tmp_path, rate=[10], arrivals="constant", warmup_s=1, duration_s=5)
    assert (point.req_s, "overloaded" in codes(point)) == (approx(10, rel=0.05), False)


@pytest.mark.slow
def test_a_level_waits_for_the_requests_of_the_last(tmp_path):
    class Busy(Engine):
        async def page(self, *_, **__):
            return f"vllm:num_requests_running {int(asyncio.get_running_loop().time() < 12)}\n"

    load = {"concurrency": [1], "warmup_s": 0, "duration_s": 2}
    (idle,), (busy,) = (simulate(kind(**STEADY), tmp_path, **load) for kind in (Engine, Busy))
    assert busy.extra["spent_s"] > idle.extra["spent_s"] + 10
