"""One vLLM server with its draft: what each of its GPUs holds, and the command that starts it."""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.engine import Engine
from sweepfit.configs.models.spec import BITS, GGUF_BITS, ModelSpec
from sweepfit.predict.deployment import Deployment, Speculation
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.placement import Share, largest, missing
from sweepfit.predict.memory.vllm import Budget, kv_layout, kv_pool_bytes, scheduler_defaults, stage_budgets, tp_sizes

LONGEST_CONTEXT = 100_000_000
KV_DTYPES = ("auto", "bf16", "fp16", "bfloat16", "float16", "f16", "fp8", "fp8_e4m3", "fp8_e5m2")
# What vLLM makes of a 16-bit checkpoint as it loads it.
_ON_LOAD = {
    "fp8": "--quantization fp8",
    "fp16": "--dtype float16",
    "bf16": "--dtype bfloat16",
    "fp32": "--dtype float32",
}


@dataclass(frozen=True)
class Replica:
    model: ModelSpec
    gpu: Accelerator
    tp: int = 1
    pp: int = 1
    kv_dtype: str = "auto"
    draft: Draft | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    engine_version: str | None = None

    @property
    def gpus(self) -> int:
        return self.tp * self.pp

    @property
    def tp_sizes(self) -> list[int]:
        """Those that suit the model, its draft and one machine."""
        sizes = set(tp_sizes(self.model)) & set(tp_sizes(self.draft.model if self.draft else self.model))
        return sorted(size for size in sizes if self.gpu.node_gpus % size == 0)

    @property
    def has_kernels(self) -> bool:
        """Whether vLLM can be expected to run this format well on this GPU."""
        dtype, gpu = self.model.weight_dtype, self.gpu
        if dtype in GGUF_BITS or gpu.vendor == "Apple":
            return False
        if BITS[dtype] >= 16:
            return True
        if gpu.vendor in ("NVIDIA", ""):
            return bool(gpu.tflops_fp4) if dtype == "nvfp4" else gpu.family not in ("turing", "volta")
        # Only NVIDIA's cards have fast kernels that unpack a format for which they have no units.
        return gpu.family != "tpu" and dtype in ("fp8", "int8", "mxfp4") and bool(gpu.tflops_fp8)

    @property
    def doubts(self) -> list[str]:
        """Why a real server may do worse than predicted."""
        gpu, dtype = self.gpu, self.model.weight_dtype
        said = {
            f"vLLM may run {dtype} on {gpu.name} slowly, or not at all.": not self.has_kernels,
            f"vLLM has no kv_dtype {self.kv_dtype}. Give auto or fp8.": self.kv_dtype not in KV_DTYPES,
            "A replica has more GPUs than one machine links. Traffic across machines is not modelled, so expect it "
            "to be slower.": self.gpus > gpu.node_gpus,
            "With no link between the cards, tp runs over PCIe, whose speed depends on the host.": self.tp > 1
            and not gpu.link_gb_s,
        }
        return [doubt for doubt, applies in said.items() if applies]

    @cached_property
    def budgets(self) -> list[Budget]:
        return stage_budgets(
            self.model,
            self.gpu,
            tp=self.tp,
            pp=self.pp,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            gpu_memory_utilization=self.gpu_memory_utilization,
            engine=Engine(version=self.engine_version),
            draft_bytes=self.draft.weights if self.draft else 0,
        )

    @property
    def kv_tokens(self) -> int | None:
        """The pool in tokens that every attention layer keeps, or None for a model that has no such layers."""
        models = [self.model, self.draft.model] if self.draft else [self.model]
        layouts = [kv_layout(model, self.kv_dtype, self.tp, paged=True) for model in models]
        per_token = sum(layout.full_per_token + layout.window_per_token for layout in layouts)
        return max(0, int(kv_pool_bytes(self.budgets) / per_token)) if per_token else None

    def shares(self, context: int, sequences: int) -> list[Share]:
        """One GPU of each pipeline stage."""
        layout = kv_layout(self.model, self.kv_dtype, self.tp, paged=True)
        # While a prompt is being read, its window layers hold a whole batch beyond the window.
        batch = self.max_num_batched_tokens or scheduler_defaults(self.gpu)[1]
        cache = (sequences - 1) * layout.at(context) + layout._replace(window=layout.window + batch).at(context)
        draft_cache = sequences * kv_layout(self.draft.model, self.kv_dtype, self.tp).at(context) if self.draft else 0
        layers = self.model.layers
        return [
            Share(
                self.gpu,
                budget.layers,
                budget.weights,
                cache * len(budget.layers) / layers + draft_cache * (budget.layers.stop == layers),
                budget.activations,
                budget.reserve,
            )
            for budget in self.budgets
        ]

    def missing_bytes(self, context: int) -> float:
        return self.tp * missing(self.shares(context, 1))

    def takes(self, context: int) -> bool:
        return not (0 < self.model.max_context < context or self.missing_bytes(context))

    @cached_property
    def deployment(self) -> Deployment:
        draft, last = self.draft, self.budgets[-1]
        # The predictor knows of no draft's memory, and assumes that a cramped pool has been made larger.
        own_pool = draft or self.gpu_memory_utilization or 3 * last.kv_pool < last.activations + last.reserve
        return Deployment(
            self.model,
            self.gpu,
            tp=self.tp,
            pp=self.pp,
            kv_dtype=self.kv_dtype,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            kv_cache_tokens=(self.kv_tokens or None) if own_pool else None,
            speculation=draft
            and Speculation(draft.tokens, draft.acceptance, draft.cost(self.model, self.gpu, self.tp)),
            engine=Engine(version=self.engine_version),
        )

    def command(self, checkpoint: ModelSpec, context: int) -> str:
        """`checkpoint` is the model as it was named, which may be in another format."""
        flags = {
            "--tensor-parallel-size": self.tp > 1 and self.tp,
            "--pipeline-parallel-size": self.pp > 1 and self.pp,
            "--kv-cache-dtype": self.kv_dtype.startswith("fp8") and self.kv_dtype,
            "--max-num-seqs": self.max_num_seqs,
        }
        # vLLM refuses to start unless one sequence of the longest context fits. A tenth is kept in hand.
        longest = max(context, int(0.9 * largest(lambda length: not self.missing_bytes(length), LONGEST_CONTEXT)))
        if longest < (self.model.max_context or 131_072):
            # A figure beyond the model's own limit is refused too, so where that is unknown, vLLM chooses.
            flags["--max-model-len"] = longest if self.model.max_context else "auto"
        if self.draft:
            how = {"method": "mtp"} if self.draft.model.name == "MTP" else {"model": self.draft.model.name}
            flags["--speculative-config"] = json.dumps(how | {"num_speculative_tokens": self.draft.tokens})
        words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        return shlex.join(["vllm", "serve", *self._weights(checkpoint), *words])

    def _weights(self, checkpoint: ModelSpec) -> list[str]:
        name, dtype = self.model.name, self.model.weight_dtype
        converted = name == checkpoint.name and dtype != checkpoint.weight_dtype
        if name.endswith(".json"):
            name = str(Path(name).parent)
        elif "/" not in name or name.endswith("(edited)"):
            name = "<your model>"
        if converted and dtype in _ON_LOAD and BITS[checkpoint.weight_dtype] == 16:
            return [name, *_ON_LOAD[dtype].split()]
        return [f"<a {dtype} checkpoint of {name}>" if converted else name]
