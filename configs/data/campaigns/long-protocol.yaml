format_version: 1
description: The usual long protocol, which takes 108 minutes. Use it to check the short levels against.
deployments:
  - model: openai/gpt-oss-20b
    flags: --max-model-len 8192
workloads:
  - input_tokens: 1000
    output_tokens: 1000
    concurrency: [1, 4, 8, 16, 32, 64, 128, 256, 512]
    start: together
    lengths: fixed
    warmup_s: 30
    duration_s: 180
    cooldown_s: 30
    repeats: 3
