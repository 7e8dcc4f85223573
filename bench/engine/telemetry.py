"""The power, memory and throttling of this machine's NVIDIA GPUs. Without NVML there is nothing to report."""

import os
import threading
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import pynvml

from sweepfit.results.point import Point

GIB = 2**30
SAMPLE_EVERY_S = 0.25
# An idle card holds up to about 1 GiB for its driver and display.
IN_USE_GIB = 2.0
# NVML's reasons for slower clocks: power cap, hardware slowdown, heat (software, hardware) and power brake.
THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


class Sample(NamedTuple):
    at: float  # a time.monotonic()
    power_w: float | None
    memory_gib: float
    throttled: bool | None


def gpu_names() -> list[str]:
    """The driver's name for each GPU that a program started here could use."""
    return [name for gpu in _visible() if (name := _read(pynvml.nvmlDeviceGetName, gpu))]


def driver_version() -> str | None:
    _read(pynvml.nvmlInit)
    return _read(pynvml.nvmlSystemGetDriverVersion) or None


def gpu_labels() -> Point:
    """The kind of GPU that a server running on this machine uses, where there is no doubt, and its driver."""
    names = {_read(pynvml.nvmlDeviceGetName, gpu) for gpu in _in_use()}
    return Point(gpu=names.pop(), gpu_driver=driver_version()) if len(names) == 1 else Point()


class GpuSampler:
    """Samples the GPUs in use: those that CUDA_VISIBLE_DEVICES allows, and that hold IN_USE_GIB or more.

    If the server is known to have `gpu_count` GPUs and another number is in use, the readings would be partly
    someone else's, so none are given.
    """

    def __init__(self, gpu_count: int | None = None) -> None:
        self._gpu_count = gpu_count
        self._samples: list[Sample] = []
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        gpus = _in_use()
        if gpus and self._gpu_count in (None, len(gpus)):
            self._thread = threading.Thread(target=self._sample, args=[gpus], daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(timeout=2)  # a call to a wedged driver never returns

    def summary(self, start: float, end: float) -> Point:
        """Between two readings of time.monotonic(): the mean power of all the GPUs together, the most memory that
        any one held, and the share of samples in which any was throttled."""
        samples = [sample for sample in self._samples if start <= sample.at <= end]
        watts = [sample.power_w for sample in samples if sample.power_w is not None]
        throttled = [sample.throttled for sample in samples if sample.throttled is not None]
        return Point(
            power_w=fmean(watts) if watts else None,
            gpu_memory_gib=max((sample.memory_gib for sample in samples), default=0) or None,
            throttled_share=fmean(throttled) if throttled else None,
        )

    def _sample(self, gpus: list[Any]) -> None:
        while True:
            milliwatts = [_read(pynvml.nvmlDeviceGetPowerUsage, gpu) for gpu in gpus]
            reasons = [_read(pynvml.nvmlDeviceGetCurrentClocksEventReasons, gpu) for gpu in gpus]
            power_w = None if None in milliwatts else sum(milliwatts) / 1000
            throttled = None if None in reasons else any(reason & THROTTLED for reason in reasons)
            self._samples.append(Sample(time.monotonic(), power_w, max(map(_used_gib, gpus)), throttled))
            if self._stopping.wait(SAMPLE_EVERY_S):
                return


def _read(call: Callable[..., Any], *arguments: Any) -> Any:
    """None where there is no driver, or the card does not offer the reading."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _visible() -> list[Any]:
    _read(pynvml.nvmlInit)
    count = _read(pynvml.nvmlDeviceGetCount) or 0
    gpus = {str(index): gpu for index in range(count) if (gpu := _read(pynvml.nvmlDeviceGetHandleByIndex, index))}
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus.values())
    names = [name.strip() for name in allowed.split(",")]
    uuids = tuple(name for name in names if name.startswith("GPU-"))
    return [
        gpu
        for index, gpu in gpus.items()
        if index in names or (_read(pynvml.nvmlDeviceGetUUID, gpu) or "").startswith(uuids)
    ]


def _in_use() -> list[Any]:
    return [gpu for gpu in _visible() if _used_gib(gpu) >= IN_USE_GIB]


def _used_gib(gpu: Any) -> float:
    memory = _read(pynvml.nvmlDeviceGetMemoryInfo, gpu)
    return float(memory.used / GIB) if memory else 0.0
