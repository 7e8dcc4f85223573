import copy
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.api import InputError, check, import_results
from tests.support import tool_samples as tools
from tests.support.tool_samples import RUN, SAMPLES, save

HIDDEN = (10, 10, 10, 10, 10, 10, 3, 0)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_tells_of_the_same_run(tmp_path, name):
    content, lacking = SAMPLES[name]
    (point,) = check(save(tmp_path, name, content))
    assert {column: point[column] for column in RUN} == pytest.approx(RUN | dict.fromkeys(lacking))
    assert point["concurrency"] == (
        None if name in ("aiperf.txt", "aiperf.jsonl", "genai_perf.csv", "summary.json", "requests.json") else 4
    )
    assert point["valid"]
    assert "SECRET" not in str(point)


@pytest.mark.parametrize("content", [tools.llama_bench(), tools.LLAMA_BENCH_MARKDOWN])
def test_llama_bench(tmp_path, content):
    prompt, decode, *batched = check(save(tmp_path, "result", content))
    assert (prompt["input_tokens"], prompt["cache_hit"], prompt["ttft_mean_ms"]) == (1024, 0.5, 250)
    assert (decode["input_tokens"], decode["output_tok_s"], decode["tpot_mean_ms"]) == (512, 50, 20)
    assert decode["cache_hit"] == 1  # its speed leaves out reading the prompt
    assert (decode["gpu"], decode["weight_dtype"], decode["weights_gib"]) == ("RTX 4090", "Q4_K_M", 1)
    rows = [(p["concurrency"], p["output_tok_s"], p["tpot_mean_ms"], p["valid"]) for p in batched]
    assert rows == ([(4, 80, 40, True)] if isinstance(content, str) else [])


@pytest.mark.parametrize(
    "files",
    [
        {"result.json": tools.vllm_json},
        {"result.json": tools.guidellm},
        {"profile_export.jsonl": tools.aiperf_lines},
        {"profile_export.jsonl": tools.aiperf_lines, "profile_export_aiperf.json": tools.aiperf},
        {"per_request_lifecycle_metrics.json": tools.inference_perf_requests},
        {
            "per_request_lifecycle_metrics.json": tools.inference_perf_requests,
            "summary_lifecycle_metrics.json": tools.inference_perf,
        },
    ],
)
def test_failures_that_a_tool_hid_are_found_and_add_no_throughput(tmp_path, files):
    for name, make in files.items():
        save(tmp_path, name, make(HIDDEN))
    (point,) = check(tmp_path)
    assert (point["valid"], point["failed"], point["num_requests"]) == (False, 2, 8)
    assert (point["req_s"], point["output_tok_s"]) == pytest.approx((3, 30))
    assert {one["outcome"]: one["count"] for one in point["outcomes"]} == {"ok": 6, "short": 1, "empty": 1}


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ('data: {"finish_reason":null}\n\n', "cut"),
        ('data: {"error": {}}\n\ndata: [DONE]\n\n', "error_event"),
        ('data: {"finish_reason":"abort"}\n\ndata: [DONE]\n\n', "aborted"),
    ],
)
def test_a_raw_response_shows_how_it_ended(tmp_path, ending, outcome):
    (point,) = check(save(tmp_path, "r.json", tools.inference_perf_requests(ending=ending)))
    assert (point["valid"], point["outcomes"][0]["outcome"], point["req_s"]) == (False, outcome, 0)


def test_outputs_of_varied_length_are_no_failures_unless_a_length_was_asked(tmp_path):
    path = save(tmp_path, "r.json", tools.vllm_json((4, 7, 9, 10, 11, 12, 13, 14)))
    assert check(path)[0]["failed"] == 0
    assert check(path, output_tokens=10)[0]["failed"] == 2


def test_a_console_log_shows_failures_by_the_requests_that_were_asked(tmp_path):
    (point,) = check(save(tmp_path, "log.txt", tools.VLLM_CONSOLE.replace("--num-prompts 8", "--num-prompts 10")))
    assert (point["model"], point["failed"], point["valid"]) == ("org/m", 2, False)


def test_aiperfs_console_shows_errors_only_in_its_total(tmp_path):
    counts = "│ Request Count (requests) │ 8.00 │ N/A │\n│ Completed Requests (Success + Error) │ 10.00 │ N/A │\n"
    assert check(save(tmp_path, "log.txt", tools.AIPERF_CONSOLE + counts))[0]["failed"] == 2


def test_a_level_whose_outputs_shrank_stays_in_its_sweep_and_is_invalid(tmp_path):
    for users, tokens in ((1, 1000), (2, 1000), (4, 733)):
        run = tools.vllm_json((tokens,) * 8, max_concurrency=users, output_lens=None, mean_ttft_ms=None)
        save(tmp_path, f"{users}.json", run)
    assert [[flag["code"] for flag in point["flags"]] for point in check(tmp_path)][2][0] == "missing_tokens"


@pytest.mark.parametrize(
    ("changes", "load"),
    [
        ({"max_concurrency": None}, ("closed", 8, None)),
        ({"max_concurrency": None, "request_rate": 4}, ("open", None, 4)),
        ({"max_concurrency": 100, "request_rate": 4}, ("open", None, 4)),
        ({"request_rate": 50}, ("closed", 4, None)),
    ],
)
def test_the_load_is_whichever_limit_binds(tmp_path, changes, load):
    (point,) = check(save(tmp_path, "r.json", tools.vllm_json(**changes)))
    assert (point["load_mode"], point["concurrency"], point["request_rate"]) == load


def test_an_old_console_log_takes_its_load_from_a_flag(tmp_path):
    path = save(tmp_path, "log.txt", tools.VLLM_CONSOLE.partition("\n")[2])
    assert [check(path, **flags)[0]["concurrency"] for flags in ({}, {"rate": math.inf}, {"concurrency": 4})] == [
        None,
        8,
        4,
    ]


def test_each_stage_of_inference_perf_has_its_own_load_and_requests(tmp_path):
    save(tmp_path, "config.yaml", "load: {stages: [{concurrency_level: 4}, {rate: 4}]}")
    later = [r | {"start_time": r["start_time"] + 9} for r in tools.inference_perf_requests(HIDDEN)]
    save(tmp_path, "per_request_lifecycle_metrics.json", later + tools.inference_perf_requests())
    for stage, lengths in enumerate((tools.WHOLE, HIDDEN)):
        save(tmp_path, f"stage_{stage}_lifecycle_metrics.json", tools.inference_perf(lengths))
    save(tmp_path, "summary_lifecycle_metrics.json", tools.inference_perf())
    assert [(p["concurrency"], p["request_rate"], p["failed"]) for p in check(tmp_path)] == [(4, None, 0), (None, 4, 2)]


def test_llama_benchs_csv_reads_as_its_json(tmp_path):
    runs = tools.llama_bench()
    text = "\n".join(",".join(f'"{cell}"' for cell in row) for row in [runs[0], *(run.values() for run in runs)])
    prompt, decode = check(save(tmp_path, "r.csv", text))
    assert (prompt["ttft_mean_ms"], decode["tpot_mean_ms"], decode["gpu_layers"]) == (250, 20, 99)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", json.dumps(tools.vllm_json())[:-20], "cut short"),
        ("r.json", {"completed": 1, "request_throughput": 1}, "has no 'duration'"),
        ("r.json", tools.vllm_json(output_throughput=-1), "output_tok_s cannot be '-1'"),
        ("r.json", tools.vllm_json(mean_ttft_ms=math.inf), "ttft_mean_ms cannot be 'inf'"),
        ("r.json", {"hello": 1}, "not the JSON of a benchmark tool"),
        pytest.param("r.json", "[" * 100_000, "cannot import", id="deep"),
        ("r.txt", tools.VLLM_CONSOLE[:-80], "no 'end to its last table'"),
        ("r.csv", "model,concurrency\na,1\n", "no throughput or latency"),
        ("r.csv", "req_s,num_requests,failed\n1,2,3\n", "failed is over num_requests"),
        ("r.csv", "req_s,load_mode\n1,sideways\n", "steady, closed or open"),
        ("r.parquet", "PAR1", "truncated"),
        ("r.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_written(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        import_results(
            [save(tmp_path, "good.json", tools.vllm_json()), save(tmp_path, name, content)], out=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from _places(tree[key])


_DOCUMENTS = [content for content, _ in SAMPLES.values() if not isinstance(content, str)] + [tools.llama_bench()]


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.sampled_from(_DOCUMENTS),
    st.integers(0, 999),
    st.sampled_from([None, 0, -1, 1e300, math.nan, "x\ny", [], {}, [0], True]),
)
def test_a_damaged_document_gives_points_or_one_line(tmp_path_factory, document, index, value):
    document = copy.deepcopy(document)
    places = list(_places(document))
    parent, key = places[index % len(places)]
    parent[key] = value
    try:
        points = check(save(tmp_path_factory.getbasetemp(), "damaged.json", document))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert json.dumps(points, allow_nan=False)


@pytest.mark.slow
def test_the_files_that_people_saved(shared):
    counts = {
        path.name: len(check(path, time_unit="s"))
        for path in (shared / "data/public/result-files").iterdir()
        if path.name != "INDEX.csv"
    }
    assert (len(counts), sum(counts.values())) == (19, 424)
    for folder in (shared / "data/peer-output").iterdir():
        for path in [folder, *folder.glob("*.json*"), *folder.glob("*.csv")]:
            (point,) = check(path)
            assert (point["valid"], point["num_requests"], point["output_tokens"]) == (True, 12, 20)
            assert point["tpot_mean_ms"] == pytest.approx(20, rel=0.02)
            assert point["ttft_mean_ms"] == pytest.approx(110, rel=0.1)
