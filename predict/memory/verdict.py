"""Whether a model fits on a host, how much more would, and whether another card would help."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.deployment import Speculation
from sweepfit.predict.memory.budget import kv_pool_tokens
from sweepfit.predict.memory.caveats import model_caveats
from sweepfit.predict.memory.draft import Draft
from sweepfit.predict.memory.hosts import LlamaCppHost, Speed, VllmHost
from sweepfit.predict.memory.placement import DeviceMemory, max_that_fits, missing_bytes
from sweepfit.predict.memory.vllm import MAX_CONTEXT, kv_layout, weight_bytes

Host = VllmHost | LlamaCppHost

CONTEXTS = [2**power for power in range(11, 18)]
MAX_SEQUENCES = 1_000_000
MAX_RUNNING = 1024  # beyond it a speed means nothing: neither engine runs more at once
NOTICEABLE_GAIN = 1.05


class AtContext(NamedTuple):
    context: int
    kv_bytes: int  # of all the sequences
    fits: bool
    missing_bytes: int
    max_sequences: int
    tok_s: float | None
    basis: str | None
    beyond_model: bool


class AnotherCard(NamedTuple):
    fits: bool
    missing_bytes: int
    max_context: int
    max_sequences: int
    tok_s: float | None
    verdict: str


@dataclass(frozen=True, kw_only=True)
class MemoryAnswer:
    """What has a default needs a host. docs/memory.md lists the keys."""

    fits: bool | None = None
    model: str
    weight_dtype: str
    kv_dtype: str
    context: int
    sequences: int
    params: int
    active_params: int
    weights_bytes: int
    draft_bytes: int
    kv_bytes_per_sequence: int
    model_max_context: int | None
    missing_bytes: int | None = None
    max_context: int | None = None
    cards_max_context: int | None = None  # by the cards' memory alone, whatever the RAM and the model's limit
    max_sequences: int | None = None
    kv_tokens: int | None = None
    another_card: AnotherCard | None = None
    speed: Speed = field(default_factory=Speed)
    devices: Sequence[DeviceMemory] = ()
    contexts: Sequence[AtContext] = ()
    notes: list[str]
    engine: str

    def as_row(self) -> dict[str, object]:
        row: dict[str, object] = {}
        for name, value in vars(self).items():
            row |= value._asdict() if name == "speed" else {name: value}
        return row


def without_host(
    model: ModelSpec,
    speculation: Speculation | None,
    draft: Draft | None,
    kv_dtype: str,
    context: int,
    sequences: int,
    engine: str,
) -> MemoryAnswer:
    notes = model_caveats(model, speculation, draft)
    if 0 < model.max_context < context:
        notes.append(f"The context is longer than the {model.max_context:,} tokens that the model's config allows.")
    if not model.max_context:
        notes.append("The model's own limit on context is not known, so the longest context is that of memory alone.")
    return MemoryAnswer(
        model=model.name,
        weight_dtype=model.weight_dtype,
        kv_dtype=kv_dtype,
        context=context,
        sequences=sequences,
        params=model.params,
        active_params=model.active_params,
        weights_bytes=round(weight_bytes(model).total),
        draft_bytes=round(draft.weights) if draft else 0,
        kv_bytes_per_sequence=round(kv_layout(model, kv_dtype).at(context)),
        model_max_context=model.max_context or None,
        notes=notes,
        engine=engine,
    )


def on_host(asked: MemoryAnswer, model: ModelSpec, host: Host) -> MemoryAnswer:
    context, sequences = asked.context, asked.sequences

    def lacking(host: Host, context: int, sequences: int) -> int:
        return math.ceil(missing_bytes(host.devices(context, sequences)))

    def at(host: Host, context: int) -> tuple[AtContext, Speed]:
        missing = lacking(host, context, sequences)
        speed = Speed() if missing or sequences > MAX_RUNNING else host.speed(context, sequences)
        held = max_that_fits(lambda count: not lacking(host, context, count), MAX_SEQUENCES)
        kv_bytes = round(sequences * kv_layout(model, asked.kv_dtype).at(context))
        beyond = 0 < model.max_context < context
        return AtContext(context, kv_bytes, not missing, missing, held, speed.tok_s, speed.basis, beyond), speed

    def max_context(host: Host) -> int:
        # Whoever asks beyond the config's limit means to extend it, and then only memory is in the way.
        limit = model.max_context if context <= model.max_context else MAX_CONTEXT
        return max_that_fits(lambda length: not lacking(host, length, sequences), limit)

    now, speed = at(host, context)
    notes = asked.notes + host.notes(context, sequences)
    if isinstance(host, VllmHost) and now.fits and lacking(host, model.max_context or context, 1):
        notes.append(f"vLLM will not start with the model's whole context: give it --max-model-len {context}.")
    cards = replace(host, cpu=None) if isinstance(host, LlamaCppHost) else host
    on_cards = None
    if isinstance(cards, VllmHost) or cards.cards:
        on_cards = max_that_fits(lambda length: not lacking(cards, length, sequences), MAX_CONTEXT)
        if now.fits and context > on_cards:
            held = f"hold {on_cards:,} tokens of context" if on_cards else "cannot hold the model"
            notes.insert(0, f"It fits only by spilling into RAM. The cards alone {held}.")
    another_card = None
    if added := host.with_another_card():
        larger, how = added
        then, _ = at(larger, context)
        verdict = f"{how}, {_effect(now, then)}."
        another_card = AnotherCard(
            then.fits, then.missing_bytes, max_context(larger), then.max_sequences, then.tok_s, verdict
        )
    return replace(
        asked,
        fits=now.fits,
        missing_bytes=now.missing_bytes,
        max_context=max_context(host),
        cards_max_context=on_cards,
        max_sequences=now.max_sequences,
        kv_tokens=kv_pool_tokens(host.deployment) if isinstance(host, VllmHost) else None,
        another_card=another_card,
        speed=speed,
        devices=host.devices(context, sequences),
        contexts=[at(host, length)[0] for length in CONTEXTS],
        notes=notes,
    )


def _effect(now: AtContext, then: AtContext) -> str:
    if not then.fits:
        return "it still does not fit"
    if not then.tok_s:
        return "it fits"
    if not now.tok_s:
        return f"it fits, at {then.tok_s:.3g} tokens/s"
    gain = then.tok_s / now.tok_s
    speed = f"it runs {gain:.1f} times as fast" if gain >= NOTICEABLE_GAIN else "it runs no faster"
    return f"{speed}, and holds {then.max_sequences:,} such sequences, against {now.max_sequences:,} now"
