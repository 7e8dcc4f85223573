format_version: 1
description: Nine levels on real vLLM with a tiny model, on the CPU. The figures say nothing about GPUs.
deployments:
  - model: tiny
    gpu: CPU
workloads:
  - input_tokens: 32
    output_tokens: 32
    max_duration_s: 15
