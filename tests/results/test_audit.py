import copy
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.results import audit as rules
from sweepfit.results.audit.flags import FLAGS, OUTCOME_ADVICE, flag
from sweepfit.results.point import FlagCode, Point
from sweepfit.results.request import FAILURES
from sweepfit.results.sweeps import is_conversation, summary, sweeps
from sweepfit.results.table import KINDS


def level(users=32, tok_s=3200.0, **changes):
    """A sound point, which obeys Little's law."""
    e2e = 1000 * users * 100 / tok_s
    point = {"sweep_id": "s", "load_mode": "steady", "concurrency": users, "input_tokens": 1000, "output_tokens": 100}
    point |= {"output_tok_s": tok_s, "req_s": tok_s / 100, "e2e_mean_ms": e2e, "ttft_mean_ms": 50.0}
    return point | {"tpot_mean_ms": (e2e - 50) / 99, "num_requests": 1000, "failed": 0, "duration_s": 30.0} | changes


def audit(rows):
    return rules.audit(map(Point.from_row, rows))


def codes(*points):
    return [[flag.code for flag in point.flags] for point in audit(points)]


@pytest.mark.parametrize(
    ("code", "valid", "fault", "near_miss"),
    [
        ("nothing_measured", False, {"output_tok_s": 0.0}, {"output_tok_s": None}),
        ("failures", False, {"failed": 11}, {}),
        ("failures", False, {"failed": 1000, "output_tok_s": 0.0}, {}),
        ("failures", False, {"failed": None, "success_rate": 0.9}, {"success_rate": 1.0}),
        ("failures", True, {"failed": 10}, {}),
        ("missing_tokens", False, {"load_mode": "closed", "output_tok_s": 2500}, {"load_mode": "closed"}),
        ("concurrency_not_reached", False, {"mean_in_flight": 20}, {"mean_in_flight": 31}),
        ("concurrency_not_reached", False, {"e2e_mean_ms": 600}, {"e2e_mean_ms": 900}),
        ("concurrency_not_reached", False, {"num_requests": 8}, {"num_requests": 32}),
        ("littles_law", False, {"e2e_mean_ms": 1500}, {"e2e_mean_ms": 1500, "latency_basis": "little"}),
        ("littles_law", False, {"e2e_mean_ms": 600, "mean_in_flight": 32}, {"e2e_mean_ms": 1100}),
        ("client_lag", False, {"client_lag_ms": 120}, {"client_lag_ms": 4}),
        ("client_busy", True, {"client_lag_ms": 8}, {"client_lag_ms": 1.5, "ttft_mean_ms": 5}),
        ("client_busy", True, {"client_cpu_share": 0.97}, {"client_cpu_share": 0.6}),
        ("server_pauses", False, {"pause_share": 0.2}, {"pause_share": 0.01}),
        ("server_pauses", True, {"pause_share": 0.05}, {"pause_share": 0.0, "tokens_each_s": [900, 0, 900]}),
        (
            "server_pauses",
            False,
            {"tokens_each_s": [900, 10, 900]},
            {"tokens_each_s": [900, 10, 900], "load_mode": "closed"},
        ),
        ("buffered", False, {"first_burst_chunks": 60}, {"first_burst_chunks": 2}),
        ("drift", True, {"ttft_drift": 0.6}, {"throughput_drift": -0.05}),
        ("drift", True, {"tokens_each_s": [90, 91, 90, 70, 71, 70]}, {"tokens_each_s": [90, 60, 95, 70, 55, 90]}),
        ("cache_hits", True, {"cache_hit_measured": 0.5}, {"cache_hit_measured": 0.5, "prompt_source": "file"}),
        (
            "cache_misses",
            True,
            {"cache_hit": 0.7, "cache_hit_measured": 0},
            {"cache_hit": 0.7, "cache_hit_measured": 0.69},
        ),
        ("prompt_length", True, {"input_tokens_measured": 128}, {"input_tokens_measured": 1020}),
        (
            "random_tokens",
            True,
            {"prompt_source": "random_ids", "model": "openai/gpt-oss-20b"},
            {"prompt_source": "random_ids", "model": "meta-llama/Llama-3.1-8B"},
        ),
        (
            "random_tokens",
            True,
            {"prompt_source": "trace", "spec_decode": "ngram"},
            {"prompt_source": "file", "spec_decode": "ngram"},
        ),
        (
            "prompt_length",
            True,
            {"input_tokens_measured": 1100, "workload": '{"lengths": "fixed", "name": "uniform"}'},
            {"input_tokens_measured": 1100, "workload": '{"lengths": "uniform"}', "ttft_samples": 100},
        ),
        ("irregular_load", True, {"irregular_load": "a ramp", "mean_in_flight": 2}, {}),
        ("preemption", True, {"preemptions": 3}, {"preemptions": 0}),
        ("throttled", True, {"throttled_share": 0.5}, {"throttled_share": 0.02}),
        (
            "other_traffic",
            True,
            {"client_output_tokens": 9000, "server_output_tokens": 12000},
            {"client_output_tokens": 9000, "server_output_tokens": 9100},
        ),
        ("server_counter", True, {"client_output_tokens": 9000, "server_output_tokens": 4000}, {}),
        ("server_counter", True, {"server_restarted": True}, {"server_restarted": False}),
        ("outside_engine", True, {"api_cpu_share": 0.98}, {"api_cpu_share": 0.5}),
        (
            "outside_engine",
            True,
            {"engine_running": 18, "ttft_mean_ms": 500},
            {"engine_running": 18, "engine_waiting": 13, "ttft_mean_ms": 500},
        ),
        ("overloaded", True, {"load_mode": "open", "request_rate": 50}, {"load_mode": "open", "request_rate": 34}),
    ],
)
def test_a_rule_fires_on_its_fault_and_not_beside_it(code, valid, fault, near_miss):
    (point,) = audit([level(**fault)])
    assert ([flag.code for flag in point.flags], point.valid) == ([code], valid)
    assert all(vars(point.flags[0]).values())
    assert codes(level(**near_miss)) == [[]]


def test_a_point_with_no_measurement_is_invalid():
    assert codes({"model": "m", "concurrency": 4}) == [["nothing_measured"]]


def test_throughput_beyond_the_hardware():
    # 16 GB of weights over 3.35 TB/s is about 220 steps a second.
    on_h100 = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100"}
    assert codes(level(1, 400, **on_h100)) == [["beyond_hardware"]]
    assert codes(level(1, 400, **on_h100, output_tok_s=None, req_s=None)) == [["beyond_hardware"]]
    assert codes(on_h100 | {"concurrency": 1, "output_tok_s": 400}) == [["beyond_hardware"]]
    too_large = {"model": "meta-llama/Llama-3.1-70B", "gpu": "H100", "weight_dtype": "bf16"}
    assert codes(level(1, 10, **too_large, tp=1)) == [["beyond_hardware"]]
    assert codes(level(1, 10, **too_large)) == [[]]
    for sound in (level(1, 180, **on_h100), level(1, 400, **on_h100, tp=4), level(1, 400, model="mine", gpu="H100")):
        assert codes(sound) == [[]]


def test_a_long_prompt_explains_silence():
    assert codes(level(tokens_each_s=[900, 10, 900], ttft_mean_ms=900)) == [[]]


def test_the_drain_of_a_short_run_is_no_stall():
    assert codes(level(load_mode="closed", num_requests=32, e2e_mean_ms=550)) == [[]]


@pytest.mark.parametrize("outcome", FAILURES)
def test_failures_are_explained_by_their_outcome(outcome):
    outcomes = [{"outcome": "ok", "count": 900, "example": None}, {"outcome": outcome, "count": 100, "example": "x"}]
    (flag,) = audit([level(failed=100, outcomes=outcomes)])[0].flags
    assert (flag.cause, flag.advice) == (FAILURES[outcome], OUTCOME_ADVICE[outcome])


def test_a_jump_blames_the_upper_level_unless_its_requests_have_proof():
    assert codes(level(8, 500), level(16, 1400), level(32, 1900)) == [[], ["superlinear"], []]
    proof = {"client_version": "1", "outcomes": [{"outcome": "ok", "count": 1000, "example": None}]}
    assert codes(level(8, 500, **proof), level(16, 1400, **proof)) == [["slow_level"], []]


def test_a_jump_inside_the_intervals_is_noise():
    low, high = ({"concurrency": users, "output_tok_s": tok_s} for users, tok_s in ((1, 30), (2, 90)))
    assert codes(low, high) == [[], ["superlinear"]]
    assert codes(low | {"output_tok_s_hi": 35}, high | {"output_tok_s_lo": 80}) == [[], []]


def test_proven_answers_may_be_of_any_length():
    proof = {"client_version": "1", "outcomes": [{"outcome": "ok", "count": 1000, "example": None}]}
    sweep = [level(8, 800), level(16, 1600), level(32, 3200, output_tokens=95)]
    assert codes(*sweep)[2] == ["missing_tokens"]
    assert codes(*(point | proof for point in sweep))[2] == []


def test_the_right_side_is_blamed():
    silence = {"pause_share": 0.2, "longest_pause_ms": 6000}
    assert codes(level(**silence, client_lag_ms=1200), level(**silence)) == [["client_lag"], ["server_pauses"]]
    assert codes(level(failed=900, mean_in_flight=16)) == [["failures"]]


def test_a_failed_level_does_not_condemn_its_clean_neighbour():
    assert codes(level(8, 800), level(16, 300, failed=500), level(32, 2400)) == [[], ["failures", "collapse"], []]


def test_dropped_work_shows_in_requests_a_second_when_tokens_hide_it():
    low, high = ({"concurrency": users, "output_tok_s": 900, "req_s": rate} for users, rate in ((8, 3), (16, 8)))
    assert codes(low, high) == [[], ["superlinear"]]


def test_the_warnings_across_a_sweep():
    assert codes(level(8, 1000), level(16, 1500), level(32, 1100)) == [[], [], ["collapse"]]
    assert codes(level(8, 1000), level(16, 1010), level(32, 1600)) == [[], [], ["recovery"]]
    assert codes(*({"concurrency": c, "e2e_mean_ms": e2e} for c, e2e in ((8, 900), (16, 600)))) == [
        [],
        ["latency_falls"],
    ]
    assert codes(level(8, 1000), level(8, 1300)) == [["repeats_disagree"]] * 2
    assert codes(level(8, 1000, output_tok_s_hi=1200), level(8, 1300, output_tok_s_lo=1150)) == [[], []]


@pytest.mark.parametrize(
    ("curve", "knee", "trusted"),
    [((100, 190, 340, 600), None, 8), ((100, 190, 200, 205), 2, 8), ((100, 190, 200, 120), 2, 4)],
)
def test_the_knee_and_the_highest_trusted_level(curve, knee, trusted):
    about = summary(audit(level(users, tok_s) for users, tok_s in zip((1, 2, 4, 8), curve, strict=True)))
    assert (about.knee, about.highest_trusted) == (knee, trusted)


def test_the_audit_is_pure_and_ignores_old_verdicts_and_labels():
    points = [Point.from_row(level(valid=False, flags=[vars(flag("drift", "old"))], suspect="looks wrong"))]
    before = copy.deepcopy(points)
    (audited,) = rules.audit(points)
    assert (audited.valid, audited.flags, points) == (True, [], before)


def test_every_flag_is_explained():
    assert set(FLAGS) == set(get_args(FlagCode)) - {"few_samples"}  # which only a window of production gets


def _values(kind):
    if kind.maximum == 1:
        return st.sampled_from([0.0, 0.5, 1.0])
    return st.sampled_from([0, 1, 2, 1000] if kind.type is int else [0.0, 1e-9, 1.0, 50.0, 1e15])


_NUMBERS = {name: _values(kind) for name, kind in KINDS.items() if kind.type in (int, float)}


@pytest.mark.slow
@given(
    st.lists(
        st.fixed_dictionaries(
            {"sweep_id": st.just("s")}, optional=_NUMBERS | {"load_mode": st.sampled_from(["steady", "closed", "open"])}
        ),
        max_size=4,
    )
)
def test_any_columns_can_be_audited(points):
    audited = audit(points)
    assert all(point.valid == all(flag.severity == "warning" for flag in point.flags) for point in audited)
    assert sum(summary(sweep).points for sweep in sweeps(audited)) == len(points)


def test_a_files_own_column_named_workload_makes_nobody_think():
    assert codes(level(workload="chat")) == [[]]
    assert not is_conversation(Point.from_row(level(workload="chat", turns=3)))


def test_littles_law_allows_for_users_who_think():
    talk = {"turns": 6, "think_s": 3.0, "duration_s": 300.0, "mean_in_flight": 32.0}
    assert codes(level(**talk) | {"concurrency": 128}) == [[]]  # 32 req/s for 1 s, and for 3 s
    assert codes(level(**talk) | {"concurrency": 200}) == [["concurrency_not_reached"]]
    assert codes(level(**talk) | {"concurrency": 80}) == [["littles_law"]]


@pytest.mark.parametrize(
    ("server", "hit", "code"),
    [
        ({"prefix_caching": "true"}, 0.01, "cache_cliff"),
        ({"prefix_caching": "false"}, None, "cache_misses"),
        ({"kv_cache_tokens": 10**8}, 0.2, "cache_misses"),
    ],
)
def test_only_a_full_cache_is_a_cliff(server, hit, code):
    talk = {"turns": 6, "turn_tokens": 200, "input_tokens": 1200} | server
    below, past = codes(
        level(**talk, cache_hit_measured=hit and 0.83), level(64, 1600.0, **talk, cache_hit_measured=hit)
    )
    assert code in past and "cache_cliff" not in below
