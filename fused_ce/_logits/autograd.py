"""Connects the operators to autograd, for every loss that starts from whole rows of logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd import differentiate, is_higher_order
from .._compat import replace
from .._inplace import claim
from .._kernels import operators, reference
from .._kernels.arguments import Inputs, Options
from .._layout import fold_like
from . import several_targets


class Plan(NamedTuple):
    """All of a call but the tensors that backward reads."""

    backend: str
    options: Options
    reduction: str
    dtype: torch.dtype  # of the result
    several_targets: bool = False  # the target is (positions, K)
    sharers: float = 0  # for an in-place gradient: see _inplace.py
    expected_upstream: Tensor | None = None  # with this, a mean needs its denominator


def run_forward(ctx: Any, inputs: Inputs, plan: Plan) -> Any:
    """The value, flat, and for token statistics the prediction too."""
    if plan.several_targets:
        found = several_targets.forward(plan.backend, inputs, plan.options)
    else:
        found = operators.forward(
            plan.backend,
            inputs,
            plan.options,
            reduction=plan.reduction,
            upstream=plan.expected_upstream,
        )
    value, stats, mean_divisor, prediction, gradient = found
    ctx.save_for_backward(stats, mean_divisor, *inputs)
    ctx.plan = plan
    # Not saved with the rest: the first backward gives it away, and a second must not find it.
    ctx.written = gradient
    if prediction is not None:
        return value, prediction
    return value if value.dtype == plan.dtype else value.to(plan.dtype)


def run_backward(
    ctx: Any, upstream: Tensor, of_logits: bool, of_teacher: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients that are asked for: of the logits, and of a teacher's."""
    stats, mean_divisor, logits, target, soft, weight, factors, denominator = ctx.saved_tensors
    divisor = denominator if mean_divisor is None else mean_divisor
    inputs, plan = Inputs(logits, target, soft, weight, factors, divisor), ctx.plan
    if is_higher_order(upstream):
        learners = {"logits": logits} if of_logits else {}
        learners |= {"soft_target": soft} if of_teacher else {}
        found = differentiate(
            lambda **new: reference.forward(replace(inputs, **new), plan.options, plan.reduction),
            learners,
            upstream,
        )
        return found.get("logits"), found.get("soft_target")

    if soft is not None and not torch.compiler.is_compiling():
        # A saved-tensor hook, as for offloading, may have changed the layout of just one.
        inputs = replace(inputs, soft_target=fold_like(soft, -1, logits))
    if plan.reduction == "none" or upstream.dtype != stats.dtype:
        upstream = upstream.to(stats.dtype).contiguous()
    teacher = _teacher_gradient(inputs, stats, upstream, plan) if of_teacher else None
    return _logits_gradient(ctx, inputs, stats, upstream) if of_logits else None, teacher


def _logits_gradient(ctx: Any, inputs: Inputs, stats: Tensor, upstream: Tensor) -> Tensor:
    plan, gradient, logits = ctx.plan, ctx.written, inputs.logits
    backend, options, expected = plan.backend, plan.options, plan.expected_upstream
    if gradient is not None:
        ctx.written = None
    # Here too, a hook may have changed the layout.
    if gradient is None or (gradient.stride(-1) == 1) != (logits.stride(-1) == 1):
        gradient, expected = claim(logits, plan.sharers) if plan.sharers else None, None
    if gradient is None:
        backward = several_targets.backward if plan.several_targets else operators.backward
        return backward(backend, inputs, options, stats=stats, upstream=upstream)
    operators.backward_into(
        backend,
        inputs,
        options,
        stats=stats,
        upstream=upstream,
        gradient=gradient,
        expected_upstream=expected,
    )
    return gradient


def _teacher_gradient(inputs: Inputs, stats: Tensor, upstream: Tensor, plan: Plan) -> Tensor:
    """A divergence is the same with the roles swapped, and 1 - beta."""
    assert inputs.soft_target is not None
    options = plan.options
    return operators.backward(
        plan.backend,
        replace(inputs, logits=inputs.soft_target, soft_target=inputs.logits),
        replace(
            options,
            beta=1 - options.beta,
            logit_scale=options.teacher_scale,
            softcap=options.teacher_softcap,
            teacher_scale=options.logit_scale,
            teacher_softcap=options.softcap,
        ),
        stats=stats.roll(3, 0),
        upstream=upstream,
    )


class LogitsFunction(torch.autograd.Function):
    """`apply(*inputs, plan)`."""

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
        inputs = Inputs(logits, target, soft_target, weight, sample_weight, denominator)
        return run_forward(ctx, inputs, plan)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, of_prediction: Tensor | None = None) -> Any:
        needs = ctx.needs_input_grad
        of_logits, of_teacher = run_backward(ctx, upstream, needs[0], needs[2])
        return *Inputs(of_logits, soft_target=of_teacher), None  # type: ignore[arg-type]


class EverydayFunction(torch.autograd.Function):
    """The same with no optional input, since each argument costs a small batch time."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, plan: Plan) -> Any:
        return run_forward(ctx, Inputs(logits, target), plan)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return run_backward(ctx, upstream, of_logits=True, of_teacher=False)[0], None, None
