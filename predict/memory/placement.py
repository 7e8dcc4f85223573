"""Whole layers on a desk's cards, in order, as llama.cpp places them. What the cards cannot hold stays on the CPU."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from sweepfit.common.values import GIB
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.vllm import forward_bytes, kv_layout, weight_bytes

MICRO_BATCH = 512  # llama.cpp's default, which sizes its compute buffers
RUNTIME_BYTES = 0.25 * GIB


class Desk(NamedTuple):
    model: ModelSpec
    cards: tuple[Accelerator, ...]
    cpu: Accelerator | None = None
    kv_dtype: str = "auto"
    draft: Draft | None = None


class Share(NamedTuple):
    """What one device holds, in bytes."""

    device: Accelerator
    layers: range
    weights: float
    kv: float
    activations: float
    reserve: float

    @property
    def free(self) -> float:
        return self.device.memory_bytes - self.weights - self.kv - self.activations - self.reserve


def place(desk: Desk, context: int, sequences: int) -> list[Share]:
    """A share for each device, in the order that a token visits them. If they are too small, one is overfull."""
    share, total = _sharer(desk, context, sequences), desk.model.layers

    def fill_cards(start: int) -> list[Share]:
        shares = []
        for index, card in enumerate(desk.cards):
            stop = total
            if index < len(desk.cards) - 1 and share(card, range(start, total)).free < 0:
                stops = range(start + 1, total)
                stop = start + bisect_left(stops, True, key=lambda stop: share(card, range(start, stop)).free < 0)
            shares.append(share(card, range(start, stop)))
            start = stop
        return shares

    if desk.cpu is None:
        return fill_cards(0)
    on_cpu = bisect_left(range(total), True, key=lambda start: bool(desk.cards) and not missing(fill_cards(start)))
    return [share(desk.cpu, range(on_cpu)), *fill_cards(on_cpu)]


def missing(shares: list[Share]) -> float:
    return sum(max(0, -share.free) for share in shares)


DeviceMemory, missing_bytes = Share, missing


def largest(fits: Callable[[int], bool], limit: int) -> int:
    """The largest count from 1 to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def _sharer(desk: Desk, context: int, sequences: int) -> Callable[[Accelerator, range], Share]:
    model, draft = desk.model, desk.draft
    weights = weight_bytes(model)
    cache = sequences * kv_layout(model, desk.kv_dtype).at(context)
    draft_cache = sequences * kv_layout(draft.model, desk.kv_dtype).at(context) if draft else 0
    # 32-bit tensors and a 16-bit attention mask; or the logits, which reuse their room.
    working = 2 * forward_bytes(model, MICRO_BATCH) + 2 * MICRO_BATCH * context
    logits = 4 * MICRO_BATCH * model.vocab

    def share(device: Accelerator, layers: range) -> Share:
        if not layers:
            return Share(device, layers, 0, 0, 0, device.reserve_gib * GIB)
        part, first, last = len(layers) / model.layers, layers.start == 0, layers.stop == model.layers
        held = part * (weights.dense + weights.experts) + last * (weights.head + (draft.weights if draft else 0))
        held += first * (weights.vision + (weights.embedding or (not last) * weights.head))
        activations = RUNTIME_BYTES + max(working, last * logits)
        return Share(device, layers, held, part * cache + last * draft_cache, activations, device.reserve_gib * GIB)

    return share
