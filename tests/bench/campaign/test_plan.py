import json

import pytest

from sweepfit import api
from sweepfit.bench.campaign import plan
from sweepfit.bench.campaign.levels import declared_labels, levels_of
from sweepfit.common.errors import SweepfitError
from sweepfit.configs.campaign import load_campaign
from sweepfit.configs.server import ServerSpec
from sweepfit.results import store
from sweepfit.results.point import Point
from tests.support.campaigning import (
    plug_in_gpus,
)

LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def measured(result):
    return [level for level in result["levels"] if level["action"] == "measure"]


@pytest.mark.slow
def test_a_dry_run_prices_what_fits_and_starts_nothing(tmp_path, cli):
    deployment = {"model": "meta-llama/Llama-3.1-70B", "gpu": "H100", "tp": [1, 4], "usd_per_gpu_hour": 3}
    (path := tmp_path / "big.json").write_text(json.dumps({"deployments": [deployment]}))
    result = api.run(path, dry_run=True)
    assert [level["action"][:12] for level in result["levels"]] == ["will not fit"] * 9 + ["measure"] * 9
    assert result["usd"] == pytest.approx(result["minutes"] / 60 * 3 * 4)
    assert plan.START_S / 60 < result["minutes"] < result["max_minutes"]
    table = cli("run", path, "--dry-run").stdout
    assert "its weights take 131 of 80 GiB" in table and "9 levels to measure" in table
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(SweepfitError, match="will not fit"):
        api.run(path, tp=1)


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("flags", "label"),
    [
        ("""--speculative-config '{"method": "eagle3", "num_speculative_tokens": 5}'""", "eagle3,tokens=5"),
        (r"""--speculative_config="{\"method\":\"mtp\"}" --seed 1""", "mtp"),
        ("-sc.method ngram -sc.num_speculative_tokens=2", "ngram,tokens=2"),
        ("--spec-method mtp --spec-tokens 1", "mtp,tokens=1"),
        ("--speculative-model a/b --num-speculative-tokens 4", "draft,tokens=4"),
        ("--max-num-seqs 8", None),
    ],
)  # fmt: skip
def test_speculation_is_read_from_the_flags(flags, label):
    assert declared_labels(ServerSpec(**LLAMA, flags=flags)).spec_decode == label


def test_a_plan_applies_speculation_and_names_the_flags_that_it_ignores(tmp_path):
    def planned(flags):
        workload = {"input_tokens": 100, "output_tokens": 500, "concurrency": 1}
        campaign = {"deployments": [LLAMA | {"flags": flags}], "workloads": [workload]}
        (path := tmp_path / "flags.json").write_text(json.dumps(campaign))
        result = api.run(path, dry_run=True)
        return result["levels"][0]["pred_output_tok_s"], " ".join(result["notes"])

    plain, notes = planned("--trust-remote-code --max-num-seqs 8 --seed -1")
    assert "ignore" not in notes and "Speculation" not in notes
    faster, notes = planned("""--speculative-config '{"num_speculative_tokens": 3}' --cpu_offload_gb=4 -O0""")
    assert faster > 1.1 * plain and "typical acceptance" in notes and "memory: --cpu-offload-gb, -O0." in notes


def test_deployments_larger_than_the_machine_do_not_raise_its_price(tmp_path, monkeypatch):
    plug_in_gpus(monkeypatch, ["NVIDIA H100 80GB HBM3"] * 2)
    deployment = LLAMA | {"tp": [1, 8], "usd_per_gpu_hour": 3}
    (path := tmp_path / "tp.json").write_text(json.dumps({"deployments": [deployment]}))
    result = api.run(path, dry_run=True)
    assert result["usd"] == pytest.approx(result["minutes"] / 60 * 3 * 2) and len(result["levels"]) == 9
    assert "needs 8 GPUs and this machine has 2" in result["notes"][0]


def test_the_long_protocol_is_planned_at_its_length():
    result = api.run("long-protocol", gpu="H200", random_weights=True, dry_run=True)
    assert result["minutes"] == pytest.approx(108 + (plan.START_S + 27 * plan.BETWEEN_LEVELS_S) / 60)


@pytest.mark.slow
def test_a_plan_keeps_within_its_budget_on_every_machine():
    whole = api.run("gpt-oss-20b", dry_run=True)
    part = api.run("gpt-oss-20b", dry_run=True, budget_usd=0.8 * whole["usd"])
    assert len(measured(whole)) == 36 > len(measured(part)) and part["usd"] <= 0.8 * whole["usd"]
    assert len({level["gpu"] for level in measured(part)}) == 4
    assert api.run("gpt-oss-20b", gpu="H200", dry_run=True, budget_minutes=6)["max_minutes"] == 6


@pytest.mark.slow
def test_levels_that_are_done_count_towards_max_points(tmp_path):
    campaign = load_campaign("calibration", **LLAMA)
    done = levels_of(campaign, campaign.deployments[0])[:3]
    store.write_points(tmp_path, [Point(point_id=each.point_id, sweep_id=each.sweep.sweep_id) for each in done])
    actions = [level["action"] for level in api.run("calibration", out=tmp_path, dry_run=True, **LLAMA)["levels"]]
    assert (actions.count("done"), actions.count("measure"), set(actions)) == (3, 5, {"done", "measure", "not picked"})


@pytest.mark.slow
def test_a_plan_of_conversations_predicts_their_hits_and_takes_minutes():
    result = api.run("cliff", **LLAMA, dry_run=True)
    hits = [level["cache_hit"] for level in measured(result)]
    assert len(hits) == 6 and hits[0] > 0.7 and hits[-1] < 0.4
    assert 6 * 50 < 60 * result["minutes"] - plan.START_S < 15 * 60
