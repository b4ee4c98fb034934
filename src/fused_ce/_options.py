"""Checks the keywords that torch does not have, and puts them in the kernels' terms."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ._kernels.operators import CROSS_ENTROPY, Scalars

REDUCTIONS = ("mean", "sum", "none")


def check_number(name: str, value: Any, zero_allowed: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (0 < float(value) < math.inf or (zero_allowed and value == 0)):
        bound = "at least 0" if zero_allowed else "positive"
        raise ValueError(f"{name} must be finite and {bound}, not {value}")


def check_integer(name: str, value: Any, least: int = -(2**63)) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1, not {value}")


def check_reduction(reduction: Any) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")


def check_logits(name: str, logits: Any) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        kind = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {kind}")


def check_index_target(target: Any, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(target, Tensor) or target.dtype not in (torch.int64, torch.uint8):
        kind = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise TypeError(f"target must be an int64 or uint8 tensor of class indices, not {kind}")
    if target.shape != shape:
        raise ValueError(f"target must have the shape {tuple(shape)}, not {tuple(target.shape)}")
    if target.device != device:
        raise ValueError(f"target is on {target.device}, but input is on {device}")


def check_index_options(
    weight: Any,
    classes: int,
    device: torch.device,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
) -> None:
    """Torch's own arguments, for losses that cannot hand an invalid call to torch."""
    check_integer("ignore_index", ignore_index)
    check_reduction(reduction)
    if not label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if weight is None:
        return
    check_logits("weight", weight)
    if weight.shape != (classes,) or weight.device != device:
        raise RuntimeError(
            f"weight must hold all {classes} classes on {device}, "
            f"not the shape {tuple(weight.shape)} on {weight.device}"
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("weight must not require grad when target holds class indices")


def _check_one_number(name: str, value: Tensor) -> None:
    if value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"{name} must hold one real number, not {value.dtype} of shape {tuple(value.shape)}"
        )


def check_options(
    reduction: str,
    out_dtype: Any = None,
    denominator: Any = None,
    logit_scale: Any = 1.0,
    softcap: Any = None,
    z_loss: Any = 0.0,
    inplace_backward: Any = False,
    expected_grad: Any = None,
) -> None:
    if out_dtype is not None and not (
        isinstance(out_dtype, torch.dtype) and out_dtype.is_floating_point
    ):
        raise TypeError(f"out_dtype must be a floating-point torch.dtype, not {out_dtype}")
    check_number("logit_scale", logit_scale)
    if softcap is not None:
        check_number("softcap", softcap)
    check_number("z_loss", z_loss, zero_allowed=True)
    if not isinstance(inplace_backward, bool):
        raise TypeError(f"inplace_backward must be a bool, not {type(inplace_backward).__name__}")
    if denominator is not None:
        if reduction != "mean":
            raise ValueError(f"denominator needs reduction='mean', not {reduction!r}")
        if isinstance(denominator, Tensor):
            _check_one_number("denominator", denominator)
        else:
            check_number("denominator", denominator)
    if expected_grad is not None:
        if reduction == "none":
            raise ValueError("expected_grad needs reduction='mean' or 'sum', not 'none'")
        if isinstance(expected_grad, Tensor):
            _check_one_number("expected_grad", expected_grad)
        elif not isinstance(expected_grad, (float, int, Real)):
            kind = type(expected_grad).__name__
            raise TypeError(f"expected_grad must be a number or a tensor, not {kind}")


def make_scalars(
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    class_offset: int = 0,
    total_classes: int = 0,
) -> Scalars:
    smoothing = float(label_smoothing) if label_smoothing > 0 else 0.0
    transform = (float(logit_scale), float(softcap or 0.0), float(z_loss))
    return Scalars(
        CROSS_ENTROPY, int(ignore_index), smoothing, *transform, class_offset, total_classes
    )


def class_dim(input: Tensor, dim: int | None) -> int:
    """The class dimension, counted from the front."""
    rank = input.dim()
    if dim is None:
        return 1 if rank > 1 else 0
    check_integer("dim", dim)
    if not -rank <= dim < rank:
        raise IndexError(f"dim {dim} is out of range for an input with {rank} dimensions")
    return int(dim) % rank


def statistics_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def on_device(number: float | Tensor, like: Tensor) -> Tensor:
    """A 0-d tensor in the statistics' dtype. A number is filled in, so the host never waits."""
    if isinstance(number, Tensor):
        return (number.reshape(()) if number.dim() else number).to(
            like.device, statistics_dtype(like)
        )
    return torch.full((), number, dtype=statistics_dtype(like), device=like.device)


def is_autocast(device: torch.device) -> bool:
    kind = device.type  # slow to read
    # Dynamo in torch 2.11 cannot trace is_autocast_available.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


def loss_dtype(dtype: torch.dtype, autocast: bool, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        return out_dtype
    return torch.float32 if autocast and dtype != torch.float64 else dtype
