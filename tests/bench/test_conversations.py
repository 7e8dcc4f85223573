"""Conversations and traces against the simulated server, whose prefix cache and timing are known."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from sweepfit import api
from sweepfit.bench.sweep import Sweep
from sweepfit.common.errors import InputError
from sweepfit.configs.conversations import PRESETS, Conversations
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Workload
from sweepfit.fit.observations import objection
from sweepfit.results.request import Outcome
from tests.support.simulated_server import Engine, simulate

pytestmark = pytest.mark.slow
TALK = {"turns": 6, "system_tokens": 1000, "turn_tokens": 500, "output_tokens": 20, "think_s": 5}
# Long steps and short answers keep the simulation quick. About 36 of these conversations fill the cache.
SLOW = {"weights_ms": 50, "token_ms": 0.1, "kv_cache_tokens": 80_000}


def codes(point):
    return {flag.code for flag in point.flags}


def requests(folder):
    return pd.read_parquet(folder / "requests").sort_values("sent_s")


class Listening(Engine):
    """Keeps each turn's prompt, and breaks off every `fails_each`th answer."""

    fails_each = 10**9

    async def send(self, url, call):
        prompt = json.loads(call.body)["prompt"]
        await super().send(url, call)
        self.heard = [*getattr(self, "heard", []), (call, prompt)]
        if len(self.heard) % self.fails_each == 0:
            call.stream.fail(Outcome.DROPPED, "on purpose")


@pytest.mark.parametrize(("users", "hit"), [(16, 0.84), (80, 0.32)])
def test_a_short_level_agrees_with_a_long_one_on_each_side_of_the_cliff(tmp_path, users, hit):
    load = TALK | {"concurrency": [users]}
    (long,) = simulate(Engine(**SLOW), tmp_path, **load, start="together", warmup_s=200, duration_s=500)
    (short,) = simulate(Engine(**SLOW), tmp_path, **load)
    assert short.extra["spent_s"] < 200
    assert long.cache_hit_measured == approx(hit, abs=0.03)
    assert short.cache_hit_measured == approx(long.cache_hit_measured, abs=0.03)
    assert short.ttft_mean_ms == approx(long.ttft_mean_ms, rel=0.15)


def test_long_conversations_are_in_equilibrium_at_once(tmp_path):
    load = TALK | {"turns": 40, "turn_tokens": 50, "concurrency": [30], "duration_s": 15}
    (cold,) = simulate(Engine(**SLOW), tmp_path, **load, start="together")
    point, *_ = points = simulate(Engine(**SLOW), tmp_path, **load, repeats=3)  # one scatters by 6%
    assert np.mean([one.input_tokens_measured for one in points]) == approx(point.input_tokens, rel=0.1)
    assert cold.input_tokens_measured < 0.5 * point.input_tokens
    assert point.cache_hit_measured > 0.95


def test_finished_conversations_crowd_the_cache_from_the_start(tmp_path):
    load = TALK | {"turns": 2, "think_s": 100, "turn_tokens": 200, "concurrency": [400], "system_tokens": 0}
    small = SLOW | {"kv_cache_tokens": 60_000}
    (long,) = simulate(Engine(**small), tmp_path, **load, start="together", warmup_s=400, duration_s=300)
    short = [simulate(Engine(**small), tmp_path, **load, warmup_s=0, duration_s=80, seed=n)[0] for n in range(3)]
    assert np.mean([one.cache_hit_measured for one in short]) == approx(long.cache_hit_measured, abs=0.025)
    assert long.cache_hit_measured < 0.3, "an unlimited cache would hit 42%"


def test_a_sweep_names_its_cliff_and_is_otherwise_sound(tmp_path, cli):
    points = simulate(
        Engine(**SLOW), tmp_path, **TALK | {"think_s": 2}, concurrency=[1, 2, 12, 24, 80], max_duration_s=60
    )
    assert [codes(point) - {"preemption"} for point in points] == [set()] * 4 + [{"cache_cliff"}]
    point = points[2]
    assert point.mean_in_flight + point.req_s * point.think_s == approx(12, rel=0.15)
    assert (point.turns, point.turn_tokens, point.cache_hit, point.outgrew_context) == (6, 500, None, 0)
    assert point.input_tokens == Conversations(**TALK).prompt_tokens
    printed = cli("check", tmp_path).stdout
    assert "cached %" in printed and "cliff lies between 24 users (8" in printed and "and 80 users" in printed


def test_luck_in_the_pauses_does_not_move_the_throughput(tmp_path):
    load = TALK | {"output_tokens": 5, "turn_tokens": 50, "concurrency": [4, 8, 12], "duration_s": 100}
    for point in simulate(Engine(**SLOW), tmp_path, **load):
        assert point.req_s * (5 + point.e2e_mean_ms / 1e3) == approx(point.concurrency, rel=0.05)  # Little's law
    rows = requests(tmp_path)
    assert np.nanstd(rows["sent_s"] - rows.groupby(["point_id", "conversation"])["end_s"].shift()) == approx(5, rel=0.2)


def test_a_few_long_pauses_are_no_measure_of_throughput(tmp_path):
    (point,) = simulate(Engine(**SLOW), tmp_path, **TALK | {"think_s": 600}, concurrency=[1])
    assert codes(point) == {"few_turns"} and "of the 10 turns" in objection(point)


def test_no_prefix_cache_is_no_cliff(tmp_path, cli):
    points = simulate(Engine(**SLOW, prefix_caching=False), tmp_path, **TALK, concurrency=[4, 60], duration_s=30)
    assert all("cache_misses" in codes(point) and point.valid for point in points)
    assert "cliff" not in cli("check", tmp_path).stdout.replace(str(tmp_path), "")


def test_a_rate_counts_conversations(tmp_path, cli):
    easy, over = simulate(Engine(**SLOW), tmp_path, **TALK, rate=[0.4, 4], max_duration_s=100)
    assert (easy.req_s, codes(easy)) == (approx(0.4 * 6, rel=0.25), set())
    assert "overloaded" in codes(over)
    assert "at 4 conversations/s" in cli("check", tmp_path).stdout


def test_the_history_is_what_was_said_and_a_failed_turn_adds_nothing(tmp_path):
    engine = Listening(**SLOW)
    engine.fails_each = 7
    simulate(engine, tmp_path, **TALK, concurrency=[4], lengths="uniform", duration_s=60, start="together")
    said, checked = {}, 0
    for call, prompt in engine.heard[1:]:
        history = said.get(call.conversation, engine.heard[1][1][:1000])
        assert prompt[: len(history)] == history and 7 not in prompt[len(history) :]
        assert len(prompt) == call.input_tokens
        checked += len(history) > 1000
        if not call.stream.failure:
            said[call.conversation] = prompt + [7] * call.stream.tokens
    assert checked > 20
    rows = requests(tmp_path)
    assert all(list(turns) == [*range(1, len(turns) + 1)] for _, turns in rows.groupby("conversation")["turn"])
    assert rows["asked_output_tokens"].std() > 4


def test_a_conversation_that_outgrows_the_context_is_ended_and_counted(tmp_path, cli):
    engine = Engine(**SLOW, max_model_len=3200)  # four turns
    (point,) = simulate(engine, tmp_path, **TALK | {"think_s": 1}, concurrency=[16], duration_s=60)
    rows = requests(tmp_path)
    assert (rows["turn"].max(), point.failed, codes(point)) == (4, 0, set())
    started = ((rows["turn"] == 1) & (rows["sent_s"] > point.warmup_s)).sum()
    assert point.outgrew_context == approx(started * 7 / 11, rel=0.2)
    assert point.input_tokens_measured == approx(point.input_tokens, rel=0.03)
    assert f"context of 3,200 tokens: {point.outgrew_context} at 16 users" in cli("check", tmp_path).stdout
    with pytest.raises(InputError, match="a first turn takes 1,520 tokens"):
        simulate(Engine(max_model_len=1500), tmp_path, **TALK)


def test_a_preset_and_its_settings_are_one_sweep_and_other_settings_another():
    def sweep_id(**settings):
        return Sweep(Workload(**settings), Labels()).sweep_id

    spelt_out = {name: value for name, value in PRESETS["chat"]._asdict().items() if name != "max_context"}
    assert sweep_id(workload="chat") == sweep_id(**spelt_out) != sweep_id(workload="chat", think_s=19)


@pytest.mark.parametrize(
    "settings",
    [{"turns": 3, "input_tokens": 9}, {"workload": "rag", "cache_hit": 0.5}, {"turns": 3, "trace": "t.csv"}],
)
def test_a_setting_that_would_be_ignored_is_refused(settings):
    with pytest.raises(InputError, match="leave out"):
        Workload.of(**settings)


def test_the_search_from_the_command_line_on_a_server_that_gives_only_text(timed_server, cli):
    url = timed_server("--ttft-ms", 1, "--itl-ms", 1, "--no-token-ids")
    flags = ("--turns", 3, "--turn-tokens", 50, "--output-tokens", 5, "--think-s", 0.02, "--concurrency", "2,4")
    flags += ("--duration", 0.5, "--search", "--ttft-target-ms", 5000, "--processes", 2, "--format", "json")
    points = json.loads(cli("bench", "--url", url, *flags, status=None).stdout)
    assert {(point["prompt_source"], point["failed"]) for point in points} == {("random_text", 0)}
    assert "--think-s 0.02" in points[0]["command"] and points[0]["succeeded"] > 0


def test_the_server_tells_its_cache_and_so_the_levels(timed_server, out):
    cache = 'kv_cache_size_tokens="2000",kv_offloading_size="4.0",enable_prefix_caching="False"'
    url = timed_server("--ttft-ms", 1, "--itl-ms", 1, "--prompt-tokens", 0, "--cache-config", cache)
    points = api.bench(url=url, out=out, turns=1, turn_tokens=195, output_tokens=5, duration_s=0.1, warmup_s=0)
    assert [point["concurrency"] for point in points] == [3, 4, 6, 8, 12, 16]  # ten fill it
    assert (points[0]["kv_offload_gib"], points[0]["prompt_source"]) == (4, "random_ids")
    assert "prefix caching is off" in [flag["cause"] for flag in points[0]["flags"]]


def test_different_conversations_stay_apart_in_a_csv(tmp_path):
    rows = [f"m,{users},{think},6,{users * 900},200,{users * 30}" for think in (5, 9) for users in (2, 8)]
    header = "model,users,think_s,turns,input_tokens,output_tokens,output_tok_s"
    (tmp_path / "p.csv").write_text("\n".join([header, *rows]))
    a, b, c, d = (point["sweep_id"] for point in api.check(tmp_path / "p.csv"))
    assert a == b != c == d


def bailian(path, turns):
    """From each request's time, parent and prompt tokens."""
    lines = (
        {"chat_id": n, "parent_chat_id": parent, "timestamp": at_s, "input_length": tokens, "output_length": 20}
        | {"hash_ids": [*range(tokens // 16)]}
        for n, (at_s, parent, tokens) in enumerate(turns)
    )
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_trace_keeps_its_times_but_no_turn_comes_before_the_last_answer(tmp_path, out):
    turns = [(0.5, -1, 160), (0.6, 0, 320), (3.5, -1, 160), (8.5, 2, 4800), (9.5, 3, 160), (10.6, 1, 480)]
    (point,) = simulate(Engine(**SLOW, max_model_len=1000), out, trace=bailian(tmp_path / "t.jsonl", turns))
    rows = requests(out)
    assert rows[["conversation", "turn"]].values.tolist() == [[0, 1], [0, 2], [1, 1], [0, 3]]
    assert list(rows["sent_s"]) == approx([0, 1, 3, 11], abs=0.02)  # an answer takes 1 s
    assert (point.outgrew_context, point.input_tokens, point.valid) == (1, 280, True)


def test_a_trace_that_is_cut_before_its_long_answers_is_valid(tmp_path, out):
    lines = [
        {"timestamp": 5000 * n, "input_length": 99, "output_length": tokens} for n, tokens in enumerate([9, 9, 900])
    ]
    (trace := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert simulate(Engine(), out, trace=trace, duration_s=8)[0].valid


def test_a_recorded_pause_follows_the_answer(tmp_path, out):
    steps = [{"t": 9 * n, "in": 128, "out": 20, "hash_ids": [1, 2], "api_time": 7, "think_time": 2} for n in range(3)]
    (trace := tmp_path / "weka.json").write_text(json.dumps({"requests": steps}))
    simulate(Engine(**SLOW), out, trace=trace)
    assert list(requests(out)["sent_s"]) == approx([0, 3, 6], abs=0.02)


@pytest.mark.parametrize("load", [{"concurrency": [10]}, {"rate": [1]}])
def test_sharegpt_plays_under_a_load_and_never_repeats_a_prompt(tmp_path, out, load):
    chat = [{"from": who, "value": "x" * size} for _ in range(3) for who, size in (("human", 640), ("gpt", 64))]
    (trace := tmp_path / "chats.json").write_text(json.dumps([{"id": "a", "conversations": chat}] * 2))
    with pytest.raises(InputError, match="has no times"):
        simulate(Engine(), out, trace=trace, **load)
    (point,) = simulate(engine := Listening(**SLOW), out, trace=trace, think_s=2, **load, duration_s=60)
    assert (point.req_s, codes(point)) == (approx(3.4, rel=0.25), {"irregular_load"})
    prompts = {}
    for call, prompt in engine.heard[1:]:
        prompts.setdefault(call.conversation, []).append(prompt)
    assert len({tuple(turns[0][:8]) for turns in prompts.values()}) == len(prompts) > 30
    assert all(a[:160] == b[:160] for turns in prompts.values() for a, b in pairwise(turns))
    rows = requests(out).query("not part_way")
    pauses_s = rows["sent_s"] - rows.groupby("conversation")["end_s"].shift()
    assert np.nanmean(pauses_s) == approx(2, rel=0.25)
