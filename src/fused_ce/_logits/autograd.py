"""Connects the two operators to autograd, for every loss that starts from whole rows of logits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import reference
from .._kernels.choice import transform_in_progress
from .._kernels.operators import CROSS_ENTROPY, OPERATORS, TOKEN_STATS, Scalars
from .._layout import overlaps_itself


class Plan(NamedTuple):
    backend: str
    scalars: Scalars
    reduction: str
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    inplace: bool = False


def needs_torch_operations(upstream: Tensor) -> bool:
    """Whether this backward is itself being differentiated or vectorised."""
    return not torch.compiler.is_compiling() and (
        torch.is_grad_enabled()
        or type(upstream) is not Tensor
        or torch._C._functorch.is_legacy_batchedtensor(upstream)
        or transform_in_progress() is not None
    )


def differentiate(
    function: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """The wanted gradients of function(*inputs), themselves differentiable."""
    slots = [i for i in range(len(inputs)) if wanted[i]]

    def of_wanted(*chosen: Tensor) -> Tensor:
        arguments = [chosen[slots.index(i)] if wanted[i] else x for i, x in enumerate(inputs)]
        return function(*arguments).reshape(upstream.shape).to(upstream.dtype)

    if torch.compiler.is_compiling() or transform_in_progress():
        gradients = torch.func.vjp(of_wanted, *[inputs[i] for i in slots])[1](upstream)
    else:  # torch.func refuses saved-tensor hooks
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an input computed from another does not add to that one's gradient.
            chosen = [inputs[i].view_as(inputs[i]) for i in slots]
            gradients = torch.autograd.grad(
                of_wanted(*chosen), chosen, upstream, create_graph=again
            )
    return [gradients[slots.index(i)] if wanted[i] else None for i in range(len(inputs))]


def in_torch_operations(
    logits: Tensor,
    target: Any,
    other: Any,
    weight: Tensor | None,
    denominator: Tensor | None,
    reduction: str,
    s: Scalars,
) -> Tensor:
    """What the forward operator computes from the same arguments."""
    target = other if target is None else target.reshape(logits.shape[:-1])
    softcap = s.softcap or None
    if s.task == CROSS_ENTROPY:
        options = (s.ignore_index, reduction, s.smoothing, -1, denominator, s.scale, softcap)
        return reference.cross_entropy(logits, target, weight, *options, s.z_loss)
    if s.task == TOKEN_STATS:
        fields = reference.token_stats(logits, target, -1, s.ignore_index, s.scale, softcap)
        return torch.stack(fields)
    return reference.divergence(logits, other, -1, s.scale, reduction)


def can_overwrite(input: Tensor, logits: Tensor) -> bool:
    """Never a parameter, and never under the compiler, which plans its own buffers."""
    return not (
        torch.compiler.is_compiling() or type(input) is not Tensor or overlaps_itself(logits)
    )


def gradient_buffer(logits: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return torch.empty_like(logits)
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


class Sweep(torch.autograd.Function):
    """Takes the operators' arguments. With a `guess`, a mean needs its `denominator`."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor | None,
        other: Tensor | None,
        weight: Tensor | None,
        denominator: Tensor | None,
        guess: Tensor | None,
        plan: Plan,
    ) -> Any:
        backend, scalars, reduction, shape, dtype, _ = plan
        stats = logits.new_empty(4, logits.numel() // logits.shape[-1], dtype=torch.float32)
        value = stats.new_empty(shape)
        own_denominator = reduction == "mean" and denominator is None
        kept_weight = stats.new_empty(()) if own_denominator else None
        gradient = None if guess is None else torch.empty_like(logits)
        prediction = None
        if scalars.task == TOKEN_STATS:
            prediction = value.new_empty(shape[1:], dtype=torch.int64)
        OPERATORS[backend].forward(
            logits, target, other, weight, denominator, guess, gradient,
            stats, value, kept_weight, prediction, *scalars,
        )  # fmt: skip
        divisor = kept_weight if own_denominator else denominator
        ctx.save_for_backward(logits, target, other, weight, divisor, stats)
        ctx.plan = plan
        # Not saved with the rest: the first backward gives it away, and a second must not find it.
        ctx.written = gradient, guess
        if prediction is not None:
            return value, prediction
        return value if dtype == torch.float32 else value.to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None = None) -> Any:
        logits, target, other, weight, divisor, stats = ctx.saved_tensors
        backend, scalars, reduction, shape, dtype, inplace = ctx.plan
        inputs = (logits, target, other, weight, divisor)

        def composed(*inputs: Any) -> Tensor:
            return in_torch_operations(*inputs, reduction, scalars)  # type: ignore[call-arg]

        if needs_torch_operations(upstream):
            return *differentiate(composed, inputs, ctx.needs_input_grad, upstream), None, None

        gradient = other_gradient = guess = None
        if other is not None and ctx.needs_input_grad[2]:
            wanted = (False, False, True, False, False)
            other_gradient = differentiate(composed, inputs, wanted, upstream)[2]
        if other_gradient is None or ctx.needs_input_grad[0]:
            (gradient, guess), ctx.written = ctx.written, (None, None)
            # A saved-tensor hook, as for offloading, may return the logits in another layout.
            if gradient is None or (gradient.stride(-1) == 1) != (logits.stride(-1) == 1):
                gradient, guess = gradient_buffer(logits, inplace), None
            if shape or dtype != torch.float32:
                upstream = upstream.float().contiguous()
            OPERATORS[backend].backward(*inputs, upstream, gradient, stats, guess, *scalars)
        return gradient, None, other_gradient, None, None, None, None
