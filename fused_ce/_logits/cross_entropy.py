"""The drop-in loss: routes each call, and follows the route."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._autograd import PLAIN_TYPES, needs_gradient, transform_in_progress
from .._device import is_autocast
from .._inplace import sharers_allowed
from .._kernels import reference
from .._kernels.arguments import Inputs
from .._kernels.choice import KERNEL_DTYPES, Explanation, choose, choose_for
from .._layout import fold, fold_like, position_shape
from .._options import (
    check_sample_weight,
    class_dim,
    flat,
    flat_if_given,
    loss_dtype,
    make_options,
    on_device,
)
from .._parallel import dtensor
from . import scriptable
from .autograd import EverydayFunction, LogitsFunction, Plan
from .call import Call, checked, in_range, is_regular, is_torchs_loss, options_of
from .route import Path, Route, route_for

# Under the public function's name, which profiles and autograd graphs show.
_apply, _apply_everyday = (
    _compat.bare_apply(type("FusedCrossEntropyFunction", (function,), {}))
    for function in (LogitsFunction, EverydayFunction)
)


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
    sample_weight: Tensor | None = None,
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
            gradient in the same pass. A wrong guess costs time, never accuracy.
        sample_weight: A factor for each position, which also weighs it in the mean.
    """
    if (
        weight is size_average is reduce is dim is out_dtype is denominator is None
        and softcap is expected_grad is sample_weight is None
        and inplace_backward is False
        and type(logit_scale) is type(z_loss) is float
        and logit_scale == 1.0
        and z_loss == 0.0
        and (plan := _everyday_plan(input, target, ignore_index, reduction, label_smoothing))
    ):
        return _apply_everyday(input, target, plan)
    call = checked(
        Call(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing,
            dim, out_dtype, denominator, logit_scale, softcap, z_loss, inplace_backward,
            expected_grad, sample_weight,
        )
    )  # fmt: skip
    return follow(route(call), call)


_compat.scripted_as(cross_entropy, scriptable.cross_entropy)


def explain(input: Tensor, target: Tensor, **options: Any) -> Explanation:
    """Says which backend `cross_entropy(input, target, **options)` would use, and why."""
    found = route(checked(Call(input, target, **options), warn=False))
    return Explanation(found.backend, found.reason)


def _everyday_plan(
    input: Tensor, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float
) -> Plan | None:
    """The route of contiguous (N, C) logits in few steps: on a small batch, Python is the cost."""
    if not (
        not torch.compiler.is_compiling()
        and type(input) is type(target) is Tensor
        and type(ignore_index) is int
        and type(label_smoothing) is float
        and (reduction == "mean" or reduction == "sum")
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
    if dtype is not torch.float32 and is_autocast(device):
        dtype = torch.float32
    return _reduced_plan(choose(device, None)[0], ignore_index, reduction, label_smoothing, dtype)


@functools.lru_cache
def _reduced_plan(
    backend: str, ignore_index: int, reduction: str, label_smoothing: float, dtype: torch.dtype
) -> Plan | None:
    if backend == "torch" or not in_range(ignore_index, label_smoothing):
        return None
    options = make_options(ignore_index=ignore_index, label_smoothing=label_smoothing)
    return Plan(backend, options, reduction, dtype)


def route(call: Call) -> Route:
    input, target, weight = call.input, call.target, call.weight
    plain = type(input) in PLAIN_TYPES
    if not plain and dtensor.is_class_sharded(input, target, weight, call.dim):
        backend = choose_for(input.device, input.dtype)[0]
        return Route(Path.SHARDED, backend, "each rank reads its own shard of the classes")
    if not is_regular(call):
        return Route(Path.STOCK, "torch", "the arguments look invalid, so torch judges them")
    check_sample_weight(call.sample_weight, positions_of(call), input.device)
    constants = (target, weight, call.denominator, _detached(call.sample_weight))
    found = route_for(input, class_dim(input, call.dim), (target, weight), constants)
    # A subclass may have its own idea of torch's function.
    stock = not plain and found.path is Path.COMPOSED and is_torchs_loss(call)
    return _compat.replace(found, path=Path.STOCK) if stock else found


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def positions_of(call: Call) -> tuple[int, ...]:
    return position_shape(call.input, class_dim(call.input, call.dim))


def follow(found: Route, call: Call) -> Tensor:
    if found.path is Path.OPERATORS:
        inputs, plan = prepare(call, found.backend)
        apply = LogitsFunction.apply if torch.compiler.is_compiling() else _apply
        loss = apply(*inputs, plan)
        return loss.view(positions_of(call)) if call.reduction == "none" else loss
    if found.path is Path.SHARDED:
        return _sharded(call)
    if found.path is Path.STOCK:
        loss = _stock(call)
        if call.input.numel():
            choose(call.input.device, "only torch takes these arguments")  # raises if forced
        if is_torchs_loss(call):
            return loss
    return _composed(call)


def _result_dtype(call: Call) -> torch.dtype:
    dtype = scriptable.promoted_dtype(call.input, call.target, call.weight)
    return loss_dtype(dtype, is_autocast(call.input.device), call.out_dtype)


def prepare(call: Call, backend: str) -> tuple[Inputs, Plan]:
    """A regular call in the operators' terms."""
    input, target, axis = call.input, call.target, class_dim(call.input, call.dim)
    logits, soft = fold(input, axis), target.is_floating_point()
    inputs = Inputs(
        logits,
        target=None if soft else flat(target, torch.int64),
        soft_target=fold_like(target, axis, logits) if soft else None,
        weight=flat_if_given(call.weight, input.dtype),
        sample_weight=flat_if_given(call.sample_weight, input.dtype),
        denominator=None if call.denominator is None else on_device(call.denominator, input),
    )
    plan = Plan(backend, options_of(call), call.reduction, _result_dtype(call))
    if call.inplace_backward and backend != "torch":
        plan = _compat.replace(plan, sharers=sharers_allowed(input, logits))
    guess = call.expected_grad
    # The compiler plans its own buffers, and torch operations gain nothing from the guess.
    pointless = torch.compiler.is_compiling() or backend == "torch" or not needs_gradient(input)
    if guess is None or pointless:
        return inputs, plan
    expected = on_device(guess, input)
    if isinstance(guess, Tensor) or plan.dtype != torch.float32:
        # Rounded as the real upstream gradient will be, and copied because loss scales change.
        expected = expected.detach().to(plan.dtype, copy=True).float()
    if call.reduction == "mean" and call.denominator is None:
        inputs = _compat.replace(inputs, denominator=on_device(_mean_divisor(inputs, plan), input))
    return inputs, _compat.replace(plan, expected_upstream=expected)


def _mean_divisor(inputs: Inputs, plan: Plan) -> float | Tensor:
    factors, ignore_index = inputs.sample_weight, plan.options.ignore_index
    if inputs.target is not None:
        return reference.mean_divisor(inputs.target, inputs.weight, factors, ignore_index)
    return math.prod(inputs.logits.shape[:-1]) if factors is None else factors.sum()


def _composed(call: Call) -> Tensor:
    loss = reference.cross_entropy(
        call.input,
        call.target,
        options_of(call),
        call.dim,
        call.reduction,
        weight=call.weight,
        sample_weight=call.sample_weight,
        denominator=None if call.denominator is None else on_device(call.denominator, call.input),
    )
    return loss.to(_result_dtype(call))


def _stock(call: Call) -> Tensor:
    input, target = call.input, call.target
    if call.dim is not None and isinstance(input, Tensor):
        if getattr(target, "shape", None) == input.shape:
            target = reference.classes_second(target, call.dim)
        input = reference.classes_second(input, call.dim)
    return _compat.stock_cross_entropy(
        input,
        target,
        call.weight,
        ignore_index=call.ignore_index,
        reduction=call.reduction,
        label_smoothing=call.label_smoothing,
    )


def _sharded(call: Call) -> Tensor:
    # The shard's version counter is not the DTensor's, so it is never overwritten.
    left_out = ("input", "size_average", "reduce", "inplace_backward", "expected_grad")
    pairs = zip(Call._fields, call, strict=True)
    keywords: dict[str, Any] = {name: value for name, value in pairs if name not in left_out}
    return dtensor.cross_entropy(call.input, **keywords)
