"""The small step model, for what has no description. Its truth is the scheduler, on a step time of another form."""

import itertools
from functools import cache

import numpy as np
import pytest

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.fit.stand_ins import with_stand_in
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.model.block_pool import BlockPool
from sweepfit.predict.model.scheduler import Request, Scheduler, run
from sweepfit.results.point import Point
from sweepfit.web.prediction import prediction
from tests.support.predicting import FIGURES, LEVELS, LLAMA, ask, calibrated, point, write
from tests.support.real_scheduler import figures

pytestmark = pytest.mark.slow
SERVER = {
    "model": "ours",
    "gpu": "NPU",
    "max_num_seqs": 128,
    "max_num_batched_tokens": 2048,
    "kv_cache_tokens": 200_000,
}


def step_ms(work):
    return 20 + 0.3 * work.sequences + 0.08 * work.prompt_tokens + 4e-4 * work.context_tokens + 1e-5 * work.prompt_pairs


@cache
def level(users, prompt=200, output=100):
    rng = np.random.default_rng(0)
    first = (Request(prompt, max(2, output * user // users)) for user in range(users))
    later = (Request(prompt, round(output * rng.uniform(0.9, 1.1))) for _ in range(12 * users + 20))
    ended = run(Scheduler(BlockPool(200_000), 128, 2048), [itertools.chain(first, later)] * users, step_ms, 3)
    rows = sorted((one.sent_ms, one.first_token_ms, one.last_token_ms, one.output_tokens) for one in ended)
    speeds = dict(zip(FIGURES, figures(np.array(rows), endless=True).values(), strict=False))
    return SERVER | {"concurrency": users, "input_tokens": prompt, "output_tokens": output} | speeds


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    return api.fit(write(folder / "npu.csv", [level(users) for users in LEVELS]), out=folder / "calibration.json")


def width(answer):
    return answer["pred_output_tok_s_hi"] / answer["pred_output_tok_s_lo"]


def test_answers_between_the_levels(fitted):
    answer = ask(fitted["calibration"])
    assert (answer["gpu"], answer["basis"], fitted["curves"]) == ("NPU", "interpolated", [])
    assert "small step model" in answer["assumed"]
    for name in FIGURES[:2]:
        assert answer[f"pred_{name}"] == pytest.approx(level(48)[name], rel=0.04)
    assert [score["method"] for score in fitted["held_out"]] == ["small step model"] * 3


@pytest.mark.parametrize("lengths", [(1600, 100), (200, 800), (25, 100)])
def test_a_sweep_at_one_length_gives_others_a_wide_interval_that_holds_the_truth(fitted, lengths):
    answer = ask(fitted["calibration"], input_tokens=lengths[0], output_tokens=lengths[1])
    assert answer["pred_output_tok_s_lo"] < level(48, *lengths)["output_tok_s"] < answer["pred_output_tok_s_hi"]
    assert width(answer) > 1.1 * width(ask(fitted["calibration"]))


def test_three_lengths_pin_a_fourth():
    lengths = [(200, 100), (2000, 50), (100, 1000)]
    calibration = calibrated([level(users, *pair) for pair in lengths for users in (2, 16, 64)])
    answer = ask(calibration, input_tokens=1000, output_tokens=400)
    for name in FIGURES[:2]:
        assert answer[f"pred_{name}"] == pytest.approx(level(48, 1000, 400)[name], rel=0.05)


def test_sizes_a_fleet(fitted):
    demand = {"rate": 200, "input_tokens": 200, "output_tokens": 100}
    fleet = api.size(model="ours", calibration=fitted["calibration"], **demand)
    assert fleet["gpu"] == "NPU"
    assert fleet["gpus"] == pytest.approx(200 * 100 / level(128)["output_tok_s"], abs=1.5)


@pytest.mark.parametrize("flags", [{"gpu": "H100"}, {"tp": 2}, {"kv_dtype": "fp8"}, {"draft_model": "mtp"}])
def test_says_nothing_of_other_hardware_or_settings(fitted, flags):
    with pytest.raises(InputError, match="no description"):
        ask(fitted["calibration"], model="ours", **flags)
    with pytest.raises(InputError, match="no description"):
        api.size(model="ours", tokens_per_day="1B", calibration=fitted["calibration"], **flags)


def test_moves_no_described_deployment(fitted):
    assert ask(fitted["calibration"], **LLAMA) == ask(**LLAMA)


def test_a_batch_that_the_points_filled_is_the_cap_if_none_was_recorded():
    unstated = {"max_num_seqs": None, "kv_cache_tokens": None}
    answer = ask(calibrated([level(users) | unstated for users in (1, 16, 64, 256)]), concurrency=512)
    assert answer["pred_tpot_mean_ms"] == pytest.approx(level(256)["tpot_mean_ms"], rel=0.06)
    assert "max_num_seqs was not recorded" in answer["assumed"]


def test_points_that_no_step_model_fits_get_a_curve():
    rows = [point(users, gpu="CPU", tpot_mean_ms=100 / users**0.5, output_tok_s=10 * users**1.5) for users in LEVELS]
    calibration = calibrated(rows)
    assert (len(calibration.curves), calibration.measured) == (1, [])


def test_the_calculator_draws_it(fitted):
    given = {"model": "ours", "gpu": "NPU", "rate": 5, "input_tokens": 400, "output_tokens": 50}
    shown = prediction(given, load_calibration(fitted["calibration"]), None, full=True)
    assert shown["row"]["stable"] and len(shown["curves"][0]["curve"]) > 5


def test_thinking_users_are_no_queue():
    talk = {"model": "mine", "gpu": "box", "turns": 3, "turn_tokens": 100, "output_tokens": 50, "think_s": 10}
    speeds = [
        {"concurrency": n, "tpot_mean_ms": 20, "ttft_mean_ms": 20, "output_tok_s": 50 * n / 11} for n in (11, 33, 99)
    ]
    assert with_stand_in([Point(**talk, **one) for one in speeds])[0].deployment.max_num_seqs == 128
