"""vLLM's defaults, as its sources have them."""

import pytest

from sweepfit import api
from sweepfit.configs.engine import CURRENT_RELEASE
from sweepfit.predict.memory.defaults import memory_utilization, scheduler_limits
from tests.support.predicting import LLAMA, deployment


@pytest.mark.parametrize(
    ("gpu", "version", "limits"),
    [
        ("H100", None, (1024, 8192)),
        ("H100", "0.6.3", (256, 8192)),
        ("A100 80GB", "0.8.5", (1024, 8192)),
        ("A100 80GB", "0.9.2", (256, 2048)),
        ("B200", "0.11.0", (1024, 8192)),
        ("MI300X", "0.27.0", (1024, 8192)),
        ("B200", None, (1024, 16384)),
        ("GB10", "0.26.0", (1024, 8192)),
        ("GB10", None, (256, 2048)),
        ("TPU v6e", None, (256, 1024)),
        ("TPU v5e", None, (256, 512)),
        ("TPU v6e", "0.26.0", (256, 2048)),
    ],
)
def test_scheduler_limits(gpu, version, limits):
    assert scheduler_limits(deployment(gpu=gpu, engine="vLLM", engine_version=version)) == limits


def test_memory_utilization():
    assert [memory_utilization(deployment(engine_version=v)) for v in ("0.19", "0.26", None)] == [0.9, 0.92, 1]
    assert memory_utilization(deployment(gpu="TPU v6e")) == 0.92
    assert memory_utilization(deployment(engine="trtllm", engine_version="1.2")) == 0.9
    assert memory_utilization(deployment(engine_flags="--gpu-memory-utilization 0.5")) == 0.5


def test_answers_name_the_release():
    for answer in (api.memory(**LLAMA), api.size(**LLAMA, rate=1, input_tokens=100, output_tokens=100)):
        assert "vLLM {}.{},".format(*CURRENT_RELEASE) in " ".join(answer["notes"])
    assert "vLLM 0.11," in " ".join(api.memory(**LLAMA, engine_version="0.11.0")["notes"])
