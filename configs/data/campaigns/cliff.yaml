format_version: 1
description: How many conversations the KV cache holds, from the six levels nearest its size. Give --model or --url.
deployments:
  - flags: --max-model-len 8192 --enable-prefix-caching
max_points: 6
workloads:
  - turns: 4
    system_tokens: 512
    turn_tokens: 900
    output_tokens: 100
    think_s: 10
    concurrency: [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072]
    max_duration_s: 50
