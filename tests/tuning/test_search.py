from dataclasses import replace

import pytest

from sweepfit.bench.campaign.levels import levels_of
from sweepfit.bench.campaign.machines import Machine
from sweepfit.configs.tuning import Setting
from sweepfit.results.point import Point
from sweepfit.tuning.edge import edge_of
from sweepfit.tuning.search import Search
from tests.support.tuning import draw, searched, true_tok_s

TARGET = {"tpot_mean_ms": 20.0}
OTHER = Setting(1, max_num_batched_tokens=512)


def level(users, tok_s, tpot_ms, **more):
    return Point(concurrency=users, output_tok_s=tok_s, tpot_mean_ms=tpot_ms, valid=True) | Point(**more)


@pytest.mark.slow
def test_five_starts_find_the_best_token_budget_of_a_server_unlike_the_model():
    server, campaign = draw(6)
    search = searched(server, campaign)
    grid = [one for one in search.deployments if not one.max_num_seqs]
    truth = {one: true_tok_s(server, one, search.targets_ms, 300) for one in grid}
    assert truth[search.defaults] < 0.9 * max(truth.values()) and len(search.searched) <= 5
    assert truth[search.leader()] > 0.97 * max(truth.values()) and search.gain(search.leader()).low > 0


def test_the_edge_lies_between_the_last_level_that_meets_the_target_and_the_first_that_misses():
    assert edge_of([level(100, 1000, 19), level(110, 1100, 21)], TARGET) == (1050, 105, True, None)
    assert 100 < edge_of([level(100, 1000, 15), level(200, 1500, 30)], TARGET).next_users < 200
    assert edge_of([level(1, 10, 30)], TARGET) == (0, 0, True, None)


def test_an_invalid_level_is_no_evidence_either_way():
    edge = edge_of([level(100, 1000, 19), level(110, 5000, 1, valid=False), level(105, 1, 99, valid=False)], TARGET)
    assert (edge.output_tok_s, edge.found) == (1000, False)


@pytest.mark.parametrize(
    ("defaults", "other", "gain", "beyond_noise"),
    [
        ([1000, 1000], [1500, 1000], 0, False),  # it won the search by luck
        ([1000, 1000], [1300, 1300], 0.3, True),
        ([1000, 700, 1300], [1300, 910, 1690], 0.3, False),  # each level is exact, but starts differ widely
    ],
)
def test_a_gain_rests_on_fresh_starts_and_on_their_scatter(defaults, other, gain, beyond_noise):
    campaign = draw(6)[1]
    load = campaign.workloads[0].model_copy(update={"ttft_target_ms": None, "tpot_target_ms": 20})
    campaign = replace(campaign, workloads=(load,), tuning=campaign.tuning._replace(percentile=None))
    search, points = Search(Machine(campaign)), []
    for setting, speeds in {search.defaults: defaults, OTHER: other}.items():
        sweep_id = levels_of(campaign, search.deployments[setting])[0].sweep.sweep_id
        for repeat, tok_s in enumerate(speeds):
            points += [level(users, tok_s, users, sweep_id=sweep_id, repeat=repeat) for users in (20, 21)]
    search.take(points)
    assert search.leader() == OTHER and search.gain(OTHER).value == pytest.approx(gain)
    assert (search.gain(OTHER).low > 0) == beyond_noise


@pytest.mark.slow
def test_no_start_goes_to_a_limit_that_never_binds_and_the_third_is_of_another_layout():
    server, campaign = draw(201)  # conversations on two GPUs with a slow link: 800 new tokens a turn, some 30 users
    search = searched(server, replace(campaign, tuning=campaign.tuning._replace(starts=3, percentile=None)))
    assert [one.tp for one in search.searched] == [2, 2, 1]
    forecast = search.forecast()
    assert forecast.place(Setting(2, False, 2048, 32768)) == forecast.place(search.defaults)


@pytest.mark.slow
def test_the_few_that_run_at_once_are_not_taken_for_an_unknown_model_s_limit():
    server, campaign = draw(102)  # some 16 users, who mostly think
    search = searched(server, replace(campaign, tuning=campaign.tuning._replace(starts=1)))
    assert not any(one.max_num_seqs for one in search.candidates(search.forecast()))
