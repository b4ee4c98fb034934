"""Chooses the backend for a call."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.compiler import is_compiling

from .. import _compat
from . import self_check
from .arguments import KERNEL_DTYPES
from .backends import BACKENDS

# The reason for a choice that holds for one call only.
FIRST_USE_IN_CAPTURE = "the first use came while a graph was being captured"


class Explanation(NamedTuple):
    """The name of the backend that runs a call, and why it is that one."""

    backend: str
    reason: str


class _Thread(threading.local):
    # With a dictionary of its own, dynamo would write there and not to the thread's.
    __slots__ = ()

    def __init__(self) -> None:
        self.forced: str | None = None


_thread = _Thread()
_forced_by_environment = _compat.environment_reader("FUSED_CE_BACKEND")


@functools.cache
def why_missing(name: str, device: torch.device) -> str | None:
    """None if the backend can run on this device, else the cause and the cure."""
    backend = BACKENDS[name]
    if (cause := backend.probe(device)) or not backend.has_kernels:
        return cause
    return self_check.why_wrong(name, backend.operators, device)


def _check_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"fused_ce has no backend {name!r}; choose from {', '.join(BACKENDS)}")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Makes this thread's losses run on "cpu", "cuda", "triton" or "torch", or else raise.

    That includes the losses that checkpointing repeats in a backward that starts inside the block.
    """
    _check_name(name)
    before, _thread.forced = _thread.forced, name
    try:
        if is_compiling():
            yield
        else:  # a GPU's backward would otherwise run on a thread of autograd's own
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        _thread.forced = before


def forced_backend() -> str | None:
    if is_compiling():
        return _thread.forced or os.environ.get("FUSED_CE_BACKEND")
    return _thread.forced or _forced_by_environment()


@functools.cache
def _search(device: torch.device) -> tuple[str, str]:
    lost, chosen = [], "torch"
    for backend in BACKENDS.values():
        if device.type in backend.preferred_on:
            if (cause := why_missing(backend.name, device)) is None:
                chosen = backend.name
                break
            lost.append(f"The {backend.name} backend is missing: {cause}")
    if lost:
        warnings.warn(f"fused_ce is using its {chosen} backend. {' '.join(lost)}", stacklevel=2)
    return chosen, " ".join(lost) or f"it is the first choice for {device.type} tensors"


@_compat.constant_under_dynamo
def _available(forced: str | None, device: torch.device) -> tuple[str, str]:
    if not forced:
        try:
            return _search(device)
        except self_check.Capturing as error:
            warnings.warn(f"fused_ce is using its torch backend, as {error}", stacklevel=2)
            return "torch", FIRST_USE_IN_CAPTURE
    _check_name(forced)
    if cause := why_missing(forced, device):
        raise RuntimeError(f"fused_ce: the {forced} backend is forced, but {cause}")
    return forced, "it is forced by use_backend or FUSED_CE_BACKEND"


def choose_given(
    forced: str | None, device: torch.device, fallback_reason: str | None
) -> tuple[str, str]:
    """The backend and why. `fallback_reason` says why no kernel can take the call, if none can."""
    if fallback_reason is None:
        return _available(forced, device)
    if forced and forced != "torch":
        _check_name(forced)
        raise RuntimeError(f"fused_ce: the {forced} backend is forced, but {fallback_reason}.")
    return "torch", fallback_reason


def why_no_kernel_takes(dtype: torch.dtype) -> str | None:
    return None if dtype in KERNEL_DTYPES else f"the kernels do not take {dtype}"


def choose_for(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    return choose_given(forced_backend(), device, why_no_kernel_takes(dtype))
