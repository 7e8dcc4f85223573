import json

import pytest

from sweepfit import api
from sweepfit.bench.campaign import plan
from sweepfit.bench.campaign.runner import declared_labels, steps_of
from sweepfit.bench.engine import telemetry
from sweepfit.common.errors import SweepfitError
from sweepfit.configs.campaign import load_campaign
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.calibration.intervals import most_informative
from sweepfit.predict.deployment import deployment_of
from sweepfit.results import store

LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def measured(result):
    return [level for level in result["levels"] if level["action"] == "measure"]


def test_a_dry_run_prices_what_fits_and_starts_nothing(tmp_path, sweepfit):
    deployment = {"model": "meta-llama/Llama-3.1-70B", "gpu": "H100", "tp": [1, 4], "usd_per_gpu_hour": 3}
    (path := tmp_path / "big.json").write_text(json.dumps({"deployments": [deployment]}))
    result = api.run(path, dry_run=True)
    assert [level["action"][:12] for level in result["levels"]] == ["will not fit"] * 9 + ["measure"] * 9
    assert result["usd"] == pytest.approx(result["minutes"] / 60 * 3 * 4)
    assert plan.START_S / 60 < result["minutes"] < result["max_minutes"]
    table = sweepfit("run", path, "--dry-run").stdout
    assert "its weights take 131 of 80 GiB" in table and "9 levels to measure" in table
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(SweepfitError, match="will not fit"):
        api.run(path, tp=1)


def test_a_plan_reads_the_flags_and_counts_one_download(tmp_path):
    flags = ["-pp 4", "-pp 4 --max-num-seqs 8", "--quantization fp8 --max-num-seqs 8", "-pp 4 --max-model-len 1024"]
    deployment = {"model": "meta-llama/Llama-3.1-70B", "gpu": "H100", "flags": flags}
    workload = {"input_tokens": 1000, "output_tokens": 500, "concurrency": 1, "start": "together", "duration_s": 58}
    (path := tmp_path / "big.json").write_text(json.dumps({"deployments": [deployment], "workloads": [workload]}))
    result = api.run(path, dry_run=True)
    assert result["levels"][0]["action"] == "will not fit: it is longer than --max-model-len 1024"
    assert measured(result)[0]["pred_output_tok_s"]
    each = 1 + 220 / 60
    assert [row["minutes"] for row in measured(result)] == pytest.approx(
        [each + 141.1e9 / 200e6 / 60, each, each], 1e-3
    )


def test_deployments_larger_than_the_machine_do_not_raise_its_price(tmp_path, monkeypatch):
    monkeypatch.setattr(telemetry, "gpu_names", lambda: ["NVIDIA H100 80GB HBM3"] * 2)
    deployment = LLAMA | {"tp": [1, 8], "usd_per_gpu_hour": 3}
    (path := tmp_path / "tp.json").write_text(json.dumps({"deployments": [deployment]}))
    result = api.run(path, dry_run=True)
    assert result["usd"] == pytest.approx(result["minutes"] / 60 * 3 * 2) and len(result["levels"]) == 9
    assert "needs 8 GPUs and this machine has 2" in result["notes"][0]


def test_the_long_protocol_is_planned_at_its_length():
    result = api.run("long-protocol", gpu="H200", random_weights=True, dry_run=True)
    assert result["minutes"] == pytest.approx(108 + (plan.START_S + 27 * plan.BETWEEN_LEVELS_S) / 60)


def test_a_plan_keeps_within_its_budget_on_every_machine():
    whole = api.run("gpt-oss-20b", dry_run=True)
    part = api.run("gpt-oss-20b", dry_run=True, budget_usd=0.8 * whole["usd"])
    assert len(measured(whole)) == 36 > len(measured(part)) and part["usd"] <= 0.8 * whole["usd"]
    assert len({level["gpu"] for level in measured(part)}) == 4
    assert api.run("gpt-oss-20b", gpu="H200", dry_run=True, budget_minutes=6)["max_minutes"] == 6


def test_calibration_picks_few_points_and_counts_those_done(tmp_path):
    campaign = load_campaign("calibration", **LLAMA)
    (deployment,) = campaign.deployments
    steps, labels = steps_of(campaign, deployment), declared_labels(deployment)
    picks = plan.rank(labels, steps, 8)
    assert len(set(picks)) == 8 and len({step.sweep for step in picks}) == 3
    assert max(step.load for step in picks if step.sweep is steps[0].sweep) < 512, "those would overflow the KV cache"
    best = most_informative([(deployment_of(labels), plan._load(step)) for step in steps], load_calibration(None), 1)
    assert plan.rank(labels, steps, len(steps))[0] == steps[best[0]]
    store.write_points(tmp_path, [{"point_id": step.point_id, "sweep_id": step.sweep.sweep_id} for step in picks[:3]])
    assert len(measured(api.run("calibration", out=tmp_path, dry_run=True, **LLAMA))) == 5


def test_an_unknown_deployment_gets_the_widest_spread_of_what_it_can_take():
    campaign = load_campaign("calibration", model="mine")
    picks = plan.rank({"max_model_len": 2048}, steps_of(campaign, campaign.deployments[0]), 6)
    assert [step.load for step in picks] == [1, 1, 512, 512, 64, 64]
    assert {step.sweep.workload.input_tokens for step in picks} == {200, 1000}
