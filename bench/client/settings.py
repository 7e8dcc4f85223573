"""What a server reveals of how it was started: vLLM in its metrics, SGLang and llama.cpp on pages of their own."""

import json
import re
from contextlib import suppress
from typing import Any

from sweepfit.bench.engine import sglang_log
from sweepfit.configs.models.lookup import HUB_ID
from sweepfit.results.point import Point
from sweepfit.results.production.series import parse_page

PAGES = {"sglang": ("/server_info", "/get_server_info"), "llamacpp": ("/props",)}
# The rest of `cache_config_info` follows from these, or varies from start to start.
_VLLM = (
    "block_size", "cache_dtype", "enable_prefix_caching", "gpu_memory_utilization", "kv_cache_memory_bytes",
    "kv_offloading_size", "num_gpu_blocks_override", "cpu_offload_gb",
)  # fmt: skip
_SGLANG = (
    *sglang_log.SETTINGS, "tp_size", "pp_size", "dp_size", "ep_size", "load_format", "attention_backend",
    "max_running_requests", "chunked_prefill_size", "speculative_algorithm", "enable_hierarchical_cache",
)  # fmt: skip


def revealed(engine: str | None, root: object, metrics: str, page: str) -> Point:
    """`root` is the model's in /v1/models, and `page` the first of the engine's PAGES that answered."""
    labels = [sample.labels for sample in parse_page(metrics, ["cache_config"])]
    found, settings = Point(), _plain(labels[0] if labels else {}, _VLLM)
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        info = json.loads(page)
        found, own = _sglang(info) if engine == "sglang" else _llama_cpp(info)
        settings, root = settings | own, info.get("model_path")
        version = str(info.get("version") or info.get("build_info") or "")
        found.engine_version = version if re.fullmatch(r"[\w.+-]{1,60}", version) else None
    if isinstance(root, str):  # only the end of a path, whose folders may name people
        settings["weights"] = root if HUB_ID.fullmatch(root) else root.rstrip("/").rpartition("/")[2][:200]
    found.engine_settings = json.dumps(settings) if settings else None
    return found


def _sglang(info: dict[str, Any]) -> tuple[Point, dict[str, str]]:
    """The page holds the arguments that the log does, so they are read alike."""
    settings = _plain(info, _SGLANG)
    found = sglang_log.logged_settings("server_args=" + ", ".join(map("=".join, settings.items())))
    found.model = path if HUB_ID.fullmatch(path := str(info.get("model_path"))) else None
    found.kv_cache_tokens, found.ep = _count(info.get("max_total_num_tokens")), _count(info.get("ep_size"), above=1)
    found.max_num_batched_tokens = _count(info.get("chunked_prefill_size"))
    state = (info.get("internal_states") or [{}])[0]
    found.max_num_seqs = _count(state.get("effective_max_running_requests_per_dp") or info.get("max_running_requests"))
    if (
        ranks := _count(info.get("dp_size"), above=1)
    ) and found.dp == 1:  # data-parallel attention: both are one rank's
        found.kv_cache_tokens, found.max_num_seqs = None, found.max_num_seqs and found.max_num_seqs * ranks
    return found, settings


def _llama_cpp(info: dict[str, Any]) -> tuple[Point, dict[str, str]]:
    context, slots = _count(info["default_generation_settings"]["n_ctx"], above=1), _count(info.get("total_slots"))
    return Point(max_model_len=context, max_num_seqs=slots), _plain(info, ("total_slots",))


def _plain(values: dict[str, Any], names: tuple[str, ...]) -> dict[str, str]:
    """Only words and numbers that were asked for by name, so no key or path."""
    texts = {name: str(values.get(name)) for name in names}
    return {name: text for name, text in texts.items() if text != "None" and re.fullmatch(r"[\w.-]{1,60}", text)}


def _count(value: object, above: int = 0) -> int | None:
    return value if type(value) is int and above < value < 2**31 else None
