"""The backends that a command covers, and the devices that it tries them on."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from .._device import POLICIES
from .._kernels import native, tuning
from .._kernels.backends import BACKENDS
from .._kernels.choice import why_missing
from .._logits.route import forget_plans

CPU = torch.device("cpu")


class Backend(NamedTuple):
    name: str
    device: torch.device

    def why_missing(self) -> str | None:
        """Asking also loads the backend's library, and its saved launch table."""
        cause = why_missing(self.name, self.device)
        wants_a_gpu = self.name in ("cuda", "triton") and self.device == CPU
        return "torch sees no GPU." if cause and wants_a_gpu else cause

    def launch_tables(self) -> tuning.Loaded | None:
        return tuning.load(self.name, self.device) if tuning.has_table(self.name) else None

    def place(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.name == "cpu":
            return f"the CPU with {native.instruction_set()} and {torch.get_num_threads()} threads"
        return "the CPU"


def known_name(name: str) -> str:
    if name not in BACKENDS:
        raise argparse.ArgumentTypeError(f"no backend {name!r}; choose from {', '.join(BACKENDS)}")
    return name


def gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def select(names: list[str] | None, devices: list[torch.device]) -> list[Backend]:
    """Each backend on each of these GPUs, or on the CPU if there are none."""
    names = names or (["cuda", "cpu", "triton", "torch"] if devices else ["cpu", "torch"])
    return [
        Backend(name, device)
        for name in names
        for device in (devices if devices and "cpu" not in BACKENDS[name].preferred_on else [CPU])
    ]


@contextlib.contextmanager
def as_if_large() -> Iterator[None]:
    """Sends small inputs where large ones go: to two-pass kernels, and through several tiles."""
    sizes = {"few_elements": 0, "tile_bytes": 256 << 10, "least_scratch_bytes": 32 << 10}
    policies = {name: each._replace(**sizes) for name, each in POLICIES.items()}  # type: ignore[arg-type]
    kernels = {k: x._replace(least_two_pass_bytes=0) for k, x in BACKENDS.items() if x.has_kernels}
    forget_plans()
    try:
        with mock.patch.dict(POLICIES, policies), mock.patch.dict(BACKENDS, kernels):
            yield
    finally:
        forget_plans()
