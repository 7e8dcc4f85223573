format_version: 1
description: Every key of format 1.
max_points: 20
budget_minutes: 90
budget_usd: 25
deployments:
  - model: Qwen/Qwen3-32B
    gpu: [H100, H200]
    tp: 2
    weight_dtype: [auto, fp8]
    kv_dtype: fp8
    random_weights: true
    flags: --max-model-len 8192 -dp 2
    env: {VLLM_USE_DEEP_GEMM: 0}
    vllm_version: 0.30
    usd_per_gpu_hour: 2.50
    skypilot: {use_spot: true}
  - model: Qwen/Qwen3-32B
    gpu: MI300X
    command: ./serve.sh {name} {args}
    stop_command: ./stop.sh {name}
    port: 8100
    start_s: 600
  - url: http://127.0.0.1:8000
workloads:
  - {input_tokens: 2500, output_tokens: 300, cache_hit: [0, 0.7], concurrency: [1, 64]}
  - rate: 2.5
    arrivals: bursty
    endpoint: chat
    lengths: lognormal
    seed: 7
    start: together
    warmup_s: 5
    duration_s: 30
    max_duration_s: 45
    cooldown_s: 1
    timeout_s: 600
    stall_s: 20
    ttft_target_ms: 500
    tpot_target_ms: 50
