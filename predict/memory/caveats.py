"""What vLLM runs well, and why a real server may do worse than predicted."""

import re
from dataclasses import replace

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import BITS, GGUF_BITS, ModelSpec
from sweepfit.predict.deployment import Deployment, Speculation
from sweepfit.predict.memory.budget import max_num_seqs_to_start, state_blocks
from sweepfit.predict.memory.defaults import assumed_release, memory_utilization, scheduler_limits
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.vllm import tp_sizes

VLLM_KV_DTYPES = ("auto", "bf16", "fp16", "bfloat16", "float16", "f16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
VOCAB_PADDING = 1000  # models with one tokenizer pad its vocabulary differently


def linked_tp_sizes(deployment: Deployment) -> list[int]:
    """Those that suit the model, its draft and one machine."""
    drafted = tp_sizes((deployment.draft or deployment).model)
    return [tp for tp in tp_sizes(deployment.model) if tp in drafted and deployment.gpu.node_gpus % tp == 0]


def has_kernels(deployment: Deployment) -> bool:
    """Whether vLLM can be expected to run this format well on this GPU."""
    dtype, gpu = deployment.model.weight_dtype, deployment.gpu
    if dtype in GGUF_BITS or gpu.vendor == "Apple":
        return False
    if BITS[dtype] >= 16:
        return True
    if gpu.vendor in ("NVIDIA", ""):
        return bool(gpu.tflops_fp4) if dtype == "nvfp4" else gpu.family not in ("turing", "volta")
    # Only NVIDIA's cards have fast kernels that unpack a format for which they have no units.
    return gpu.family != "tpu" and dtype in ("fp8", "int8", "mxfp4") and bool(gpu.tflops_fp8)


def has_rdma(gpu: Accelerator) -> bool:
    """NVIDIA allows GeForce cards no direct transfers, to a network card or to each other."""
    return not re.match(r"RTX [2-9]0[5-9]0", gpu.name)


def release_note(deployment: Deployment) -> str:
    """Which defaults an answer assumes, for a deployment that the calibration has settled."""
    (major, minor), (seqs, tokens) = assumed_release(deployment), scheduler_limits(deployment)
    is_vllm, blocks = deployment.engine.name == "vllm", state_blocks(deployment)
    like = f"vLLM {major}.{minor}" if is_vllm else f"vLLM, not {deployment.engine.label}"
    note = (
        f"Memory and scheduling are taken as in {like}, with gpu_memory_utilization "
        f"{memory_utilization(deployment):g}, max_num_seqs {seqs:,} and max_num_batched_tokens {tokens:,}."
    )
    if blocks and (max_num_seqs_to_start(deployment) or blocks < seqs):
        cap = max_num_seqs_to_start(replace(deployment, max_num_seqs=None)) or int(0.9 * blocks)
        note += (
            f" vLLM will not start with max_num_seqs above its blocks of recurrent state, about {blocks:,}: "
            f"give it --max-num-seqs {cap}."
        )
    return note


def uses_network(deployment: Deployment) -> bool:
    ranks = deployment.gpus if deployment.prefill_gpus else max(deployment.tp, deployment.ep) * deployment.pp
    return ranks > deployment.machine_gpus


def vllm_caveats(deployment: Deployment) -> list[str]:
    if deployment.stands_in:  # it has run
        return []
    gpu, caveats = deployment.gpu, []
    if not has_kernels(deployment):
        caveats.append(f"vLLM may run {deployment.model.weight_dtype} on {gpu.name} slowly, or not at all.")
    if (deployment.kv_dtype or "auto") not in VLLM_KV_DTYPES:
        caveats.append(f"vLLM has no kv_dtype {deployment.kv_dtype}. Give auto or fp8.")
    if deployment.model.index_topk and gpu.family == "hopper" and deployment.kv_dtype in ("fp8", "fp8_e4m3"):
        caveats.append("On Hopper, vLLM stores this model's fp8 cache as kv_dtype fp8_ds_mla, which is 11% larger.")
    if uses_network(deployment):
        if not deployment.network_gb_s:
            speed = f"{deployment.network_speed_gb_s:g} GB/s for each GPU"
            caveats.append(f"Traffic across machines is taken to have {speed}, with RDMA. Give yours as network_gb_s.")
    elif max(deployment.tp, deployment.ep) * deployment.pp > gpu.node_gpus:
        caveats.append(f"Only {gpu.node_gpus} of these cards share a link, so a replica's ranks talk over PCIe.")
    if deployment.ep > max(deployment.tp, deployment.machine_gpus) and not deployment.prefill_gpus:
        caveats.append("Across machines, vLLM's kernels for experts suit prompts or decoding, not both: expect worse.")
    if deployment.prefill_gpus and not has_rdma(gpu):
        caveats.append(f"{gpu.name} has no RDMA, so a cache moves through the host's memory: expect worse.")
    if deployment.tp > 1 and not gpu.link_gb_s:
        caveats.append("With no link between the cards, tp runs over PCIe, whose speed depends on the host.")
    return caveats


def model_caveats(model: ModelSpec, speculation: Speculation | None, draft: Draft | None) -> list[str]:
    caveats = [model.note] if model.note else []
    if speculation:
        caveats.append(
            f"With {speculation.tokens} drafted tokens and an acceptance of {speculation.acceptance:g}, a step yields "
            f"{speculation.accepted_tokens:.2f} tokens. Acceptance depends on the prompts: measure it on yours."
        )
    if speculation and not draft:
        caveats.append("spec_decode counts no memory for a draft. Give draft_model, such as mtp, to count it.")
    if draft and abs(draft.model.vocab - model.vocab) > VOCAB_PADDING:
        caveats.append(f"{draft.model.name} has another vocabulary than {model.name}, so engines will refuse the pair.")
    return caveats
