"""What a device holds, and whole layers placed on cards in order, as llama.cpp places them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sweepfit.configs.accelerators import Accelerator


class DeviceMemory(NamedTuple):
    """What one device holds, in bytes."""

    device: Accelerator
    layers: range
    weights: float
    kv: float
    activations: float
    reserve: float
    copies: int = 1  # the tensor-parallel ranks that each hold as much

    @property
    def free(self) -> float:
        return self.device.memory_bytes - self.weights - self.kv - self.activations - self.reserve

    @property
    def parts(self) -> dict[str, int]:
        parts = {name: getattr(self, name) for name in ("weights", "kv", "activations", "reserve", "free")}
        return {name: round(size) for name, size in (parts | {"capacity": self.device.memory_bytes}).items()}

    def as_row(self) -> dict[str, object]:
        sizes = {f"{name}_bytes": size for name, size in self.parts.items()}
        return {"name": self.device.name, "count": self.copies, **layer_columns(self.layers), **sizes}


def layer_columns(layers: range) -> dict[str, int | None]:
    return {"first_layer": min(layers, default=None), "last_layer": max(layers, default=None)}


def missing_bytes(devices: list[DeviceMemory]) -> float:
    return sum(held.copies * max(0, -held.free) for held in devices)


def max_that_fits(fits: Callable[[int], bool], limit: int) -> int:
    """The largest count from 1 to `limit` that fits, or 0. Its power of two comes first, as most are small."""
    bits = bisect_left(range(limit.bit_length()), True, key=lambda power: not fits(2**power))
    low = (1 << bits) // 2
    return low + bisect_left(range(low + 1, min(2 * low, limit + 1)), True, key=lambda count: not fits(count))


def place_layers(
    total: int,
    cards: Sequence[Accelerator],
    cpu: Accelerator | None,
    holding: Callable[[Accelerator, range], DeviceMemory],
) -> list[DeviceMemory]:
    """In the order that a token visits them. The CPU keeps what the cards cannot. With no room, one overflows."""

    def fill_cards(start: int) -> list[DeviceMemory]:
        filled = []
        for index, card in enumerate(cards):
            stop = total
            if index < len(cards) - 1 and holding(card, range(start, total)).free < 0:
                stops = range(start + 1, total)
                stop = start + bisect_left(stops, True, key=lambda stop: holding(card, range(start, stop)).free < 0)
            filled.append(holding(card, range(start, stop)))
            start = stop
        return filled

    if cpu is None:
        return fill_cards(0)
    on_cpu = bisect_left(range(total), True, key=lambda start: not missing_bytes(fill_cards(start))) if cards else total
    return [holding(cpu, range(on_cpu)), *fill_cards(on_cpu)]
