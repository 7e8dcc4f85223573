"""The shipped calibration."""

import numpy as np
import pytest

from sweepfit.fit.ship import from_scratch, reference_points
from sweepfit.fit.validate import errors_of
from sweepfit.predict.calibration.file import load_calibration


def test_the_shipped_calibration_credits_only_licensed_sources():
    shipped = load_calibration()
    assert shipped.about["credit"]["argonne-lcf/LLM-Inference-Bench"] == "BSD-3-Clause"
    assert "sariekr" not in shipped.to_json()


@pytest.mark.slow
def test_the_shipped_calibration_is_in_step_with_the_model(shared):
    """Fails when the physics, or a model's or a card's figures, changed and nobody rebuilt it."""
    observations = reference_points(shared / "data/public/sweeps.csv").described
    errors = errors_of(observations[::5], load_calibration())[0]
    assert np.all(np.nanmedian(abs(errors), axis=0) < [0.03, 0.03, 0.08])
    # From scratch, on one model and without its TP 8 rows: the pooling carries over to them.
    llama = [o for o in observations if o.point.model.endswith("3.1-70B") and o.point.engine == "vllm"]
    prior = from_scratch([o for o in llama if o.deployment.tp != 8])
    errors = errors_of([o for o in llama if o.deployment.tp == 8], prior)[0]
    assert np.all(np.median(abs(errors[:, 1:]), axis=0) < [0.1, 0.2])
