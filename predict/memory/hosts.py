"""A vLLM server and a llama.cpp host, as `memory` sees them: what each device holds, the speed, and one card more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

from sweepfit.common.values import GIB
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import BITS, GGUF_BITS, ModelSpec
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.gaps import gap_notes
from sweepfit.predict.deployment import Deployment, Speculation
from sweepfit.predict.load import Load
from sweepfit.predict.memory.budget import stage_memory, with_draft_counted
from sweepfit.predict.memory.caveats import linked_tp_sizes, release_note, vllm_caveats
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.llama_cpp import INTERVAL, Stage, layers_time, transfer_ms
from sweepfit.predict.memory.placement import DeviceMemory, place_layers
from sweepfit.predict.memory.vllm import forward_bytes, kv_layout, weight_bytes
from sweepfit.predict.model.step import step

MICRO_BATCH = 512  # llama.cpp's default, which sizes its compute buffers
RUNTIME_BYTES = 0.25 * GIB


class Speed(NamedTuple):
    """Of one sequence, with its 80% interval. All is None for what cannot run."""

    tok_s: float | None = None
    tok_s_lo: float | None = None
    tok_s_hi: float | None = None
    token_ms: float | None = None
    basis: str | None = None
    stages: Sequence[Stage] = ()


@dataclass(frozen=True)
class VllmHost:
    stated: Deployment
    calibration: Calibration

    @cached_property
    def deployment(self) -> Deployment:
        """As `predict` takes it: what is not stated is as the user ran it."""
        return self.calibration.settle(with_draft_counted(self.stated))[0]

    def devices(self, context: int, sequences: int) -> list[DeviceMemory]:
        """The replicas share the sequences. A prefill pool comes last, and holds one prompt in each replica."""
        pools = [(self.deployment, -(-sequences // self.deployment.dp)), (self.deployment.prefill_pool, 1)]
        stages = ((pool, held) for pool, each in pools if pool for held in stage_memory(pool, context, each))
        return [held._replace(copies=held.copies * pool.dp) for pool, held in stages]

    def speed(self, context: int, sequences: int) -> Speed:
        """Of decoding alone, with no prompt in the way."""
        deployment = self.deployment
        load = Load(max(1, context - 2), 2, concurrency=min(sequences, deployment.dp))
        case, coefficients = self.calibration.case(deployment, load)
        decoding = step(case, coefficients, max(1, sequences / deployment.pp / deployment.dp), 0).total
        token_ms = float(decoding * (1 + case.draft_share) / case.accepted_tokens)
        (prediction,) = answers(deployment, [load], self.calibration)
        tok_s, tpot = 1000 / token_ms, prediction.figures["tpot_mean_ms"]
        assert tpot, "a request of two tokens has a TPOT"
        low, high = (tok_s * (tpot.value / end) for end in (tpot.high, tpot.low))
        return Speed(tok_s, low, high, token_ms, prediction.basis)

    def with_another_card(self) -> tuple[Self, str] | None:
        """The larger host, and the words for it."""
        now = self.stated
        if now.dp > 1 or now.ep > 1 or now.prefill_gpus:  # there is no one way to grow these
            return None
        if tp := next((tp for tp in linked_tp_sizes(now) if tp > now.tp), None):
            return replace(self, stated=replace(now, tp=tp)), f"With tp {tp} ({tp * now.pp} GPUs)"
        if (pp := now.pp + 1) <= now.model.layers:
            return replace(self, stated=replace(now, pp=pp)), f"With pp {pp} ({now.tp * pp} GPUs)"
        return None

    def notes(self, context: int, sequences: int) -> list[str]:
        shared = self.deployment.dp > 1 or self.deployment.prefill_gpus
        pools = " The last row is the prefill pool's." * bool(self.deployment.prefill_gpus)
        return [
            *([f"Each replica keeps its own sequences, and the KV pool is that of one.{pools}"] if shared else []),
            release_note(self.deployment),
            "The reserve is the driver, CUDA graphs, buffers, and what gpu_memory_utilization leaves.",
            "Tensor parallelism (tp) shares every layer's work, so it adds speed as well as room. "
            "Splitting layers (pp) adds room, and no speed for one sequence.",
            *vllm_caveats(self.deployment),
            *gap_notes(self.deployment, self.calibration),
        ]


@dataclass(frozen=True)
class LlamaCppHost:
    model: ModelSpec
    cards: Sequence[Accelerator]
    cpu: Accelerator | None = None
    kv_dtype: str = "auto"
    speculation: Speculation | None = None
    draft: Draft | None = None
    slowdowns: Mapping[str, float] = field(default_factory=dict)  # measured over predicted time, by a device's name

    def devices(self, context: int, sequences: int) -> list[DeviceMemory]:
        model, draft, weights = self.model, self.draft, weight_bytes(self.model)
        cache = sequences * kv_layout(model, self.kv_dtype).at(context)
        draft_cache = sequences * kv_layout(draft.model, self.kv_dtype).at(context) if draft else 0
        # 32-bit tensors and a 16-bit attention mask; or the logits, which reuse their room.
        working = 2 * forward_bytes(model, MICRO_BATCH) + 2 * MICRO_BATCH * context
        logits = 4 * MICRO_BATCH * model.vocab

        def holding(device: Accelerator, layers: range) -> DeviceMemory:
            reserve = device.reserve_gib * GIB
            if not layers:
                return DeviceMemory(device, layers, 0, 0, 0, reserve)
            part, first, last = len(layers) / model.layers, layers.start == 0, layers.stop == model.layers
            held = part * (weights.dense + weights.experts) + last * (weights.head + (draft.weights if draft else 0))
            held += first * (weights.vision + (weights.embedding or (not last) * weights.head))
            activations = RUNTIME_BYTES + max(working, last * logits)
            return DeviceMemory(device, layers, held, part * cache + last * draft_cache, activations, reserve)

        return place_layers(model.layers, self.cards, self.cpu, holding)

    def speed(self, context: int, sequences: int) -> Speed:
        """One device works at a time, so the stages add up. A step's time is shared among the tokens that it yields."""
        used = [held for held in self.devices(context, sequences) if held.layers]
        stages = self._step(used, context, sequences, 1 + (self.speculation.tokens if self.speculation else 0))
        if self.speculation:
            stages.append(self._drafting(self.speculation, used, context, sequences))
            stages = [stage.scaled(1 / self.speculation.accepted_tokens) for stage in stages]
        elapsed = list(accumulate(stage.total_ms for stage in stages))
        stages = [stage._replace(elapsed_ms=so_far) for stage, so_far in zip(stages, elapsed, strict=True)]
        tok_s, basis = 1000 / elapsed[-1], self._basis([held.device for held in used])
        low, high = (None if basis == "specifications" else tok_s * end for end in INTERVAL)
        return Speed(tok_s, low, high, elapsed[-1], basis, stages)

    def _step(self, used: list[DeviceMemory], context: int, sequences: int, tokens_each: int) -> list[Stage]:
        passed = 4 * self.model.hidden * sequences * tokens_each  # activations, in 32 bits
        stages = []
        for held, following in zip(used, [*used[1:], None], strict=True):
            stage = layers_time(self.model, held.device, held.layers, context, sequences, tokens_each, self.kv_dtype)
            stage = stage.scaled(self.slowdowns.get(held.device.name, 1))
            if following:
                sending_ms = transfer_ms(passed, held.device, following.device)
                stage = stage._replace(transfer_ms=sending_ms, passed_bytes=passed)
            stages.append(stage)
        return stages

    def _drafting(self, speculation: Speculation, used: list[DeviceMemory], context: int, sequences: int) -> Stage:
        """All the passes of one step's draft, on the last device."""
        device = used[-1].device
        if self.draft:
            model = self.draft.model
            one_pass = layers_time(model, device, range(model.layers), context, sequences, 1, self.kv_dtype)
            passes = one_pass.scaled(speculation.tokens * self.slowdowns.get(device.name, 1))
            return passes._replace(device=f"{device.name} (draft)", layers=range(0))
        plain_ms = sum(stage.total_ms for stage in self._step(used, context, sequences, 1))
        return Stage(f"{device.name} (draft)", range(0), 0, 0, speculation.tokens * speculation.draft_cost * plain_ms)

    def _basis(self, used: list[Accelerator]) -> str:
        if self.speculation or (len(used) > 1 and self.cpu in used):
            return "specifications"
        if all(device.name in self.slowdowns for device in used):
            return "your runs"
        # The public runs on CPUs and on AMD's cards are few, and are predicted badly.
        return "public runs" if all(device.vendor in ("NVIDIA", "Apple") for device in used) else "specifications"

    def with_another_card(self) -> tuple[Self, str] | None:
        if not self.cards or self.cards[-1].unified:
            return None
        return replace(self, cards=(*self.cards, self.cards[-1])), f"With another {self.cards[-1].name}"

    def notes(self, context: int, sequences: int) -> list[str]:
        dtype = self.model.weight_dtype
        notes = []
        if len(self.cards) > 1:
            notes.append(
                "A token visits the devices one after another, so splitting layers adds room and not speed. "
                "vLLM's tensor parallelism adds both."
            )
        if self.cpu and 0 < len(self.devices(context, sequences)[0].layers) < self.model.layers:
            notes.append("Speeds with layers offloaded to the CPU rest on specifications: no offload was measured.")
        if dtype not in GGUF_BITS and BITS[dtype] < 16:
            notes.append(f"llama.cpp does not load {dtype} checkpoints. Give a GGUF weight_dtype, such as q4_k_m.")
        if self.kv_dtype.startswith(("fp8", "int8")):
            notes.append(f"llama.cpp has no kv_dtype {self.kv_dtype}. Its 8-bit cache is q8_0, which is 6% larger.")
        return notes
