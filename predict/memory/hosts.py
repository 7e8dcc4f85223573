"""A vLLM server and a llama.cpp desk, as `memory` sees them: what each device holds, the speed, and one card more."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from sweepfit.configs.models.spec import BITS, GGUF_BITS
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Load
from sweepfit.predict.memory.llama_cpp import INTERVAL, token_stages
from sweepfit.predict.memory.placement import Desk, Share, place
from sweepfit.predict.memory.vllm import default_memory_utilization
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.step import step
from sweepfit.predict.sizing.replica import Replica

Answer = dict[str, Any]

_STAGE_TIMES = ("memory_ms", "compute_ms", "overhead_ms", "transfer_ms", "total_ms")


@dataclass(frozen=True)
class VllmHost:
    replica: Replica
    calibration: Calibration

    @property
    def copies(self) -> int:
        return self.replica.tp

    def shares(self, context: int, sequences: int) -> list[Share]:
        return self.replica.shares(context, sequences)

    def speed(self, context: int, sequences: int) -> Answer:
        """Of decoding alone, with no prompt in the way."""
        load = Load(max(1, context - 2), 2, concurrency=1)
        deployment, coefficients = self.calibration.settle(self.replica.deployment)
        case = case_of(deployment, load)
        decoding = step(case, coefficients, max(1, sequences / self.replica.pp), 0).total
        token_ms = float(decoding * (1 + case.draft_share) / case.accepted_tokens)
        row = answers(deployment, [load], self.calibration)[0]
        low, high = (row["pred_tpot_mean_ms"] / row[f"pred_tpot_mean_ms_{end}"] for end in ("hi", "lo"))
        return _speed(token_ms, (low, high), row["basis"], [])

    def grown(self) -> tuple["VllmHost", str] | None:
        old = self.replica
        tp = next((tp for tp in old.tp_sizes if tp > old.tp), None)
        new = replace(old, tp=tp) if tp else replace(old, pp=old.pp + 1)
        how = f"With {f'tp {tp}' if tp else f'pp {new.pp}'} ({new.gpus} GPUs)"
        return (replace(self, replica=new), how) if new.pp <= old.model.layers else None

    def notes(self, context: int, sequences: int) -> list[str]:
        used = self.replica.gpu_memory_utilization or default_memory_utilization(self.replica.deployment.engine)
        return [
            f"The reserve is the driver, CUDA graphs, buffers, and what gpu_memory_utilization {used:g} leaves.",
            "Tensor parallelism (tp) shares every layer's work, so it adds speed as well as room. "
            "Splitting layers (pp) adds room, and no speed for one sequence.",
            *self.replica.doubts,
        ]


@dataclass(frozen=True)
class DeskHost:
    desk: Desk
    slowdowns: Mapping[str, float]
    copies = 1

    def shares(self, context: int, sequences: int) -> list[Share]:
        return place(self.desk, context, sequences)

    def speed(self, context: int, sequences: int) -> Answer:
        shares = self.shares(context, sequences)
        stages = token_stages(self.desk, shares, context, sequences, self.slowdowns)
        elapsed = list(accumulate(stage.total_ms for stage in stages))
        basis = self._basis(shares)
        rows = [
            {"device": stage.device, **layer_range(stage.layers), **{key: getattr(stage, key) for key in _STAGE_TIMES}}
            | {"elapsed_ms": so_far, "passed_bytes": round(stage.passed_bytes)}
            for stage, so_far in zip(stages, elapsed, strict=True)
        ]
        return _speed(elapsed[-1], None if basis == "specifications" else INTERVAL, basis, rows)

    def _basis(self, shares: list[Share]) -> str:
        used = [part.device for part in shares if part.layers]
        if self.desk.draft or (len(used) > 1 and self.desk.cpu in used):
            return "specifications"
        if all(device.name in self.slowdowns for device in used):
            return "your runs"
        # The public runs on CPUs and on AMD's cards are few, and are predicted badly.
        known = all(device.vendor in ("NVIDIA", "Apple") for device in used)
        return "public runs" if known else "specifications"

    def grown(self) -> tuple["DeskHost", str] | None:
        cards = self.desk.cards
        if not cards or cards[-1].unified:
            return None
        return replace(self, desk=self.desk._replace(cards=(*cards, cards[-1]))), f"With another {cards[-1].name}"

    def notes(self, context: int, sequences: int) -> list[str]:
        dtype, shares = self.desk.model.weight_dtype, self.shares(context, sequences)
        notes = [
            "A token visits the devices one after another, so splitting layers adds room and not speed. "
            "Tensor parallelism (engine vllm, with tp) adds both."
        ]
        if self.desk.cpu and 0 < len(shares[0].layers) < self.desk.model.layers:
            notes.append("Speeds with layers offloaded to the CPU rest on specifications: no offload was measured.")
        if dtype not in GGUF_BITS and BITS[dtype] < 16:
            notes.append(f"llama.cpp does not load {dtype} checkpoints. Give a GGUF weight_dtype, such as q4_k_m.")
        if self.desk.kv_dtype.startswith(("fp8", "int8")):
            notes.append(
                f"llama.cpp has no kv_dtype {self.desk.kv_dtype}. Its 8-bit cache is q8_0, which is 6% larger."
            )
        return notes


def layer_range(layers: range) -> Answer:
    return {"first_layer": layers[0] if layers else None, "last_layer": layers[-1] if layers else None}


def _speed(token_ms: float, interval: tuple[float, float] | None, basis: str, stages: list[Answer]) -> Answer:
    """`interval` is in multiples of the speed."""
    speed = {"tok_s": 1000 / token_ms, "token_ms": token_ms, "basis": basis, "stages": stages}
    low, high = [1000 / token_ms * end for end in interval] if interval else (None, None)
    return speed | {"tok_s_lo": low, "tok_s_hi": high}
