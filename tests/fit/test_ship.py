"""The shipped calibration, and the fit over authors that makes it."""

import numpy as np
import pytest

from benchmarks.reference import reference_points
from benchmarks.ship import UNFITTED, Recipe, Reference, fit_shared
from sweepfit.fit.observations import sort_points
from sweepfit.fit.validate import mean_errors
from sweepfit.predict.answer import means
from sweepfit.predict.load import Load
from sweepfit.results.point import Point
from tests.support.predicting import LLAMA, SHIPPED, deployment


def measured_by(author, slowdown, levels=(1, 8, 64)):
    """Points whose decoding is this much slower than the unfitted model's."""
    for users in levels:
        tpot_ms = slowdown * means(deployment(), Load(1000, 1000, users), UNFITTED).tpot_ms
        load = {"input_tokens": 1000.0, "output_tokens": 1000.0, "cache_hit": 0.0, "concurrency": users}
        yield Point(**LLAMA, **load, source=author, engine_version="0.35.0", tpot_mean_ms=tpot_ms)


def learnt_slowdown(*authors):
    fit = fit_shared(sort_points(point for points in authors for point in points).described, Recipe(4, False))
    fitted, unfitted = (means(deployment(), Load(1000, 1000, 8), one).tpot_ms for one in (fit, UNFITTED))
    return fitted / unfitted


def test_the_fit_moves_as_far_as_authors_agree_however_many_rows_one_has():
    assert learnt_slowdown(*(measured_by(author, 1.25) for author in "abc")) > 1.2
    assert learnt_slowdown(measured_by("a", 1), measured_by("b", 1), measured_by("c", 1.5, range(1, 200))) < 1.05


def test_the_shipped_calibration_credits_its_sources_and_knows_no_card():
    assert SHIPPED.about["credit"]["argonne-lcf/LLM-Inference-Bench"] == "BSD-3-Clause"
    assert "sariekr" not in SHIPPED.to_json()
    assert not SHIPPED.offsets.keys() & {"family", "gpu", "kernels", "series", "source", "deployment"}


@pytest.mark.slow
def test_the_shipped_calibration_is_in_step_with_the_model(shared):
    """Fails when the physics, or a model's or a card's figures, changed and nobody rebuilt it."""
    reference = Reference(reference_points(shared / "data").described)
    again = reference.fit(frozenset(), Recipe(**SHIPPED.about["recipe"]))
    moved = mean_errors(reference.fitted, again) - mean_errors(reference.fitted, SHIPPED)
    assert np.nanquantile(abs(moved), 0.9) < 0.01
