"""Each position's log-likelihood, entropy, logsumexp and prediction, from one read."""

from typing import Any

from torch import Tensor

from .._autograd import needs_plain_torch
from .._kernels import reference
from .._kernels.arguments import TOKEN_STATS, statistics_dtype
from .._kernels.checks import check_targets
from .._layout import without
from .._options import check_index_target, checked_class_dim, make_options
from .._parallel import dtensor, exchange
from .._parallel.exchange import Shard
from . import autograd
from .route import Path, plan_checked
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
    arguments = dict(locals())
    if dtensor.is_class_sharded(input, target, None, dim):
        return dtensor.on_shards(of_logits, **arguments)
    return of_logits(**arguments)


def of_logits(
    input: Tensor, target: Tensor, dim: int, shard: Shard | None = None, **numbers: Any
) -> TokenStats:
    with exchange.failing_together(shard, input):
        axis = checked_class_dim(input, dim, may_be_empty=shard is not None)
        shape = without(input.shape, axis)
        check_index_target(target, shape, input.device, several=True)
        options = exchange.place(shard, make_options(TOKEN_STATS, **numbers), input, target)
        count = target.shape[-1] if target.dim() > len(shape) else 1
        ids, dtype = target.long().reshape(*shape, count), statistics_dtype(input.dtype)
        plan = plan_checked(options, input, axis, "none", dtype, target, shard=shard, count=count)
    if plan.path is Path.COMPOSED:
        if not needs_plain_torch(input, target):  # or else gather reports it, in its own words
            check_targets(ids, options.ignore_index, input.shape[axis])
        input = dtensor.with_whole_rows(input, axis)
        values = reference.token_stats(input.movedim(axis, -1), ids, options)
        return from_rows(values, input.argmax(axis), target)
    ids = exchange.agree(shard, options, ids, input.shape[axis], input.dtype.itemsize)
    values, prediction = autograd.apply(*autograd.prepare(plan, input, ids))
    return from_rows(values, prediction.view(shape), target)
