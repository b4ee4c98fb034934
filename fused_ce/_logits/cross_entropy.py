"""The drop-in loss: looks up each call's plan, and follows it."""

import inspect
import math
import warnings
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .. import _compat
from .._autograd import PLAIN_TYPES
from .._compat import may_autocast
from .._device import is_autocast
from .._kernels import reference
from .._kernels.choice import Explanation, choose_for, choose_given, forced_backend
from .._layout import without
from .._options import (
    check_class_weight,
    check_expected_grad,
    check_flag,
    check_index_target,
    check_reduction,
    check_sample_weight,
    checked_class_dim,
    class_dim,
    loss_dtype,
    make_options,
    on_device,
)
from .._parallel import dtensor, exchange
from .._saved import own, shared
from . import autograd, scriptable
from .call import modern_arguments, plan_cross_entropy
from .route import Path, Plan, describe, look_up, plan_checked


class LastUpstream(NamedTuple):
    """As `expected_grad`: where the module keeps its last upstream gradient, on each device."""

    by_device: dict[torch.device, Tensor]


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
    """The cross-entropy of logits against class indices or probabilities, in one fused kernel.

    The positional arguments are those of `torch.nn.functional.cross_entropy`, and mean the same.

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
        sample_weight: A factor for each position, which also weighs it in the mean. It must not
            require grad.
    """
    if (
        size_average is not None
        or reduce is not None
        or reduction == "elementwise_mean"
        or type(ignore_index) is not int
        or type(label_smoothing) is not float
    ):
        ignore_index, reduction, label_smoothing = modern_arguments(
            size_average, ignore_index, reduce, reduction, label_smoothing
        )
    if type(input) is not Tensor and dtensor.is_class_sharded(input, target, weight, dim):
        # The shard's version counter is not the DTensor's, so it is never overwritten.
        return dtensor.on_shards(
            of_a_shard, input, target, dim=dim, weight=weight,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
            out_dtype=out_dtype, denominator=denominator, logit_scale=logit_scale, softcap=softcap,
            z_loss=z_loss, sample_weight=sample_weight,
        )  # fmt: skip
    plan = plan_for(
        input, target, weight, sample_weight, denominator, expected_grad, reduction, ignore_index,
        label_smoothing, dim, out_dtype, logit_scale, softcap, z_loss, inplace_backward,
    )  # fmt: skip
    if plan.is_prepared:
        logits = own(input) if input.requires_grad and is_grad_enabled() else input
        if target.is_floating_point():
            return autograd.apply_eagerly(logits, None, shared(target), weight, None, None, plan)
        return autograd.apply_eagerly(logits, target, None, weight, None, None, plan)
    if plan.path is Path.OPERATORS:
        plan = with_guess(plan, expected_grad, input.device) if plan.two_pass else plan
        inputs, plan = autograd.prepare(plan, input, target, weight, sample_weight, denominator)
        return autograd.by_position(autograd.apply(inputs, plan), plan)

    is_torchs_loss = (
        denominator is softcap is sample_weight is None
        and logit_scale == 1
        and z_loss == 0
        and (out_dtype is None or out_dtype is getattr(input, "dtype", None))
    )
    # A subclass may have its own idea of torch's function.
    has_subclass = any([type(x) not in (*PLAIN_TYPES, NoneType) for x in (input, target, weight)])
    if plan.path is Path.STOCK or (is_torchs_loss and has_subclass):
        options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        loss = _stock(input, target, weight, dim, reduction=reduction, **options)
        if isinstance(input, Tensor) and input.numel():  # torch.fx passes proxies
            # This raises if a backend is forced.
            choose_given(forced_backend(), input.device, "only torch takes these arguments")
        if is_torchs_loss:
            return loss if out_dtype is None else loss.to(out_dtype)
    divisor = None if denominator is None else on_device(denominator, input)
    input, how = dtensor.with_whole_rows(input, plan.axis), (plan.options, dim, reduction)
    loss = reference.cross_entropy(input, target, *how, weight, sample_weight, divisor)
    return loss.to(plan.dtype)


_compat.scripted_as(cross_entropy, scriptable.cross_entropy)
SIGNATURE = inspect.signature(cross_entropy)
_PLANNED = (  # in the order of `plan_for`, and then of `plan_cross_entropy`
    *("input", "target", "weight", "sample_weight", "denominator", "expected_grad"),
    *list(inspect.signature(plan_cross_entropy).parameters)[8:],
)


def of_a_shard(
    input: Tensor,
    target: Tensor,
    shard: exchange.Shard,
    *,
    dim: int | None,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    out_dtype: torch.dtype | None,
    denominator: float | Tensor | None,
    sample_weight: Tensor | None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    inplace_backward: bool = False,
    expected_grad: float | Tensor | None = None,
    **numbers: Any,
) -> Tensor:
    """The same loss on one rank's classes. torch cannot judge this call, so we check it."""
    dim = class_dim(input.dim(), None) if dim is None else dim
    # The size of this rank's message has to be right even when an argument is not.
    has_dim = isinstance(dim, int) and -input.dim() <= dim < input.dim()
    count = math.prod(without(input.shape, dim % input.dim())) if has_dim else target.numel()
    with exchange.failing_together(shard, input, count):
        numbers["ignore_index"], reduction, numbers["label_smoothing"] = modern_arguments(
            size_average, ignore_index, reduce, reduction, label_smoothing
        )
        axis = checked_class_dim(input, dim, may_be_empty=True)
        check_index_target(target, without(input.shape, axis), input.device)
        check_sample_weight(sample_weight, target.shape, input.device)
        check_class_weight(weight, shard.vocab_size, input.device)
        check_reduction(reduction, denominator, out_dtype)
        check_flag("inplace_backward", inplace_backward)
        check_expected_grad(expected_grad)
        exchange.check_denominator(denominator)
        options = exchange.place(shard, make_options(**numbers), input, target)
        dtype = loss_dtype(input.dtype, is_autocast(input.device), out_dtype)
        plan = plan_checked(
            options, input, axis, reduction, dtype, target, shard=shard, inplace=inplace_backward
        )
        inputs, plan = autograd.prepare(plan, input, target, weight, sample_weight, denominator)
    return autograd.by_position(autograd.apply(inputs, plan), plan)


def explain(input: Tensor, target: Tensor, **options: Any) -> Explanation:
    """Says which backend `cross_entropy(input, target, **options)` would use, and why."""
    arguments = SIGNATURE.bind(input, target, **options).arguments
    if dtensor.is_class_sharded(input, target, options.get("weight"), options.get("dim")):
        backend, _ = choose_for(input.device, input.dtype)
        return Explanation(backend, "each rank reads its own shard of the classes")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        plan = plan_of(arguments)
    return Explanation(plan.backend, plan.reason)


def plan_of(arguments: dict[str, Any]) -> Plan:
    """For some of `cross_entropy`'s arguments, by name."""
    call = {name: each.default for name, each in SIGNATURE.parameters.items()} | arguments
    older = [call[name] for name in list(SIGNATURE.parameters)[3:8]]  # size_average, and so on
    call["ignore_index"], call["reduction"], call["label_smoothing"] = modern_arguments(*older)
    return plan_for(*[call[name] for name in _PLANNED])


def plan_for(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    denominator: float | Tensor | None,
    expected_grad: float | Tensor | LastUpstream | None,
    reduction: str,
    *settings: Any,
) -> Plan:
    """What may change from step to step is checked here, and the rest when the plan is made."""
    if denominator is not None:
        check_reduction(reduction, denominator)
    if expected_grad is not None and type(expected_grad) not in (float, LastUpstream):
        check_expected_grad(expected_grad)
    plan = look_up(
        plan_cross_entropy,
        describe(input),
        describe(target),
        None if weight is None else describe(weight),
        None if sample_weight is None else describe(sample_weight),
        None if denominator is None else describe(denominator),
        isinstance(input, Tensor) and may_autocast(input) and is_autocast(input.device),
        expected_grad is not None,
        reduction,
        *settings,
    )
    if sample_weight is not None and plan.path is not Path.STOCK:
        check_sample_weight(sample_weight, plan.positions, input.device)
    return plan


def with_guess(plan: Plan, expected_grad: Any, device: torch.device) -> Plan:
    if not isinstance(expected_grad, LastUpstream):
        return plan._replace(guess=expected_grad)
    # Backward updates it in place, so that a CUDA graph's replay keeps it up to date.
    if device not in expected_grad.by_device:
        expected_grad.by_device[device] = torch.ones((), dtype=torch.float32, device=device)
    return plan._replace(guess=expected_grad.by_device[device], learns_guess=True)


def _stock(
    input: Tensor, target: Tensor, weight: Tensor | None, dim: int | None, **options: Any
) -> Tensor:
    if dim is not None and isinstance(input, Tensor):
        if getattr(target, "shape", None) == input.shape:
            target = reference.classes_second(target, dim)
        input = reference.classes_second(input, dim)
    return _compat.stock_cross_entropy(input, target, weight, **options)
