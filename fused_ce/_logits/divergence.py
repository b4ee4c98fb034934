"""Kullback-Leibler and Jensen-Shannon divergences between two sets of logits."""

import torch
from torch import Tensor

from .._compat import same_shape
from .._kernels import reference
from .._kernels.arguments import DIVERGENCE, Inputs, Options, statistics_dtype
from .._layout import without
from .._options import (
    check_logits,
    check_mask,
    check_reduction,
    checked_class_dim,
    make_options,
    on_device,
)
from . import autograd
from .route import Path, plan_checked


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
    if not same_shape(target_logits.shape, input.shape) or target_logits.device != input.device:
        raise ValueError(
            f"target_logits must match input's shape {tuple(input.shape)} and device "
            f"{input.device}, not {tuple(target_logits.shape)} on {target_logits.device}"
        )
    options = make_options(DIVERGENCE, temperature=temperature, beta=beta)
    check_reduction(reduction, denominator)
    check_mask(mask, without(input.shape, axis), input.device)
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
    dtype = statistics_dtype(input.dtype)
    plan = plan_checked(options, input, axis, reduction, dtype, mask, denominator, teacher=teacher)
    # It tells the kernels only which positions count.
    target = None if mask is None else torch.where(mask, 0, options.ignore_index).reshape(-1)
    if plan.path is Path.OPERATORS:
        prepared = autograd.prepare(plan, input, target, denominator=denominator, teacher=teacher)
        return autograd.by_position(autograd.apply(*prepared), plan)
    divisor = None if denominator is None else on_device(denominator, input)
    inputs = Inputs(input.movedim(axis, -1), target, teacher.movedim(axis, -1), denominator=divisor)
    return autograd.by_position(reference.forward(inputs, options, reduction), plan)
