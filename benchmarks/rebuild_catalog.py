"""Rebuilds the shipped figures of models, accelerators and prices.

python benchmarks/rebuild_catalog.py ../shared/data
"""

import csv
import json
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path

from sweepfit.configs.models.huggingface import parse_config
from sweepfit.configs.models.spec import FIGURES, with_precision

OUT = Path(__file__).resolve().parents[1] / "configs" / "data"

COLUMNS = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads", "head_dim": "head_dim", "intermediate": "intermediate_size",
    "vocab": "vocab_size", "experts": "num_experts", "experts_per_token": "num_experts_per_tok",
    "expert_intermediate": "moe_intermediate_size", "shared_experts": "n_shared_experts",
    "sliding_window": "sliding_window",
}  # fmt: skip
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MLA |= {"model_type": "deepseek_v3", "first_k_dense_replace": 1}
SIGLIP = {"vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}}
# What shapes.csv says only in its notes, as config.json would say it. The first match in a name applies.
NOTES = {
    "gemma-4": {"model_type": "gemma4", "sliding_window_pattern": 6, "global_head_dim": 512}
    | {"num_global_key_value_heads": 4, "attention_k_eq_v": True, **SIGLIP},
    "gemma-3": {"model_type": "gemma3", "rope_scaling": {"rope_type": "linear", "factor": 8}, **SIGLIP},
    "gemma-2": {"model_type": "gemma2"},
    "gemma-7b": {"model_type": "gemma"},
    "Kimi-K2.5": MLA | SIGLIP | {"q_lora_rank": 1536},
    "Kimi-VL": MLA | SIGLIP,
    "V2-Lite": MLA,
    "granite": {"tie_word_embeddings": True},
    "phi-2": {"model_type": "phi"},
    "Mistral-Small": SIGLIP,
}
SMALL_TOWER = {"vision_config": {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24}}
FORMATS = {"nvfp4": "nvfp4", "mxfp4": "mxfp4", "fp8": "fp8", "awq": "int4", "w4a16": "int4", "w8a8": "int8"}
# Common desktop models that the measurements name with no shape. These figures are recalled, not checked.
LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
LLAMA |= {"intermediate_size": 8192, "max_position_embeddings": 131072}
RECALLED = {
    "meta-llama/Llama-3.2-1B": LLAMA | {"num_hidden_layers": 16, "hidden_size": 2048, "num_attention_heads": 32},
    "meta-llama/Llama-3.2-3B": LLAMA | {"num_hidden_layers": 28, "hidden_size": 3072, "num_attention_heads": 24},
    "zai-org/GLM-4.7-Flash": MLA | {
        "num_hidden_layers": 47, "hidden_size": 2048, "num_attention_heads": 20, "intermediate_size": 10240,
        "vocab_size": 154880, "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "n_shared_experts": 1, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "num_nextn_predict_layers": 1, "max_position_embeddings": 202752,
    },
}  # fmt: skip
# Recalled differences from a model whose config is at hand.
RELATIVES = {
    "deepseek-ai/DeepSeek-V3.2": ("deepseek-ai/DeepSeek-V3", {
        "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128,
    }),
    "google/gemma-4-E2B-it": ("google/gemma-4-E4B-it", {
        "hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1, "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    }),
    "Qwen/Qwen3.5-4B": ("Qwen/Qwen3.5-9B", {
        "hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True, **SMALL_TOWER,
    }),
    "Qwen/Qwen3.5-2B": ("Qwen/Qwen3.5-9B", {
        "hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": True, "num_attention_heads": 8,
        "num_key_value_heads": 2, "linear_num_value_heads": 16, "layer_types": [], "num_hidden_layers": 24,
        **SMALL_TOWER,
    }),
    "nvidia/NVIDIA-Nemotron-Nano-12B-v2": ("nvidia/NVIDIA-Nemotron-Nano-9B-v2", {
        "hidden_size": 5120, "intermediate_size": 20480, "hybrid_override_pattern": "M-" * 28 + "*" * 6,
    }),
}  # fmt: skip
# These copies come without the hf_quant_config.json beside them, so their schemes are recalled.
SCHEMES = {
    # Attention, and the Mamba layer before each, stay in 16 bits.
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": {
        "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8",
        "exclude_modules": [f"backbone.layers.{n}.mixer" for n in (4, 5, 11, 12, 18, 19, 25, 26, 32, 33, 41, 42)],
    },
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4": {
        "quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8",
        "quantized_layers": {"experts": {"quant_algo": "NVFP4"}}
        | {name: {"quant_algo": "FP8"} for name in ("in_proj", "out_proj", "shared_experts")},
    },
}  # fmt: skip
# max_position_embeddings, where no config at hand has it. Recalled; the first pattern that a name has applies.
CONTEXTS = {
    "phi-2": 2048,
    "Yi-1.5|llama-(7|13)b|Llama-2|AceMath": 4096,
    "Qwen1.5-MoE": 8192,
    "CodeLlama|phi-4": 16384,
    "Mistral-7B|Mixtral|Qwen2.5|QwQ": 32768,
    "Qwen3-14B": 40960,
    "Distill|granite|Mistral-Small|Kimi-(Dev|VL)|Nemotron-(70B|Nano)|Qwen2-": 131072,
    "DeepSeek-(R1|V2)": 163840,
    "gemma-4|Kimi-K2.5|2507|Qwen3-Coder": 262144,
}
SAME_SHAPE = {
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen2.5-Coder-7B-Instruct": "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen2.5-14B-Instruct": "deepseek-ai/DeepSeek-R1-Distill-Qwen-14B",
    "Qwen/Qwen2.5-32B-Instruct": "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B",
    "meta-llama/Llama-2-7b-hf": "llama-7b",
    "meta-llama/Llama-2-13b-hf": "llama-13b",
}

FAMILIES = {
    "volta": "V100", "turing": "T4|2080", "ampere": "A10|A40|A5000|A6000|A800|RTX 30", "ada": "L4|RTX 40|Ada",
    "hopper": "H100|H200|H20|H800", "blackwell": "B200|B300", "blackwell-rtx": "RTX 50|PRO 6000|GB10",
    "cdna2": "MI250", "cdna3": "MI300|MI325", "cdna4": "MI355", "rdna": "RX |Ryzen|R9700", "gaudi": "Gaudi",
    "tpu": "TPU", "apple": "M1|M2|M3|M4|M5",
}  # fmt: skip
NODE_GPUS = {"H100 NVL": 2, "H200 NVL": 4, "GB200 (per GPU)": 72, "GB300 (per GPU)": 72}
ALSO = {
    "V100 SXM2 32GB": ["V100"], "A100 SXM 80GB": ["A100"], "A100 SXM 40GB": ["A100"], "H100 SXM": ["H100"],
    "H200 SXM": ["H200"], "B200 SXM": ["B200"], "B300 SXM": ["B300"], "GH200 96GB": ["GH200"],
    "MI300X": ["MI300"], "MI325X": ["MI325"], "MI355X": ["MI355"], "RTX 6000 Ada": ["Ada 6000"],
    "GB200 (per GPU)": ["GB200 NVL72"], "GB300 (per GPU)": ["GB300 NVL72"],
    "RTX PRO 6000 Blackwell Server": ["RTX PRO 6000", "RTX 6000 PRO"],
    "DGX Spark (GB10)": ["DGX Spark", "GB10", "Spark"],
    "TPU v5e": ["v5e", "TPU v5 lite"], "TPU v6e": ["v6e", "TPU v6 lite", "Trillium"],
    "TPU v7x (Ironwood)": ["TPU v7x", "TPU v7", "v7x", "Ironwood"], "M3 Max (40-core)": ["M3 Max"],
    "M4 Max (40-core)": ["M4 Max"], "M5 Max (40-core)": ["M5 Max"], "MI250X": ["MI250X/MI250"],
    "Ryzen AI Max+ 395": ["Strix Halo", "Radeon 8060S", "AI Max+ 395"],
    "Radeon AI PRO R9700": ["R9700"], "H800 SXM": ["H800"], "A800 SXM 80GB": ["A800"], "H20 141GB": ["H20-3e"],
    "RTX PRO 6000 Blackwell Max-Q": ["RTX PRO 6000 Max-Q Workstation"], "RTX 5080 Laptop": ["RTX 5080 Mobile"],
    "V100 SXM2 16GB": ["V100"],
}  # fmt: skip
# Recalled, not checked. A GeForce card's peaks are with FP32 accumulation, as in the table that these add to.
CARD_COLUMNS = (
    "name", "vendor", "memory_gb", "memory_mib_driver", "bandwidth_gb_s", "tflops_bf16_fp16", "tflops_fp8",
    "tflops_fp4", "tops_int8", "interconnect_gb_s_one_way", "pcie", "tdp_w",
)  # fmt: skip
MORE_CARDS = [
    ("V100 SXM2 16GB", "NVIDIA", 16, 0, 900, 125, 0, 0, 0, 150, "3.0 x16", 300),
    ("A100 PCIe 40GB", "NVIDIA", 40, 0, 1555, 312, 0, 0, 624, 0, "4.0 x16", 250),
    ("A800 SXM 80GB", "NVIDIA", 80, 0, 2039, 312, 0, 0, 624, 200, "4.0 x16", 400),
    ("A800 PCIe 80GB", "NVIDIA", 80, 0, 1935, 312, 0, 0, 624, 0, "4.0 x16", 300),
    ("H800 SXM", "NVIDIA", 80, 81559, 3350, 989, 1979, 0, 1979, 200, "5.0 x16", 700),
    ("H800 PCIe", "NVIDIA", 80, 81559, 2000, 756.5, 1513, 0, 1513, 0, "5.0 x16", 350),
    ("H200 NVL", "NVIDIA", 141, 143771, 4800, 835.5, 1671, 0, 1671, 450, "5.0 x16", 600),
    ("H20 141GB", "NVIDIA", 141, 143771, 4800, 148, 296, 0, 296, 450, "5.0 x16", 500),
    ("GH200 144GB", "NVIDIA", 144, 146831, 4900, 989, 1979, 0, 1979, 450, "5.0 x16", 1000),
    ("L40", "NVIDIA", 48, 46080, 864, 181, 362, 0, 362, 0, "4.0 x16", 300),
    ("RTX A4000", "NVIDIA", 16, 0, 448, 76.7, 0, 0, 153.4, 0, "4.0 x16", 140),
    ("RTX A5000", "NVIDIA", 24, 24564, 768, 111.1, 0, 0, 222.2, 0, "4.0 x16", 230),
    ("RTX 5000 Ada", "NVIDIA", 32, 32760, 576, 261.1, 522.2, 0, 522.2, 0, "4.0 x16", 250),
    ("RTX PRO 6000 Blackwell Max-Q", "NVIDIA", 96, 97887, 1792, 438.9, 877.9, 1755.7, 877.9, 0, "5.0 x16", 300),
    ("RTX 2080 Ti", "NVIDIA", 11, 0, 616, 53.8, 0, 0, 215.2, 0, "3.0 x16", 250),
    ("RTX 3080", "NVIDIA", 10, 0, 760, 59.5, 0, 0, 238, 0, "4.0 x16", 320),
    ("RTX 3080 12GB", "NVIDIA", 12, 0, 912, 61.3, 0, 0, 245, 0, "4.0 x16", 350),
    ("RTX 3080 Ti", "NVIDIA", 12, 0, 912, 68.2, 0, 0, 272.8, 0, "4.0 x16", 350),
    ("RTX 4060", "NVIDIA", 8, 8188, 272, 30.2, 60.5, 0, 121, 0, "4.0 x8", 115),
    ("RTX 4070", "NVIDIA", 12, 0, 504, 58.3, 116.6, 0, 233.2, 0, "4.0 x16", 200),
    ("RTX 4070 Ti", "NVIDIA", 12, 0, 504, 80.2, 160.4, 0, 320.8, 0, "4.0 x16", 285),
    ("RTX 4070 Ti Super", "NVIDIA", 16, 0, 672, 88.2, 176.4, 0, 352.8, 0, "4.0 x16", 285),
    ("RTX 4080", "NVIDIA", 16, 0, 717, 97.5, 195, 0, 390, 0, "4.0 x16", 320),
    ("RTX 5070", "NVIDIA", 12, 12227, 672, 61.7, 123.5, 493.9, 246.9, 0, "5.0 x16", 250),
    ("RTX 5080 Laptop", "NVIDIA", 16, 16303, 896, 83.4, 166.8, 667, 333.5, 0, "5.0 x16", 150),
    ("RX 7900 XT", "AMD", 20, 0, 800, 103, 0, 0, 103, 0, "4.0 x16", 315),
    ("Radeon AI PRO R9700", "AMD", 32, 0, 640, 191, 383, 0, 383, 0, "5.0 x16", 300),
    ("M4", "Apple", 32, 0, 120, 4.3, 0, 0, 0, 0, "", 0),
]
LANE_GB_S = {"3.0": 0.985, "4.0": 1.969, "5.0": 3.938, "6.0": 7.563}


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def models(data):
    paths = sorted((data / "models").glob("*.json"))
    configs = {path.stem.replace("--", "/"): json.loads(path.read_text()) for path in paths}
    configs["moonshotai/Kimi-K2.5"] |= SIGLIP
    found = {name: (parse_config(config, name), "its config.json") for name, config in configs.items()}
    for name, scheme in SCHEMES.items():
        model = parse_config(configs[name] | {"quantization_config": scheme}, name)
        found[name] = model, "its config.json; quantisation recalled"
    for name, (base, changes) in RELATIVES.items():
        config = configs[base] | configs[base].get("text_config", {}) | {"text_config": None} | changes
        found[name] = parse_config(config, name), f"recalled, from the config of {base}"
    # These copies of the configs have no vision tower, and the models do.
    tower = found["RedHatAI/Llama-4-Scout-17B-16E-Instruct-FP8-dynamic"][0].vision_params
    for name in [name for name in found if name.startswith("meta-llama/Llama-4")]:
        found[name] = replace(found[name][0], vision_params=tower), "its config.json"
    for name in ("google/gemma-4-E2B-it", "google/gemma-4-E4B-it", "google/gemma-4-12B-it"):
        model, source = found[name]
        found[name] = replace(model, note="Its vision and audio encoders are not counted."), source
    for name, config in RECALLED.items():
        found[name] = parse_config(config, name), "recalled"
    shapes = rows(data / "models" / "shapes.csv")
    shapes += [{"model": name, "same_shape_as": base, "note": ""} for name, base in SAME_SHAPE.items()]
    for row in sorted(shapes, key=lambda row: bool(row["same_shape_as"])):
        name = row["model"]
        if name in configs:
            continue
        if base := row["same_shape_as"]:
            # A relative may have been trained to another length.
            model = replace(found[base][0], name=name, max_context=8192 if "8192 context" in row["note"] else 0)
            if ";" not in row["note"] and any(word in row["note"] for word in FORMATS):
                model = replace(model, max_context=found[base][0].max_context)
            if "granite-vision" in name:
                model = replace(model, vision_params=found["google/gemma-3-4b-it"][0].vision_params)
            if "Coder-Next" in name:
                model = replace(model, mtp_layers=0)  # recalled: its checkpoint has none
            source = f"the shape of {base}"
        else:
            config = {key: int(row[column]) for column, key in COLUMNS.items() if row[column]}
            config |= {"model_type": "qwen2_moe" if row["experts"] else "llama"}
            config |= next((extra for part, extra in NOTES.items() if part in name), {})
            model, source = parse_config(config, name), row["source"]
        dtype = next((dtype for word, dtype in FORMATS.items() if word in row["note"]), None)
        found[name] = with_precision(model, dtype), source
    for name, (model, source) in sorted(found.items(), key=lambda item: item[0].lower()):
        if not model.max_context:
            model = replace(model, max_context=next(n for pattern, n in CONTEXTS.items() if re.search(pattern, name)))
            source += "; max_context recalled"
        yield {key: value for key, value in asdict(model).items() if value != FIGURES[key].default} | {"source": source}


def accelerators(data):
    listed = rows(data / "accelerators.csv")
    blank = dict.fromkeys(listed[0], "") | {"source": "recalled", "from_memory": "all"}
    listed += [blank | dict(zip(CARD_COLUMNS, card, strict=True)) for card in MORE_CARDS]
    # A bare "A100" is the 80 GB card, so the 40 GB ones go last.
    for row in sorted(listed, key=lambda row: "40GB" in row["name"]):
        name, sold_as_gb = row["name"], int(row["memory_gb"])
        family = next(f for f, parts in FAMILIES.items() if any(part in name for part in parts.split("|")))
        generation, _, lanes = row["pcie"].partition(" x")
        unified = family == "apple" or "GB10" in name or "Ryzen" in name
        entry = {
            "name": name,
            "vendor": row["vendor"],
            "family": family,
            "sold_as_gb": sold_as_gb,
            "memory_gib": round(int(row["memory_mib_driver"] or 1024 * sold_as_gb) / 1024, 2),
            "bandwidth_gb_s": float(row["bandwidth_gb_s"]),
            # No figure is published for the M5 Max: the M4 Max's stands in, as a floor.
            "tflops": float(row["tflops_bf16_fp16"] or 17),
            **{key: float(row[key] or 0) for key in ("tflops_fp8", "tflops_fp4", "tops_int8", "tdp_w")},
            "link_gb_s": float(row["interconnect_gb_s_one_way"] or 0),
            "node_gpus": 1 if unified or "GH200" in name else NODE_GPUS.get(name),
            "pcie_gb_s": round(LANE_GB_S[generation] * int(lanes), 1) if lanes else 0,
            "unified": unified,
            "reserve_gib": unified * sold_as_gb * (0.1 if "GB10" in name else 0.25),
            "also": ALSO.get(name),
            "source": "; ".join(part.partition(" = ")[2] or part for part in row["source"].split("; ")),
            "recalled": row["from_memory"],
        }
        yield {key: value for key, value in entry.items() if value}


def prices(data):
    for row in rows(data / "prices.csv"):
        yield {
            "gpu": row["gpu"],
            "usd_per_gpu_hour": float(row["usd_per_gpu_hour"]),
            "provider": row["provider"],
            "as_of": row["as_of"],
            "source": "/".join(row["url"].split("/")[2:5]),
            **({"marketplace": True} if "Vast.ai" in row["provider"] else {}),
        }


if __name__ == "__main__":
    for build in (models, accelerators, prices):
        lines = ",\n".join(json.dumps(entry) for entry in build(Path(sys.argv[1])))
        (OUT / f"{build.__name__}.json").write_text(f'{{"format_version": 1, "{build.__name__}": [\n{lines}\n]}}\n')
