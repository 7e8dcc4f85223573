"""How wide intervals are, and what narrows them."""

import numpy as np

from sweepfit.predict.calibration.design import most_informative
from sweepfit.predict.load import Load
from tests.support.predicting import SHIPPED, answer, deployment


def test_intervals_widen_for_hardware_that_nobody_measured():
    known, new = (answer(Load(1000, 1000, 32), gpu=gpu) for gpu in ("H100", "Gaudi 3"))
    assert np.divide(*(a["pred_tpot_mean_ms_hi"] / a["pred_tpot_mean_ms"] for a in (new, known))) > 1
    assert "Gaudi 3" in new["assumed"]


def test_informative_points_are_spread_out():
    candidates = [(deployment(), Load(1000, 1000, users)) for users in (1, 2, 3, 4, 128, 129, 130)]
    assert sorted(index >= 4 for index in most_informative(candidates, SHIPPED, 2)) == [False, True]
