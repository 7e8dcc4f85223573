format_version: 1
description: What quickstart runs where there is an NVIDIA GPU. Nine levels of a small model, whose weights are 1.5 GB.
deployments:
  - model: Qwen/Qwen3-0.6B
    flags: --max-model-len 2048 --max-num-seqs 512
workloads:
  - input_tokens: 200
    output_tokens: 200
    max_duration_s: 15
