"""Chooses the backend for a call."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import blocks as unfused
from . import native
from .operators import OPERATORS, Operators, library

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# By exact type: has_torch_function is false for DTensor, and true under set_default_device.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


class Explanation(NamedTuple):
    """Which backend runs a call, and why."""

    backend: str
    reason: str


def _triton() -> Any:
    """Imported late, because that is slow and fixes TRITON_INTERPRET."""
    return importlib.import_module(f"{__package__}.triton")


for _key in ("CPU", "CUDA"):
    library.impl("triton_forward", lambda *arguments: _triton().forward(*arguments), _key)
    library.impl("triton_backward", lambda *arguments: _triton().backward(*arguments), _key)
OPERATORS["torch"] = Operators(unfused.forward, unfused.backward)

_thread = threading.local()


def _check_name(name: str) -> None:
    if name not in OPERATORS:
        raise ValueError(f"fused_ce has no backend {name!r}; choose from {', '.join(OPERATORS)}")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Makes this thread's calls run on "cpu", "cuda", "triton" or "torch", or else raise."""
    _check_name(name)
    before = getattr(_thread, "forced", None)
    _thread.forced = name
    try:
        yield
    finally:
        _thread.forced = before


@functools.cache
def why_missing(name: str, device: torch.device) -> str | None:
    """None if the backend can run on this device, else the cause and the cure."""
    if name == "triton" and device.type in _PREFERENCE:
        try:
            return _triton().why_not(device)
        except ImportError as error:
            return f"Triton does not import ({error}). Install it with `pip install triton`."
    if name not in _PREFERENCE.get(device.type, ()):
        return f"it does not take {device.type} tensors."
    return native.load("cpu") if name == "cpu" else native.why_no_cuda(device.index)


@functools.cache
def _search(device: torch.device) -> tuple[str, str]:
    lost, chosen = [], "torch"
    for name in _PREFERENCE.get(device.type, ()):
        if (cause := why_missing(name, device)) is None:
            chosen = name
            break
        if not (name == "cuda" and torch.version.hip):
            lost.append(f"The {name} backend is missing: {cause}")
    if lost:
        warnings.warn(f"fused_ce is using its {chosen} backend. {' '.join(lost)}", stacklevel=2)
    return chosen, " ".join(lost) or f"it is the first choice for {device.type} tensors"


def _available(forced: str | None, device: torch.device) -> tuple[str, str]:
    if not forced:
        return _search(device)
    _check_name(forced)
    if forced != "torch" and (cause := why_missing(forced, device)):
        raise RuntimeError(f"fused_ce: the {forced} backend is forced, but {cause}")
    return forced, "it is forced by use_backend or FUSED_CE_BACKEND"


# As torch.compiler.assume_constant_result, which would add the import of dynamo to ours.
_available._dynamo_marked_constant = True  # type: ignore[attr-defined]


def choose(device: torch.device, obstacle: str | None) -> tuple[str, str]:
    """The backend and the reason. `obstacle` says why no kernel can take the call, if none can."""
    forced = getattr(_thread, "forced", None) or os.environ.get("FUSED_CE_BACKEND")
    if obstacle is None:
        return _available(forced, device)
    if forced and forced != "torch":
        _check_name(forced)
        raise RuntimeError(f"fused_ce: the {forced} backend is forced, but {obstacle}.")
    return "torch", obstacle


def transform_in_progress() -> str | None:
    """Names a PyTorch feature, now active, that needs to see plain torch operations."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms need torch operations"
    if forward_ad._current_level >= 0:
        return "forward-mode AD needs torch operations"
    # Not is_exporting(), which some releases of dynamo take as true under torch.compile.
    if torch.jit.is_tracing() or torch.compiler._is_exporting_flag:
        return "a traced or exported program should run without fused_ce"
    return None


def needs_plain_torch(*tensors: Tensor | None) -> str | None:
    """Why a custom autograd function cannot take these tensors now, if it cannot."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES and isinstance(tensor, Tensor):
            return "tensor subclasses go to torch"
    return transform_in_progress()


def obstacle_in(*tensors: Tensor | None) -> str | None:
    """Why the kernels cannot take these tensors, if they cannot."""
    for tensor in tensors:
        if tensor is not None and tensor.is_floating_point() and tensor.dtype not in KERNEL_DTYPES:
            return f"the kernels do not take {tensor.dtype}"
    return needs_plain_torch(*tensors)
