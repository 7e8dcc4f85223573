"""Prompt files, traces, lengths and the server's metrics."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.bench.client.counters import parse_cache_config, parse_reading, summarize_readings
from sweepfit.bench.preflight import choose_lengths
from sweepfit.bench.prompts import Plan, RequestMaker
from sweepfit.common.errors import InputError
from sweepfit.configs.traces import read_prompts, read_trace, trace_rate
from sweepfit.configs.workload import Level, Workload
from tests.support import SAMPLES

WIRE = SAMPLES / "wire"
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:05.5000000,30,8\n2023-11-16 18:17:03.9799600,4808,10\n"
)


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    return tmp_path / "file"


@pytest.mark.parametrize("text", [AZURE, "My trace\r\n\r\n" + AZURE.replace(",", ";").replace("\n", "\r\n")])
def test_an_azure_trace(tmp_path, text):
    trace = read_trace(saved(tmp_path, text, "utf-8-sig"))
    assert [line[:3] for line in trace] == [(0, 4808, 10), (pytest.approx(1.52004), 30, 8)]


def test_the_public_traces(shared):
    for name in ("azure_2023_conv.csv", "azure_2023_code.csv", "mooncake_conversation.jsonl"):
        trace = read_trace(shared / "data/public/traces" / name)
        assert len(trace) == 2000
        assert 1 < trace_rate(trace) < 10


def test_a_broken_json_trace_is_not_taken_for_a_csv(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text("# a note")
    with pytest.raises(InputError, match="line 1: not a JSON object"):
        read_trace(path)


def test_prompts(tmp_path):
    text = '{"prompt": "a\u2028b", "output_tokens": 5}\r\n\r\n{"messages": [{"role": "user", "content": "c"}]}\r\n'
    first, second = read_prompts(saved(tmp_path, text, "utf-16"))
    assert (first.prompt, first.output_tokens) == ("a\u2028b", 5)
    assert (second.prompt[0]["content"], second.output_tokens) == ("c", None)


@pytest.mark.parametrize(
    ("reader", "text", "words"),
    [
        (read_prompts, "", "is empty"),
        (read_prompts, '{"prompt": "a"}\n{"text": "b"}', "line 2: no prompt"),
        (read_prompts, '{"prompt": "a", "output_tokens": -1}', "line 1: output_tokens must be"),
        (read_prompts, '{"prompt": "\\ud800"}', "line 1: not a JSON object"),
        (read_prompts, '{"a":' * 50_000, "line 1: not a JSON object"),
        (read_trace, '{"timestamp": NaN, "input_length": 1, "output_length": 1}', "line 1: timestamp must be"),
        (read_trace, AZURE.replace("2023-11-16 18:17:05.5000000", "11/16/2023 18:17"), "line 2: TIMESTAMP is"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_bad_files_name_the_line(tmp_path, reader, text, words):
    with pytest.raises(InputError, match=words):
        reader(saved(tmp_path, text))


FIELDS = st.sampled_from(["prompt", "messages", "timestamp", "input_length", "output_length", "hash_ids", "max_tokens"])
VALUES = st.one_of(st.none(), st.integers(), st.floats(), st.text(max_size=3), st.lists(st.integers(), max_size=2))


@given(record=st.dictionaries(FIELDS, VALUES), reader=st.sampled_from([read_prompts, read_trace]))
def test_any_record_is_read_or_refused(tmp_path_factory, record, reader):
    try:
        assert len(reader(saved(tmp_path_factory.mktemp("lines"), json.dumps(record)))) == 1
    except InputError as error:
        assert "line 1" in str(error)


@pytest.mark.parametrize(
    ("given_lengths", "limit", "expected"),
    [
        ({}, None, (1000, 1000)),
        ({}, 2048, (1000, 1000)),
        ({}, 1024, (487, 487)),
        ({"input_tokens": 914}, 1024, (914, 99)),
    ],
)
def test_default_lengths(given_lengths, limit, expected):
    assert choose_lengths(Workload(**given_lengths), [], limit) == expected


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(2, 50),
    st.sampled_from(["jitter", "fixed", "uniform", "lognormal"]),
    st.floats(0, 1),
)
def test_no_request_is_over_the_limit_or_off_its_length(input_tokens, output_tokens, spare, lengths, share):
    limit = input_tokens + output_tokens + spare
    plan = Plan("", {}, Workload(lengths=lengths, cache_hit=share), input_tokens, output_tokens, True, limit)
    maker = RequestMaker(plan, Level(1), nonce=1)
    for request in (maker.make(0), maker.make_part_way(1, share)):
        body = json.loads(request.body)
        assert len(body["prompt"]) == request.input_tokens
        assert 1 <= body["max_tokens"] <= limit - len(body["prompt"])


def test_metrics_of_two_releases():
    new, old = ((WIRE / f"metrics-{release}.txt").read_text() for release in ("0.35", "0.26"))
    expected = {"running": 122, "waiting": 14, "output_tokens": 48468, "preemptions": 8, "cache_queries": 143264}
    assert expected.items() <= parse_reading(new).items()
    assert parse_reading(old)["output_tokens"] == 1039334
    assert [parse_cache_config(page)["kv_cache_tokens"] for page in (new, old)] == [131072, 919824]


def test_old_names_two_engines_and_both_names_at_once():
    old = 'vllm:gpu_cache_usage_perc{engine="0"} 0.2\nvllm:gpu_cache_usage_perc{engine="1"} 0.4\n'
    old += 'vllm:gpu_prefix_cache_hits_total{engine="0"} 5\nvllm:gpu_prefix_cache_hits_total{engine="1"} 6\n'
    both = old + old.replace("gpu_cache", "kv_cache").replace("gpu_prefix", "prefix")
    assert parse_reading(old) == parse_reading(both) == pytest.approx({"kv_usage": 0.3, "cache_hits": 11})
    assert parse_cache_config('vllm:cache_config_info{block_size="16",num_gpu_blocks="10"} 1')["kv_cache_tokens"] == 160


@given(st.text('{}="\\,# 1\nNa'))
def test_a_broken_metrics_page_gives_nothing_or_numbers(noise):
    assert set(parse_reading(f"vllm:num_requests_running{noise}")) <= {"running"}


def test_a_restart_is_not_read_as_a_difference():
    readings = [{"at_s": at_s, "output_tokens": tokens} for at_s, tokens in ((0, 100), (1, 150), (2, 10), (3, 400))]
    restarted, steady = summarize_readings(readings, 0, 3), summarize_readings(readings[::3], 0, 3)
    assert (restarted["server_restarted"], restarted["server_output_tokens"]) == (True, None)
    assert (steady["server_restarted"], steady["server_output_tokens"]) == (False, 300)
