import json

import pytest

from sweepfit import api
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store
from tests.support.campaigning import engines_alive, starts
from tests.support.tuning import seated

ASKED = {"model": "Qwen/Qwen3-8B", "gpu": "H100", "tpot_target_ms": 30, "budget_minutes": 60}


@pytest.mark.slow
def test_a_better_setting_is_confirmed_and_nothing_is_measured_twice(tmp_path, cli):
    options = seated(tmp_path, default=2, other=8)
    result = api.tune(**options)
    assert result["verdict"] == "better" and result["gain_lo"] > 0 and not result["errors"]
    assert result["command"].startswith("vllm serve fake --max-num-") and not result["changes_answers"]
    assert [trial["flags"] for trial in result["trials"]].count("the defaults") > 1
    assert result["report"] and len(starts(tmp_path)) == len(result["trials"]) and not engines_alive(tmp_path)

    flags = {name.replace("_", "-").removesuffix("-s"): value for name, value in options.items()}
    said = cli("tune", *(f"--{name}={value}" for name, value in flags.items()), status=None).stdout
    assert result["command"] in said and "beats the defaults, beyond noise" in said
    assert len(starts(tmp_path)) == len(result["trials"])
    assert len(store.read_points(options["out"])) == len(result["points"])


@pytest.mark.slow
@pytest.mark.parametrize(("other", "said"), [(0, "Skipped"), (-1, "the engine crashed")])
def test_a_setting_that_fails_is_noted_and_never_advised(tmp_path, other, said):
    result = api.tune(**seated(tmp_path, default=3, other=other))
    assert result["command"] == "vllm serve fake" and result["verdict"] != "better" and not result["errors"]
    assert any(said in note for note in result["notes"])


@pytest.mark.slow
def test_nothing_else_is_tried_if_the_defaults_do_not_start(tmp_path):
    with pytest.raises(SweepfitError, match="memory"):
        api.tune(**seated(tmp_path, default=0, other=8))
    assert len(starts(tmp_path)) == 1


@pytest.mark.slow
def test_a_spent_budget_claims_no_gain(tmp_path):
    options = seated(tmp_path, default=2, other=8) | {"duration_s": 5, "budget_minutes": 0.25}
    result = api.tune(**options)
    assert result["verdict"] == "unconfirmed" and result["gain"] is None
    assert any("budget ran out" in note for note in result["notes"]) and not engines_alive(tmp_path)


@pytest.mark.slow
def test_a_dry_run_begins_with_the_defaults_and_has_fp8_only_if_allowed(out):
    def planned(**more):
        plan = api.tune(**ASKED, input_tokens=8000, gpus=2, out=out, dry_run=True, **more)
        assert plan["usd"] > 0 and not out.exists()
        return list(dict.fromkeys(level["deployment"] for level in plan["levels"]))

    assert planned()[0] == "Qwen/Qwen3-8B, H100, TP 2" and "fp8" not in json.dumps(planned())
    assert "fp8 KV" in planned(allow_fp8_cache=True)[1]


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
