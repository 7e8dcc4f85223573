"""Conversations and their traces against real vLLM with a small KV cache."""

import json

import pandas as pd
import pytest
from pytest import approx

from sweepfit import api
from sweepfit.bench.engine.cpu import DATA
from tests.support.conversing import BELOW_CLIFF, PAST_CLIFF, converse, small_vllm  # noqa: F401

pytestmark = pytest.mark.vllm
BLOCK_TOKENS = 32


@pytest.fixture
def server(small_vllm):  # noqa: F811
    return small_vllm


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_each_turn_finds_its_history_in_the_cache(server, out, endpoint):
    load = {"concurrency": 3, "output_tokens": 40, "think_s": 0, "turns": 8, "turn_tokens": 100, "duration_s": 1}
    (point,) = converse(server, out, endpoint=endpoint, **load, max_duration_s=60)
    turns = pd.read_parquet(out / "requests").query("outcome == 'ok'").sort_values("sent_s")
    before = turns.groupby("conversation")[["input_tokens", "output_tokens"]].shift().dropna()
    # A random model's text does not make the same tokens again, so only its ids are sure to hit.
    history = before["input_tokens"] + before["output_tokens"] * (endpoint == "completions")
    missed = history - turns["cached_tokens"][before.index]
    assert len(missed) > 3 and missed.max() <= BLOCK_TOKENS + 4 * (endpoint == "chat")
    assert list(turns["input_tokens"]) == approx(list(turns["asked_input_tokens"]), abs=50 * (endpoint == "chat"))
    assert (point["failed"], point["max_model_len"], point["prefix_caching"]) == (0, 2048, "true")


def test_the_predicted_hit_rate_is_the_servers_on_each_side_of_the_cliff(server, out, cli):
    converse(server, out, concurrency=[BELOW_CLIFF, PAST_CLIFF])
    assert f"cliff lies between {BELOW_CLIFF} users" in cli("check", out, status=None).stdout
    # The predictor knows no CPU. It takes the model on a GPU, with the pauses shortened as much as the steps are.
    points = pd.read_parquet(out / "points.parquet").assign(model=str(DATA / "tiny-config.json"), gpu="H100")
    points["think_s"] *= [row["pred_tpot_mean_ms"] / row["tpot_mean_ms"] for row in api.predict(points=points)]
    below, past = api.predict(points=points)
    assert below["cache_hit_measured"] > 0.6 > 0.3 > past["cache_hit_measured"]
    for row in (below, past):
        assert row["pred_cache_hit"] == approx(row["cache_hit_measured"], abs=0.08)


def test_a_traces_blocks_hit_at_their_own_size(server, out, tmp_path):
    first = {"chat_id": 0, "parent_chat_id": -1, "timestamp": 0.5, "input_length": 320, "output_length": 2}
    second = first | {"chat_id": 1, "parent_chat_id": 0, "timestamp": 0.6, "hash_ids": [*range(6), *range(50, 64)]}
    (trace := tmp_path / "t.jsonl").write_text(
        f"{json.dumps(first | {'hash_ids': [*range(20)]})}\n{json.dumps(second)}"
    )
    api.bench(url=server.url, out=out, trace=trace)
    assert list(pd.read_parquet(out / "requests")["cached_tokens"]) == [0, 6 * 16]
