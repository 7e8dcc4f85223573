"""The demand that windows add up to."""

from dataclasses import replace

import pytest

from sweepfit.common.errors import InputError
from sweepfit.results.audit import audit
from sweepfit.results.production.demand import production_demand
from tests.support.production import daily, made_up_windows


def test_a_day_gives_its_rate_peak_curve_and_lengths():
    demand = production_demand(made_up_windows(replicas=2, peak_req_s=10))
    assert (demand.mean_req_s, demand.peak_req_s) == pytest.approx((12, 20), rel=0.015)
    assert "2026-12-14T14" <= demand.peak_at < "2026-12-14T16"
    assert demand.hourly_req_s == pytest.approx([20 * daily(hour + 0.5) for hour in range(24)], rel=0.03)
    lengths = demand.input_tokens, demand.output_tokens, demand.output_spread, demand.cache_hit
    assert lengths == pytest.approx((1000, 250, 0.6, 0.3))
    assert (demand.replicas_at_peak, demand.replicas_now, demand.covered_s, demand.gaps) == (2, 2, 86_400, [])
    assert (demand.labels.gpu, demand.end) == ("H100", "2026-12-15T00:00:00Z")


def test_idle_and_sparse_windows_count_and_unseen_time_does_not():
    windows = audit(made_up_windows(replicas=1, peak_req_s=0.002))
    assert not any(window.valid for window in windows) and not all(window.req_s for window in windows)
    seen = windows[:4] + windows[8:]
    demand = production_demand(seen)
    assert demand.mean_req_s == pytest.approx(sum(window.succeeded for window in seen) / (22 * 3600))
    assert demand.gaps == [("2026-12-14T02:00:00Z", "2026-12-14T04:00:00Z")]
    assert [hour for hour, rate in enumerate(demand.hourly_req_s) if rate is None] == [2, 3]


def test_replicas_that_come_and_go():
    windows = [one for one in made_up_windows(replicas=3) if one.replica == "pod-0" or "10" < one.date[11:] < "20"]
    demand = production_demand(windows)
    assert (demand.replicas_at_peak, demand.replicas_now) == (3, 1)


def test_several_models_need_a_choice():
    windows = made_up_windows(days=0.1, replicas=1)
    both = windows + [replace(one, model="other", request_rate=1) for one in windows]
    with pytest.raises(InputError, match=r"--model one of: meta-llama/Llama-3\.1-8B, other"):
        production_demand(both)
    assert production_demand(both, "other").peak_req_s == pytest.approx(1)
    with pytest.raises(InputError, match="no production windows"):
        production_demand([replace(windows[0], prompt_source="file")])
