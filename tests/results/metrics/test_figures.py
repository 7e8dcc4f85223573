"""Figures from requests that are few enough to work by hand."""

from pytest import approx

from sweepfit.configs.workload import Workload
from sweepfit.results import store
from sweepfit.results.metrics.figures import summarize
from sweepfit.results.point import Point
from sweepfit.results.request import Outcome, Request


def row(outcome, due_s, times_s, tokens, asked=5):
    times = {"scheduled_s": due_s, "sent_s": due_s + 0.25, "end_s": times_s[-1]}
    times |= {"first_token_s": times_s[0], "last_token_s": times_s[-1], "chunk_times_s": times_s}
    sizes = {"asked_input_tokens": 10, "asked_output_tokens": asked, "output_tokens": sum(tokens)}
    return Request(outcome=Outcome(outcome), chunk_tokens=tokens, **times, **sizes)


def figures_of(folder, rows, workload=None, **load):
    point = Point(warmup_s=1, duration_s=10, **load)
    store.write_requests(folder / "r.parquet", point, rows)
    return summarize(folder / "r.parquet", point, workload or Workload(), 1e-3)


def test_a_failure_in_the_warm_up_counts(tmp_path):
    rows = [row("ok", 0, [0.5], [5]), row("unfinished", 0, [2, 12], [1, 1])]
    assert figures_of(tmp_path, rows).num_requests == 1
    figures = figures_of(tmp_path, [*rows, row("cut", 0, [0.5], [1])])
    assert (figures.failed, figures.num_requests) == (1, 3)


def test_a_long_unfinished_answer_is_one_request_at_most(tmp_path):
    rows = [row("ok", 1, [2, 3], [5, 5], 10), row("unfinished", 1, [2, 10], [45, 45], 180)]
    assert figures_of(tmp_path, rows, output_tokens=20).req_s == approx(0.15)
    natural = figures_of(tmp_path, rows)
    assert (natural.output_tokens, natural.req_s) == (50, approx(0.2))


def test_a_last_chunk_cut_short_does_not_slow_the_pace(tmp_path):
    assert figures_of(tmp_path, [row("ok", 1, [2, 3, 4], [4, 4, 1])]).tpot_mean_ms == approx(250)


def test_the_wait_for_a_slow_first_token_is_no_pause(tmp_path):
    rows = [row("ok", at_s, [at_s + 3, at_s + 3.1], [1, 4]) for at_s in (1.005, 4.105, 7.205)]
    assert figures_of(tmp_path, rows).pause_share == 0
    assert figures_of(tmp_path, [*rows, row("ok", 0, [0.1, 0.2], [1, 4])]).pause_share > 0.8


def test_a_window_shorter_than_the_wait_gives_no_ttft(tmp_path):
    rows = [row("ok", 0, [1.1, 1.2], [1, 4]), row("unfinished", 0.5, [12], [1])]
    figures = figures_of(tmp_path, rows, concurrency=2, output_tokens=5)
    assert (figures.latency_basis, figures.ttft_mean_ms) == ("little", None)


def test_figures_from_rows_worked_by_hand(tmp_path):
    rows = [
        row("ok", 1, [2, 3, 4], [1, 2, 2]),
        row("cut", 1, [1.5, 1.6], [50, 50]),
        row("stalled", 2, [2.5, 5], [1, 1]),
        row("unfinished", 6, [9, 10, 12], [1, 1, 2]),
    ]
    figures = figures_of(tmp_path, rows, Workload(ttft_target_ms=2000), output_tokens=5)
    expected = {
        "output_tok_s": 0.7,  # none from the failures, and not the two after the window
        "req_s": (1 + 2 / 5) / 10,
        "goodput_req_s": (1 + 2 / 5) / 10 / 2,
        "ttft_mean_ms": 2000,  # from when each was due, not from when it was sent
        "tpot_mean_ms": 1000 * (2 + 1 + 1) / (4 + 1 + 1),
        "itl_mean_ms": 1000,
        "success_rate": 0.5,
        "timeouts": 1,
        "errors": 1,
        "client_lag_ms": 250,
    }
    assert {name: getattr(figures, name) for name in expected} == approx(expected)
