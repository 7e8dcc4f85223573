import json

import pytest

from sweepfit import api
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store
from tests.support.campaigning import engines_alive, starts
from tests.support.tuning import seated

ASKED = {"model": "Qwen/Qwen3-8B", "gpu": "H100", "tpot_target_ms": 30, "budget_minutes": 60}


@pytest.mark.slow
def test_a_spent_budget_claims_no_gain_and_the_same_command_goes_on(tmp_path, cli):
    options = seated(tmp_path, default=2, other=-1) | {"duration_s": 2, "budget_minutes": 0.1}
    flags = {name.replace("_", "-").removesuffix("-s"): value for name, value in options.items()}
    done = cli("tune", *(f"--{name}={value}" for name, value in flags.items()), status=None)
    assert "budget ran out" in done.stderr and "beyond noise" not in done.stdout and not engines_alive(tmp_path)

    before = {point.point_id: point.date for point in store.read_points(options["out"])}
    result = api.tune(**options | {"budget_minutes": 10})
    assert before.items() < {point["point_id"]: point["date"] for point in result["points"]}.items()
    assert result["command"] == "vllm serve fake" and any("the engine crashed" in note for note in result["notes"])
    assert result["report"] and result["users"] == 2 and not result["errors"]


@pytest.mark.slow
def test_a_setting_that_does_not_start_is_noted_and_skipped(tmp_path):
    load = {"input_tokens": None, "turns": 2, "turn_tokens": 16}  # conversations, too
    result = api.tune(**seated(tmp_path, default=14, other=0) | load)
    assert result["command"] == "vllm serve fake" and result["verdict"] == "unconfirmed" and not result["errors"]
    assert any("Skipped" in note and "memory" in note for note in result["notes"])


@pytest.mark.slow
def test_nothing_else_is_tried_if_the_defaults_do_not_start(tmp_path):
    with pytest.raises(SweepfitError, match="memory"):
        api.tune(**seated(tmp_path, default=0, other=8))
    assert len(starts(tmp_path)) == 1


@pytest.mark.slow
def test_a_dry_run_begins_with_the_defaults_and_has_fp8_only_if_allowed(out):
    def planned(**more):
        plan = api.tune(**ASKED, input_tokens=8000, gpus=2, out=out, dry_run=True, **more)
        assert plan["usd"] > 0 and not out.exists()
        return list(dict.fromkeys(level["deployment"] for level in plan["levels"]))

    assert planned()[0] == "Qwen/Qwen3-8B, H100, TP 2" and "fp8" not in json.dumps(planned())
    assert "fp8 KV" in planned(allow_fp8_cache=True)[1]


@pytest.mark.slow
def test_the_defaults_have_a_tp_that_starts_and_a_hopeless_target_is_told(out):
    plan = api.tune(**ASKED | {"tpot_target_ms": 1}, gpus=6, out=out, dry_run=True)
    assert plan["levels"][0]["deployment"] == "Qwen/Qwen3-8B, H100, TP 2, --data-parallel-size 3"
    assert "No setting is predicted to meet" in str(plan["notes"])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tpot_target_ms": None}, "needs a target"),
        ({"budget_minutes": None}, "needs a budget"),
        ({"budget_minutes": -1}, "budget_minutes"),
        ({"rate": [3]}, "Leave out rate"),
        ({"gpus": 4, "tp": 3}, "must divide"),
        ({"flags": "-dp 2"}, "--gpus"),
        ({"flags": "--api-key abc"}, "no key or token"),
        ({"percentile": 90}, "50, 95 or 99"),
        ({"gpu": None, "sky": "runpod"}, "Give --gpu"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(out, change, said):
    with pytest.raises(InputError, match=said):
        api.tune(**ASKED | change, out=out)
    assert not out.exists()
