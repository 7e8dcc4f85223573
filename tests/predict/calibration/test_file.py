"""Reading and writing a calibration."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import SHIPPED as SHIPPED_FILE
from sweepfit.predict.calibration.file import load_calibration
from tests.support import SAMPLES
from tests.support.predicting import LLAMA, SHIPPED, ask, point, write

SAMPLE = SAMPLES / "calibration-v1.json"


def test_opens_a_version_1_calibration():
    calibration = load_calibration(SAMPLE)
    kept, stored = json.loads(calibration.to_json()), json.loads(SAMPLE.read_text())
    assert all(kept[part] == stored[part] for part in ("about", "measured", "curves", "offsets"))
    assert ask(calibration, **LLAMA)["basis"] == "interpolated"
    assert ask(calibration, model="tiny")["pred_tpot_mean_ms"] == pytest.approx(point(48)["tpot_mean_ms"], rel=0.05)


def test_a_version_2_calibration_opens_and_can_be_fitted_again_from_its_observations(tmp_path):
    sample = SAMPLES / "calibration-v2.json"
    refitted = api.fit(sample, out=tmp_path / "again.json")
    assert (refitted["points"], len(refitted["deployments"])) == (7, 2)
    for calibration in (sample, tmp_path / "again.json"):
        answer = ask(calibration, **LLAMA, concurrency=16)
        assert answer["basis"] == "measured"
        assert answer["pred_tpot_mean_ms"] == pytest.approx(point(16)["tpot_mean_ms"], rel=0.03)


def test_a_version_1_calibration_cannot_be_fitted_again(tmp_path):
    with pytest.raises(InputError, match="holds no points"):
        api.fit(SAMPLE, out=tmp_path / "again.json")


def test_a_calibration_holds_no_address_and_adds_no_points_to_the_folder_that_it_lies_in(tmp_path):
    rows = [point(users, command="sweepfit bench --url http://inside.example") for users in (1, 8, 64)]
    api.fit(write(tmp_path / "points.csv", rows), out=tmp_path / "fit.json")
    assert "inside.example" not in (tmp_path / "fit.json").read_text()
    write(tmp_path / "points.csv", rows[:2])
    assert len(api.check(tmp_path)) == 2


def test_refuses_a_newer_or_a_truncated_calibration(tmp_path):
    text = SAMPLE.read_text()
    newer = (text.replace('version": 1', later) for later in ('version": 3', 'version": 2, "model_version": 3'))
    for damaged, said in ((text[:500], "damaged"), *((one, "Upgrade") for one in newer)):
        (tmp_path / "fit.json").write_text(damaged)
        with pytest.raises(InputError, match=said):
            load_calibration(tmp_path / "fit.json")


@pytest.mark.slow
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


def test_the_shipped_file_passes_the_checks_that_a_users_gets():
    checked = load_calibration(SHIPPED_FILE)
    assert (checked.offsets, checked.widths, checked.measured) == (SHIPPED.offsets, SHIPPED.widths, [])


@pytest.mark.parametrize(
    ("good", "bad"),
    [("1.078", "NaN"), ('"concurrency": 4', '"concurrency": 0'), ("[168.4, ", "["), ('"widths"', '"w"')],
)
def test_refuses_what_would_fail_in_an_answer(tmp_path, good, bad):
    (tmp_path / "fit.json").write_text(SAMPLE.read_text().replace(good, bad))
    with pytest.raises(InputError, match="damaged"):
        load_calibration(tmp_path / "fit.json")
