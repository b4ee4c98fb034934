"""Cross-entropy on logits whose classes are split over ranks."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import reference
from .._kernels.choice import choose, obstacle_in
from .._kernels.operators import OPERATORS
from .._layout import fold, position_shape
from .._logits.autograd import Plan, can_overwrite, gradient_buffer
from .._options import (
    REDUCTIONS,
    check_index_options,
    check_index_target,
    check_logits,
    check_options,
    class_dim,
    is_autocast,
    loss_dtype,
    make_scalars,
    on_device,
    statistics_dtype,
)
from .._parallel import exchange as _shards


class ShardedSweep(torch.autograd.Function):
    """Ties losses that are already merged to this rank's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        divisor: Tensor | None,
        stats: Tensor,
        losses: Tensor,
        columns: int,
        plan: Plan,
    ) -> Tensor:
        ctx.save_for_backward(logits, target, weight, divisor, stats)
        ctx.columns, ctx.plan = columns, plan
        return reference.reduce(losses.view(target.shape), plan.reduction, divisor).to(
            plan.dtype, copy=True
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        _shards.refuse_higher_order()
        logits, target, weight, divisor, stats = ctx.saved_tensors
        plan, columns = ctx.plan, ctx.columns
        gradient = gradient_buffer(logits, plan.inplace)
        padded = columns < logits.shape[-1]
        real, out = (
            (logits[..., :columns], gradient[..., :columns]) if padded else (logits, gradient)
        )
        if padded:
            gradient[..., columns:] = 0
        if real.numel():
            upstream = upstream.to(stats.dtype).contiguous()
            OPERATORS[plan.backend].backward(
                real, target, None, weight, divisor, upstream, out, stats, None, *plan.scalars
            )
        return gradient, None, None, None, None, None, None, None


def _count_positions(input: Tensor, target: Any, dim: Any) -> int:
    """The size of this rank's message, which has to be right even when an argument is not."""
    if not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        return target.numel()
    return torch.Size(position_shape(input, dim % input.dim())).numel()


def vocab_parallel_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: Any = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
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
) -> Tensor:
    """`cross_entropy` where this rank holds the columns from `vocab_start` of each row.

    Every rank of `group` calls this with the same `target`, full-length `weight` and options, and
    gets the same loss. Columns at or past `vocab_size` are padding. Forward uses one collective,
    and backward none. `expected_grad` has no effect, as no rank knows a row's sum in time.
    """
    if dim is None:
        dim = class_dim(input, None)
    with _shards.failing_together(group, input, _count_positions(input, target, dim)):
        check_logits("input", input)
        axis = class_dim(input, dim)
        shard = _shards.make_shard(group, vocab_start, vocab_size, input.shape[axis])
        check_index_target(target, position_shape(input, axis), input.device)
        check_index_options(
            weight, shard.size, input.device, ignore_index, reduction, label_smoothing
        )
        transform = (logit_scale, softcap, z_loss)
        check_options(
            reduction, out_dtype, denominator, *transform, inplace_backward, expected_grad
        )
        _shards.check_supported((input, target), denominator)
        backend = choose(input.device, obstacle_in(input))[0]
        scalars = make_scalars(ignore_index, label_smoothing, *transform, shard.start, shard.size)
        target = target.long().contiguous()
        if weight is not None:
            weight = weight.to(statistics_dtype(input)).contiguous()
        logits = (
            fold(input, axis) if input.numel() else input.reshape(target.numel(), input.shape[axis])
        )
        real = logits.detach()[..., : shard.columns]
        local = _shards.local_statistics(backend, real, target, weight, scalars)
        header = _shards.describe(shard, target, (*scalars[:-2], REDUCTIONS.index(reduction)))
    stats, losses = _shards.merge(_shards.exchange(shard, header, local), target, scalars)

    if reduction == "mean" and denominator is None:
        denominator = reference.kept_weight(target, weight, ignore_index)
    divisor = None if denominator is None else on_device(denominator, input)
    dtype = loss_dtype(input.dtype, is_autocast(input.device), out_dtype)
    inplace = inplace_backward and can_overwrite(input, logits)
    plan = Plan(backend, scalars, reduction, (), dtype, inplace)
    return ShardedSweep.apply(logits, target, weight, divisor, stats, losses, shard.columns, plan)
