"""NVML's functions are replaced here, so this checks our arithmetic and choice of cards, and no driver."""

import time
from types import SimpleNamespace as Card

import pynvml
import pytest

from sweepfit.bench.engine import telemetry


@pytest.fixture
def cards(monkeypatch):
    cards = [
        Card(name="NVIDIA H200", uuid=f"GPU-{i}abc", milliwatts=watts * 1000, used=gib * 2**30, reasons=reasons)
        for i, (watts, gib, reasons) in enumerate([(600, 130, 0x1), (500, 120, 0x4), (70, 0.6, 0x1)])
    ]

    def power(card):
        if card.milliwatts is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card.milliwatts

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetMemoryInfo": lambda card: card,
        "DeviceGetPowerUsage": power,
        "DeviceGetCurrentClocksThrottleReasons": lambda card: card.reasons,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    return cards


def sampled(gpu_count=None):
    sampler, start = telemetry.GpuSampler(gpu_count), time.monotonic()
    sampler.start()
    sampler.stop()
    assert sampler.summary(start - 2, start - 1).known() == {}
    return sampler.summary(start, time.monotonic()).known()


def test_idle_cards_are_left_out(cards):
    assert sampled() == {"power_w": 1100, "gpu_memory_gib": 130, "throttled_share": 1}
    assert "H200" in telemetry.gpu_labels().gpu
    assert len(telemetry.gpu_names()) == 3


@pytest.mark.parametrize("allowed", ["0", "GPU-0a", "2, 0"])
def test_only_visible_cards_count(cards, monkeypatch, allowed):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert sampled(1) == {"power_w": 600, "gpu_memory_gib": 130, "throttled_share": 0}


def test_a_neighbours_power_is_never_reported(cards):
    assert sampled(1) == {}


def test_a_missing_reading_gives_no_partial_sum(cards):
    cards[1].milliwatts = None
    assert "power_w" not in sampled()


def test_no_gpu_gives_nothing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (sampled(), telemetry.gpu_labels().known(), telemetry.gpu_names()) == ({}, {}, [])
