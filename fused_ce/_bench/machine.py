"""Where a measurement runs, and how it is timed there."""

import dataclasses
import os
import re
import statistics
import time
from collections.abc import Callable

import torch

from .._device import cpu_name
from .._kernels import tuning

Action = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Machine:
    device: torch.device
    backend: str
    shrink: int = 1

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda" or self.rehearsal

    @property
    def rehearsal(self) -> bool:
        """True of the CUDA kernels built for the host, on which tests follow a GPU's plan."""
        return self.device.type == "cpu" and tuning.has_table(self.backend)

    def fit(self, *sizes: int) -> tuple[int, ...]:
        """Divides the large sizes by `shrink`, and keeps their alignment."""
        return tuple(min(n, max(64, n // self.shrink // 8 * 8) + n % 8) for n in sizes)


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{cpu_name()}, {torch.get_num_threads()} threads"


def is_out_of_memory(error: Exception) -> bool:
    """Only a GPU's caching allocator has a type for it. The driver, cuBLAS and the CPU say so."""
    words = "out of memory|ALLOC_FAILED|can't allocate memory"
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or bool(re.search(words, str(error)))


def _clock(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def seconds(action: Action, calls: int, device: torch.device) -> float:
    """Per call, from an idle device until it is idle again.

    The host gets no head start, since a contender that waits for the device would lose it.
    """
    start = _clock(device)
    for _ in range(calls):
        action()
    return (_clock(device) - start) / calls


def kernel_seconds(action: Action, calls: int, device: torch.device) -> float:
    """Per call, the time in kernels alone. 0 if the profiler missed some, or may not trace.

    It slows every later launch in the process.
    """
    kind = device.type.upper()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    activity = getattr(torch.profiler.ProfilerActivity, kind)
    with torch.profiler.profile(activities=[activity]) as profile:
        seconds(action, calls, device)
    outermost = [e for e in profile.events() if e.device_type.name == kind and not e.cpu_parent]
    busy = sum(e.time_range.elapsed_us() for e in outermost) / 1e6
    return 0 if len(outermost) % calls else busy / calls


def copy_bandwidth(machine: Machine) -> float:
    """Bytes read plus bytes written per second, between two warm buffers too large to cache."""
    size, calls = (1 << 28, 20) if machine.gpu else (1 << 26, 2)
    source = torch.ones(machine.fit(size), device=machine.device)
    sink = source.clone()
    times = [seconds(lambda: sink.copy_(source), calls, machine.device) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(times)
