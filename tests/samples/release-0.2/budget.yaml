defaults: {tokens_per_gpu_s: 5000, usd_per_gpu_hour: 2, spares: 1, input_tokens: 2000, output_tokens: 500}
workloads:
  support:
    rate: 20
    daily: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]
    api_price: [1, 2]
  summaries: {tokens_per_day: 2B, spares: null}
