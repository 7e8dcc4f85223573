format_version: 1
description: The eight points, of those below, that teach the predictor most about one deployment. Give --model or --url.
deployments:
  - flags: --max-model-len 8192
max_points: 8
workloads:
  - {input_tokens: 1000, output_tokens: 1000, concurrency: [1, 4, 16, 64, 128, 256, 512], max_duration_s: 30}
  - {input_tokens: 6000, output_tokens: 200, concurrency: [1, 4, 16, 64], max_duration_s: 30}
  - {input_tokens: 200, output_tokens: 200, concurrency: [1, 4, 16, 64, 128, 256, 512], max_duration_s: 30}
