"""Checks the losses' arguments, and puts them in the kernels' terms."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from ._kernels.arguments import CROSS_ENTROPY, DIVERGENCE, REDUCTIONS, Options, statistics_dtype


def check_number(name: str, value: object, zero_allowed: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (0 < float(value) < math.inf or (zero_allowed and value == 0)):
        bound = "at least 0" if zero_allowed else "positive"
        raise ValueError(f"{name} must be finite and {bound}, not {value}")


def check_integer(name: str, value: object, least: int = -(2**63)) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1, not {value}")


def check_reduction(reduction: object) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def check_logits(name: str, logits: object) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {_kind(logits)}")


def _check_per_position(
    name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device
) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {device}")


def check_index_target(
    target: object, shape: tuple[int, ...], device: torch.device, several: bool = False
) -> None:
    """With `several`, a position may have K targets along a last dimension."""
    if not isinstance(target, Tensor) or target.dtype not in (torch.int64, torch.uint8):
        kind = _kind(target)
        raise TypeError(f"target must be an int64 or uint8 tensor of class indices, not {kind}")
    if several and target.dim() == len(shape) + 1:
        if target.shape[-1] == 0:
            raise ValueError("target must hold at least one class for each position")
        shape = (*shape, target.shape[-1])
    _check_per_position("target", target, shape, device)


def check_sample_weight(value: object, shape: tuple[int, ...], device: torch.device) -> None:
    if value is None:
        return
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(f"sample_weight must be a tensor of real numbers, not {_kind(value)}")
    _check_per_position("sample_weight", value, shape, device)


def check_mask(mask: object, shape: tuple[int, ...], device: torch.device) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"mask must be a bool tensor, not {_kind(mask)}")
    _check_per_position("mask", mask, shape, device)


def check_index_options(
    weight: Tensor | None,
    classes: int,
    device: torch.device,
    ignore_index: object,
    reduction: object,
    label_smoothing: float,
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


def check_transform(logit_scale: object, softcap: object, prefix: str = "") -> None:
    check_number(f"{prefix}logit_scale", logit_scale)
    if softcap is not None:
        check_number(f"{prefix}softcap", softcap)


def check_options(
    reduction: str,
    *,
    out_dtype: object = None,
    denominator: object = None,
    logit_scale: object = 1.0,
    softcap: object = None,
    z_loss: object = 0.0,
    inplace_backward: object = False,
    expected_grad: object = None,
) -> None:
    if out_dtype is not None and not (
        isinstance(out_dtype, torch.dtype) and out_dtype.is_floating_point
    ):
        raise TypeError(f"out_dtype must be a floating-point torch.dtype, not {out_dtype}")
    check_transform(logit_scale, softcap)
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
            raise TypeError(
                'expected_grad must be a number, a tensor or, for CrossEntropyLoss alone, "auto"; '
                f"not {_kind(expected_grad)}"
            )


def make_options(
    task: int = CROSS_ENTROPY,
    *,
    ignore_index: int,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Options:
    return Options(
        task,
        ignore_index=int(ignore_index),
        label_smoothing=float(label_smoothing) if label_smoothing > 0 else 0.0,
        logit_scale=float(logit_scale),
        softcap=0.0 if softcap is None else float(softcap),
        z_loss=float(z_loss),
    )


def divergence_options(
    temperature: float,
    beta: float,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    target_logit_scale: float = 1.0,
    target_softcap: float | None = None,
) -> Options:
    """Checks them too. Dividing a scale and its cap by the temperature divides the logits."""
    check_number("temperature", temperature)
    check_number("beta", beta, zero_allowed=True)
    if beta > 1:
        raise ValueError(f"beta must be from 0 to 1, not {beta}")
    check_transform(logit_scale, softcap)
    check_transform(target_logit_scale, target_softcap, "target_")
    temperature = float(temperature)
    return Options(
        DIVERGENCE,
        beta=float(beta),
        logit_scale=float(logit_scale) / temperature,
        softcap=0.0 if softcap is None else float(softcap) / temperature,
        teacher_scale=float(target_logit_scale) / temperature,
        teacher_softcap=0.0 if target_softcap is None else float(target_softcap) / temperature,
    )


def target_from_mask(kept: Tensor) -> Tensor:
    """A flat target that tells the kernels only which positions count, by the default index."""
    return torch.where(kept, 0, -100).reshape(-1).contiguous()


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As the operators take every small tensor. Each step that is not needed would cost time."""
    if tensor.requires_grad or tensor.dtype != dtype:
        tensor = tensor.detach().to(dtype)
    return tensor.contiguous() if tensor.dim() == 1 else tensor.contiguous().view(-1)


def flat_if_given(tensor: Tensor | None, like: torch.dtype) -> Tensor | None:
    return None if tensor is None else flat(tensor, statistics_dtype(like))


def class_dim(input: Tensor, dim: int | None) -> int:
    """The class dimension, counted from the front."""
    rank = input.dim()
    if dim is None:
        return 1 if rank > 1 else 0
    check_integer("dim", dim)
    if not -rank <= dim < rank:
        raise IndexError(f"dim {dim} is out of range for an input with {rank} dimensions")
    return int(dim) % rank


def checked_class_dim(input: Tensor, dim: int) -> int:
    """For the losses that cannot hand an invalid call to torch."""
    check_logits("input", input)
    check_integer("dim", dim)
    axis = class_dim(input, dim)
    if input.shape[axis] == 0:
        raise ValueError(f"input has no classes along dim {dim}")
    return axis


def on_device(number: float | Tensor, like: Tensor) -> Tensor:
    """A 0-d tensor in the statistics' dtype. A number is filled in, so the host never waits."""
    dtype = statistics_dtype(like.dtype)
    if isinstance(number, Tensor):
        return (number.reshape(()) if number.dim() else number).to(like.device, dtype)
    if torch.compiler.is_compiling():  # torch.full would need a graph for each value
        return torch.ones((), dtype=dtype, device=like.device) * number
    return torch.full((), number, dtype=dtype, device=like.device)


def loss_dtype(dtype: torch.dtype, autocast: bool, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        return out_dtype
    return torch.float32 if autocast and dtype != torch.float64 else dtype
