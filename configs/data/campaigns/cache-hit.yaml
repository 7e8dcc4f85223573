format_version: 1
description: What a prefix cache is worth, from no hits to 90%. Give --model for another model.
deployments:
  - model: Qwen/Qwen3-8B
    flags: --max-model-len 8192 --enable-prefix-caching
workloads:
  - input_tokens: 2500
    output_tokens: 300
    cache_hit: [0, 0.3, 0.5, 0.7, 0.9]
    concurrency: [1, 16, 64, 128]
