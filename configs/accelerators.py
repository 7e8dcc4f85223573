"""Finds an accelerator: a shipped one by a forgiving name, or the user's own from a file or typed-in figures."""

import json
import re
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.values import GB, GIB, Description, shown, split_edits, suggestions


@dataclass(frozen=True)
class Accelerator:
    """Peaks are dense, not sparse, and 0 where the device has no such units. Links are one way."""

    name: str
    memory_gib: float  # as the driver reports it
    bandwidth_gb_s: float
    tflops: float  # 16-bit
    tflops_fp8: float = 0.0
    tflops_fp4: float = 0.0
    tops_int8: float = 0.0
    link_gb_s: float = 0.0  # NVLink and its like; 0 where cards talk over PCIe
    node_gpus: int = 8  # the most that one machine joins by that link
    pcie_gb_s: float = 31.5
    tdp_w: float = 0.0  # 0 is unknown
    reserve_gib: float = 0.46  # what the driver or the system keeps from a model
    unified: bool = False  # the memory is the host's RAM
    vendor: str = ""
    family: str = ""  # the architecture, such as hopper

    def __hash__(self) -> int:
        return hash(self.name)  # all the fields would slow a search

    @property
    def memory_bytes(self) -> float:
        return self.memory_gib * GIB


FIGURES = (*(field.name for field in fields(Accelerator)), "memory_gb")
_NEEDED = ("memory_gib", "bandwidth_gb_s", "tflops")
_NOISE = (
    r"\b(nvidia|geforce|tesla|amd|instinct|radeon|apple|intel|google|hbm\d?e?|edition|generation|oam|per|gpu|blackwell)\b"
    r"|\b(mac ?(book pro|book air|book|studio|mini))\b|\b(rtx|rx)|(?<=sxm)\d\b| (ac|pc|vf)$"
)
_SIZE = r"\b(\d+) ?(?:gi?b|g)\b|(?<=100 )(40|80)$"  # as in "A100 40GB", "A100-40G" and "A100-40"


def load_accelerator(name: Description | Accelerator, *, files: bool = True) -> Accelerator:
    """`name` may carry edits: "rtx4090,memory_gib=48", or {"base": "rtx4090", "memory_gib": 48}."""
    if isinstance(name, Accelerator):
        return name
    base, edits = split_edits("gpu", name, FIGURES)
    if files and base.lower().endswith((".yaml", ".yml", ".json")):
        base, in_file = _read(Path(base))
        edits = in_file | edits
    found = _find(base) if base or not edits else None
    return _edited(found, edits) if edits or found is None else found


def shipped_accelerators() -> dict[str, Accelerator]:
    return {device.name: device for device, _, _ in _catalog()}


@cache
def _catalog() -> list[tuple[Accelerator, int, set[str]]]:
    """Each device, the size that it is sold as, and its names. Where two share a name, the first is meant."""
    catalog = []
    for entry in json.loads((Path(__file__).parent / "data" / "accelerators.json").read_bytes())["accelerators"]:
        device = Accelerator(**{key: value for key, value in entry.items() if key in FIGURES})
        catalog.append((device, entry["sold_as_gb"], {_key(n)[0] for n in (device.name, *entry.get("also", ()))}))
    return catalog


def _key(name: str) -> tuple[str, int | None]:
    """What tells a device from others in its name, and the memory size if the name has one."""
    words = re.sub(r"[^a-z0-9]+", " ", name.lower()).replace("gh200 480gb", "gh200")  # that size is its CPU's
    size = re.search(_SIZE, words)
    return re.sub(_NOISE, "", re.sub(_SIZE, "", words)).replace(" ", ""), int(size[1] or size[2]) if size else None


def _find(name: str) -> Accelerator:
    key, size = _key(name)
    for device, sold_as_gb, keys in _catalog():
        if key in keys and size in (None, sold_as_gb):
            return device
        if key in keys and size and device.unified and size < sold_as_gb:
            reserve_gib = device.reserve_gib * size / device.memory_gib
            return replace(device, name=f"{device.name} {size}GB", memory_gib=float(size), reserve_gib=reserve_gib)
    near = suggestions(key, {key: device.name for device, _, keys in reversed(_catalog()) for key in sorted(keys)})
    if re.match(r"\d+ ?[x\xd7]|.*\s[x\xd7] ?\d+$", name, re.IGNORECASE):
        near = " Name the card alone. For several, give tp, or list each."
    raise InputError(
        f"gpu {shown(name)} is unknown.{near} It takes a name from `sweepfit memory --list`, a YAML file, "
        "or figures such as 'memory_gib=24,bandwidth_gb_s=1008,tflops=165'.",
        "gpu",
    )


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    from sweepfit.common.documents import Document

    document = Document(path)
    if not isinstance(document.data, dict):
        raise document.error([], "should be a set of keys and values, as in `memory_gib: 48`")
    return split_edits("gpu", document.data, FIGURES)


def _edited(base: Accelerator | None, edits: dict[str, Any]) -> Accelerator:
    from sweepfit.configs.figures import AcceleratorFigures, checked_edits

    figures = checked_edits(AcceleratorFigures, edits)
    if "memory_gb" in figures:
        figures["memory_gib"] = figures.pop("memory_gb") * GB / GIB
    if base is None:
        for key in (key for key in _NEEDED if key not in figures):
            raise InputError(f"gpu needs {key}: give {', '.join(_NEEDED)}, or a shipped card as its base.", key)
        device = Accelerator(**{"name": "custom", **figures})
    else:
        if base.unified and "memory_gib" in figures:
            figures.setdefault("reserve_gib", base.reserve_gib * figures["memory_gib"] / base.memory_gib)
        device = replace(base, **figures)
        # Measurements of a card say little of a faster or slower one, so it loses the name.
        speeds = [key for key in asdict(base) if key.startswith(("bandwidth", "tflops", "tops"))]
        if device.name == base.name and any(getattr(base, key) != getattr(device, key) for key in speeds):
            device = replace(device, name=f"{base.name} (edited)")
    if not device.pcie_gb_s and not device.unified:
        raise InputError("pcie_gb_s takes a number above 0: PCIe 4.0 x16 is 31.5.", "pcie_gb_s")
    if device.reserve_gib >= device.memory_gib:
        raise InputError(f"reserve_gib must be less than memory_gib ({device.memory_gib:g}).", "reserve_gib")
    return device
