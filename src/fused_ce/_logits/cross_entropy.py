"""The drop-in loss: sends each call to a kernel, to torch operations, or to torch itself."""

import functools
import inspect
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernels import reference
from .._kernels.choice import (
    KERNEL_DTYPES,
    PLAIN_TYPES,
    Explanation,
    choose,
    obstacle_in,
    transform_in_progress,
)
from .._layout import fold, fold_like, position_shape
from .._logits import scriptable as _scriptable
from .._logits.autograd import Plan, Sweep, can_overwrite
from .._options import (
    REDUCTIONS,
    check_options,
    class_dim,
    is_autocast,
    loss_dtype,
    make_scalars,
    on_device,
)
from .._parallel import dtensor as _dtensor

_IRREGULAR = "the arguments look invalid, so torch judges them"


def is_regular(
    input: Any,
    target: Any,
    weight: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    dim: int | None,
) -> bool:
    """Whether torch is known to accept this call."""
    if not (
        isinstance(input, Tensor)
        and isinstance(target, Tensor)
        and isinstance(ignore_index, (int, Integral))
        and type(ignore_index) is not bool
        and isinstance(label_smoothing, (float, Real))
        and _in_range(int(ignore_index), label_smoothing)
        and reduction in REDUCTIONS
        and input.is_floating_point()
        and input.layout == target.layout == torch.strided
        and input.device == target.device
    ):
        return False
    shape, target_shape, axis = input.shape, target.shape, class_dim(input, dim)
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
        return target.is_floating_point() and int(ignore_index) < 0
    if target.dtype != torch.int64 and not (
        target.dtype == torch.uint8 and (len(shape) <= 2 or dim is not None)
    ):
        return False
    if len(shape) == 2:
        return target_shape == (shape[1 - axis],)
    return target_shape == position_shape(input, axis)


def _in_range(ignore_index: int, label_smoothing: Any) -> bool:
    return -(2**63) <= ignore_index < 2**63 and label_smoothing <= 1


def _autocast_unifies(input: Tensor, weight: Tensor) -> bool:
    return is_autocast(input.device) and torch.float64 not in (input.dtype, weight.dtype)


def _route(
    input: Any,
    target: Any,
    weight: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    dim: int | None,
    denominator: Any,
) -> tuple[str, str]:
    if not is_regular(input, target, weight, ignore_index, reduction, label_smoothing, dim):
        return "torch", _IRREGULAR
    if input.numel() == 0:
        return "torch", "the input is empty, so there is no kernel to run"
    obstacle = obstacle_in(input, target, weight)
    if obstacle is None and torch.is_grad_enabled():
        for tensor in (target, weight, denominator):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                obstacle = "the kernels give no gradient for the target, weight or denominator"
    return choose(input.device, obstacle)


def _everyday_plan(
    input: Any, target: Any, ignore_index: Any, reduction: Any, label_smoothing: Any
) -> Plan | None:
    """A short cut for contiguous (N, C) logits, since on a small batch Python is the whole cost."""
    if not (
        type(input) is type(target) is Tensor
        and type(ignore_index) is int
        and type(label_smoothing) is float
        and (reduction == "mean" or reduction == "sum")
        and not torch.compiler.is_compiling()
        and not torch._C._is_any_autocast_enabled()
        and not transform_in_progress()
        and target.dtype is torch.int64
        and input.layout is target.layout is torch.strided
        and (device := input.device) == target.device
        and len(shape := input.shape) == 2
        and target.shape == (shape[0],)
        and 0 not in shape
        and input.is_contiguous()
        and target.is_contiguous()
        and (dtype := input.dtype) in KERNEL_DTYPES
    ):
        return None
    return _reduced_plan(choose(device, None)[0], ignore_index, reduction, label_smoothing, dtype)


@functools.lru_cache
def _reduced_plan(
    backend: str, ignore_index: int, reduction: str, label_smoothing: float, dtype: torch.dtype
) -> Plan | None:
    if backend == "torch" or not _in_range(ignore_index, label_smoothing):
        return None
    scalars = make_scalars(ignore_index, label_smoothing, 1.0, None, 0.0)
    return Plan(backend, scalars, reduction, (), dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    expected_grad: float | Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, fused. The positional arguments are torch's.

    Args:
        dim: The class dimension. -1 takes (batch, time, vocab) without a copy.
        out_dtype: The loss's dtype, such as float32 from bfloat16 logits.
        denominator: Replaces the mean's denominator, for gradient accumulation.
        logit_scale: Multiplies the logits.
        softcap: Then caps them, as `softcap * tanh(z / softcap)`.
        z_loss: Adds `z_loss * logsumexp(z)**2` at each kept position.
        inplace_backward: Lets backward write the gradient over `input`.
        expected_grad: The upstream gradient that you expect, usually 1.0. Forward then writes the
            gradient in the same sweep. A wrong guess costs time, never accuracy.
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    elif reduction == "elementwise_mean":
        reduction = REDUCTIONS[torch.nn._reduction.get_enum(reduction) - 1]
    as_torch = (
        out_dtype is None
        and denominator is None
        and softcap is None
        and type(logit_scale) is type(z_loss) is float
        and logit_scale == 1.0
        and z_loss == 0.0
    )
    if not as_torch or inplace_backward is not False or expected_grad is not None:
        extras = (out_dtype, denominator, logit_scale, softcap, z_loss)
        check_options(reduction, *extras, inplace_backward, expected_grad)
    elif weight is None and dim is None:
        plan = _everyday_plan(input, target, ignore_index, reduction, label_smoothing)
        if plan is not None:
            return _apply(input, target, None, None, None, None, plan)

    plain = type(input) in PLAIN_TYPES
    if not plain and _dtensor.is_class_sharded(input, target, weight, dim):
        return _dtensor.cross_entropy(
            input, target, dim, weight=weight, ignore_index=ignore_index, reduction=reduction,
            label_smoothing=label_smoothing, out_dtype=out_dtype, denominator=denominator,
            logit_scale=logit_scale, softcap=softcap, z_loss=z_loss,
            inplace_backward=inplace_backward,
        )  # fmt: skip
    backend, reason = _route(
        input, target, weight, ignore_index, reduction, label_smoothing, dim, denominator
    )
    if reason == _IRREGULAR or (as_torch and not plain):
        loss = _stock(input, target, weight, ignore_index, reduction, label_smoothing, dim)
        if as_torch:
            return loss

    soft = target.is_floating_point()
    dtype = _scriptable.promoted_dtype(input, target, weight) if soft else input.dtype
    dtype = loss_dtype(dtype, is_autocast(input.device), out_dtype)
    if denominator is not None:
        denominator = on_device(denominator, input)
    if backend == "torch":
        options = (ignore_index, reduction, label_smoothing, dim, denominator)
        loss = reference.cross_entropy(
            input, target, weight, *options, logit_scale, softcap, z_loss
        )
        return loss.to(dtype)

    axis = class_dim(input, dim)
    logits = fold(input, axis)
    indices = None if soft else target.long().contiguous()
    other = fold_like(target, axis, logits) if soft else None
    if weight is not None:
        weight = weight.float().contiguous()
    scalars = make_scalars(ignore_index, label_smoothing, logit_scale, softcap, z_loss)
    shape = position_shape(input, axis) if reduction == "none" else ()

    # The compiler plans its own buffers, so both hints are for eager mode alone.
    if torch.compiler.is_compiling():
        plan = Plan(backend, scalars, reduction, shape, dtype)
        return Sweep.apply(logits, indices, other, weight, denominator, None, plan)
    guess = None
    if expected_grad is not None and input.requires_grad and torch.is_grad_enabled():
        guess = on_device(expected_grad, input)
        if isinstance(expected_grad, Tensor) or dtype != torch.float32:
            # Rounded as the real upstream gradient will be, and copied because loss scales change.
            guess = guess.detach().to(dtype, copy=True).float()
        if reduction == "mean" and denominator is None:
            denominator = on_device(_own_denominator(logits, indices, weight, ignore_index), input)
    inplace = inplace_backward and can_overwrite(input, logits)
    plan = Plan(backend, scalars, reduction, shape, dtype, inplace)
    return _apply(logits, indices, other, weight, denominator, guess, plan)


def _own_denominator(
    logits: Tensor, indices: Tensor | None, weight: Tensor | None, ignore_index: int
) -> float | Tensor:
    if indices is None:
        return logits.numel() // logits.shape[-1]
    return reference.kept_weight(indices, weight, ignore_index)


def _stock(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dim: int | None,
) -> Tensor:
    if dim is not None and isinstance(input, Tensor):
        if getattr(target, "shape", None) == input.shape:
            target = reference.classes_second(target, dim)
        input = reference.classes_second(input, dim)
    return F.cross_entropy(
        input, target, weight, None, ignore_index, None, reduction, label_smoothing
    )


cross_entropy.__prepare_scriptable__ = lambda: _scriptable.cross_entropy  # type: ignore[attr-defined]


class _TracedThroughApply(type(Sweep)):  # type: ignore[misc]
    """Dynamo skips an overridden `apply` unless the class has a metaclass of its own."""


class FusedCrossEntropyFunction(Sweep, metaclass=_TracedThroughApply):
    """The autograd function behind the loss. `apply` takes the arguments of `cross_entropy`."""

    apply = staticmethod(cross_entropy)


# Function.apply adds only support for torch.func, which never gets this far, and costs 6 µs.
_apply: Any = super(torch.autograd.Function, FusedCrossEntropyFunction).apply


def explain(input: Tensor, target: Tensor, **options: Any) -> Explanation:
    """Says which backend `cross_entropy(input, target, **options)` would use, and why."""
    call = inspect.signature(cross_entropy).bind(input, target, **options)
    call.apply_defaults()
    given = call.arguments
    if given["size_average"] is not None or given["reduce"] is not None:
        legacy = torch.nn._reduction.legacy_get_string
        given["reduction"] = legacy(given["size_average"], given["reduce"], emit_warning=False)
    check_options(**{name: given[name] for name in inspect.signature(check_options).parameters})
    if _dtensor.is_class_sharded(input, target, given["weight"], given["dim"]):
        return Explanation(
            _dtensor.backend_of(input), "each rank reads its own shard of the classes"
        )
    return Explanation(*_route(*(given[name] for name in inspect.signature(_route).parameters)))
