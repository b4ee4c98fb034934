"""Checks the losses' arguments, and puts them in the kernels' terms."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _compat
from ._kernels.arguments import CROSS_ENTROPY, DIVERGENCE, REDUCTIONS, Options, statistics_dtype
from ._saved import saveable

# The kernels compute in float32, with these and their inverses.
_LARGEST_FACTOR = 2.0**100
ID_DTYPES = (torch.int64, torch.int32, torch.uint8)


def check_number(name: str, value: Any, zero_allowed: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        cure = ""
        if isinstance(value, Tensor):
            cure = (
                ". Pass its item(). To learn a scale, or a temperature that follows no softcap, "
                "apply it yourself: to the logits, or to the features and the bias"
            )
        raise TypeError(f"{name} must be a number, not {type(value).__name__}{cure}")
    if not (0 < float(value) < math.inf or (zero_allowed and value == 0)):
        bound = "at least 0" if zero_allowed else "positive"
        raise ValueError(f"{name} must be finite and {bound}, not {value}")
    return float(value)


def check_integer(name: str, value: object, least: int = -(2**63)) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1, not {value}")


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def check_logits(name: str, logits: object) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {_kind(logits)}")


def _check_per_position(
    name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device
) -> None:
    if not _compat.same_shape(tensor.shape, shape):
        raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {device}")


def check_index_target(
    target: object,
    shape: tuple[int, ...],
    device: torch.device,
    several: bool = False,
    name: str = "target",
) -> None:
    """With `several`, a position may have K targets along a last dimension."""
    if not isinstance(target, Tensor) or target.dtype not in ID_DTYPES:
        kind = _kind(target)
        raise TypeError(
            f"{name} must be an int64, int32 or uint8 tensor of class indices, not {kind}"
        )
    if several and target.dim() == len(shape) + 1:
        if target.shape[-1] == 0:
            raise ValueError(f"{name} must hold at least one class for each position")
        shape = (*shape, target.shape[-1])
    _check_per_position(name, target, shape, device)


def check_sample_weight(value: object, shape: tuple[int, ...], device: torch.device) -> None:
    if value is None:
        return
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(f"sample_weight must be a tensor of real numbers, not {_kind(value)}")
    _check_per_position("sample_weight", value, shape, device)
    has_tangent = _compat.is_in_forward_ad() and unpack_dual(value).tangent is not None
    if has_tangent or (value.requires_grad and torch.is_grad_enabled()):
        raise ValueError(
            "sample_weight gets no gradient, so it must not require one. Pass "
            'sample_weight.detach(), or use reduction="none" and multiply the losses yourself'
        )


def check_mask(mask: object, shape: tuple[int, ...], device: torch.device) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"mask must be a bool tensor, not {_kind(mask)}")
    _check_per_position("mask", mask, shape, device)


def check_class_weight(weight: Tensor | None, classes: int, device: torch.device) -> None:
    """As torch does, for losses that cannot hand an invalid call to it."""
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


def check_reduction(
    reduction: object, denominator: object = None, out_dtype: object = None
) -> None:
    """The arguments that say how the positions' losses become the result."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    check_dtype("out_dtype", out_dtype)
    if denominator is not None:
        if reduction != "mean":
            raise ValueError(f"denominator needs reduction='mean', not {reduction!r}")
        if isinstance(denominator, Tensor):
            _check_one_number("denominator", denominator)
        else:
            check_number("denominator", denominator)


def check_dtype(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise TypeError(f"{name} must be a floating-point torch.dtype, not {value}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")


def check_expected_grad(value: object) -> None:
    if isinstance(value, Tensor):
        _check_one_number("expected_grad", value)
    elif value is not None and not isinstance(value, (float, int, Real)):
        raise TypeError(
            'expected_grad must be a number, a tensor or, for CrossEntropyLoss alone, "auto"; '
            f"not {_kind(value)}"
        )


def _scale_and_cap(
    prefix: str, logit_scale: float, softcap: float | None, temperature: float
) -> tuple[float, float]:
    """Dividing both by the temperature divides the capped logits. A cap of 0 is none."""

    def tempered(name: str, value: float) -> float:
        # torch 2.10 would compile a graph for each value of a number that is divided by 1.
        number = check_number(prefix + name, value)
        return number if temperature == 1 else number / temperature

    scale = tempered("logit_scale", logit_scale)
    factors, cap = {"logit_scale / temperature": scale}, 0.0
    if softcap is not None:
        cap = tempered("softcap", softcap)
        factors |= {"softcap / temperature": cap, f"logit_scale / {prefix}softcap": scale / cap}
    for name, factor in factors.items():
        if not 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR:
            raise ValueError(
                f"{prefix}{name} is {factor:g}, too far from 1 for float32. Keep it from 2**-100 "
                "to 2**100, or scale the logits or features yourself"
            )
    return scale, cap


def make_options(
    task: int = CROSS_ENTROPY,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
    beta: float = 0.0,
    target_logit_scale: float = 1.0,
    target_softcap: float | None = None,
) -> Options:
    """Checks the numbers of any loss, under their public names, and puts them in `Options`."""
    check_integer("ignore_index", ignore_index)
    if not isinstance(label_smoothing, (float, int, Real)):
        raise TypeError(f"label_smoothing must be a number, not {type(label_smoothing).__name__}")
    if label_smoothing > 1:  # torch's words; as there, a negative one acts as 0
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if (beta := check_number("beta", beta, zero_allowed=True)) > 1:
        raise ValueError(f"beta must be from 0 to 1, not {beta}")
    if (z_loss := check_number("z_loss", z_loss, zero_allowed=True)) > _LARGEST_FACTOR:
        raise ValueError(f"z_loss is {z_loss:g}, too large for float32. Keep it below 2**100")
    temperature = check_number("temperature", temperature)
    scale, cap = _scale_and_cap("", logit_scale, softcap, temperature)
    teacher_scale, teacher_cap = 1.0, 0.0
    if task == DIVERGENCE:
        teacher_scale, teacher_cap = _scale_and_cap(
            "target_", target_logit_scale, target_softcap, temperature
        )
    return Options(
        task,
        ignore_index=int(ignore_index),
        label_smoothing=float(label_smoothing) if label_smoothing > 0 else 0.0,
        logit_scale=scale,
        softcap=cap,
        z_loss=z_loss,
        beta=beta,
        one_minus_beta=1 - beta,
        teacher_scale=teacher_scale,
        teacher_softcap=teacher_cap,
        temperature=temperature,
    )


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As the operators take every small tensor. Each step that is not needed would cost time."""
    if tensor.requires_grad or tensor.dtype != dtype:
        tensor = tensor.detach().to(dtype)
    return saveable(tensor.contiguous() if tensor.dim() == 1 else tensor.contiguous().view(-1))


def flat_if_given(tensor: Tensor | None, like: torch.dtype) -> Tensor | None:
    return None if tensor is None else flat(tensor, statistics_dtype(like))


def class_dim(rank: int, dim: int | None) -> int:
    """The class dimension, counted from the front."""
    if dim is None:
        return 1 if rank > 1 else 0
    check_integer("dim", dim)
    if not -rank <= dim < rank:
        raise IndexError(f"dim {dim} is out of range for an input with {rank} dimensions")
    return int(dim) % rank


def checked_class_dim(input: Tensor, dim: int, may_be_empty: bool = False) -> int:
    """For the losses that cannot hand an invalid call to torch."""
    check_logits("input", input)
    check_integer("dim", dim)
    axis = class_dim(input.dim(), dim)
    if input.shape[axis] == 0 and not may_be_empty:
        raise ValueError(f"input has no classes along dim {dim}")
    return axis


def on_device(number: float | Tensor, like: Tensor) -> Tensor:
    """A 0-d tensor in the statistics' dtype. A number is filled in, so the host never waits."""
    dtype = statistics_dtype(like.dtype)
    if isinstance(number, Tensor):
        return saveable((number.reshape(()) if number.dim() else number).to(like.device, dtype))
    if torch.compiler.is_compiling():  # torch.full would need a graph for each value
        return torch.ones((), dtype=dtype, device=like.device) * number
    return torch.full((), number, dtype=dtype, device=like.device)


def loss_dtype(dtype: torch.dtype, autocast: bool, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        return out_dtype
    return torch.float32 if autocast and dtype != torch.float64 else dtype
