"""Which engine serves a model."""

import re
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Engine:
    """As it was labelled. What is None was not stated."""

    label: str | None = None
    version: str | None = None
    flags: str | None = None

    @cached_property
    def name(self) -> str:
        return (self.label or "vllm").strip().lower()

    @cached_property
    def release(self) -> tuple[int, int] | None:
        """Major and minor, from a version such as `0.11.0`, `v0.11.1.dev3` or `vllm 0.11`."""
        found = re.search(r"(\d{1,4})\.(\d{1,4})", self.version or "")
        return (int(found[1]), int(found[2])) if found else None

    @property
    def eager(self) -> bool:
        """Whether CUDA graphs are off."""
        return bool(re.search(r"(^|\s)--(enforce[-_]eager|disable-cuda-graph)\b", self.flags or ""))
