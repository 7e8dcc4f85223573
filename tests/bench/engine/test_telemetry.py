"""NVML's functions are replaced here, so this checks our arithmetic and choice of cards, and no driver."""

import time

import pytest

from sweepfit.bench.engine import telemetry
from tests.support.campaigning import plug_in_gpus


@pytest.fixture
def cards(monkeypatch):
    cards = plug_in_gpus(monkeypatch, ["NVIDIA H200"] * 3)
    for card, (watts, gib, reasons) in zip(cards, [(600, 130, 0x1), (500, 120, 0x4), (70, 0.6, 0x1)], strict=True):
        card.milliwatts, card.used, card.reasons = watts * 1000, gib * 2**30, reasons
    return cards


def sampled(gpu_count=None):
    sampler, start = telemetry.GpuSampler(gpu_count), time.monotonic()
    sampler.start()
    sampler.stop()
    assert sampler.summary(start - 2, start - 1).known() == {}
    return sampler.summary(start, time.monotonic()).known()


def test_idle_cards_are_left_out(cards):
    assert sampled() == {"power_w": 1100, "gpu_memory_gib": 130, "throttled_share": 1}
    assert "H200" in telemetry.gpu_labels().gpu and telemetry.gpu_labels().gpu_driver == "580.95.05"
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
