"""What is compared: our backends, torch, the peers that are installed, and floors of bare work."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fused_ce

from .measure import Contender

Loss = Callable[..., Any]
Contenders = dict[str, Contender]


def on_backend(backend: str, function: Loss) -> Contender:
    def call(*inputs: Tensor) -> Any:
        with fused_ce.use_backend(backend):
            return function(*inputs)

    return Contender(lambda: call)


def ours(function: Loss, device: torch.device, *hints: str) -> Contenders:
    """The backend that a user gets, which the run's header names; its modes; and the others."""
    found = {"fused": Contender(lambda: function)}
    if "two-pass" in hints:
        found["fused two-pass"] = Contender(
            lambda: functools.partial(function, expected_grad=1.0), 2
        )
    if "in place" in hints:
        in_place = functools.partial(function, inplace_backward=True)
        found["fused in place"] = Contender(lambda: in_place, overwrites=True)
    if device.type == "cuda":
        found["fused triton"] = on_backend("triton", function)
    if "torch backend" in hints:
        found["fused torch"] = on_backend("torch", function)
    return found


def stock(function: Loss) -> Contenders:
    compiled = Contender(lambda: torch.compile(function, dynamic=False))
    return {"eager": Contender(lambda: function), "compiled": compiled}


def _liger() -> Loss:
    from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()


def _quack() -> Loss:
    from quack.cross_entropy import cross_entropy

    return functools.partial(cross_entropy, reduction="mean")


def _flash_attn() -> Loss:
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    return CrossEntropyLoss()


def _liger_linear() -> Loss:
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, target: loss(weight, hidden, target)


def _cut_cross_entropy() -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy


def _torch_chunked() -> Loss:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise ImportError(f"torch {torch.__version__} has no linear_cross_entropy")
    options = torch.nn.LinearCrossEntropyOptions()
    return functools.partial(torch.nn.functional.linear_cross_entropy, options=options)


def _fresh_copy(logits: Tensor, target: Tensor) -> None:
    """What any loss must do that returns a new gradient: read once, and write to fresh memory."""
    out = torch.empty_like(logits)
    start = ctypes.c_void_p(out.data_ptr() & -mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(out.nbytes), mmap.MADV_HUGEPAGE)
    out.copy_(logits.detach())


def _three_gemms() -> Loss:
    buffers: list[Tensor] = []

    @torch.no_grad()
    def gemms(hidden: Tensor, weight: Tensor, target: Tensor) -> None:
        if not buffers:
            buffers.extend([hidden @ weight.T, hidden.clone(), weight.clone()])
        torch.mm(hidden, weight.T, out=buffers[0])
        torch.mm(buffers[0], weight, out=buffers[1])
        torch.mm(buffers[0].T, hidden, out=buffers[2])

    return gemms


def loss_peers(device: torch.device) -> Contenders:
    if device.type == "cpu":
        return {"fresh copy": Contender(lambda: _fresh_copy, 2, is_floor=True)}
    liger = Contender(_liger, overwrites=True)
    return {"liger": liger, "quack": Contender(_quack), "flash-attn": Contender(_flash_attn)}


def linear_peers(device: torch.device) -> Contenders:
    found = {
        "torch chunked": Contender(_torch_chunked),
        "three GEMMs": Contender(_three_gemms, is_floor=True),
    }
    if device.type == "cuda":
        found |= {
            "liger": Contender(_liger_linear),
            "cut-cross-entropy": Contender(_cut_cross_entropy),
        }
    return found
