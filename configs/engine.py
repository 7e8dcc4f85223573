"""Which engine serves a model."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from sweepfit.configs.labels import Labels

Release = tuple[int, int]  # major and minor

# When PyPI got each minor release of vLLM, from 0.1 on.
_RELEASE_DATES = """
    2023-06-20 2023-09-28 2024-01-31 2024-03-31 2024-06-11 2024-09-05 2025-01-27 2025-03-18 2025-05-28 2025-07-25
    2025-10-04 2025-12-03 2025-12-19 2026-01-20 2026-01-29 2026-02-26 2026-03-07 2026-03-20 2026-04-03 2026-04-27
    2026-05-15 2026-05-29 2026-06-15 2026-06-30 2026-07-11 2026-07-25 2026-08-10 2026-08-26 2026-09-09 2026-09-22
    2026-10-05 2026-10-18 2026-11-02 2026-11-16 2026-12-08
"""
CURRENT_RELEASE = (0, 35)  # the one that `run` installs


@dataclass(frozen=True)
class Engine:
    """As it was labelled. What is None was not stated."""

    label: str | None = None
    version: str | None = None
    flags: str | None = None
    dated_release: Release | None = None  # vLLM's newest on the day of a measurement that states no version
    run_label: str | None = None  # stands for the flags that a server does not reveal

    @cached_property
    def name(self) -> str:
        return (self.label or "vllm").strip().lower()

    @cached_property
    def numbers(self) -> Release | None:
        """From a version such as `0.11.0`, `v0.11.1.dev3` or `vllm 0.11`, whatever the engine."""
        found = re.search(r"(\d{1,4})\.(\d{1,4})", self.version or "")
        return (int(found[1]), int(found[2])) if found else None

    @property
    def release(self) -> Release | None:
        """vLLM's, as stated or by the date. Another engine's version says nothing of it."""
        return self.numbers or self.dated_release if self.name == "vllm" else None

    @cached_property
    def eager(self) -> bool:
        """Whether CUDA graphs are off."""
        return bool(re.search(r"(^|\s)--(enforce[-_]eager|disable-cuda-graph)\b", self.flags or ""))

    @cached_property
    def gpu_memory_utilization(self) -> float | None:
        found = re.findall(r"--gpu[-_]memory[-_]utilization[ =]+(\S+)", self.flags or "")
        with suppress(IndexError, ValueError):
            if 0 < (share := float(found[-1])) <= 1:
                return share
        return None


def engine_of(labels: Labels) -> Engine:
    """A file's own columns `enforce_eager` and `gpu_memory_utilization` count as the flags of those names."""
    engine, extra = Engine(labels.engine or None, labels.engine_version or None, labels.engine_flags), labels.extra
    flags = [engine.flags]
    if not engine.eager and str(extra.get("enforce_eager")).lower() in ("true", "1", "1.0", "yes"):
        flags.append("--enforce-eager")
    if not engine.gpu_memory_utilization and (share := extra.get("gpu_memory_utilization")):
        flags.append(f"--gpu-memory-utilization {share}")
    date = getattr(labels, "date", None) or extra.get("date")
    dated = _release_on(str(date)) if labels.source and engine.name == "vllm" and not engine.numbers else None
    return Engine(engine.label, engine.version, " ".join(filter(None, flags)) or None, dated, labels.run_label or None)


def superseded_on(release: Release) -> str | None:
    """The day of vLLM's next minor release."""
    dates = _RELEASE_DATES.split()
    return dates[release[1]] if release < (0, len(dates)) else None


def _release_on(date: str) -> Release | None:
    """From `2026-04-12...`, or `20260412-...` as `vllm bench` writes it. A month alone is taken at its middle."""
    found = re.match(r"(\d{4})-?(\d\d)(?:-?(\d\d))?", date)
    day = f"{found[1]}-{found[2]}-{found[3] or 15}" if found else ""
    minor = sum(released <= day for released in _RELEASE_DATES.split())
    return (0, minor) if minor else None
