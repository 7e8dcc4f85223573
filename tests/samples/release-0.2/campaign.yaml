format_version: 1
description: The keys that release 0.2 added.
skip_checks: [disk, gpus]
deployments:
  - model: Qwen/Qwen3-8B
    gpu: H100
    engine: [vllm, sglang]
    flags: --max-model-len 8192
  - url: http://127.0.0.1:8000
    headers: {X-Api-Key: $GATEWAY_KEY}
workloads:
  - {turns: 4, system_tokens: 512, turn_tokens: 900, output_tokens: 100, think_s: 10, concurrency: [8, 64]}
  - {workload: chat, rate: 2, endpoint: chat, extra_body: {top_p: 0.9}}
