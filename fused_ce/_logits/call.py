"""One call of the drop-in loss: its arguments, and whether torch would accept them."""

import warnings
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import replace
from .._device import is_autocast
from .._kernels.arguments import REDUCTIONS, Options
from .._layout import position_shape
from .._options import check_options, class_dim, make_options
from .scriptable import current_reduction


class Call(NamedTuple):
    """The arguments of `cross_entropy`, in its order."""

    input: Tensor
    target: Tensor
    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0
    dim: int | None = None
    out_dtype: torch.dtype | None = None
    denominator: float | Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    inplace_backward: bool = False
    expected_grad: float | Tensor | None = None
    sample_weight: Tensor | None = None


def checked(call: Call, warn: bool = True) -> Call:
    """Checks our keywords, and reads torch's older and looser forms as torch does."""
    reduction = current_reduction(call.size_average, call.reduce, call.reduction)
    if call.size_average is not None or call.reduce is not None:
        note = "size_average and reduce args will be deprecated"
    else:
        note = "reduction='elementwise_mean' is deprecated" if reduction != call.reduction else ""
    if note:
        if warn:
            warnings.warn(f"{note}, please use reduction='{reduction}' instead.", stacklevel=3)
        call = replace(call, reduction=reduction, size_average=None, reduce=None)
    smoothing, index = call.label_smoothing, call.ignore_index
    if isinstance(smoothing, Tensor) and smoothing.dim() == 0 and not smoothing.requires_grad:
        call = replace(call, label_smoothing=float(smoothing))
    if isinstance(index, Tensor) and index.numel() == 1 and type(index.item()) is int:
        call = replace(call, ignore_index=index.item())
    check_options(
        call.reduction,
        out_dtype=call.out_dtype,
        denominator=call.denominator,
        logit_scale=call.logit_scale,
        softcap=call.softcap,
        z_loss=call.z_loss,
        inplace_backward=call.inplace_backward,
        expected_grad=call.expected_grad,
    )
    return call


def is_torchs_loss(call: Call) -> bool:
    """Whether no keyword of ours changes the result, `dim` aside."""
    return (
        call.out_dtype is None
        and call.denominator is None
        and call.softcap is None
        and call.sample_weight is None
        and call.logit_scale == 1
        and call.z_loss == 0
    )


def options_of(call: Call) -> Options:
    return make_options(
        ignore_index=call.ignore_index,
        label_smoothing=call.label_smoothing,
        logit_scale=call.logit_scale,
        softcap=call.softcap,
        z_loss=call.z_loss,
    )


def in_range(ignore_index: int, label_smoothing: float | Real) -> bool:
    return -(2**63) <= ignore_index < 2**63 and not float(label_smoothing) > 1


def is_regular(call: Call) -> bool:
    """Whether torch is known to accept this call."""
    input, target, weight = call.input, call.target, call.weight
    if not (
        isinstance(input, Tensor)
        and isinstance(target, Tensor)
        and isinstance(call.ignore_index, (int, Integral))
        and type(call.ignore_index) is not bool
        and isinstance(call.label_smoothing, (float, Real))
        and in_range(int(call.ignore_index), call.label_smoothing)
        and call.reduction in REDUCTIONS
        and input.is_floating_point()
        and input.layout == target.layout == torch.strided
        and input.device == target.device
    ):
        return False
    shape, target_shape, axis = input.shape, target.shape, class_dim(input, call.dim)
    if not shape or shape[axis] == 0:
        return False
    soft = len(target_shape) == len(shape) and target_shape == shape
    if weight is not None and not (
        isinstance(weight, Tensor)
        and weight.shape == (shape[axis],)
        and weight.device == input.device
        and weight.is_floating_point()
        and (soft or weight.dtype == input.dtype or _autocast_unifies(input, weight))
        and (soft or not (weight.requires_grad and torch.is_grad_enabled()))
    ):
        return False
    if soft:
        return target.is_floating_point() and int(call.ignore_index) < 0
    if target.dtype != torch.int64 and not (
        target.dtype == torch.uint8 and (len(shape) <= 2 or call.dim is not None)
    ):
        return False
    if len(shape) == 1:
        return target_shape == () or target_shape == (1,)
    return target_shape == position_shape(input, axis)


def _autocast_unifies(input: Tensor, weight: Tensor) -> bool:
    return is_autocast(input.device) and torch.float64 not in (input.dtype, weight.dtype)
