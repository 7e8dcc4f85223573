format_version: 1
description: gpt-oss-20b on H100, H200, B200 and MI300X, at 1 to 512 users. Each machine runs its own part.
deployments:
  - model: openai/gpt-oss-20b
    gpu: [H100, H200, B200]
    flags: --max-model-len 8192
  - model: openai/gpt-oss-20b
    gpu: MI300X
    flags: --max-model-len 8192
    # Inside an image that has vLLM for ROCm already, remove this command.
    command: >-
      docker run --rm --network host --ipc host --device /dev/kfd --device /dev/dri --group-add video
      --security-opt seccomp=unconfined --env HF_TOKEN --env VLLM_API_KEY --env VLLM_NO_USAGE_STATS
      --volume sweepfit-models:/root/.cache/huggingface --entrypoint vllm vllm/vllm-openai-rocm:v0.35.0 serve
workloads:
  - input_tokens: 1000
    output_tokens: 1000
    concurrency: [1, 4, 8, 16, 32, 64, 128, 256, 512]
