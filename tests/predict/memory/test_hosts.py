from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.memory.hosts import LlamaCppHost
from sweepfit.predict.memory.placement import missing_bytes


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), max_size=4), st.integers(1, 64), st.integers(1, 100_000))
def test_every_layer_is_placed_once_and_more_memory_never_hurts(sizes, ram, context):
    cards = [Accelerator("card", size, 500, 50) for size in sizes]
    host = LlamaCppHost(load_model("Qwen3-32B-Q4_K_M"), cards, Accelerator("CPU", ram, 80, 1))
    devices = host.devices(context, 1)
    assert [layer for held in devices for layer in held.layers] == list(range(64))
    assert all(held.free >= 0 for held in devices[1:])
    larger = replace(host, cards=[*cards, load_accelerator("4090")])
    assert missing_bytes(larger.devices(context, 1)) <= missing_bytes(devices)
