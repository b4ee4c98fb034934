"""Losses on logits whose classes are split over ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import name_of_group, replace
from .._device import is_autocast
from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype
from .._layout import position_shape
from .._options import (
    check_class_weight,
    check_expected_grad,
    check_flag,
    check_index_target,
    check_integer,
    check_logits,
    check_reduction,
    check_sample_weight,
    class_dim,
    loss_dtype,
    make_options,
)
from .._parallel import exchange
from .._parallel.token_stats import ShardStats, is_in_shard, merge_token_stats
from . import autograd
from .call import modern_arguments
from .route import Mode, Plan, Shard, Spec, describe, look_up, route
from .stats_type import TokenStats, from_rows


def _plan(
    mode: Mode,
    options: Options,
    logits: Any,
    axis: int,
    reduction: str,
    dtype: torch.dtype,
    shard: Shard,
    inplace: bool,
) -> Plan:
    return route(mode, options, Spec(*logits), axis, reduction, dtype, shard=shard, inplace=inplace)


def _count_positions(input: Tensor, target: Tensor, dim: object) -> int:
    """The size of this rank's message, which has to be right even when an argument is not."""
    if not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        return target.numel()
    return math.prod(position_shape(input, dim % input.dim()))


def vocab_parallel_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = None,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = -1,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    expected_grad: float | Tensor | None = None,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """`fused_ce.cross_entropy` where this rank holds the columns from `vocab_start` of each row.

    Every rank of `group` calls this with the same `target`, full-length `weight` and options, and
    gets the same loss. Columns at or past `vocab_size` are padding. Forward uses one collective,
    and backward none. `expected_grad` has no effect, as no rank knows a row's sum in time.
    """
    dim, name = class_dim(input.dim(), None) if dim is None else dim, name_of_group(group)
    with exchange.failing_together(name, input, _count_positions(input, target, dim)):
        ignore_index, reduction, label_smoothing = modern_arguments(
            size_average, ignore_index, reduce, reduction, label_smoothing
        )
        check_logits("input", input)
        axis = class_dim(input.dim(), dim)
        shape = position_shape(input, axis)
        check_index_target(target, shape, input.device)
        check_sample_weight(sample_weight, shape, input.device)
        check_class_weight(weight, vocab_size, input.device)
        check_reduction(reduction, denominator, out_dtype)
        check_flag("inplace_backward", inplace_backward)
        check_expected_grad(expected_grad)
        exchange.check_supported((input, target), denominator)
        options = make_options(
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
        )
        options, columns = exchange.place_shard(options, vocab_start, vocab_size, input.shape[axis])
        dtype = loss_dtype(input.dtype, is_autocast(input.device), out_dtype)
        shard = Shard(name, columns)
        plan = look_up(
            _plan, options, describe(input), axis, reduction, dtype, shard, inplace_backward
        )
        inputs, plan = autograd.prepare(plan, input, target, weight, sample_weight, denominator)
    return autograd.by_position(autograd.apply(inputs, plan), plan)


def vocab_parallel_token_stats(
    input: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = None,
    dim: int = -1,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> TokenStats:
    """`fused_ce.token_stats` where this rank holds the columns from `vocab_start` of each row.

    Every rank of `group` calls this with the same `target` and options, gets the same statistics,
    and must use them alike. `target` and `prediction` count classes in the whole vocabulary.
    Columns at or past `vocab_size` are padding. Backward needs no collective.
    """
    name = name_of_group(group)
    with exchange.failing_together(name, input, 0):
        check_logits("input", input)
        check_integer("dim", dim)
        axis = class_dim(input.dim(), dim)
        shape = position_shape(input, axis)
        check_index_target(target, shape, input.device, several=True)
        exchange.check_supported((input, target), None)
        options = make_options(
            TOKEN_STATS,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
        )
        options, columns = exchange.place_shard(options, vocab_start, vocab_size, input.shape[axis])
        real = input if columns == input.shape[axis] else input.narrow(axis, 0, columns)
        dtype, shard = statistics_dtype(input.dtype), Shard(name, columns)
        plan = look_up(_plan, options, describe(real), axis, "none", dtype, shard, False)
    terms = [len(shape), *target.shape, input.dtype.itemsize]
    target = target.long().contiguous()
    target = exchange.compare_ranks(options, target, columns, terms, name)
    own = _shard_stats(real, target, plan) if real.numel() else _no_stats(real, target, plan)
    return TokenStats(*merge_token_stats(own, target, columns, options, name))


def _shard_stats(input: Tensor, target: Tensor, plan: Plan) -> ShardStats:
    options, axis = plan.options, plan.axis
    is_here = is_in_shard(target, options, input.shape[axis])
    local = torch.where(is_here, target - options.class_offset, -100)
    alone = replace(options, ignore_index=-100, class_offset=0, total_classes=0)
    several = target.numel() > math.prod(plan.positions)
    plan = replace(plan, options=alone, several_targets=several)
    values, prediction, stats = autograd.apply(*autograd.prepare(plan, input, local))
    found = from_rows(values, prediction.view(plan.positions), target)
    top_logit = input.detach().gather(axis, found.prediction.unsqueeze(axis)).squeeze(axis)
    return ShardStats(*found, top_logit, stats)


def _no_stats(input: Tensor, target: Tensor, plan: Plan) -> ShardStats:
    """Of an empty shard. They depend on it, so that backward runs on this rank as on the others."""
    zero = input.sum(plan.axis, dtype=plan.dtype)
    log_prob = zero if zero.shape == target.shape else zero[..., None].expand(target.shape)
    prediction = torch.full_like(zero, -1, dtype=torch.int64)
    stats = zero.new_zeros(4, zero.numel())
    return ShardStats(log_prob, zero, zero.clone(), prediction, zero.detach(), stats)
