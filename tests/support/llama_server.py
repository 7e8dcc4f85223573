"""llama.cpp's real server, on a tiny GGUF of random weights that is written here."""

import os
import shutil
import socket
import struct
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

from sweepfit.bench.prompts import TOKEN_IDS, WORDS
from tests.support.vllm_engine import answers

WIDTH = 64
_KINDS = {int: (4, "<I"), float: (6, "<f"), str: (8, None)}


def _packed(value):
    if isinstance(value, list):
        return struct.pack("<IQ", {int: 5, float: 6, str: 8}[type(value[0])], len(value)) + b"".join(
            map(_packed, value)
        )
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack(_KINDS[type(value)][1], value)


def write_gguf(path):
    """One Llama layer. Each of our words is one token: SentencePiece merges its way there through every prefix."""
    pieces = sorted({f"▁{word}"[:end] for word in WORDS for end in range(1, len(word) + 2)})
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens = [*special, *pieces, *(f"▁w{number}" for number in range(TOKEN_IDS[1]))]
    fields = {
        "general.architecture": "llama",
        "llama.context_length": 2048,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.block_count": 1,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * (len(tokens) - len(special))],
    }
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = dict.fromkeys(("token_embd", "output"), (WIDTH, len(tokens)))
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (WIDTH,))
    shapes |= {f"blk.0.{name}": (WIDTH, WIDTH) for name in matrices}
    head, data, rng = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(fields)), b"", np.random.default_rng(0)
    for key, value in fields.items():
        head += _packed(key) + struct.pack("<I", 9 if isinstance(value, list) else _KINDS[type(value)][0])
        head += _packed(value)
    for name, shape in shapes.items():
        head += _packed(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(data))
        weights = rng.normal(0, 0.3, shape[::-1]).astype(np.float32)
        if name == "output":
            weights[: len(special)] = 0  # so that it says no half characters
        data += weights.tobytes()
    path.write_bytes(head + b"\0" * (-len(head) % 32) + data)


@contextmanager
def llama_server(folder, *flags):
    """Its URL."""
    if not (program := os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")):
        pytest.skip("llama.cpp is a 900 MB install: put llama-server on the PATH, or its path in LLAMA_SERVER")
    write_gguf(folder / "tiny.gguf")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [program, "-m", folder / "tiny.gguf", "--host", "127.0.0.1", "--port", port, "-t", "1", *flags]
    with (folder / "llama.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not answers(url := f"http://127.0.0.1:{port}"):
                assert process.poll() is None, (folder / "llama.log").read_text()[-2000:]
                time.sleep(0.1)
            yield url
        finally:
            process.kill()
