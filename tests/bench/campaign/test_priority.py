import pytest

from sweepfit.bench.campaign.levels import declared_labels, levels_of
from sweepfit.bench.campaign.priority import best_levels, load_at
from sweepfit.configs.campaign import load_campaign
from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.design import most_informative
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of


@pytest.mark.slow
def test_the_most_informative_levels_are_picked_and_none_that_queues():
    campaign = load_campaign("calibration", model="meta-llama/Llama-3.1-8B", gpu="H100")
    (deployment,) = campaign.deployments
    every, labels = levels_of(campaign, deployment), declared_labels(deployment)
    picks = best_levels(labels, every, 8)
    assert len(set(picks)) == 8 and len({sweep for sweep, _ in picks}) == 3
    assert max(level.load for sweep, level in picks if sweep is every[0].sweep) < 512, "it would overflow the KV cache"
    best = most_informative([(deployment_of(labels), load_at(each)) for each in every], load_calibration(None), 1)
    assert best_levels(labels, every, len(every))[0] == every[best[0]]


def test_an_unknown_deployment_gets_the_widest_spread_of_what_it_can_take():
    campaign = load_campaign("calibration", model="mine")
    picks = best_levels(Labels(max_model_len=2048), levels_of(campaign, campaign.deployments[0]), 6)
    assert [level.load for _, level in picks] == [1, 1, 512, 512, 64, 64]
    assert {sweep.workload.input_tokens for sweep, _ in picks} == {200, 1000}


@pytest.mark.parametrize("kv_cache_tokens", [30_000, 450_000, 5_000_000])
def test_the_cliff_campaign_brackets_any_cache(kv_cache_tokens):
    campaign = load_campaign("cliff", model="mine")
    picks = best_levels(Labels(kv_cache_tokens=kv_cache_tokens), levels_of(campaign, campaign.deployments[0]), 6)
    filled = sorted(3000 * level.load / kv_cache_tokens for _, level in picks)
    assert filled[0] < 0.4 and 1.3 < filled[-1] < 2.2
