"""One record for each backend."""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from . import blocks, native
from .schemas import Operators, define_operators


class Backend(NamedTuple):
    name: str
    operators: Operators
    probe: Callable[[torch.device], str | None]  # None if it can run, else the cause and the cure
    preferred_on: tuple[str, ...] = ()  # the types of device that try it, in the order of BACKENDS
    # Smaller logits stay in cache, where two-pass mode would only add its fixed cost.
    least_two_pass_bytes: float = 0
    has_kernels: bool = True


BACKENDS: dict[str, Backend] = {}


def register(
    name: str, *fields: Any, load: Callable[[], ModuleType] | None = None, **more: Any
) -> None:
    """Without `load` it is native. One that no device prefers runs only when it is forced."""
    BACKENDS[name] = Backend(name, define_operators(name, load), *fields, **more)


def _not_for(device: torch.device) -> str:
    return f"it does not take {device.type} tensors."


def _probe_cpu(device: torch.device) -> str | None:
    return native.load("cpu") if device.type == "cpu" else _not_for(device)


def _probe_cuda(device: torch.device) -> str | None:
    return native.why_no_cuda(device.index) if device.type == "cuda" else _not_for(device)


@functools.cache
def _triton() -> Any:
    """Imported late, because that is slow and fixes TRITON_INTERPRET."""
    return importlib.import_module(f"{__package__}.triton")


def _probe_triton(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return _not_for(device)
    try:
        interpreted = _triton().INTERPRETED
    except ImportError as error:
        wheel = "triton-windows" if sys.platform == "win32" else "triton"
        return f"Triton does not import ({error}). Install it with `pip install {wheel}`."
    if device.type == "cpu" and not interpreted:
        return "it takes CPU tensors only if TRITON_INTERPRET=1 is set before its first use."
    return None


register("cpu", _probe_cpu, ("cpu",), least_two_pass_bytes=4 << 20)
register("cuda", _probe_cuda, () if torch.version.hip else ("cuda",), least_two_pass_bytes=32 << 20)
register("triton", _probe_triton, ("cuda",), least_two_pass_bytes=32 << 20, load=_triton)
register("torch", lambda device: None, (), math.inf, has_kernels=False, load=lambda: blocks)
