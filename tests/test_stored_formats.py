"""The files that release 0.2 added must go on opening. Add to these samples; never change them.

Every figure in them is a simulation's, and none a GPU's: the conversations are of support/simulated_server.py, the
windows of support/prometheus.py, and the calibration of the scheduler on a made-up step time.
"""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from pytest import approx

from sweepfit import api
from sweepfit.bench.campaign.levels import levels_of
from sweepfit.bench.resume import resume
from sweepfit.bench.sweep import Sweep
from sweepfit.configs.campaign import load_campaign
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Workload
from sweepfit.results import store
from sweepfit.results.metrics.figures import summarize
from sweepfit.results.point import Point
from tests.support import SAMPLES
from tests.support.simulated_server import Engine, serving


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(SAMPLES / "release-0.2", tmp_path / "stored")


@pytest.mark.parametrize("name", ["conversations", "production"])
def test_every_stored_column_is_read_as_it_was_written(stored, name):
    written = {row["point_id"]: row for row in pq.read_table(stored / name / "points.parquet").to_pylist()}
    read = {point["point_id"]: point for point in api.check(stored / name)}
    assert {key: {column: read[key][column] for column in row} for key, row in written.items()} == written


def test_conversations_give_their_figures_again_from_their_requests(stored):
    (point,) = api.check(stored / "conversations")
    assert [point[name] for name in ("turns", "system_tokens", "turn_tokens", "think_s")] == [4, 500, 200, 2]
    path = store.requests_path(stored / "conversations", point["point_id"])
    first = [row for row in pq.read_table(path).to_pylist() if row["conversation"] == 0]
    assert [(row["turn"], row["cached_tokens"]) for row in first] == [(1, 496), (2, 704), (3, 912)]
    again = summarize(path, Point.from_row(point), Workload(**json.loads(point["workload"])), 8)
    assert (again.output_tok_s, again.ttft_mean_ms, again.cache_hit_measured) == approx((32.2, 74.86, 0.803), rel=1e-3)


def test_conversations_resume_with_nothing_measured_again(stored):
    (point,) = store.read_points(stored / "conversations")
    sweep = Sweep(Workload(**json.loads(point.workload)), Labels(model="simulated"))
    with serving(engine := Engine(kv_cache_tokens=80_000)) as server:
        assert resume(sweep, server, stored / "conversations") == [point]
    assert engine.output_tokens == 0


def test_production_gives_its_demand(stored):
    answer = api.size(demand=stored / "production", growth=2)
    assert (answer["demand"]["req_s"], answer["demand"]["output_tok_s"]) == approx((26, 6500))
    assert (answer["headroom"]["replicas"], answer["headroom"]["peak_req_s"], answer["gpu"]) == (2, 13, "H100 SXM")


def test_a_small_step_model_answers_and_can_be_fitted_again(stored):
    assert api.fit(stored / "stand-in.json", out=stored / "again.json")["points"] == 6
    for name in ("stand-in.json", "again.json"):
        (answer,) = api.predict(calibration=stored / name, concurrency=48, tails=False)
        assert (answer["model"], answer["gpu"], answer["basis"]) == ("ours", "NPU", "interpolated")
        assert (answer["pred_output_tok_s"], answer["pred_tpot_mean_ms"]) == approx((1020, 46.1), rel=0.03)


def test_a_budget(stored):
    answer = api.size(budget=stored / "budget.yaml")
    assert {name: one["gpus"] for name, one in answer["workloads"].items()} == {"support": 16, "summaries": 5}
    assert {plan["plan"]: plan["usd_per_month"] for plan in answer["plans"]} == approx(
        {"fixed": 30_240, "autoscaled": 23_140, "API": 162_720}
    )


def test_a_campaign_keeps_its_keys_and_its_point_ids(stored):
    campaign = load_campaign(stored / "campaign.yaml")
    vllm, sglang, gateway = campaign.deployments
    assert (campaign.skip_checks, vllm.engine, sglang.engine) == (("disk", "gpus"), "vllm", "sglang")
    assert (gateway.headers, campaign.workloads[1].extra_body) == ({"X-Api-Key": "$GATEWAY_KEY"}, {"top_p": 0.9})
    assert [(one.conversations.turns, one.conversations.think_s) for one in campaign.workloads] == [(4, 10), (6, 20)]
    # Were these to change, a folder of that release could not be resumed.
    assert [[level.point_id for level in levels_of(campaign, one)][1:] for one in campaign.deployments] == [
        ["c25221a46484-c64-0", "52becaa9530f-r2-0"],
        ["a1f43ee9a3aa-c64-0", "6f6250769ee9-r2-0"],
        ["aee44479e5a6-c64-0", "0427d329617a-r2-0"],
    ]
