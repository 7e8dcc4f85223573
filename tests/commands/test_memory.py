import csv
import json

import pytest

from sweepfit.api import InputError, memory
from sweepfit.configs.accelerators import load_accelerator

GIB = 2**30
PARTS = ("weights_bytes", "kv_bytes", "activations_bytes", "reserve_bytes", "free_bytes")
LLAMA_70B = {"model": "Llama-3.3-70B", "weight_dtype": "q4_k_m"}


def test_the_textbook_cache_in_both_units(cli):
    flags = ("memory", "--model", "meta-llama/Llama-3.1-8B", "--gpu", "h100", "--context", "8K", "--kv-dtype", "fp16")
    assert "1.00 GiB (1.074 GB)" in cli(*flags).stdout
    assert json.loads(cli(*flags, "--format", "json").stdout)["kv_bytes_per_sequence"] == GIB
    assert memory(model="Llama-3.1-8B", gpu="h100", tp=4, kv_dtype="fp8")["kv_bytes_per_sequence"] == GIB / 2


def test_not_fitting_is_an_answer_with_no_speed(cli):
    assert "Does not fit" in cli("memory", "--model", "Llama-3.3-70B", "--gpu", "4090").stdout
    answer = memory(**LLAMA_70B, gpu="4090")
    assert (answer["fits"], answer["tok_s"], answer["stages"], answer["max_context"]) == (False, None, [], 0)
    enough = load_accelerator("4090").memory_gib + answer["missing_bytes"] / GIB
    assert memory(**LLAMA_70B, gpu=f"4090,memory_gib={enough + 0.01}")["fits"]
    assert not memory(**LLAMA_70B, gpu=f"4090,memory_gib={enough - 0.01}")["fits"]


def test_the_pool_of_our_own_h200():
    answer = memory(model="Llama-3.1-8B", gpu="h200", engine_version="0.26.0")
    assert answer["kv_tokens"] == pytest.approx(919_824, rel=0.02)


@pytest.mark.parametrize(
    "asked",
    [
        {"model": "Llama-3.3-70B", "gpu": "h100", "tp": 2, "pp": 3, "sequences": 40},
        {"model": "gemma-3-27b", "gpu": "h100", "sequences": 4},
        {"model": "Qwen3-32B-Q4_K_M", "gpu": ["3060", "5080"]},
    ],
)
def test_the_limits_are_exact_and_each_device_adds_up(asked):
    answer = memory(**asked)
    for device in answer["devices"]:
        assert sum(device[part] for part in PARTS) == pytest.approx(device["capacity_bytes"], abs=5)
    for name, limit in (("context", answer["max_context"]), ("sequences", answer["max_sequences"])):
        assert memory(**asked | {name: limit})["fits"]
        assert not memory(**asked | {name: limit + 1})["fits"]


def test_splitting_layers_adds_room_and_tensor_parallelism_speed():
    desk, server = memory(model="Qwen3-14B-Q8_0", gpu="4090"), memory(model="Qwen3-14B", gpu="h100")
    assert desk["another_card"]["tok_s"] <= desk["tok_s"]
    assert desk["another_card"]["max_sequences"] > 2 * desk["max_sequences"]
    assert "no faster" in desk["another_card"]["verdict"]
    assert server["another_card"]["tok_s"] > 1.2 * server["tok_s"]
    assert memory(model="Qwen3-14B", gpu="h100", pp=2)["tok_s"] <= server["tok_s"]


def test_another_card_is_tensor_parallel_only_within_the_link():
    assert "With pp 2" in memory(model="Llama-3.1-8B", gpu="gh200")["another_card"]["verdict"]


def test_the_longest_context_is_the_models_or_else_that_of_memory():
    asked = {"model": "Qwen3-8B", "gpu": "h100"}
    assert memory(**asked)["max_context"] == 40_960
    extended = memory(**asked, context=50_000)
    assert extended["max_context"] == extended["kv_tokens"] > 300_000
    assert any("memory alone" in note for note in memory(model="7B", gpu="h100")["notes"])
    assert any("--max-model-len 8192" in note for note in memory(model="Llama-3.1-8B", gpu="4090")["notes"])


def test_a_bare_name_is_not_taken_for_its_quantised_copy():
    assert memory(model="Qwen3-Coder-Next")["weight_dtype"] == "bf16"


def test_the_catalog_is_listed_in_every_format(cli):
    assert "H100 SXM" in cli("memory", "--list").stdout
    as_json = json.loads(cli("memory", "--list", "--format", "json").stdout)
    as_csv = list(csv.DictReader(cli("memory", "--list", "--format", "csv").stdout.splitlines()))
    assert [row["gpu"] for row in as_csv] == [row.get("gpu", "") for row in as_json]
    assert {"gpu": "L4", "usd_per_gpu_hour": 0.69}.items() <= next(r for r in as_json if r.get("gpu") == "L4").items()


def test_offload_is_limited_by_ram_and_its_bandwidth():
    answer = memory(**LLAMA_70B, gpu=["4090", "3060"], ram_gib=64)
    assert [stage["device"] for stage in answer["stages"]] == ["CPU", "RTX 4090", "RTX 3060 12GB"]
    assert answer["basis"] == "specifications"
    assert sum(stage["total_ms"] for stage in answer["stages"]) == pytest.approx(1000 / answer["tok_s"])
    assert sum(device["weights_bytes"] for device in answer["devices"]) == pytest.approx(answer["weights_bytes"])
    assert [row["context"] for row in answer["contexts"]] == [2048, 4096, 8192, 16384, 32768, 65536, 131072]
    assert memory(**LLAMA_70B, gpu=["4090", "3060"], ram_gib=64, ram_gb_s=40)["tok_s"] < 0.8 * answer["tok_s"]
    assert not memory(**LLAMA_70B, gpu=["4090", "3060"], ram_gib=8)["fits"]
    assert memory(**LLAMA_70B, ram_gib=64, ram_gb_s=80)["tok_s"] < 80 / 42


def test_a_slow_link_shows_as_transfer():
    fast, slow = (memory(**LLAMA_70B, gpu=["4090", f"4090,pcie_gb_s={link}"]) for link in (31.5, 0.01))
    added = slow["stages"][0]["transfer_ms"] - fast["stages"][0]["transfer_ms"]
    assert added == pytest.approx(4 * 8192 / 1e4, rel=0.01)


def test_moe_is_stored_whole_and_read_in_part():
    moe, dense = (memory(model=name, weight_dtype="q4_k_m", gpu="M2 Ultra") for name in ("Qwen3-30B-A3B", "Qwen3-32B"))
    assert moe["weights_bytes"] > 0.9 * dense["weights_bytes"]
    assert moe["tok_s"] > 2.5 * dense["tok_s"]


@pytest.mark.parametrize(
    ("asked", "draft"),
    [({"model": "DeepSeek-R1", "gpu": "h200", "tp": 8}, "mtp"), (LLAMA_70B | {"gpu": "M2 Ultra"}, "Llama-3.2-1B-Q8_0")],
)
def test_a_draft_takes_memory_and_pays_only_if_accepted(asked, draft):
    plain, good, bad = memory(**asked), *(memory(**asked, draft_model=draft, acceptance=a) for a in (0.9, 0))
    assert good["devices"][0]["free_bytes"] < plain["devices"][0]["free_bytes"] - 1e9
    assert bad["tok_s"] < plain["tok_s"] < good["tok_s"]


def test_own_llama_bench_runs_correct_the_speed(tmp_path):
    path = tmp_path / "bench.md"
    rows = [("tg128", 60.0), ("tg128", 61.0), ("tg128", 5.0), ("pp512", 9000.0)]
    path.write_text(
        "| model | size | params | backend | ngl | test | t/s |\n| --- | ---: | ---: | --- | --: | ---: | ---: |\n"
        + "".join(f"| llama 8B Q4_K - Medium | 4.58 GiB | 8.03 B | CUDA | 99 | {t} | {s} ± 0.1 |\n" for t, s in rows)
    )
    asked = {"model": "Llama-3.1-8B-Q4_K_M", "gpu": "4090", "context": 64}
    assert memory(**asked)["tok_s"] > 120
    corrected = memory(**asked, llama_bench=path)
    assert (corrected["tok_s"], corrected["basis"]) == (pytest.approx(60, rel=0.05), "your runs")
    path.write_text(path.read_text().replace("| 99 |", "| 10 |"))
    with pytest.raises(InputError, match="whole on one"):
        memory(**asked, llama_bench=path)


def test_counts_and_shares_are_typed_as_everywhere_but_for_the_context(cli):
    flags = "memory --model 8B --gpu h100 --context 64K --sequences 1K --format json"
    settings = "--max-num-seqs 1K --max-num-batched-tokens 8K --gpu-memory-utilization 80%"
    answer = json.loads(cli(*flags.split(), *settings.split()).stdout)
    asked = {"max_num_seqs": 1000, "max_num_batched_tokens": 8000, "gpu_memory_utilization": 0.8}
    assert answer == memory(model="8B", gpu="h100", context=65_536, sequences=1000, **asked)


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--gpu 4090 --ram-gb-s 50 --cpu-tflops 2", ["ram_gb_s", "cpu_tflops"]),
        ("--gpu 4090 --draft-tokens 2 --acceptance 50%", ["draft_tokens", "acceptance"]),
        ("--tp 2 --calibration c.json --llama-bench b.md", ["tp", "calibration", "llama_bench"]),
        ("--list", ["model"]),
        ("--ram-gib 64 --ram-gb-s 50 --spec-decode mtp --draft-tokens 2", []),
    ],
)
def test_an_option_with_no_effect_is_named(cli, flags, ignored):
    warnings = cli("memory", "--model", "8B", *flags.split()).stderr.splitlines()
    assert [warning.split()[1] for warning in warnings] == ignored


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        ({"gpu": ["4090", "4090"], "tp": 2}, "tp"),
        ({"gpu": ["4090", "4090"], "engine": "vllm"}, "gpu"),
        ({"gpu": "M2 Ultra", "ram_gib": 32}, "gpu"),
        ({"gpu": ["4090"] * 17}, "gpu"),
    ],
)
def test_what_an_engine_cannot_do_is_refused(asked, field):
    with pytest.raises(InputError) as raised:
        memory(model="8B", **asked)
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tp", 3), ("tp", 0), ("pp", 99), ("context", -1), ("context", "lots"), ("context", float("inf")),
        ("sequences", 0), ("gpu", "h1000"), ("gpu", 7), ("kv_dtype", "fp7"), ("weight_dtype", "q9"), ("model", ""),
        ("gpu_memory_utilization", 92), ("ram_gib", float("nan")), ("engine", "tgi"), ("acceptance", 1.7),
        ("draft_model", "mtp"), ("engine_version", "new"), ("model", None),
    ],
)  # fmt: skip
def test_nonsense_names_its_field(field, value):
    with pytest.raises(InputError, match=field) as raised:
        memory(**{"model": "Llama-3.1-8B", "gpu": "h100", field: value})
    assert raised.value.field == field
