"""Each position's log-likelihood, entropy, logsumexp and prediction, from one read."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd import needs_plain_torch
from .._kernels import reference
from .._kernels.arguments import TOKEN_STATS, Inputs, statistics_dtype
from .._kernels.checks import check_targets
from .._layout import fold, position_shape
from .._options import (
    check_index_target,
    check_integer,
    check_transform,
    checked_class_dim,
    flat,
    make_options,
)
from .autograd import LogitsFunction, Plan
from .route import Path, route_for


class TokenStats(NamedTuple):
    """One value per position, and `log_prob` per target. Only `prediction` has no gradient."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor


def from_rows(values: Tensor, prediction: Tensor, target: Tensor) -> TokenStats:
    """From K rows of log_prob, then entropy and logsumexp. `prediction` has the right shape."""

    def field(rows: Tensor, like: Tensor) -> Tensor:
        # A copy, so that changing one field in place does not invalidate the others for autograd.
        return rows.reshape(like.shape).clone(memory_format=torch.contiguous_format)

    log_prob = field(values[:-2].movedim(0, -1), target)
    return TokenStats(
        log_prob, field(values[-2], prediction), field(values[-1], prediction), prediction
    )


def token_stats(
    input: Tensor,
    target: Tensor,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> TokenStats:
    """Each position's log-likelihood, entropy, logsumexp and first maximum, from one read.

    `target` has the positions' shape, or that and a last dimension of K targets. The values are
    float32, or float64 from float64. For an ignored target `log_prob` is 0, and the other fields
    are computed as usual.
    """
    axis = checked_class_dim(input, dim)
    shape = position_shape(input, axis)
    check_index_target(target, shape, input.device, several=True)
    check_integer("ignore_index", ignore_index)
    check_transform(logit_scale, softcap)
    options = make_options(
        TOKEN_STATS, ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap
    )
    count = target.shape[-1] if target.dim() > len(shape) else 1
    route = route_for(input, axis, (target,))
    if route.path is Path.COMPOSED:
        indices = target.long().reshape(*shape, count)
        if not needs_plain_torch(input, target):  # or else gather reports it, in its own words
            check_targets(indices, options.ignore_index, input.shape[axis])
        values = reference.token_stats(input.movedim(axis, -1), indices, options)
        return from_rows(values, input.argmax(axis), target)
    indices = flat(target, torch.int64)
    inputs = Inputs(fold(input, axis), indices.view(-1, count) if count > 1 else indices)
    dtype = statistics_dtype(input.dtype)
    plan = Plan(route.backend, options, "none", dtype, several_targets=count > 1)
    values, prediction = LogitsFunction.apply(*inputs, plan)
    return from_rows(values, prediction.view(shape), target)
