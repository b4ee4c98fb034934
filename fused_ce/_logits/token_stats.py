"""Each position's log-likelihood, entropy, logsumexp and prediction, from one read."""

from typing import Any

from torch import Tensor

from .._autograd import needs_plain_torch
from .._kernels import reference
from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype
from .._kernels.checks import check_targets
from .._layout import position_shape
from .._options import check_index_target, checked_class_dim, make_options
from .._parallel import dtensor
from . import autograd
from .route import Mode, Path, Plan, Spec, describe, look_up, route
from .sharded import vocab_parallel_token_stats
from .stats_type import TokenStats, from_rows


def token_stats(
    input: Tensor,
    target: Tensor,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> TokenStats:
    """Each position's log-likelihood, entropy, logsumexp and first maximum, from one read.

    `target` has the positions' shape, or that and a last dimension of K targets. The values are
    float32, or float64 from float64. For an ignored target `log_prob` is 0, and the other fields
    are computed as usual.

    The logits are multiplied by `logit_scale`, capped by `softcap`, and then divided by
    `temperature`, as a sampler does. A DTensor that is sharded along the classes is not gathered.
    """
    axis = checked_class_dim(input, dim)
    if dtensor.is_class_sharded(input, target, None, dim):
        return dtensor.on_shards(
            vocab_parallel_token_stats,
            input,
            target,
            dim=dim,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
        )
    shape = position_shape(input, axis)
    check_index_target(target, shape, input.device, several=True)
    options = make_options(
        TOKEN_STATS,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
    )
    count = target.shape[-1] if target.dim() > len(shape) else 1
    plan = look_up(_plan, options, axis, describe(input), describe(target), count > 1)
    if plan.path is Path.COMPOSED:
        indices = target.long().reshape(*shape, count)
        if not needs_plain_torch(input, target):  # or else gather reports it, in its own words
            check_targets(indices, options.ignore_index, input.shape[axis])
        values = reference.token_stats(input.movedim(axis, -1), indices, options)
        return from_rows(values, input.argmax(axis), target)
    values, prediction, _ = autograd.apply(*autograd.prepare(plan, input, target))
    return from_rows(values, prediction.view(shape), target)


def _plan(mode: Mode, options: Options, axis: int, input: Any, target: Any, several: bool) -> Plan:
    logits = Spec(*input)
    dtype = statistics_dtype(logits.dtype)
    return route(
        mode, options, logits, axis, "none", dtype, target=Spec(*target), several_targets=several
    )
