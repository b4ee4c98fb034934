"""Plans a call of the drop-in loss. One that torch might not accept is left for torch to judge."""

import warnings
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._autograd import PLAIN_TYPES
from .._compat import replace, same_shape
from .._kernels.arguments import REDUCTIONS
from .._layout import without
from .._options import check_flag, check_reduction, class_dim, loss_dtype, make_options
from .route import Mode, Path, Plan, Spec, route, spec_of
from .scriptable import current_reduction


def modern_arguments(
    size_average: bool | None,
    ignore_index: Any,
    reduce: bool | None,
    reduction: str,
    smoothing: Any,
) -> tuple[Any, str, Any]:
    """`ignore_index`, `reduction` and `label_smoothing`, from torch's older and looser forms."""
    current = current_reduction(size_average, reduce, reduction)
    if size_average is not None or reduce is not None:
        note = "size_average and reduce args will be deprecated"
    else:
        note = "reduction='elementwise_mean' is deprecated" if current != reduction else ""
    if note:
        warnings.warn(f"{note}, please use reduction='{current}' instead.", stacklevel=3)
    if isinstance(smoothing, Tensor) and smoothing.dim() == 0 and not smoothing.requires_grad:
        smoothing = float(smoothing)
    if isinstance(ignore_index, Tensor) and ignore_index.numel() == 1:
        ignore_index = ignore_index.item() if type(ignore_index.item()) is int else ignore_index
    return ignore_index, current, smoothing


def plan_cross_entropy(
    mode: Mode,
    described_input: Any,
    described_target: Any,
    described_weight: Any,
    described_sample_weight: Any,
    described_denominator: Any,
    autocast: bool,
    has_guess: bool,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    dim: int | None,
    out_dtype: torch.dtype | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    inplace_backward: bool,
) -> Plan:
    """The first five are from `describe`."""
    input, target, weight = map(spec_of, (described_input, described_target, described_weight))
    has_valid_numbers = (
        isinstance(ignore_index, (int, Integral))
        and type(ignore_index) is not bool
        and -(2**63) <= ignore_index < 2**63
        and isinstance(label_smoothing, (float, Real))
        and not label_smoothing > 1
        and reduction in REDUCTIONS
    )
    options = make_options(
        ignore_index=ignore_index if has_valid_numbers else -100,
        label_smoothing=label_smoothing if has_valid_numbers else 0.0,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
    )
    check_reduction("mean", out_dtype=out_dtype)
    check_flag("inplace_backward", inplace_backward)
    reason = "the arguments look invalid, so torch judges them"
    stock = Plan(Path.STOCK, "torch", reason, options, reduction, torch.float32)
    if input is None or target is None or (weight is None and described_weight is not None):
        return stock

    dtype = input.dtype
    if is_soft := target.dtype.is_floating_point:
        dtype = torch.promote_types(dtype, target.dtype)
        dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    dtype, axis = loss_dtype(dtype, autocast, out_dtype), class_dim(len(input.shape), dim)
    if not (
        has_valid_numbers
        and _is_regular_target(input, target, axis, dim, ignore_index)
        and (weight is None or _is_regular_weight(mode, input, weight, axis, is_soft, autocast))
    ):
        return replace(stock, dtype=dtype, axis=axis)
    return route(
        mode,
        options,
        input,
        axis,
        reduction,
        dtype,
        target=None if is_soft else target,
        probabilities=target if is_soft else None,
        weight=weight,
        others=(spec_of(described_sample_weight), spec_of(described_denominator)),
        has_denominator=described_denominator is not None,
        inplace=inplace_backward,
        has_guess=has_guess,
    )


def _is_strided(spec: Spec) -> bool:
    return spec.strides is not None or spec.kind not in PLAIN_TYPES


def _is_regular_target(
    input: Spec, target: Spec, axis: int, dim: int | None, ignore_index: int
) -> bool:
    shape = input.shape
    if not (
        input.dtype.is_floating_point
        and _is_strided(input)
        and _is_strided(target)
        and input.device == target.device
        and len(shape) > 0
        and shape[axis] > 0
    ):
        return False
    if same_shape(target.shape, shape):
        return target.dtype.is_floating_point and int(ignore_index) < 0
    if target.dtype != torch.int64 and not (
        target.dtype == torch.uint8 and (len(shape) <= 2 or dim is not None)
    ):
        return False
    if len(shape) == 1:
        return target.shape == () or target.shape == (1,)
    return same_shape(target.shape, without(shape, axis))


def _is_regular_weight(
    mode: Mode, input: Spec, weight: Spec, axis: int, is_soft: bool, autocast: bool
) -> bool:
    is_unified = autocast and torch.float64 not in (input.dtype, weight.dtype)
    return (
        weight.shape == (input.shape[axis],)
        and _is_strided(weight)
        and weight.device == input.device
        and weight.dtype.is_floating_point
        and (is_soft or weight.dtype == input.dtype or is_unified)
        and (is_soft or not (weight.requires_grad and mode.grad_enabled))
    )
