"""What vLLM takes for the settings that are not given."""

from sweepfit.predict.deployment import Deployment


def scheduler_limits(deployment: Deployment) -> tuple[int, int]:
    """max_num_seqs and max_num_batched_tokens, as given or by default."""
    gpu, engine = deployment.gpu, deployment.engine
    seqs, tokens = 256, 2048
    if gpu.memory_gib >= 70 and "a100" not in gpu.name.lower():
        seqs, tokens = 1024, 16384 if gpu.memory_gib >= 160 else 8192
    if engine.name == "vllm" and (engine.release or (1, 0)) < (0, 8):
        seqs = 256
    return deployment.max_num_seqs or seqs, deployment.max_num_batched_tokens or tokens
