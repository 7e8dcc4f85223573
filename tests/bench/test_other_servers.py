"""llama.cpp's server, for real and as captured, and SGLang's pages as its source gives them."""
# ruff: noqa: F811

import json
from pathlib import Path

import pytest

from sweepfit import api
from sweepfit.bench.client.counters import parse_reading, summarize_readings
from tests.support.llama_server import llama_server
from tests.support.plain_server import plain_server, stream  # noqa: F401

CAPTURED = Path(__file__).parents[1] / "samples" / "llama-server"
BRIEF = {"duration_s": 0.3, "warmup_s": 0}

pytestmark = pytest.mark.slow


def test_real_llama_cpp(tmp_path):
    with llama_server(tmp_path, "--metrics", "--parallel", "2", "--ctx-size", "512") as url:
        loads = [{}, {"endpoint": "chat"}, {"turns": 2, "turn_tokens": 20, "output_tokens": 10, "think_s": 0}]
        for load in loads:
            (point,) = api.bench(url=url, out=tmp_path / "out", concurrency=4, duration_s=2, warmup_s=0.5, **load)
            assert (point["failed"], point["succeeded"] > 0) == (0, True), point["outcomes"]
            # The default lengths must fit one slot's share of the context.
            assert (point["engine"], point["max_model_len"], point["max_num_seqs"]) == ("llamacpp", 256, 2)
            assert point["engine_running"] is not None


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_llama_cpp_as_captured(plain_server, tmp_path, endpoint):
    files = {"/v1/models": "models.json", "/props": "props.json", "/metrics": "metrics.txt"}
    files |= {"/v1/completions": "completions.sse", "/v1/chat/completions": "chat.sse"}
    url = plain_server(lambda path, *_: (200, (CAPTURED / files[path]).read_text()) if path in files else (404, ""))
    load = {"endpoint": endpoint, "concurrency": 1, "output_tokens": 16, "lengths": "fixed", "start": "together"}
    (point,) = api.bench(url=url, out=tmp_path, **load, **BRIEF)
    assert (point["failed"], point["succeeded"] > 0) == (0, True)
    assert (point["max_model_len"], point["max_num_seqs"], point["engine_version"]) == (1024, 4, "b1-3c585b3")


def test_sglang_is_labelled_by_its_own_page(plain_server, tmp_path):
    info = {
        "model_path": "Qwen/Qwen3-8B", "version": "1.0.1", "tp_size": 2, "dp_size": 1, "ep_size": 1, "dtype": "auto",
        "quantization": "fp8", "kv_cache_dtype": "fp8_e4m3", "max_running_requests": None, "chunked_prefill_size": 8192,
        "max_total_num_tokens": 400_000, "mem_fraction_static": 0.87, "disable_radix_cache": False,
        "api_key": "never-store-this", "internal_states": [{"effective_max_running_requests_per_dp": 2048}],
    }  # fmt: skip
    pages = {
        "/v1/models": json.dumps({"data": [{"id": "chat", "root": "chat", "owned_by": "sglang"}]}),
        "/server_info": json.dumps(info),
    }
    url = plain_server(lambda path, _, body: stream(body["max_tokens"]) if body else (200, pages.get(path, "")))
    (point,) = api.bench(url=url, out=tmp_path, concurrency=1, **BRIEF)
    expected = {"model": "Qwen/Qwen3-8B", "engine_version": "1.0.1", "tp": 2, "gpu_count": 2, "weight_dtype": "fp8"}
    expected |= {"kv_dtype": "fp8", "kv_cache_tokens": 400_000, "max_num_seqs": 2048, "max_num_batched_tokens": 8192}
    assert {name: point[name] for name in expected} == expected
    assert "never-store-this" not in json.dumps(point)

    pages["/server_info"] = json.dumps(info | {"disable_radix_cache": True})
    with pytest.raises(api.InputError, match="disable_radix_cache False, which is now True"):
        api.bench(url=url, out=tmp_path, concurrency=1, **BRIEF)


@pytest.mark.parametrize(
    "counts",
    [
        {"vllm:prefix_cache_queries": 100, "vllm:prefix_cache_hits": 30, "vllm:external_prefix_cache_hits": 50},
        {"sglang:prompt_tokens": 100, "sglang:cached_tokens": 80},
    ],
)
def test_hits_of_every_tier_count(counts):
    pages = ["".join(f'{name}_total{{model_name="m"}} {n * count}\n' for name, count in counts.items()) for n in (1, 2)]
    readings = [parse_reading(page, at_s) for at_s, page in enumerate(pages)]
    assert summarize_readings(readings, 0, 1).cache_hit_measured == 0.8
