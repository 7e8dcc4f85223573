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
        "NVIDIA B300 SXM6 AC": "B300 SXM", "NVIDIA H200 NVL": "H200 NVL", "NVIDIA H200": "H200 SXM",
        "NVIDIA H800": "H800 SXM", "NVIDIA A800-SXM4-80GB": "A800 SXM 80GB", "NVIDIA RTX A5000": "RTX A5000",
        "NVIDIA RTX 5000 Ada Generation": "RTX 5000 Ada", "NVIDIA GH200 144G HBM3e": "GH200 144GB",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTX PRO 6000 Blackwell Max-Q",
        "RTX PRO 6000 Max-Q": "RTX PRO 6000 Blackwell Max-Q", "GH200": "GH200 96GB", "V100": "V100 SXM2 32GB",
        "NVIDIA GeForce RTX 5080 Laptop GPU": "RTX 5080 Laptop", "3080": "RTX 3080", "4060": "RTX 4060",
        "5070": "RTX 5070", "AMD Instinct MI300X VF": "MI300X", "NVIDIA H20-3e": "H20 141GB",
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


@pytest.mark.parametrize(
    "names",
    [
        ("A100 PCIe 40GB", "A100 PCIe", "A100", "H100", "H200", "B200"),
        ("H800 PCIe", "H100 PCIe", "H100 NVL", "H200 NVL", "H200"),
        ("A800", "A100", "H100"),
        ("RTX 5070", "RTX 5070 Ti", "RTX 5080", "RTX 5090", "RTX PRO 6000 Max-Q", "RTX PRO 6000 Workstation"),
        ("MI300X", "MI325X", "MI355X"),
    ],
)
def test_a_line_of_cards_is_in_the_order_of_its_data_sheets(names):
    for figure in ("memory_gib", "bandwidth_gb_s", "tflops", "tflops_fp8", "tops_int8", "link_gb_s"):
        # An 80 GB H100 reports half a GiB less than an 80 GB A100.
        values = [round(getattr(load_accelerator(name), figure)) for name in names]
        assert values == sorted(values), figure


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
