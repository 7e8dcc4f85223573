"""An engine's labels, and what follows from them."""

import pytest

from sweepfit.configs.engine import Engine, engine_of
from sweepfit.configs.labels import Labels
from sweepfit.results.point import Point


def test_only_vllms_version_is_a_release():
    assert Engine("vLLM", "vllm 0.11.0").release == (0, 11)
    assert Engine("sglang", "0.5.9").release is Engine("trtllm", "1.2.0rc2").release is None


@pytest.mark.parametrize(
    ("date", "release"),
    [("2025-03-17", (0, 7)), ("2025-03-18", (0, 8)), ("20260412-101500", (0, 19)), ("2025-06", (0, 9)), ("May", None)],
)
def test_a_result_with_no_version_ran_on_the_release_of_its_day(date, release):
    engine = engine_of(Point(source="someone", engine_version="vllm/vllm-openai:latest", date=date))
    assert (engine.release, engine.version) == (release, "vllm/vllm-openai:latest")
    assert engine_of(Point(source="someone", engine_version="0.6.1", date=date)).release == (0, 6)


def test_columns_count_as_flags():
    engine = engine_of(Labels(extra={"enforce_eager": "true", "gpu_memory_utilization": 0.25}))
    assert (engine.eager, engine.gpu_memory_utilization) == (True, 0.25)
    assert engine_of(Labels(extra={"enforce_eager": "false"})) == Engine()
    assert Engine(flags="--gpu-memory-utilization=0.8").gpu_memory_utilization == 0.8
    assert Engine(flags="--gpu-memory-utilization 80").gpu_memory_utilization is None
