"""Run the official (CUDA) vllm 0.35.0 wheel on a CPU, for the demo and the tests.

The HTTP server, scheduler, KV-block manager, prefix cache, detokenizer and metrics are
vLLM's own, unchanged. Only the compiled CPU kernels, which that wheel lacks, are replaced.
"""


def register() -> str:
    return "vllm_plain_cpu.platform.PlainCpuPlatform"
