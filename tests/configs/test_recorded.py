"""Prompt files and traces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.configs.prompts import read_prompts
from sweepfit.configs.traces import read_trace, trace_rate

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


@pytest.mark.slow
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
        (read_prompts, '["a"]', "line 1: no prompt"),
        (read_trace, '{"timestamp": 0, "input_length": 1, "output_length": 1}\n[1]', "line 2: should be a set of keys"),
        (read_prompts, '{"prompt": "a"}\n{"text": "b"}', "line 2: no prompt"),
        (read_prompts, '{"prompt": "a", "output_tokens": -1}', "line 1: output_tokens should be"),
        (read_prompts, '{"prompt": "\\ud800"}', "line 1: not a JSON object"),
        (read_prompts, '{"a":' * 50_000, "line 1: not a JSON object"),
        (read_trace, '{"timestamp": NaN, "input_length": 1, "output_length": 1}', "line 1: timestamp should be"),
        (read_trace, AZURE.replace("2023-11-16 18:17:05.5000000", "11/16/2023 18:17"), "line 2: TIMESTAMP is"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_bad_files_name_the_line(tmp_path, reader, text, words):
    with pytest.raises(InputError, match=words):
        reader(saved(tmp_path, text))


FIELDS = st.sampled_from(["prompt", "messages", "timestamp", "input_length", "output_length", "hash_ids", "max_tokens"])
VALUES = st.one_of(st.none(), st.integers(), st.floats(), st.text(max_size=3), st.lists(st.integers(), max_size=2))


@pytest.mark.slow
@given(record=st.dictionaries(FIELDS, VALUES), reader=st.sampled_from([read_prompts, read_trace]))
def test_any_record_is_read_or_refused(tmp_path_factory, record, reader):
    try:
        assert len(reader(saved(tmp_path_factory.mktemp("lines"), json.dumps(record)))) == 1
    except InputError as error:
        assert "line 1" in str(error)


def test_a_trace_may_leave_its_hash_ids_blank(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 3, "hash_ids": ""}')
    assert len(read_trace(tmp_path / "t.jsonl")) == 1
