"""The server's metrics."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.bench.client.counters import Reading, parse_cache_config, parse_reading, summarize_readings
from tests.support import SAMPLES

WIRE = SAMPLES / "wire"


def test_metrics_of_two_releases():
    new, old = ((WIRE / f"metrics-{release}.txt").read_text() for release in ("0.35", "0.26"))
    expected = {"running": 122, "waiting": 14, "output_tokens": 48468, "preemptions": 8, "cache_queries": 143264}
    assert expected.items() <= vars(parse_reading(new, 0)).items()
    assert parse_reading(old, 0).output_tokens == 1039334
    assert [parse_cache_config(page).kv_cache_tokens for page in (new, old)] == [131072, 919824]


def test_old_names_two_engines_and_both_names_at_once():
    old = 'vllm:gpu_cache_usage_perc{engine="0"} 0.2\nvllm:gpu_cache_usage_perc{engine="1"} 0.4\n'
    old += 'vllm:gpu_prefix_cache_hits_total{engine="0"} 5\nvllm:gpu_prefix_cache_hits_total{engine="1"} 6\n'
    both = old + old.replace("gpu_cache", "kv_cache").replace("gpu_prefix", "prefix")
    assert parse_reading(old, 0) == parse_reading(both, 0) == Reading(0, kv_usage=pytest.approx(0.3), cache_hits=11)
    assert parse_cache_config('vllm:cache_config_info{block_size="16",num_gpu_blocks="10"} 1').kv_cache_tokens == 160


@pytest.mark.parametrize("size", ["", ',kv_cache_size_tokens="160"'])
def test_the_cache_is_one_data_parallel_engines(size):
    lines = (f'vllm:cache_config_info{{engine="{n}",block_size="16",num_gpu_blocks="20"{size}}} 1\n' for n in (0, 1))
    found = parse_cache_config("".join(lines))
    assert (found.kv_cache_tokens, found.dp) == (160, 2)


def test_a_hybrid_models_blocks_are_not_read_as_tokens():
    page = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="856",mamba_block_size="262144"} 1'
    assert parse_cache_config(page).kv_cache_tokens is None


@given(st.text('{}="\\,# 1\nNa'))
def test_a_broken_metrics_page_gives_nothing_or_numbers(noise):
    reading = parse_reading(f"vllm:num_requests_running{noise}", 0)
    assert reading is None or reading == Reading(0, running=float(reading.running))


def test_a_restart_is_not_read_as_a_difference():
    readings = [Reading(at_s, output_tokens=tokens) for at_s, tokens in ((0, 100), (1, 150), (2, 10), (3, 400))]
    restarted, steady = summarize_readings(readings, 0, 3), summarize_readings(readings[::3], 0, 3)
    assert (restarted.server_restarted, restarted.server_output_tokens) == (True, None)
    assert (steady.server_restarted, steady.server_output_tokens) == (False, 300)
