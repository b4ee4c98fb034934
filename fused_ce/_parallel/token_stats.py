"""Token statistics of whole rows, from those of each rank's own classes.

With w a shard's share of the probability, a target's log-probability is its shard's plus log w,
and the entropy is the sum over shards of w * (the shard's entropy - log w).
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import group_named
from .._kernels.arguments import Options, gain_of
from .._kernels.library import Operator
from .._saved import restore, save
from . import exchange


class ShardStats(NamedTuple):
    """Token statistics of the softmax over one rank's classes, which may be all of them.

    Where a position is skipped, or the shard is empty, `prediction` is -1 and the rest are 0.
    """

    log_prob: Tensor  # 0 for a target that is ignored, or in another shard
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor  # counted from the shard's first class
    top_logit: Tensor  # at the prediction, before any scale or cap
    stats: Tensor  # as the kernel saves them, with the positions flat


def is_in_shard(target: Tensor, options: Options, columns: int) -> Tensor:
    start = options.class_offset
    return (target != options.ignore_index) & (target >= start) & (target < start + columns)


def for_backward_of_a_shard(stats: Tensor) -> Tensor:
    """A shard of only -inf has a sum of 0, but is no reason for NaN: its probabilities are 0."""
    top, excess, *rest = stats
    return torch.stack([top, excess.masked_fill(excess == -1, 0), *rest])


def _times(factor: Tensor, value: Tensor) -> Tensor:
    """0 where the factor is, even if the value is not finite."""
    return torch.where(factor == 0, 0, factor * value)


def _merge(
    options: Options,
    log_prob: Tensor,
    entropy: Tensor,
    prediction: Tensor,
    top_logit: Tensor,
    stats: Tensor,
    is_here: Tensor,
    group: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The four fields, and this rank's log w. Every rank does the same sums, in float64."""
    top, excess, *_ = stats.double().view(len(stats), *entropy.shape)
    is_absent = prediction < 0
    # A float32 logsumexp would lose the differences between shards to a large common offset.
    own = {
        "logsumexp": (gain_of(options) * top + excess.log1p()).masked_fill(is_absent, -torch.inf),
        "entropy": entropy,
        # NaN counts as the largest, as in torch.argmax.
        "top": top_logit.nan_to_num(torch.inf, torch.inf, -torch.inf),
        "prediction": (prediction + options.class_offset).masked_fill(is_absent, -1),
    }
    message = torch.stack([field.double() for field in own.values()])
    gathered = exchange.gather(group, message.view(-1))
    logsumexps, entropies, tops, columns = gathered.view(len(gathered), *message.shape).unbind(1)

    # The largest shard stays out of the sum, so that its log w is exact however near 0 it is.
    largest, place = logsumexps.max(0, keepdim=True)
    log_sum = (logsumexps - largest).exp().scatter(0, place, 0).sum(0).log1p()
    log_w = logsumexps - largest - log_sum
    whole_entropy = _times(log_w.exp(), entropies - log_w).sum(0)
    own_log_w = log_w[dist.get_rank(group_named(group))]

    # One rank holds each target, so the order of this sum changes no bit.
    by_target = own_log_w if is_here.shape == own_log_w.shape else own_log_w[..., None]
    whole_log_prob = torch.where(by_target.isneginf(), by_target, log_prob + by_target)
    whole_log_prob = torch.where(is_here, whole_log_prob, 0).to(log_prob.dtype).contiguous()
    dist.all_reduce(whole_log_prob, group=group_named(group))

    tops = tops.masked_fill(columns < 0, -torch.inf)
    first = columns.masked_fill((tops < tops.amax(0)) | (columns < 0), torch.inf).amin(0)
    is_skipped = first.isinf()
    return (
        whole_log_prob,
        whole_entropy.masked_fill(is_skipped, 0).to(entropy.dtype),
        (largest[0] + log_sum).masked_fill(is_skipped, 0).to(entropy.dtype),
        first.masked_fill(is_skipped, -1).long(),
        own_log_w.masked_fill(is_skipped, -torch.inf),
    )


def _fake_merge(
    options: Options, log_prob: Tensor, entropy: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    dtypes = (entropy.dtype, entropy.dtype, torch.int64, torch.float64)
    by_position = (entropy.new_empty(entropy.shape, dtype=dtype) for dtype in dtypes)
    return log_prob.new_empty(log_prob.shape), *by_position


_MERGE = Operator(
    "merge_token_stats(str options, Tensor log_prob, Tensor entropy, Tensor prediction, "
    "Tensor top_logit, Tensor stats, Tensor is_here, str group)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_merge,
    fake=_fake_merge,
)


class _MergedStats(torch.autograd.Function):
    """Every rank gets the same upstream gradients, so backward needs no collective."""

    @staticmethod
    def forward(
        ctx: Any,
        log_prob: Tensor,
        entropy: Tensor,
        logsumexp: Tensor,
        constants: tuple[Tensor, Tensor, Tensor],
        is_here: Tensor,
        is_kept: Tensor,
        options: Options,
        group: str,
    ) -> tuple[Tensor, ...]:
        *fields, log_w = _MERGE(options, log_prob, entropy, *constants, is_here, group)
        _, whole_entropy, _, _ = fields
        save(ctx, is_here, is_kept, log_w, entropy - log_w - whole_entropy)
        return tuple(fields)

    @staticmethod
    def backward(
        ctx: Any, of_log_prob: Tensor, of_entropy: Tensor, of_logsumexp: Tensor, _: Tensor
    ) -> Any:
        exchange.refuse_higher_order()
        is_here, is_kept, log_w, entropy_slope = restore(ctx)
        w, dtype = log_w.exp(), of_entropy.dtype
        of_own = torch.where(is_here, of_log_prob, 0)
        of_others = torch.where(is_kept & ~is_here, of_log_prob, 0)
        here, elsewhere = (x if x.dim() == w.dim() else x.sum(-1) for x in (of_own, of_others))
        of_own_logsumexp = (
            _times(here, -log_w.expm1())
            + _times(of_logsumexp - elsewhere, w)
            + _times(of_entropy, _times(w, entropy_slope))
        )
        return of_own, _times(of_entropy, w).to(dtype), of_own_logsumexp.to(dtype), *[None] * 5


def merge_token_stats(
    shard: ShardStats, target: Tensor, columns: int, options: Options, group: str
) -> tuple[Tensor, ...]:
    """The fields of `TokenStats`, with the same bits on every rank."""
    log_prob, entropy, logsumexp, prediction, top_logit, stats = shard
    if target.numel() == 0:
        return log_prob, entropy, logsumexp, prediction
    masks = is_in_shard(target, options, columns), target != options.ignore_index
    constants = prediction, top_logit, stats
    return _MergedStats.apply(log_prob, entropy, logsumexp, constants, *masks, options, group)
