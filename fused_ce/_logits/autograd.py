"""The one autograd function for every loss from logits, sharded or not."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._autograd import differentiate, is_higher_order, needs_gradient
from .._compat import bare_apply, replace, surely
from .._inplace import aliases_allowed, claim
from .._kernels import operators, reference
from .._kernels.arguments import (
    DIVERGENCE,
    KERNEL_DTYPES,
    Inputs,
    Results,
    real_classes,
    with_roles_swapped,
)
from .._kernels.library import raise_if_out_of_memory
from .._layout import fold, fold_like
from .._options import flat, flat_if_given, on_device
from .._parallel import exchange
from .._saved import check_memory, check_sample, guarded, own, restore, sample_of, save, shared
from . import targets
from .route import Plan


class FusedLoss(torch.autograd.Function):
    """`apply(*inputs, plan)` gives the value, flat. Token statistics give a tuple."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor | None,
        soft_target: Tensor | None,
        weight: Tensor | None,
        sample_weight: Tensor | None,
        denominator: Tensor | None,
        plan: Plan,
    ) -> Any:
        ctx.plan = plan
        if plan.direct:
            kernels, options, reduction, dtype = plan.direct
            try:
                value, stats, divisor, prediction = kernels.forward.default(
                    options, logits, target, soft_target, weight, sample_weight, denominator,
                    reduction, dtype,
                )  # fmt: skip
            except RuntimeError as error:
                raise_if_out_of_memory(error, logits)
                raise
            keep = ctx.save_for_backward
        else:
            inputs = Inputs(logits, target, soft_target, weight, sample_weight, denominator)
            value, stats, divisor, prediction, _ = _forward(ctx, inputs, plan)
            keep = functools.partial(save, ctx)
            if plan.aliases and plan.copies_on_write:  # these are no copy, and reading is free
                ctx.plan = replace(plan, sample=sample_of(logits))
        divisor = denominator if divisor is None else divisor
        keep(logits, target, soft_target, weight, sample_weight, divisor, stats)
        if prediction is not None:
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
            return value, prediction
        return value if value.dtype is plan.dtype else value.to(plan.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *unused: Tensor | None) -> Any:
        if upstream is None:
            return (None,) * 7
        plan = ctx.plan
        saved = ctx.saved_tensors if plan.direct else restore(ctx)
        logits, target, soft_target, weight, sample_weight, divisor, stats = saved
        if plan.direct and not plan.copies_on_write:
            check_memory(logits)
        if plan.sample is not None:
            check_sample(plan.sample, logits)
        if plan.group is not None:
            exchange.refuse_higher_order()
        elif is_higher_order(upstream):
            inputs = Inputs(logits, target, soft_target, weight, sample_weight, divisor)
            return _differentiable_backward(inputs, plan, upstream)
        if upstream.dtype not in KERNEL_DTYPES or not upstream.is_contiguous():
            upstream = _for_kernels(upstream, stats.dtype)
        if plan.direct:
            kernels, options, _, _ = plan.direct
            try:
                gradient = kernels.backward.default(
                    options, logits, target, soft_target, weight, sample_weight, divisor,
                    stats, upstream,
                )  # fmt: skip
            except RuntimeError as error:
                raise_if_out_of_memory(error, logits)
                raise
            return gradient, None, None, None, None, None, None
        if ctx.versions and soft_target is not None:
            # A saved-tensor hook, as for offloading, may have changed the layout of just one.
            soft_target = fold_like(soft_target, -1, logits)
        inputs = Inputs(logits, target, soft_target, weight, sample_weight, divisor)
        if plan.options.task != DIVERGENCE:
            return _backward(ctx, inputs, plan, stats, upstream), *[None] * 6
        student_learns, _, teacher_learns, *_ = ctx.needs_input_grad
        of_teacher = _teacher_gradient(inputs, plan, stats, upstream) if teacher_learns else None
        gradient = _backward(ctx, inputs, plan, stats, upstream) if student_learns else None
        return gradient, None, of_teacher, None, None, None, None


apply_eagerly = bare_apply(FusedLoss)


def prepare(
    plan: Plan,
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    teacher: Tensor | None = None,
) -> tuple[Inputs, Plan]:
    """A call's tensors as the operators take them."""
    logits, soft_target = fold(input, plan.axis, plan.folded_shape), None
    aliases = aliases_allowed(input, logits) if plan.inplace else 0
    is_read_again = needs_gradient(input, teacher)
    if is_read_again and not aliases:
        logits = own(logits)
    if teacher is not None:
        soft_target = fold_like(teacher, plan.axis, logits)
        soft_target = own(soft_target) if is_read_again else soft_target
    elif target is not None and target.is_floating_point():
        soft_target, target = shared(fold_like(target, plan.axis, logits)), None
    if target is not None:
        indices = flat(target, torch.int64)
        target = indices.view(-1, target.shape[-1]) if plan.by_targets else indices
    inputs = Inputs(
        logits,
        target,
        soft_target,
        None if weight is None else flat_if_given(weight, input.dtype),
        None if sample_weight is None else flat_if_given(sample_weight, input.dtype),
        None if denominator is None else on_device(denominator, input),
    )
    return inputs, replace(plan, aliases=aliases) if aliases else plan


def by_position(loss: Tensor, plan: Plan) -> Tensor:
    is_shaped = plan.reduction != "none" or len(plan.positions) == 1
    return loss if is_shaped else loss.view(plan.positions)


def apply(inputs: Inputs, plan: Plan) -> Any:
    if not torch.compiler.is_compiling():
        return apply_eagerly(*inputs, plan)
    found = FusedLoss.apply(*inputs, plan)
    if isinstance(found, Tensor):
        return guarded(found, *inputs)
    value, prediction = found
    return guarded(value, *inputs), prediction


def _unpadded(tensor: Tensor, plan: Plan) -> Tensor:
    columns = real_classes(plan.options, tensor.shape[-1])
    return tensor if columns == tensor.shape[-1] else tensor[..., :columns]


def _forward(ctx: Any, inputs: Inputs, plan: Plan) -> Results:
    backend, options, reduction = plan.backend, plan.options, plan.reduction
    logits, target = _unpadded(inputs.logits, plan), inputs.target
    if plan.by_targets:
        assert target is not None
        unread = targets.no_logits(logits, target, options, logits.shape[-1])
        found = targets.read(backend, logits, target, options, unread)
        return targets.finish(*found, target, options, plan.group)
    if plan.group is not None:
        inputs = replace(inputs, logits=logits)
        return exchange.sharded_forward(backend, inputs, options, reduction, plan.group)
    if plan.guess is None:
        return operators.forward(backend, inputs, options, reduction=reduction, dtype=plan.dtype)
    results, expected = operators.two_pass(
        backend, inputs, options, reduction=reduction, guess=plan.guess, dtype=plan.dtype
    )
    # Not saved with the rest: the first backward gives it away, and a second must not find it.
    ctx.written = results.gradient, expected
    return results


def _for_kernels(upstream: Tensor, dtype: torch.dtype) -> Tensor:
    # The gradient of a sum or a mean repeats one number.
    if not torch.compiler.is_compiling() and upstream.stride() == (0,):
        upstream = upstream.as_strided((), ())
    return (upstream if upstream.dtype in KERNEL_DTYPES else upstream.to(dtype)).contiguous()


def _backward(ctx: Any, inputs: Inputs, plan: Plan, stats: Tensor, upstream: Tensor) -> Tensor:
    logits, gradient, expected = inputs.logits, None, None
    if plan.guess is not None:
        (gradient, expected), ctx.written = ctx.written, (None, None)
    if gradient is None:
        gradient = claim(logits, plan.aliases)
    real = _unpadded(logits, plan)
    if surely(real.numel() == 0):
        return torch.zeros_like(logits)
    if real is not logits:
        gradient = torch.empty_like(logits) if gradient is None else gradient
        gradient[..., real.shape[-1] :] = 0
    backend, options = plan.backend, plan.options
    out = None if gradient is None else _unpadded(gradient, plan)
    if plan.by_targets:
        target, classes = inputs.target, options.total_classes or logits.shape[-1]
        assert target is not None
        found = targets.gradient(stats, upstream, target, options, classes)
        out = targets.write_gradient(backend, real, target, options, found, out)
    else:
        seen = plan.guess if plan.learns_guess and isinstance(plan.guess, Tensor) else None
        inputs = replace(inputs, logits=real)
        out = operators.backward(backend, inputs, options, stats, upstream, out, expected, seen)
    return out if gradient is None else gradient


def _teacher_gradient(inputs: Inputs, plan: Plan, stats: Tensor, upstream: Tensor) -> Tensor:
    """The student's formula, with the roles swapped."""
    of_student, of_teacher = stats.chunk(2)
    return operators.backward(
        plan.backend,
        replace(inputs, logits=inputs.soft_target, soft_target=inputs.logits),
        with_roles_swapped(plan.options),
        stats=torch.cat([of_teacher, of_student]),
        upstream=upstream,
    )


def _differentiable_backward(inputs: Inputs, plan: Plan, upstream: Tensor) -> tuple[Any, ...]:
    sides = {"logits": inputs.logits, "soft_target": inputs.soft_target}
    found = differentiate(
        lambda **new: reference.forward(replace(inputs, **new), plan.options, plan.reduction),
        {name: x for name, x in sides.items() if x is not None and x.requires_grad},
        upstream,
    )
    return *(found.get(name) for name in Inputs._fields), None
