"""One vLLM server with its draft: what each of its GPUs holds, and the command that starts it."""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.model_spec import ModelSpec
from sweepfit.predict.deployment import Deployment, Speculation
from sweepfit.predict.draft import Draft
from sweepfit.predict.memory import Budget, kv_layout, kv_pool_bytes, scheduler_defaults, stage_budgets
from sweepfit.predict.placement import Share, largest, missing

LONGEST_CONTEXT = 100_000_000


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
            engine_version=self.engine_version,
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
            engine_version=self.engine_version,
        )

    def command(self, checkpoint: str, quantization: str | None) -> str:
        flags = {
            "--tensor-parallel-size": self.tp > 1 and self.tp,
            "--pipeline-parallel-size": self.pp > 1 and self.pp,
            "--quantization": quantization,
            "--kv-cache-dtype": self.kv_dtype.startswith("fp8") and self.kv_dtype,
            "--max-num-seqs": self.max_num_seqs,
        }
        # vLLM refuses to start unless one sequence of the longest context fits. A tenth is kept in hand.
        longest = int(0.9 * largest(lambda context: not self.missing_bytes(context), LONGEST_CONTEXT))
        if longest < (self.model.max_context or 131_072):
            flags["--max-model-len"] = longest
        if self.draft:
            how = {"method": "mtp"} if self.draft.model.name == "MTP" else {"model": self.draft.model.name}
            flags["--speculative-config"] = json.dumps(how | {"num_speculative_tokens": self.draft.tokens})
        words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        return shlex.join(["vllm", "serve", checkpoint, *words])
