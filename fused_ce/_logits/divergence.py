"""Kullback-Leibler and Jensen-Shannon divergences between two sets of logits."""

from torch import Tensor

from .._kernels import reference
from .._kernels.arguments import Inputs, Options, statistics_dtype
from .._layout import fold, fold_like, position_shape
from .._options import (
    check_logits,
    check_mask,
    check_options,
    check_reduction,
    checked_class_dim,
    divergence_options,
    on_device,
    target_from_mask,
)
from .autograd import LogitsFunction, Plan
from .route import Path, route_for


def kl_div_with_logits(
    input: Tensor,
    target_logits: Tensor,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    reduction: str = "mean",
    beta: float = 0.0,
    mask: Tensor | None = None,
    denominator: float | Tensor | None = None,
) -> Tensor:
    """The divergence of S = softmax(input / temperature) from the target's T, with no T² factor.

    The result is float32, or float64 from float64.

    Args:
        beta: 0 gives KL(T ‖ S) and 1 gives KL(S ‖ T). Between them is the generalised
            Jensen-Shannon divergence, from the mixture `beta * T + (1 - beta) * S`.
        mask: One bool for each position. A false one takes no part, whatever it holds.
        denominator: Replaces the mean's denominator, the number of positions that take part.
    """
    axis = checked_class_dim(input, dim)
    check_logits("target_logits", target_logits)
    if target_logits.shape != input.shape or target_logits.device != input.device:
        raise ValueError(
            f"target_logits must match input's shape {tuple(input.shape)} and device "
            f"{input.device}, not {tuple(target_logits.shape)} on {target_logits.device}"
        )
    options = divergence_options(temperature, beta)
    check_reduction(reduction)
    check_options(reduction, denominator=denominator)
    check_mask(mask, position_shape(input, axis), input.device)
    return divergence(input, target_logits, axis, options, reduction, mask, denominator)


def divergence(
    input: Tensor,
    teacher: Tensor,
    axis: int,
    options: Options,
    reduction: str,
    mask: Tensor | None,
    denominator: float | Tensor | None,
) -> Tensor:
    """From checked arguments."""
    route = route_for(input, axis, (teacher, mask), (denominator,))
    target = None if mask is None else target_from_mask(mask)
    divisor = None if denominator is None else on_device(denominator, input)
    if route.path is Path.COMPOSED:
        logits, teacher = input.movedim(axis, -1), teacher.movedim(axis, -1)
        inputs = Inputs(logits, target, teacher, denominator=divisor)
        loss = reference.forward(inputs, options, reduction)
    else:
        logits = fold(input, axis)
        # A view, since dynamo refuses one tensor as two arguments.
        teacher = fold_like(teacher, axis, logits).view_as(logits)
        plan = Plan(route.backend, options, reduction, statistics_dtype(input.dtype))
        loss = LogitsFunction.apply(*Inputs(logits, target, teacher, denominator=divisor), plan)
    return loss.view(position_shape(input, axis)) if reduction == "none" else loss
