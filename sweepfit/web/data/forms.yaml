# The calculator's forms. A field's name is its command's flag, unless it has a `flag`. Links and saved configurations
# hold the names: never rename one. `example` is the worked example, and `placeholder` says what a blank field means.
# A field is shown, and counts, if one of its `only` is filled in and none of its `unless`. Typing in one of its
# `cleared_by` empties it.
# `numeric` marks a number where the option's type does not, and `keypad: false` one that may need letters.
# A `figure` edits the model or the card that its preset named, and is cleared by that name.
# A `file` holds the id of one that the user brought.

size:
  title: Size a fleet
  intro: How many GPUs your traffic needs, and what they cost.
  groups:
    - title: Model and GPU
      fields:
        - &model {name: model, label: Model, list: models, wide: true, unless: [config], placeholder: "A name, or a size such as 30B-A3B", example: meta-llama/Llama-3.3-70B-Instruct}
        - &config {name: config, label: Model, file: true}
        - {name: gpu, label: GPU, list: gpus, placeholder: the cheapest, example: H100 SXM}
        - &weights {name: weight_dtype, label: Weights, list: precisions, placeholder: as published, example: fp8}
        - {name: option_weights, flag: weight_dtype, label: The option's weights, only: [option_weights], cleared_by: [model, gpu, weight_dtype]}
        - {name: option_kv, flag: kv_dtype, label: The option's KV cache, only: [option_kv], cleared_by: [model, gpu, kv_dtype]}
        - {name: option_draft, flag: draft_model, label: The option's draft, only: [option_draft], cleared_by: [model, gpu, draft_model]}
    - title: Traffic
      fields:
        - &workload {name: workload, label: Kind, wide: true, unless: [trace], options: {"": single requests, chat: chats, agent: coding agents, rag: questions on documents (RAG)}}
        - &amount {name: demand, label: Amount, numeric: true, keypad: false, unless: [trace], example: "25"}
        - &unit
          name: demand_unit
          label: Of
          unless: [trace, workload]
          example: rate
          options: {rate: requests/s, concurrency: users at once, tokens_per_day: tokens a day, tokens_per_month: tokens a month}
        - <<: *unit
          only: [workload]
          unless: [trace]
          options: {rate: new conversations/s, concurrency: users at once, tokens_per_day: tokens a day, tokens_per_month: tokens a month}
        - &input {name: input_tokens, label: Prompt tokens, unless: [trace, workload], example: "2500"}
        - &output {name: output_tokens, label: Answer tokens, unless: [trace, workload], example: "300"}
        - &trace {name: trace, label: Trace, file: true}
        - {name: growth, label: Times its traffic, only: [trace], placeholder: "1"}
        - &trace_users {name: trace_users, flag: concurrency, label: Users at once, only: [trace], placeholder: if it has no times}
    - title: Speed needed (TTFT, TPOT)
      fields:
        - {name: ttft_target_ms, label: "First token, ms", placeholder: any, example: "1000"}
        - {name: tpot_target_ms, label: "Each later token, ms", placeholder: any, example: "50"}
        - {name: percentile, label: Met by, wide: true, options: {"": the average request, "50": half of the requests, "95": 95% of requests, "99": 99% of requests}}
    - &files
      title: Your own files
      brings: a config.json, a calibration, a trace or a price list
      fields:
        - &calibration {name: calibration, label: Calibration, file: true}
        - &prices {name: prices, label: Price list, file: true}
    - title: More about the traffic
      folded: true
      fields:
        - &cache {name: cache_hit, label: Share of prompt cached, unless: [trace, workload], placeholder: 0%}
        - &lengths {name: lengths, label: Lengths, wide: true, options: {"": as measured or all the same, fixed: all the same, jitter: answers within 10%, uniform: within 50%, lognormal: lognormal}}
        - &turns {name: turns, label: Turns a conversation, only: [workload], unless: [trace]}
        - &think {name: think_s, label: "Pause before a turn, s", only: [workload], unless: [trace]}
        - &system {name: system_tokens, label: System prompt tokens, only: [workload], unless: [trace]}
        - &turn {name: turn_tokens, label: New tokens a turn, only: [workload], unless: [trace]}
        - &answer {name: answer_tokens, flag: output_tokens, label: Answer tokens, only: [workload], unless: [trace]}
        - &offload {name: kv_offload_gib, label: "Cache in RAM, GiB", only: [workload, trace], placeholder: none}
        - &routing {name: routing, label: A user's turns go to, only: [workload, trace], options: {"": one replica, random: any replica}}
        - &time_unit {name: trace_time_unit, label: Timestamps are in, only: [trace], options: {"": what they look like, s: seconds, ms: milliseconds, us: microseconds, ns: nanoseconds}}
        - &block {name: trace_block_tokens, label: Tokens a block, only: [trace], placeholder: inferred}
        - {name: tokens, label: “Tokens” counts, options: {"": in and out, output: output only}}
    - title: Price and headroom
      folded: true
      fields:
        - &price {name: usd_per_gpu_hour, label: $ a GPU-hour, placeholder: listed price, cleared_by: [gpu]}
        - {name: utilization, label: Utilisation, placeholder: 100%}
        - {name: peak_to_mean, label: Peak over mean, placeholder: "1"}
        - {name: spares, label: Spare replicas, placeholder: "0"}
        - {name: tokens_per_gpu_s, label: Own tokens/s a GPU, placeholder: predicted}
    - title: Server settings
      folded: true
      fields:
        - {name: tp, label: Tensor parallelism, placeholder: the cheapest}
        - {name: pp, label: Pipeline parallelism, placeholder: the cheapest}
        - {name: dp, label: Data parallelism, placeholder: the cheapest}
        - &kv {name: kv_dtype, label: KV cache, list: vllm_kv, placeholder: auto}
        - {name: max_num_seqs, label: Sequences a step, placeholder: the cheapest}
        - {name: max_num_batched_tokens, label: Tokens a step, placeholder: the cheapest}
        - &draft {name: draft_model, label: "Draft model, or mtp", list: models, placeholder: none}
        - &drafted {name: draft_tokens, label: Drafted tokens, placeholder: typical}
        - &accepted {name: acceptance, label: Share accepted, placeholder: typical}
    - &large
      title: Layouts of large models
      folded: true
      fields:
        - {name: ep, label: Expert parallelism, placeholder: none}
        - {name: prefill_gpus, label: GPUs for prefill alone, placeholder: none}
        - {name: decode_gpus, label: GPUs for decode alone, placeholder: none}
        - {name: prefill_tp, label: Prefill's tensor ranks, placeholder: as decode's}
        - {name: prefill_ep, label: Prefill's expert ranks, placeholder: as decode's}
        - {name: network_gb_s, label: "Network, GB/s a GPU", placeholder: "50"}

predict:
  title: Predict
  intro: How fast a model runs under load, on one GPU or several side by side.
  groups:
    - title: Model and GPU
      fields:
        - {<<: *model, example: meta-llama/Llama-3.1-8B}
        - *config
        - {name: gpu, label: "GPU, or several with commas", list: gpus, wide: true, example: H200 SXM}
        - {name: tp, label: GPUs a replica (TP), placeholder: "1"}
        - {<<: *weights, example: ""}
    - title: Traffic
      fields:
        - *workload
        - {<<: *amount, keypad: true, example: "32"}
        - {<<: *unit, example: concurrency, options: {concurrency: users at once, rate: requests/s}}
        - {<<: *unit, example: "", only: [workload], unless: [trace], options: {concurrency: users at once, rate: new conversations/s}}
        - {<<: *input, example: "1000"}
        - {<<: *output, example: "1000"}
        - *trace
        - {<<: *trace_users, placeholder: the trace's rate}
    - *files
    - title: More about the traffic
      folded: true
      fields: [*cache, *lengths, *turns, *think, *system, *turn, *answer, *offload, *routing, *time_unit, *block]
    - title: Server settings and price
      folded: true
      fields:
        - {name: dp, label: Replicas, placeholder: "1"}
        - {name: pp, label: Pipeline parallelism, placeholder: "1"}
        - *kv
        - {name: max_num_seqs, label: Sequences a step, placeholder: vLLM's default}
        - {name: max_num_batched_tokens, label: Tokens a step, placeholder: vLLM's default}
        - *draft
        - *drafted
        - *accepted
        - *price
    - *large

memory:
  title: Will it fit
  intro: Whether a model fits on your cards, with how much context, and at what speed.
  groups:
    - title: Model
      fields:
        - {<<: *model, placeholder: "A name, or give the figures below"}
        - *config
        - {<<: *weights, example: q4_k_m}
        - {name: context, label: "Context, tokens", keypad: false, placeholder: "8192", example: "8192"}
    - title: Cards, in order
      cards: [RTX 4090, RTX 3090]
      fields:
        - {name: gpu, label: Name, list: gpus, wide: true, placeholder: "A name, or give the figures below"}
        - {name: memory_gib, label: "Memory, GiB", figure: true}
        - {name: reserve_gib, label: "Reserved, GiB", figure: true}
        - {name: bandwidth_gb_s, label: "Bandwidth, GB/s", figure: true}
        - {name: tflops, label: 16-bit TFLOPS, figure: true}
        - {name: pcie_gb_s, label: "PCIe link, GB/s", figure: true}
    - {<<: *files, brings: a config.json or a calibration, fields: [*calibration]}
    - title: Spill into RAM
      folded: true
      fields:
        - {name: ram_gib, label: "RAM for the model, GiB", placeholder: none}
        - {name: ram_gb_s, label: "RAM bandwidth, GB/s", placeholder: typical}
        - {name: cpu_tflops, label: CPU TFLOPS, placeholder: typical}
    - title: Engine settings
      folded: true
      fields:
        - {name: engine, label: Engine, options: {"": to suit, llama.cpp: llama.cpp, vllm: vLLM}}
        - {name: sequences, label: Sequences at once, placeholder: "1"}
        - {<<: *kv, list: kv_precisions}
        - {name: gpu_memory_utilization, label: Share of memory, placeholder: vLLM's default}
        - {name: tp, label: Tensor parallelism, placeholder: "1"}
        - {name: pp, label: Pipeline parallelism, placeholder: "1"}
        - *draft
        - *drafted
        - *accepted
    - title: The model's figures
      folded: true
      note: A blank figure is the model's own. With no model named, it is a typical one for the size.
      fields:
        - {name: params, label: Stored parameters, figure: true, keypad: false}
        - {name: active_params, label: Active parameters, figure: true, keypad: false}
        - {name: layers, label: Layers, figure: true}
        - {name: hidden, label: Hidden size, figure: true}
        - {name: heads, label: Attention heads, figure: true}
        - {name: kv_heads, label: KV heads, figure: true}
        - {name: head_dim, label: Head size, figure: true}
        - {name: vocab, label: Vocabulary, figure: true}
        - {name: max_context, label: Longest context, figure: true}
        - {name: weight_bits, label: Bits a weight, figure: true, cleared_by: [model, weight_dtype]}
        - {name: experts, label: Experts, figure: true}
        - {name: experts_per_token, label: Experts a token, figure: true}
        - {name: window_layers, label: Windowed layers, figure: true}
        - {name: window, label: "Window, tokens", figure: true}
        - {name: state_layers, label: Linear-attention layers, figure: true}
        - {name: state_bytes, label: "Their state, bytes", figure: true}
        - {name: kv_latent, label: MLA latent size, figure: true}
        - {name: mtp_layers, label: MTP layers, figure: true}

results:
  title: Results
  intro: The runs that were given on the command line.
  groups:
    - title: Run
      fields:
        - {name: run, label: Folder or file, wide: true, runs: true}
    - title: Target and price
      fields:
        - {name: ttft_target_ms, label: "First token, ms", placeholder: the run's}
        - {name: tpot_target_ms, label: "Each later token, ms", placeholder: the run's}
        - {name: usd_per_gpu_hour, label: $ a GPU-hour, numeric: true, keypad: false, wide: true, placeholder: "each run's own, or H100=2.5,H200=3.2"}
    - {<<: *files, brings: a price list, fields: [*prices]}
