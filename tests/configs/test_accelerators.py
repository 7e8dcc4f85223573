from dataclasses import asdict

import pytest

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import load_accelerator, shipped_accelerators


@pytest.mark.parametrize(
    ("typed", "meant"),
    {
        "h100": "H100 SXM", "H100-SXM": "H100 SXM", "NVIDIA H100 80GB HBM3": "H100 SXM", "h100 pcie": "H100 PCIe",
        "A100": "A100 SXM 80GB", "NVIDIA A100-SXM4-40GB": "A100 SXM 40GB", "NVIDIA A100 80GB PCIe": "A100 PCIe 80GB",
        "NVIDIA GeForce RTX 4090": "RTX 4090", "rtx4090": "RTX 4090", "Tesla T4": "T4", "a10": "A10",
        "AMD Instinct MI300X": "MI300X", "NVIDIA RTX 6000 Ada Generation": "RTX 6000 Ada", "a100_40gb": "A100 SXM 40GB",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTX PRO 6000 Blackwell Server", "h100sxm5": "H100 SXM",
        "Apple M2 Ultra 64GB": "M2 Ultra 64GB", "NVIDIA GH200 480GB": "GH200 96GB",
        "Tesla V100-SXM2-32GB": "V100 SXM2 32GB", "mi300": "MI300X", "A100-40G": "A100 SXM 40GB",
        "a100-40": "A100 SXM 40GB", "MacBook Pro M4 Max": "M4 Max (40-core)",
    }.items(),
)  # fmt: skip
def test_forgiving_gpu_names(typed, meant):
    assert load_accelerator(typed).name == meant


@pytest.mark.parametrize(
    ("typed", "near"),
    [("h10", "H100"), ("RTX 3060 8GB", "RTX 3060 12GB"), ("4090 Ti", "RTX 4090"), ("7900", "XTX"), ("RTX 6000", "Ada")],
)
def test_a_near_miss_is_suggested_and_not_taken(typed, near):
    with pytest.raises(InputError, match=f"Did you mean .*{near}"):
        load_accelerator(typed)


def test_own_cards(tmp_path):
    path = tmp_path / "card.yaml"
    path.write_text("name: Mine\nmemory_gb: 48\nbandwidth_gb_s: 900\ntflops: 1.5e2\n")
    card = load_accelerator(path)
    assert (card.name, card.memory_bytes, card.tflops) == ("Mine", pytest.approx(48e9), 150)
    assert load_accelerator("4090,memory_gib=48").name == "RTX 4090"
    assert load_accelerator("4090,bandwidth_gb_s=500").name == "RTX 4090 (edited)"
    for bad in ("memory_gib=24,tflops=100", "4090,bandwidth_gb_s=nan", "4090,bandwidth_gb_s=-1"):
        with pytest.raises(InputError, match="bandwidth_gb_s"):
            load_accelerator(bad)


def test_every_card_survives_being_typed_back_in():
    for gpu in shipped_accelerators().values():
        assert load_accelerator(gpu.name) == load_accelerator({"base": gpu.name} | asdict(gpu)) == gpu
