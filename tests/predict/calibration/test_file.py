"""Reading and writing a calibration."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import SHIPPED as SHIPPED_FILE
from sweepfit.predict.calibration.file import load_calibration
from tests.support import SAMPLES
from tests.support.predicting import LLAMA, SHIPPED, ask, point

SAMPLE = SAMPLES / "calibration-v1.json"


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
