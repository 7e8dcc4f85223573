"""The coefficients' bounds."""

import numpy as np
import pytest

from sweepfit.predict.calibration.coefficients import PRIORS, values_at


@pytest.mark.parametrize("offset", [-1e6, 1e6])
def test_no_offset_takes_a_coefficient_past_its_bounds(offset):
    for name, value in zip(PRIORS, values_at(np.full(len(PRIORS), offset)), strict=True):
        assert PRIORS[name].low <= value <= PRIORS[name].high


def test_with_no_offset_a_coefficient_has_its_usual_value():
    assert values_at(np.zeros(len(PRIORS))) == pytest.approx([prior.usual for prior in PRIORS.values()])
