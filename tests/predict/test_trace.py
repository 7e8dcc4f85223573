import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.configs.recorded import RecordedRequest
from sweepfit.configs.traces import Trace, read_trace
from sweepfit.configs.traces.records import Reading
from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.trace import TraceProfile
from tests.support.predicting import deployment


def trace_of(requests, block_tokens=0):
    return Trace((RecordedRequest(*request) for request in requests), [], Reading("test", [], None, block_tokens))


def pool_hit(trace, tokens):
    pool, cached, size = BlockPool(tokens), 0, trace.block_tokens
    for number, line in enumerate(trace):
        shared = [min(size, line.input_tokens - n * size) for n in range(len(line.blocks))]
        pieces = [Piece(hash(line.blocks[: n + 1]), length) for n, length in enumerate(shared)]
        pieces.append(Piece(("own", number), line.input_tokens + line.output_tokens - sum(shared)))
        cached += pool.allocate(pieces)
        pool.release(pieces, math.inf)
    return cached / sum(line.input_tokens for line in trace)


REQUEST = st.tuples(st.lists(st.integers(0, 2), max_size=5), st.integers(1, 900), st.integers(1, 900))


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(REQUEST, min_size=1, max_size=40), st.integers(7000, 40_000))
def test_the_hit_rate_is_the_block_pools(requests, tokens):
    """The ids repeat at other depths and after other prefixes, as Bailian's do."""
    trace = trace_of([(0, 1000 * len(ids) + tail, out, tuple(ids)) for ids, tail, out in requests], 1000)
    # The pool also keeps half a block free for the running request.
    assert pool_hit(trace, tokens) - 1e-9 <= TraceProfile(trace).hit(tokens) <= pool_hit(trace, tokens + 8) + 1e-9


@pytest.mark.slow
def test_the_hit_rate_of_mooncakes_trace(shared):
    trace = read_trace(shared / "data/public/traces/mooncake_conversation.jsonl")
    profile = TraceProfile(trace)
    for tokens in (5e5, 3e6, 1e7):
        assert profile.hit(tokens) == pytest.approx(pool_hit(trace, tokens), abs=1e-4)
    assert profile.shared_tokens == 512


def test_answers_take_room_and_a_short_trace_is_called_cold():
    profile = TraceProfile(trace_of([(n, 100, 900, (n % 2,)) for n in range(100)], 100))
    assert [profile.hit(tokens) for tokens in (0, 1000, 1050, 1100, math.inf)] == pytest.approx(
        [0, 0, 0.49, 0.98, 0.98]
    )
    assert profile.cold_cache_note(5000) is None
    assert "only 55% of the way" in profile.cold_cache_note(50_000)
    assert "never fills" in profile.cold_cache_note(1e6)


def test_lengths_rate_and_the_prefix_that_nearly_all_share():
    requests = [(n / 2, 100 + 200 * (n % 2), 10, (1, 2, 3 + n) if n else (9,)) for n in range(100)]
    profile = TraceProfile(trace_of(requests, 16))
    assert (profile.req_s, profile.input_tokens, profile.longest_tokens, profile.spread) == (2, 200, 310, (0.5, 0))
    assert (profile.shared_tokens, profile.conversations, profile.peak) == (32, None, None)


def poisson(rng, count, start_s=0, end_s=3600, scale=1):
    lengths = (scale * rng.lognormal(5, 1, (2, count))).astype(int) + 1
    return list(zip(rng.uniform(start_s, end_s, count), *lengths, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 300, 3000])
def test_chance_is_seldom_a_peak(count):
    rng = np.random.default_rng(count)
    assert sum(bool(TraceProfile(trace_of(sorted(poisson(rng, count)))).peak) for _ in range(100)) <= 5


@pytest.mark.parametrize(("count", "scale"), [(4000, 1), (1000, 4)])
def test_a_peak_of_more_requests_or_of_longer_ones(count, scale):
    rng = np.random.default_rng(0)
    requests = poisson(rng, 2000, 0, 1200) + poisson(rng, count, 1200, 1800, scale) + poisson(rng, 3000, 1800)
    peak = TraceProfile(trace_of(sorted(requests))).peak
    assert peak.to_mean == pytest.approx(4 / 1.5, rel=0.15)  # the stretch has a few hundred uneven requests
    assert 1170 < peak.start_s < peak.start_s + peak.duration_s < 1830


@pytest.mark.parametrize(
    ("model", "parent", "tokens"), [("Llama-3.1-8B", 0, 400), ("Llama-3.1-8B", -1, 96), ("gpt-oss-20b", 0, 96)]
)
def test_a_turn_finds_the_last_answer_unless_the_model_has_windows(tmp_path, model, parent, tokens):
    first = {"chat_id": 0, "parent_chat_id": -1, "timestamp": 0, "input_length": 100, "hash_ids": [*range(6), 99]}
    second = {"chat_id": 1, "parent_chat_id": parent, "timestamp": 9, "input_length": 480, "hash_ids": [*range(30)]}
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(one | {"output_length": 300}) for one in (first, second)))
    profile = TraceProfile(read_trace(tmp_path / "t.jsonl"), deployment(model).model)
    assert profile.hit(math.inf) == pytest.approx(tokens / 580)


def sessions(folder, lengths=range(1, 10), system=0):
    """Turns of 500 new tokens and 100 out. The ninth follows an idle hour."""
    for number, turns in enumerate(lengths):
        prompts = [system + 500 + 600 * n for n in range(turns)]
        requests = [
            {
                "t": 20 * n,
                "in": size,
                "out": 100,
                "think_time": 3600 if n == 8 else 10,
                "hash_ids": [*range(size // 100)],
            }
            for n, size in enumerate(prompts)
        ]
        session = {"block_size": 100, "tool_tokens": system, "requests": requests}
        (folder / f"{number}.json").write_text(json.dumps(session))
    return read_trace(folder)


@pytest.mark.parametrize("system", [0, 3000])
def test_separate_conversations_give_back_their_shape(tmp_path, system):
    profile = TraceProfile(sessions(tmp_path, system=system))
    assert profile.conversations[:5] == (5, system, 500, 100, round((35 * 10 + 300) / 36, 1))
    assert profile.conversations.prompt_tokens == pytest.approx(profile.input_tokens)
    assert (profile.req_s, profile.peak, profile.rate_factor, profile.spread) == (0, None, 1, (0, 0))
    assert "1 of its 36 pauses are over 300 s" in profile.notes[-1]


@pytest.mark.parametrize("lengths", [[1] * 40 + [60], [30]])
def test_a_long_tail_or_none_keeps_the_new_tokens_the_prompt_and_the_requests(tmp_path, lengths):
    profile = TraceProfile(sessions(tmp_path, lengths, 3000))
    talk = profile.conversations
    assert (talk.system_tokens, talk.turn_tokens) == (3000, pytest.approx(500, rel=0.05))
    assert talk.prompt_tokens == pytest.approx(profile.input_tokens, rel=0.01)
    assert profile.rate_factor * talk.turns == pytest.approx(np.mean(lengths), rel=0.01)


def test_a_conversation_that_outgrows_the_context_is_ended_and_counted(tmp_path):
    trace, model = sessions(tmp_path), deployment().model
    profile = TraceProfile(trace, replace(model, max_context=4200))
    assert (profile.requests, profile.longest_tokens) == (42, 4200)
    assert any("2 of its conversations are ended there, and 3 of its 45" in note for note in profile.notes)
    assert profile.conversations.longest_tokens <= 4200
    assert profile.conversations.prompt_tokens == pytest.approx(profile.input_tokens, rel=0.05)
    with pytest.raises(InputError, match="context of 500"):
        TraceProfile(trace, replace(model, max_context=500))


@pytest.mark.slow
def test_it_loads_without_pydantic():
    code = "import sys, sweepfit.predict.trace; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
