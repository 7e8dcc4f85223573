format_version: 1
description: Prefill-heavy against decode-heavy load on Gemma 3 12B and 27B. The models are gated, so set HF_TOKEN.
deployments:
  - model: [google/gemma-3-12b-it, google/gemma-3-27b-it]
    flags: --max-model-len 8192
workloads:
  - {input_tokens: 4000, output_tokens: 200, concurrency: [1, 4, 16, 32, 64, 128]}
  - {input_tokens: 200, output_tokens: 2000, concurrency: [1, 4, 16, 32, 64, 128]}
