"""What vLLM's log says: the settings that it really took, and why it died."""

import json
import re
from functools import partial
from pathlib import Path

from sweepfit.results.point import Point

LIMIT_BYTES = 4_000_000

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Only these of its config are kept, so no key or path is.
SETTINGS = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "enforce_eager",
)

# The first that matches wins.
CAUSES = {
    r"sweepfit: cannot run .*": "{0}. Install it, or correct the command",
    r"Address already in use|port is already allocated": "its port is in use. Stop what holds it, or give another port",
    r"No space left on device": "the disk is full. Free some, set HF_HOME to a larger one, or use random_weights",
    r"GatedRepoError|gated repo": "the model is gated. Accept its licence on Hugging Face, and set HF_TOKEN",
    r"RepositoryNotFoundError|not a valid model identifier|Invalid repository ID|Repo id must": (
        "the model was not found. Check its name, and set HF_TOKEN if it is private"
    ),
    r"error: (?:unrecognized arguments|argument|ambiguous option).*": "it refused a flag ({0}). Correct the flags",
    r"driver on your system is too old|driver version is insufficient|libcudart\.so\.\d+: cannot open": (
        "the driver is too old for this build. CUDA 13 needs 580 or later: `sweepfit doctor` tells more"
    ),
    r"Failed to find C compiler|Python\.h: No such file": "Triton cannot compile. Install gcc and Python's headers",
    r"Not enough memory\. Please try to increase": "it ran out of GPU memory. Raise tp or --mem-fraction-static",
    r"Free memory on device .* less than|memory capacity is unbalanced": (
        "something else holds the GPU's memory. Stop it, or lower --gpu-memory-utilization"
    ),
    r"larger than the (?:available KV cache|maximum number of tokens that can be stored)": (
        "the KV cache cannot hold one request of the model's full length. Add --max-model-len to the flags, or raise tp"
    ),
    r"OutOfMemoryError|(?:CUDA|HIP)(?: error:)? out of memory|No available memory for the cache blocks": (
        "it ran out of GPU memory. Raise tp, use weight_dtype fp8, or lower --gpu-memory-utilization or --max-num-seqs"
    ),
    r"is greater than the derived max_model_len": "--max-model-len is above the model's own limit. Lower it",
    r"must be divisible by tensor parallel size": "tp does not divide the model's attention heads. Choose another tp",
    r"larger than the number of available GPUs": "it needs more GPUs than this machine has. Lower tp",
    r"Failed to infer device type": "vLLM found no GPU that it can use. Check the driver, and vLLM's build",
}


def read_log(path: Path) -> str:
    """The log, or its two ends where it is huge."""
    try:
        with path.open("rb") as file:
            head = file.read(LIMIT_BYTES)
            file.seek(max(len(head), path.stat().st_size - LIMIT_BYTES))
            return re.sub(r"\x1b\[[\d;]*m", "", (head + file.read()).decode(errors="replace"))
    except OSError:
        return ""


def logged_number(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[1].replace(",", "")) if match else None


def logged_settings(text: str) -> Point:
    number = partial(logged_number, text=text)
    found = Point(
        kv_cache_tokens=number(r"KV cache size: (\d[\d,]*) tokens"),
        max_model_len=number(r"\bmax_seq_len=(\d+)"),
        max_num_seqs=number(r"\bmax_num_seqs(?:': |=)(\d+)"),
        max_num_batched_tokens=number(r"\bmax_num_batched_tokens(?:': |=)(\d+)"),
        tp=number(r"\btensor_parallel_size=(\d+)"),
        pp=number(r"\bpipeline_parallel_size=(\d+)"),
        # The arguments, which come first: each replica of a dense model logs its own config, with a size of 1.
        dp=number(r"\bdata_parallel_size(?:': |=)(\d+)"),
    )
    if found.tp:
        found.gpu_count = found.tp * (found.pp or 1) * (found.dp or 1)
    # A table of each kind of layer, or in older releases a sentence.
    rows = re.findall(r"\] +(attention|linear|moe) +\| +\d+ \| (\w+)", text)
    backends = {kind: ",".join(dict.fromkeys(name for its, name in rows if its == kind)) for kind, _ in rows}
    named = r"(\w+) attention backend|AttentionBackendEnum\.(\w+) backend|(Flash ?\w+|Triton) backend"
    said = re.search(f"Using (?:{named})", text)
    found.attention_backend = backends.pop("attention", None) or (said[said.lastindex or 0] if said else None)
    if line := re.search(r"LLM engine \(v(\S+)\) with config: (.*)", text):
        config = dict(reversed(re.findall(r"(\w+)=(?:torch\.|LoadFormat\.)?'?([\w.]+)", line[2])))
        found.engine_version = line[1]
        found.random_weights = config.get("load_format", "").lower() == "dummy"
        if config.get("quantization", "None") == "None":
            found.weight_dtype = found.kv_dtype = DTYPES.get(config.get("dtype", ""))
        else:  # such a checkpoint may choose its own KV precision under `auto`
            found.weight_dtype = quantized(config["quantization"])
        if config.get("kv_cache_dtype", "auto") != "auto":
            found.kv_dtype = quantized(config["kv_cache_dtype"])
        if config.get("speculative_config", "None") != "None":
            found.spec_decode = config.get("method")
        settings = {name: config[name] for name in SETTINGS if name in config}
        graphs = r"'(cudagraph_mode|max_cudagraph_capture_size)': (?:<CUDAGraphMode\.)?(\w+)"
        settings |= re.findall(graphs, line[2])
        settings |= {f"{kind}_backend": names for kind, names in backends.items()}
        if "FlashInfer kernels are disabled" in text:
            settings["flashinfer"] = "disabled"
        found.engine_settings = json.dumps(settings)
    return found


def quantized(method: str) -> str | None:
    """None for a container such as compressed-tensors, whose name does not give the width."""
    widths = {"mxfp4": "mxfp4", "fp4": "nvfp4", "fp8": "fp8", "awq": "int4"} | DTYPES
    return next((dtype for word, dtype in widths.items() if word in method), None)


def failure_cause(text: str, status: int | None) -> str:
    # A healthy start warns of errors that might happen, and logs imports that failed.
    lines = [line for line in text.splitlines() if line.strip() and not re.search(r"\b(INFO|WARNING|DEBUG)\b", line)]
    trouble = "\n".join(lines)
    for pattern, explanation in CAUSES.items():
        if match := re.search(pattern, trouble):
            return explanation.format(match[0].removeprefix("sweepfit: ").strip()[:200])
    errors = re.findall(r"\b\w+(?:Error|Exception): .*", trouble)
    # The last errors only point back to the first real one.
    errors = [error for error in errors if not re.search("root cause|ModuleNotFound", error)]
    if status == 137 or (not errors and "EngineDeadError" in trouble):
        return "it was killed, or died with no error of its own, most often for lack of main memory"
    if status is None and not errors:
        return "it stopped generating, and logged no error"
    last_words = (errors or lines or ["nothing"])[-1].strip()[:300].rstrip(".")
    return f"it {'stopped generating' if status is None else f'exited with status {status}'}, and said: {last_words}"
