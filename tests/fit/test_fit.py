"""Fitting, and predicting from a fit, as a user does it."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.fit.calibrate import calibrate
from sweepfit.fit.pooled import errors_of
from sweepfit.fit.ship import OWN_POINTS, from_scratch, reference_points
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.results.load import load_points
from tests.support import SAMPLES

SAMPLE = SAMPLES / "calibration-v1.json"
LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100"}
LEVELS = (1, 4, 16, 32, 64, 128)
FIGURES = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")


def point(users, **labels):
    """From a made-up server that is much slower than the shipped answer, and owes nothing to our model."""
    tpot, ttft = 10 + 0.15 * users, 80 + 1.2 * users
    figures = {"output_tok_s": users * 1e6 / (ttft + 999 * tpot), "tpot_mean_ms": tpot, "ttft_mean_ms": ttft}
    return LLAMA | {"input_tokens": 1000, "output_tokens": 1000, "concurrency": users} | figures | labels


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def ask(calibration=None, **flags):
    return api.predict(calibration=calibration, tails=False, **{"concurrency": 48} | flags)[0]


def width(answer):
    return np.log(answer["pred_tpot_mean_ms_hi"] / answer["pred_tpot_mean_ms_lo"])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    return api.fit(write(folder / "six.csv", [point(users) for users in LEVELS]), out=folder / "calibration.json")


@pytest.fixture(scope="module")
def curve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curve")
    points = [point(users, model="tiny", gpu="CPU") for users in LEVELS]
    return api.fit(write(folder / "cpu.csv", points), out=folder / "calibration.json")


def test_six_points_are_enough(fitted):
    truth, before, after = point(48), ask(**LLAMA), ask(fitted["calibration"])
    assert before["pred_tpot_mean_ms"] < 0.75 * truth["tpot_mean_ms"]
    for name, tolerance in zip(FIGURES, (0.04, 0.04, 0.12), strict=True):
        assert after[f"pred_{name}"] == pytest.approx(truth[name], rel=tolerance)
        assert after[f"pred_{name}_lo"] < truth[name] < after[f"pred_{name}_hi"]
    assert width(after) < width(before) / 2
    assert all(score["median_error"] < score["uncalibrated_median_error"] / 3 for score in fitted["held_out"])


def test_every_answer_names_its_basis(fitted):
    file = fitted["calibration"]
    asked = [ask(file, concurrency=32), ask(file), ask(file, input_tokens=8000), ask(file, **LLAMA, tp=2), ask(**LLAMA)]
    assert [a["basis"] for a in asked] == ["measured", "interpolated", "extrapolated", "transferred", "specifications"]
    assert width(asked[2]) > 1.5 * width(asked[1])
    assert ask(**LLAMA, tp=2)["pred_tpot_mean_ms"] < asked[3]["pred_tpot_mean_ms"]
    assert ask(file, model="Llama-3.1-8B-Instruct", gpu="NVIDIA H100 80GB HBM3")["basis"] == "interpolated"


def test_advises_what_the_sweep_did_not_cover(fitted):
    best = fitted["measure_next"][0]
    assert best["input_tokens"] != 1000 or best["concurrency"] not in LEVELS
    assert best["narrows_by"] > 0.05


@pytest.mark.parametrize("bad_level", [1, 32, 128])
def test_one_bad_point_does_no_harm(bad_level):
    points = [point(users) for users in (*LEVELS, 8)]
    bad = points[LEVELS.index(bad_level)]
    bad |= {"output_tok_s": bad["output_tok_s"] / 3, "tpot_mean_ms": bad["tpot_mean_ms"] * 3}
    calibration = calibrate(points, validate=bad_level == 32)
    assert ask(calibration)["pred_tpot_mean_ms"] == pytest.approx(point(48)["tpot_mean_ms"], rel=0.06)
    assert [found["load"] for found in calibration.about["outliers"]] == ["32 users"] * (bad_level == 32)


def test_real_points_calibrate_an_unknown_card():
    """Our H200's points, labelled as an unknown card whose data sheet overstates it."""
    points = [p for p in load_points(OWN_POINTS) if "Llama" in p["model"] and not p.get("suspect")]
    faster = "bandwidth_gb_s=6000,memory_gib=140,tflops=1500"
    calibration = calibrate([p | {"gpu": faster} for p in points[::5]])
    rest = [p for i, p in enumerate(points) if i % 5 and p.get("tpot_mean_ms") and p["load_mode"] == "steady"]
    loads = ("concurrency", "input_tokens", "output_tokens", "cache_hit")
    found = [
        ask(calibration, **{name: p[name] for name in loads})["pred_tpot_mean_ms"] / p["tpot_mean_ms"] for p in rest
    ]
    assert np.median(abs(np.log(found))) < 0.04


def test_no_points_give_the_shipped_answer():
    assert ask(calibrate([]), **LLAMA) == ask(**LLAMA)


def test_names_what_it_leaves_out(sweepfit, tmp_path):
    points = [point(1), point(4), point(8, suspect="noisy neighbour"), point(16, failed=30, num_requests=100)]
    write(tmp_path / "runs.csv", [*points, point(2, model="Llama-3.1-70B")])
    shown = sweepfit("fit", "runs.csv", "--out", "fit.json", status=3).stdout
    for text in ("Fitted 2 points", "8 users: suspect: noisy neighbour", "16 users: invalid", "does not fit"):
        assert text in shown
    assert len(load_calibration(tmp_path / "fit.json").measured[0].points) == 2
    assert "point at 8 users was left out" in ask(tmp_path / "fit.json", concurrency=8)["assumed"]
    assert ask(tmp_path / "fit.json", concurrency=4)["assumed"] is None


def test_never_overwrites_results_or_writes_an_empty_fit(tmp_path):
    runs = write(tmp_path / "runs.csv", [point(1, suspect="cold")])
    with pytest.raises(InputError, match="is not a calibration"):
        api.fit(runs, out=runs)
    with pytest.raises(InputError, match="none of the 1 points"):
        api.fit(runs, out=tmp_path / "fit.json")
    assert [path.name for path in tmp_path.iterdir()] == ["runs.csv"]


def test_a_device_with_no_description_gets_a_curve(curve):
    answer = ask(curve["calibration"])
    for name in FIGURES:
        assert answer[f"pred_{name}"] == pytest.approx(point(48)[name], rel=0.03)
        assert answer[f"pred_{name}_lo"] < point(48)[name] < answer[f"pred_{name}_hi"]
    assert (answer["gpu"], answer["basis"]) == ("CPU", "interpolated")
    assert "on CPU" in answer["basis_note"]
    assert [score["method"] for score in curve["held_out"]] == ["curve"] * 3


@pytest.mark.parametrize("flags", [{"input_tokens": 4000}, {"concurrency": 4000}, {"gpu": "H100"}, {"tp": 2}])
def test_a_curve_answers_only_for_what_was_swept(curve, flags):
    with pytest.raises(InputError):
        ask(curve["calibration"], **flags)


@pytest.mark.parametrize("labels", [{"gpu": "CPU"}, {"gpu": None}, {"engine": "llama.cpp"}])
def test_points_that_are_not_of_a_gpu_server_calibrate_none(labels):
    calibration = calibrate([point(users, **labels) for users in LEVELS[:3]])
    assert len(calibration.curves) == 1
    assert ask(calibration, **LLAMA, engine="vllm") == ask(**LLAMA, engine="vllm")


def test_an_ambiguous_calibration_asks_which():
    calibration = calibrate([point(4), point(4, tp=2)])
    with pytest.raises(InputError, match="several"):
        ask(calibration)
    assert ask(calibration, tp=2, concurrency=4)["basis"] == "measured"


def test_two_settings_of_one_deployment_stay_apart():
    slow = [point(u, engine_flags="--enforce-eager", tpot_mean_ms=30 + u / 10, output_tok_s=None) for u in LEVELS]
    calibration = calibrate([point(users) for users in LEVELS] + slow)
    assert ask(calibration)["pred_tpot_mean_ms"] == pytest.approx(point(48)["tpot_mean_ms"], rel=0.05)


def test_predicts_offline_without_the_heavy_libraries():
    code = (
        "import sys; from sweepfit import api; api.predict(model='Llama-3.1-8B', gpu='H100', concurrency=32);"
        "assert not {'pandas', 'pyarrow', 'scipy', 'sklearn', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_says_what_it_rests_on(sweepfit):
    shown = sweepfit("predict", "--model", LLAMA["model"], "--gpu", "H100", "--concurrency", 32).stdout
    assert "specifications alone" in shown
    assert "P99" in shown
    assert "unstable" in sweepfit("predict", "--model", "8B", "--gpu", "H100", "--rate", "1,500").stdout


def test_a_bad_row_does_not_stop_the_others(sweepfit, tmp_path):
    rows = [point(4, note="=1+1"), point(4, gpu="H1000"), point(4, concurrency="many"), point(4, tp=3), point(8)]
    write(tmp_path / "asked.csv", rows)
    found = json.loads(sweepfit("predict", "--points", "asked.csv", "--format", "json").stdout)
    assert ["error" in row for row in found] == [False, True, True, True, False]
    assert (found[0]["note"], found[0]["tpot_mean_ms"]) == ("=1+1", 10.6)
    assert found[4]["pred_output_tok_s"] == ask(**LLAMA, concurrency=8)["pred_output_tok_s"]
    assert "line 4" in sweepfit("predict", "--points", "asked.csv").stdout


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("concurrency", value) for value in (0, -1, 1.5, float("nan"), "a,b", 10**40, True)],
        *[("input_tokens", value) for value in (0, float("inf"), 5_000_000)],
        ("cache_hit", 1.7),
        ("tp", 3),
        ("ep", 2),
        ("gpu", "H1000"),
        ("kv_dtype", "fp7"),
        ("load_mode", "sideways"),
        ("max_num_seqs", 0),
        ("spec_decode", "accept=0.7"),
        ("spec_decode", "0.7"),
        ("rate", 1),
    ],
)
def test_nonsense_names_its_field(field, value):
    with pytest.raises(InputError) as caught:
        ask(**LLAMA | {field: value})
    assert caught.value.field == field


def test_opens_a_version_1_calibration():
    calibration = load_calibration(SAMPLE)
    assert json.loads(calibration.to_json()) == json.loads(SAMPLE.read_text())
    assert ask(calibration, **LLAMA)["basis"] == "interpolated"
    assert ask(calibration, model="tiny")["pred_tpot_mean_ms"] == pytest.approx(point(48)["tpot_mean_ms"], rel=0.05)


def test_refuses_a_newer_or_a_truncated_calibration(tmp_path):
    text = SAMPLE.read_text()
    for damaged, said in ((text[:500], "damaged"), (text.replace('version": 1', 'version": 2'), "Upgrade")):
        (tmp_path / "fit.json").write_text(damaged)
        with pytest.raises(InputError, match=said):
            load_calibration(tmp_path / "fit.json")


@given(st.data(), st.sampled_from([None, -1, 0, 1e300, "text", [], {}, [[1]], True]))
def test_a_damaged_calibration_answers_or_is_refused(tmp_path_factory, data, junk):
    root = node = json.loads(SAMPLE.read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = junk
    file = tmp_path_factory.getbasetemp() / "damaged.json"
    file.write_text(json.dumps(root))
    for model in (LLAMA["model"], "tiny"):
        try:
            assert ask(file, model=model)["pred_tpot_mean_ms"] > 0
        except InputError as error:
            assert "\n" not in str(error)


def test_the_shipped_calibration_credits_only_licensed_sources():
    shipped = load_calibration()
    assert shipped.about["credit"]["argonne-lcf/LLM-Inference-Bench"] == "BSD-3-Clause"
    assert "sariekr" not in shipped.to_json()


def test_the_shipped_calibration_is_in_step_with_the_model(shared):
    """Fails when the physics, or a model's or a card's figures, changed and nobody rebuilt it."""
    observations = reference_points(shared / "data/public/sweeps.csv").described
    errors = errors_of(observations[::5], load_calibration())[0]
    assert np.all(np.nanmedian(abs(errors), axis=0) < [0.03, 0.03, 0.08])
    # From scratch, on one model and without its TP 8 rows: the pooling carries over to them.
    llama = [o for o in observations if o.point["model"].endswith("3.1-70B") and o.point["engine"] == "vllm"]
    prior = from_scratch([o for o in llama if o.deployment.tp != 8])
    errors = errors_of([o for o in llama if o.deployment.tp == 8], prior)[0]
    assert np.all(np.median(abs(errors[:, 1:]), axis=0) < [0.1, 0.2])
