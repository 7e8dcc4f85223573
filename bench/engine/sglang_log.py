"""The settings that SGLang's log says it took."""

import json
import re

from sweepfit.bench.engine.vllm_log import DTYPES, logged_number, quantized
from sweepfit.results.point import Point

# Only these are kept, so no key or path is.
SETTINGS = (
    "dtype", "quantization", "kv_cache_dtype", "mem_fraction_static", "page_size", "schedule_policy",
    "disable_radix_cache", "disable_cuda_graph", "disable_overlap_schedule", "enable_torch_compile",
    "enable_dp_attention", "moe_runner_backend", "sampling_backend",
)  # fmt: skip


def logged_settings(text: str) -> Point:
    line = re.search(r"\bserver_args=(.*)", text)
    # A dict, or in older releases a dataclass.
    pairs = reversed(re.findall(r"(\w+)(?:': |=)'?([\w.]+)", line[1] if line else ""))
    config = {name: value for name, value in dict(pairs).items() if value not in ("None", "auto")}
    scheduler = "".join(re.findall(r"max_total_num_tokens=\d+, chunked_prefill_size=.*", text)[:1])
    found = Point(
        kv_cache_tokens=logged_number(r"max_total_num_tokens=(\d+)", scheduler),
        max_num_batched_tokens=logged_number(r"chunked_prefill_size=(\d+)", scheduler),
        max_num_seqs=logged_number(r"max_running_requests=(\d+)", scheduler),
        max_model_len=logged_number(r"context_len=(\d+)", scheduler),
        attention_backend=config.get("attention_backend"),
        kv_dtype=quantized(config.get("kv_cache_dtype", "")),
        spec_decode=config.get("speculative_algorithm", "").lower() or None,
    )
    if line:
        checkpoint = re.search(r"Load weight end\..* quant=(\w+)", text)
        method = config.get("quantization") or (checkpoint and checkpoint[1])
        found.weight_dtype = quantized(method) if method else DTYPES.get(config.get("dtype", ""))
        found.random_weights = config.get("load_format") == "dummy"
        found.engine_settings = json.dumps({name: config[name] for name in SETTINGS if name in config})
        tp, pp, dp = (logged_number(rf"\b{name}_size(?:': |=)(\d+)", line[1]) or 1 for name in ("tp", "pp", "dp"))
        # Data-parallel attention divides the GPUs of one replica.
        found.tp, found.pp, found.dp = tp, pp, 1 if config.get("enable_dp_attention") == "True" else dp
        found.gpu_count = tp * pp * found.dp
    return found
