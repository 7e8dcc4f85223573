import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.configs.traces import TraceOptions, read_trace, trace_rate

BURST = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
SESSIONS = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


def lines(records):
    return "\n".join(map(json.dumps, records))


def mooncake(stamps, **fields):
    return lines({"timestamp": stamp, "input_length": 1000, "output_length": 9} | fields for stamp in stamps)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "trace").write_text(text)
        return TraceOptions.of(trace=tmp_path / "trace", **options).read_trace()

    return read


def test_bailian_is_in_seconds_and_its_turns_follow_their_parents(read):
    trace = read(
        lines(
            {"chat_id": n, "parent_chat_id": parent, "timestamp": n / 2, "input_length": 64, "output_length": 9}
            | {"type": "text", "turn": 1, "hash_ids": [0, 1, 2, 3 + n]}
            for n, parent in enumerate([-1, -1, 0, 2])
        )
    )
    assert (trace.format, trace_rate(trace), trace.block_tokens, trace[3].blocks) == ("Bailian", 2, 16, (0, 1, 2, 6))
    assert trace.turns == [(0, 1, 0), (1, 1, 0), (0, 2, 1), (0, 3, 0.5)]


@pytest.mark.parametrize(("unit", "ticks"), [("s", 1), ("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_times_since_1970_show_their_unit(read, unit, ticks):
    trace = read(mooncake((1_700_000_000 + n) * ticks for n in range(3)))
    assert trace_rate(trace) == pytest.approx(1)
    assert f"read in {unit}, since 1970" in trace.notes[0]


@pytest.mark.parametrize("stamps", [[0.125, 0.625, 1.125], [n // 2 for n in range(101)]])
def test_a_unit_in_doubt_is_asked_for(read, stamps):
    with pytest.raises(InputError, match=r"2,000 requests a second .* and 2 if .* --trace-time-unit s"):
        read(mooncake(stamps))
    assert trace_rate(read(mooncake(stamps), trace_time_unit="S")) == 2


def test_a_block_size_in_doubt_names_its_flag(read):
    text = mooncake([0, 900], hash_ids=[7], input_length=2000)
    assert (read(text).block_tokens, "--trace-block-tokens" in read(text).notes[1]) == (512, True)
    assert read(text, trace_block_tokens=100).block_tokens == 100


@pytest.mark.slow
@settings(derandomize=True, max_examples=40)
@given(st.sampled_from([16, 64, 512, 2048]), st.lists(st.integers(1, 9000), max_size=5), st.booleans())
def test_the_block_size_is_inferred(tmp_path_factory, block, lengths, partial):
    counts = {length: (math.ceil if partial else math.floor)(length / block) for length in (*lengths, 20_000, 33_333)}
    path = tmp_path_factory.mktemp("trace") / "t.jsonl"
    path.write_text("\n".join(mooncake([0], input_length=n, hash_ids=[*range(ids)]) for n, ids in counts.items()))
    trace = read_trace(path)
    assert (trace.block_tokens, [len(line.blocks) for line in trace]) == (block, list(counts.values()))


def test_burstgpt_leaves_out_failures(read):
    trace = read(BURST + "5,ChatGPT,472,18,490,API log\n6,GPT-4,30,0,30,API log\n45,GPT-4,1087,9,1096,API log\n")
    assert [line[:3] for line in trace] == [(0, 472, 18), (40, 1087, 9)]
    assert (trace.format, trace.turns, trace.block_tokens) == ("BurstGPT", [], 0)
    assert "1 of its 3 requests failed" in trace.notes[1]


def test_burstgpts_sessions(read):
    rows = ["5.0,a1,4,GPT-4,10,5,15,Conversation log", "6.0,,1,GPT-4,9,1,10,API log", "7.0,,1,GPT-4,9,1,10,API log"]
    trace = read(SESSIONS + "\n".join([*rows, "20.0,a1,2,GPT-4,30,5,35,Conversation log"]))
    assert trace.turns == [(0, 1, 0), (1, 1, 0), (2, 1, 0), (0, 2, 11)]


def test_azures_zones_and_spaced_headings(read):
    rows = '2024-05-10 00:00:00.5+00:00,10,1\n2024-05-10T02:00:02+02:00,"1,024",2\n\n2024-05-10 00:00:03,7,0\nTotal,1,3'
    trace = read("TIMESTAMP,Context Tokens,Generated Tokens\n" + rows)
    assert [line[:3] for line in trace] == [(0, 10, 1), (1.5, 1024, 2), (2.5, 7, 1)]


@pytest.mark.slow
def test_a_fault_deep_in_a_long_file_names_its_line(read):
    text = BURST + "".join(f"{n},ChatGPT,472,18,490,Conversation log\n" for n in range(60_000))
    assert len(read(text)) == 60_000
    with pytest.raises(InputError, match="line 60002: request_tokens is 'many'"):
        read(text + "7,ChatGPT,many,18,490,API log")


@pytest.mark.slow
def test_past_the_limit_it_says_how_to_cut(read):
    with pytest.raises(InputError, match=r"6,000,000 requests.*head -n"):
        read(AZURE + "1\n" * 6_000_001)


@pytest.mark.parametrize("branch_starts_at", [0, 10])
def test_a_folder_of_weka_sessions(tmp_path, branch_starts_at):
    def request(t, *ids):
        return {"t": t, "type": "n", "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids, "api_time": 2}

    branch = {"t": 10, "type": "subagent", "requests": [request(branch_starts_at + t, 7) for t in (0, 3)]}
    for name, requests in (("a", [request(0, 1), branch, request(30, 1, 2)]), ("b", [request(1, 1)])):
        (tmp_path / f"{name}.json").write_text(json.dumps({"block_size": 64, "requests": requests}, indent=1))
    trace = read_trace(tmp_path)
    assert [(line.at_s, line.blocks) for line in trace] == [(0, (0,)), (1, (3,)), (10, (1,)), (13, (1,)), (30, (0, 2))]
    assert trace.turns == [(0, 1, 0), (1, 1, 0), (2, 1, 0), (2, 2, 1), (0, 2, 28)]
    assert (trace.format, trace.block_tokens, trace.separate) == ("WEKA", 64, True)


def test_only_weka_comes_as_a_folder(tmp_path):
    (tmp_path / "a.jsonl").write_text(mooncake([0]))
    with pytest.raises(InputError, match="only WEKA's sessions come as a folder"):
        read_trace(tmp_path)


def test_tracelabs_prefixes_become_ids(read):
    def step(session, index, prompt, prefix, asked_s, output=9):
        events = [("tool_result", asked_s - 1), ("tool_result", asked_s), ("text", asked_s + 3)]
        return {"session_id": session, "round_index": index, "input_tokens_total": prompt, "prefix_tokens": prefix} | {
            "output_tokens": output,
            "timing_events": [{"event_type": kind, "timestamp": f"2026-06-01T05:40:{s:02}Z"} for kind, s in events],
        }

    steps = [step("a", 1, 80, 48, 20), step("a", 0, 64, 16, 10), step("b", 0, 32, 16, 50), step("b", 1, 0, 0, 55, 0)]
    trace = read(lines(steps))
    assert [(line.at_s, line.blocks) for line in trace] == [(0, (0, 1, 2, 3)), (0, (0, 6)), (10, (0, 1, 2, 4, 5))]
    assert (trace.turns[2], trace.block_tokens) == ((0, 2, 7), 16)
    assert "1 rounds" in trace.notes[1]


def test_sharegpts_tokens_are_estimated(read):
    said = [("gpt", "x" * 40), ("human", "x" * 88), ("gpt", "\u4e2d" * 20), ("human", "\ud83dabc"), ("gpt", "ok")]
    chats = [{"id": "a", "conversations": [{"from": who, "value": text} for who, text in said]}, {"conversations": []}]
    trace = read(json.dumps(chats))
    assert [line[1:4] for line in trace] == [(32, 20, (0, 1)), (54, 1, (0, 1, 2))]
    assert (trace.timed, [turn.turn for turn in trace.turns]) == (False, [1, 2])
    assert "estimated" in trace.notes[0]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("My trace\nTIMESTAMP,Prompt,GeneratedTokens\n2023-11-16,1,1", {}, "line 2: no column is named ContextTokens"),
        (BURST + "5,ChatGPT,472,0,472,API log", {}, "no request that was answered"),
        (AZURE + "2023-11-16,1,1", {"trace_time_unit": "s"}, "Leave out trace_time_unit"),
        (mooncake([0]), {"trace_block_tokens": 16}, "has no block ids"),
        ('{"prompt": "Hi"}', {}, "line 1: not a known trace"),
        ('[{"conversations": []}, {"conversations": [{"from": "human"}]}]', {}, "item 2: value is missing"),
        ('{\n"requests": [{"t": 3, "in": 5}]}', {}, "t = 3 needs"),
        ('[{"conversations": [{"from": "me", "value": "Hi"}]}]', {}, "item 1: from should be 'human'"),
        ('{\n"requests": [', {}, "is not JSON.*line 2"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_traces_name_the_cause(read, text, options, words):
    with pytest.raises(InputError, match=words):
        read(text, **options)


def test_a_unit_needs_a_trace():
    with pytest.raises(InputError, match="describe a trace"):
        TraceOptions.of(trace_time_unit="s").read_trace()


NUMBER = st.integers(0, 99) | st.sampled_from([None, -1, 0.5, 1e300, "7"])
EVENT = st.fixed_dictionaries({"event_type": st.sampled_from(["text", "tool_result"]), "timestamp": NUMBER})
MESSAGE = st.fixed_dictionaries({"from": st.sampled_from(["human", "gpt"]), "value": st.text(max_size=70)})
IDS = {"hash_ids": st.lists(st.integers(0, 3), max_size=4)}
STEP = st.fixed_dictionaries(dict.fromkeys(("t", "in", "out", "api_time"), NUMBER) | IDS)
BRANCH = st.fixed_dictionaries({"t": NUMBER, "requests": st.lists(STEP, max_size=2)})
FORMATS = [
    dict.fromkeys(("timestamp", "input_length", "output_length", "chat_id", "parent_chat_id"), NUMBER) | IDS,
    dict.fromkeys(("session_id", "round_index", "input_tokens_total", "prefix_tokens", "output_tokens"), NUMBER)
    | {"timing_events": st.lists(EVENT, max_size=3)},
    {"requests": st.lists(STEP | BRANCH, max_size=3)},
    {"conversations": st.lists(MESSAGE, max_size=5)},
]
CELL = st.sampled_from(["1", "20", "0", "", "1.5", "-3", "nan", '"', "2023-11-16 18:17", "Total", "1e99"])
CSV = st.tuples(st.sampled_from([AZURE, BURST, SESSIONS]), st.lists(st.lists(CELL, max_size=8).map(",".join)))
TEXTS = st.one_of(
    *(st.lists(st.fixed_dictionaries(fields), max_size=3).map(lines) for fields in FORMATS),
    CSV.map(lambda parts: parts[0] + "\n".join(parts[1][:3])),
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS)
def test_any_file_is_a_sound_trace_or_is_refused(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any-trace").write_text(text)
    try:
        trace = read_trace(path)
    except InputError as error:
        assert str(path) in str(error)
        return
    times_s = [line.at_s for line in trace]
    assert times_s[0] == 0 and times_s == sorted(times_s) and len(trace.turns) in (0, len(trace))
    assert all(line.input_tokens > 0 and line.output_tokens > 0 for line in trace)
    assert all(turn.pause_s >= 0 for turn in trace.turns)


@pytest.mark.slow
def test_the_public_agent_traces(shared):
    folder = shared / "data/public/traces"
    trace = read_trace(folder / "weka_subagent_trace_0277.json")
    totals = json.loads((folder / "weka_subagent_trace_0277.json").read_text())["totals"]
    assert sum(line.input_tokens for line in trace) == totals["combined_tokens"]["input"]
    assert len({turn.conversation for turn in trace.turns}) == 1 + totals["subagent_count"]
    assert len(read_trace(folder / "tracelab_rounds.jsonl")) == 19
