# The calculator's forms. A field's name is its command's flag, and links and saved configurations hold it: never
# rename one. `example` is the worked example, and `placeholder` says what a blank field means.
# `numeric` picks a phone's keypad, where that is not the one for the option's type.
# A `figure` edits the model or the card that its preset named; `fills` marks that preset.

size:
  title: Size a fleet
  intro: How many GPUs a demand needs, what they cost, and what would change the answer.
  groups:
    - title: Demand
      fields:
        - {name: demand, label: Amount, example: "25"}
        - name: demand_unit
          label: Of
          example: rate
          options: {rate: requests/s, concurrency: users at once, tokens_per_day: tokens a day, tokens_per_month: tokens a month}
        - &input {name: input_tokens, label: Prompt tokens, example: "2500"}
        - &output {name: output_tokens, label: Output tokens, example: "300"}
        - &lengths {name: lengths, label: Lengths, options: {"": as measured or all the same, fixed: all the same, jitter: answers within 10%, uniform: within 50%, lognormal: lognormal}}
        - &cache {name: cache_hit, label: "Cache hit rate, 0 to 1", placeholder: "0", example: "0.7"}
        - {name: tokens, label: “Tokens” counts, options: {"": in and out, output: output only}}
    - title: Deployment
      fields:
        - &model {name: model, label: Model, list: models, wide: true, placeholder: "A name, or a size such as 30B-A3B", example: meta-llama/Llama-3.3-70B-Instruct}
        - {name: gpu, label: GPU, list: gpus, placeholder: the cheapest, example: H100 SXM}
        - {name: tp, label: Tensor parallelism, placeholder: the cheapest}
        - &weights {name: weight_dtype, label: Weights, list: precisions, placeholder: as published, example: fp8}
        - &kv {name: kv_dtype, label: KV cache, list: kv_precisions, placeholder: auto}
    - title: Latency target
      fields:
        - {name: ttft_target_ms, label: "TTFT, ms", placeholder: any, example: "1000"}
        - {name: tpot_target_ms, label: "TPOT, ms", placeholder: any, example: "50"}
        - {name: percentile, label: Judged at, options: {"": the mean, "50": P50, "95": P95, "99": P99}}
    - title: Headroom, price and more
      folded: true
      fields:
        - {name: utilization, label: "Utilisation, 0 to 1", placeholder: "1"}
        - {name: peak_to_mean, label: Peak over mean, placeholder: "1"}
        - {name: spares, label: Spare replicas, placeholder: "0"}
        - {name: usd_per_gpu_hour, label: $ a GPU-hour, placeholder: listed price}
        - {name: pp, label: Pipeline parallelism, placeholder: the cheapest}
        - {name: tokens_per_gpu_s, label: Own tokens/s a GPU, placeholder: predicted}
    - &conversations
      title: Conversations
      folded: true
      fields:
        - {name: workload, label: Traffic, options: {"": single requests, chat: chats, agent: coding agents, rag: RAG}}
        - {name: turns, label: Turns}
        - {name: system_tokens, label: System prompt}
        - {name: turn_tokens, label: New tokens a turn}
        - {name: think_s, label: "Pause, s"}
        - {name: kv_offload_gib, label: "Cache in RAM, GiB"}
        - {name: routing, label: Routing, options: {"": sticky, random: random}}
    - title: Layout
      folded: true
      fields:
        - {name: max_num_seqs, label: Sequences a step}
        - {name: max_num_batched_tokens, label: Tokens a step}
        - {name: ep, label: Expert parallelism}
        - {name: dp, label: Data parallelism}
        - {name: prefill_gpus, label: Prefill GPUs}
        - {name: decode_gpus, label: Decode GPUs}
        - {name: prefill_tp, label: Prefill TP}
        - {name: prefill_ep, label: Prefill EP}
        - {name: network_gb_s, label: "Network, GB/s"}
    - &speculation
      title: Speculative decoding
      folded: true
      fields:
        - {name: draft_model, label: "Draft model, or mtp", list: models, wide: true, placeholder: none}
        - {name: draft_tokens, label: Drafted tokens, placeholder: typical}
        - {name: acceptance, label: "Acceptance, 0 to 1", placeholder: typical}

predict:
  title: Predict
  intro: Throughput and latency of one deployment under load, with 80% bands and your measurements on top.
  groups:
    - title: Deployment
      fields:
        - {<<: *model, example: meta-llama/Llama-3.1-8B}
        - {name: gpu, label: GPU, list: gpus, example: H200 SXM}
        - {name: tp, label: Tensor parallelism, placeholder: "1"}
        - {<<: *weights, example: ""}
        - *kv
    - title: Load
      fields:
        - {name: demand, label: Amount, numeric: true, example: "32"}
        - {name: demand_unit, label: Of, example: concurrency, options: {concurrency: users at once, rate: requests/s}}
        - {<<: *input, example: "1000"}
        - {<<: *output, example: "1000"}
        - *lengths
        - {<<: *cache, example: ""}
    - *conversations
    - title: Scheduler and replicas
      folded: true
      fields:
        - {name: pp, label: Pipeline parallelism, placeholder: "1"}
        - {name: dp, label: Replicas, placeholder: "1"}
        - {name: max_num_seqs, label: Sequences a step, placeholder: vLLM's default}
        - {name: max_num_batched_tokens, label: Tokens a step, placeholder: vLLM's default}

memory:
  title: Will it fit
  intro: Where a model's layers go on your cards, what each holds, and the time for one token.
  groups:
    - title: Model
      fields:
        - {<<: *model, label: Preset, fills: model, placeholder: "None: give the figures below", example: meta-llama/Llama-3.3-70B-Instruct}
        - {<<: *weights, example: q4_k_m}
        - *kv
        - {name: context, label: "Context, tokens", numeric: false, placeholder: "8192", example: "8192"}
        - {name: sequences, label: Sequences, placeholder: "1"}
    - title: The model's figures
      folded: true
      note: A blank figure is the preset's. With no preset, it is a typical one for the size.
      fields:
        - {name: params, label: Stored parameters, figure: true}
        - {name: active_params, label: Active parameters, figure: true}
        - {name: layers, label: Layers, figure: true, numeric: true}
        - {name: hidden, label: Hidden size, figure: true, numeric: true}
        - {name: heads, label: Attention heads, figure: true, numeric: true}
        - {name: kv_heads, label: KV heads, figure: true, numeric: true}
        - {name: head_dim, label: Head size, figure: true, numeric: true}
        - {name: vocab, label: Vocabulary, figure: true, numeric: true}
        - {name: max_context, label: Longest context, figure: true, numeric: true}
        - {name: weight_bits, label: Bits a weight, figure: true, numeric: true}
        - {name: experts, label: Experts, figure: true, numeric: true}
        - {name: experts_per_token, label: Experts a token, figure: true, numeric: true}
        - {name: window_layers, label: Windowed layers, figure: true, numeric: true}
        - {name: window, label: "Window, tokens", figure: true, numeric: true}
        - {name: state_layers, label: Linear-attention layers, figure: true, numeric: true}
        - {name: state_bytes, label: "Their state, bytes", figure: true, numeric: true}
        - {name: kv_latent, label: MLA latent size, figure: true, numeric: true}
        - {name: mtp_layers, label: MTP layers, figure: true, numeric: true}
    - title: Cards, in order
      cards: [RTX 4090, RTX 3090]
      fields:
        - {name: gpu, label: Preset, list: gpus, wide: true, fills: gpu, placeholder: "None: give the figures below"}
        - {name: memory_gib, label: "Memory, GiB", figure: true, numeric: true}
        - {name: reserve_gib, label: "Reserved, GiB", figure: true, numeric: true}
        - {name: bandwidth_gb_s, label: "Bandwidth, GB/s", figure: true, numeric: true}
        - {name: tflops, label: 16-bit TFLOPS, figure: true, numeric: true}
        - {name: pcie_gb_s, label: "PCIe link, GB/s", figure: true, numeric: true}
    - title: CPU and RAM
      fields:
        - {name: ram_gib, label: "RAM for the model, GiB", placeholder: none, example: "32"}
        - {name: ram_gb_s, label: "RAM bandwidth, GB/s", placeholder: typical}
        - {name: cpu_tflops, label: CPU TFLOPS, placeholder: typical}
    - title: Engine
      folded: true
      fields:
        - {name: engine, label: Engine, options: {"": to suit, llama.cpp: llama.cpp, vllm: vLLM}}
        - {name: tp, label: Tensor parallelism, placeholder: "1"}
        - {name: pp, label: Pipeline parallelism, placeholder: "1"}
        - {name: gpu_memory_utilization, label: "Memory share, 0 to 1", placeholder: vLLM's default}
    - *speculation

results:
  title: Results
  intro: The runs that were given on the command line.
  groups:
    - title: Run
      fields:
        - {name: run, label: Folder or file, wide: true, runs: true}
    - title: Target and price
      fields:
        - {name: ttft_target_ms, label: "TTFT, ms", placeholder: the run's}
        - {name: tpot_target_ms, label: "TPOT, ms", placeholder: the run's}
        - {name: usd_per_gpu_hour, label: $ a GPU-hour, placeholder: the run's}
