"""Chooses the backend for a call."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _compat
from . import blocks, native
from .operators import BACKENDS, define_backend

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


class Explanation(NamedTuple):
    """Which backend runs a call, and why."""

    backend: str
    reason: str


@functools.cache
def _triton() -> Any:
    """Imported late, because that is slow and fixes TRITON_INTERPRET."""
    return importlib.import_module(f"{__package__}.triton")


define_backend("triton", _triton)
define_backend("torch", lambda: blocks)
_registered: dict[str, Callable[[torch.device], str | None]] = {"torch": lambda device: None}


def register(name: str, why_missing: Callable[[torch.device], str | None]) -> None:
    """Adds a native backend that runs only when forced, as the tests' host build of CUDA does."""
    define_backend(name)
    _registered[name] = why_missing


@functools.cache
def why_missing(name: str, device: torch.device) -> str | None:
    """None if the backend can run on this device, else the cause and the cure."""
    if name in _registered:
        return _registered[name](device)
    if name == "triton" and device.type in _PREFERENCE:
        try:
            return _triton().why_not(device)
        except ImportError as error:
            return f"Triton does not import ({error}). Install it with `pip install triton`."
    if name not in _PREFERENCE.get(device.type, ()):
        return f"it does not take {device.type} tensors."
    return native.load("cpu") if name == "cpu" else native.why_no_cuda(device.index)


@dataclasses.dataclass(eq=False)
class _Span:
    """One `use_backend`, and the autograd nodes that were made inside it, by their numbers."""

    backend: str
    in_backward: bool
    begin: int
    end: int = sys.maxsize
    listed: bool = False


_thread = threading.local()
_spans: collections.deque[_Span] = collections.deque(maxlen=1024)  # those that saw a call


def _check_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"fused_ce has no backend {name!r}; choose from {', '.join(BACKENDS)}")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Makes this thread's calls run on "cpu", "cuda", "triton" or "torch", or else raise."""
    _check_name(name)
    before, span = (getattr(_thread, "forced", None), getattr(_thread, "span", None)), None
    if not torch.compiler.is_compiling():
        span = _Span(name, _compat.running_node_number() is not None, _compat.next_node_number())
    _thread.forced, _thread.span = name, span
    try:
        yield
    finally:
        _thread.forced, _thread.span = before
        if span:
            span.end = _compat.next_node_number()


def _forced(device: torch.device, obstacle: str | None) -> str | None:
    forced = getattr(_thread, "forced", None)
    if not torch.compiler.is_compiling() and (forced or _spans):
        forced = _as_in_forward(forced, device, obstacle)
    return forced or os.environ.get("FUSED_CE_BACKEND")


def _as_in_forward(forced: str | None, device: torch.device, obstacle: str | None) -> str | None:
    """Checkpointing repeats a call during backward, maybe on another thread or after the `with`.

    The node that asks for the repeat reveals which `with` the call was first made in.
    """
    span, node = getattr(_thread, "span", None), _compat.running_node_number()
    if node is None and span and not span.listed:
        span.listed = True
        _spans.append(span)
    if node is None or (span and span.in_backward):
        return forced
    name = next((s.backend for s in reversed(_spans.copy()) if s.begin <= node < s.end), None)
    # Threads number their nodes alike. A backend that would have raised was another thread's.
    return None if name not in (None, "torch") and (obstacle or why_missing(name, device)) else name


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


@_compat.constant_under_dynamo
def _available(forced: str | None, device: torch.device) -> tuple[str, str]:
    if not forced:
        return _search(device)
    _check_name(forced)
    if cause := why_missing(forced, device):
        raise RuntimeError(f"fused_ce: the {forced} backend is forced, but {cause}")
    return forced, "it is forced by use_backend or FUSED_CE_BACKEND"


def choose(device: torch.device, obstacle: str | None) -> tuple[str, str]:
    """The backend and the reason. `obstacle` says why no kernel can take the call, if none can."""
    forced = _forced(device, obstacle)
    if obstacle is None:
        return _available(forced, device)
    if forced and forced != "torch":
        _check_name(forced)
        raise RuntimeError(f"fused_ce: the {forced} backend is forced, but {obstacle}.")
    return "torch", obstacle


def choose_for(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    return choose(device, None if dtype in KERNEL_DTYPES else f"the kernels do not take {dtype}")
