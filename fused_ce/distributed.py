"""Losses for an output layer that is split by vocabulary over the ranks of a process group."""

from typing import Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor

from ._compat import name_of_group, replace
from ._kernels.arguments import REDUCTIONS, TOKEN_STATS, Options
from ._linear.arguments import Chunking
from ._linear.cross_entropy import chunked_cross_entropy
from ._linear.head import (
    check_chunking,
    check_head,
    check_matrix,
    checked_logits_dtype,
    plan_chunks,
    wanted_gradients,
)
from ._linear.token_stats import chunked_token_stats
from ._logits.sharded import vocab_parallel_cross_entropy, vocab_parallel_token_stats
from ._logits.stats_type import TokenStats
from ._options import (
    check_class_weight,
    check_flag,
    check_index_target,
    check_reduction,
    check_sample_weight,
    make_options,
)
from ._parallel import exchange
from ._parallel.token_stats import ShardStats, merge_token_stats

__all__ = [
    "vocab_parallel_cross_entropy",
    "vocab_parallel_linear_cross_entropy",
    "vocab_parallel_linear_token_stats",
    "vocab_parallel_token_stats",
]


class _Shard(NamedTuple):
    """One rank's part of a call from hidden states, in the order that the chunked losses take."""

    input: Tensor
    linear_weight: Tensor  # without the padding
    linear_bias: Tensor | None
    target: Tensor
    chunking: Chunking
    options: Options


def _checked_shard(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    options: Options,
    *,
    vocab_start: int,
    vocab_size: int,
    group: str,
    chunk_size: int | None,
    logits_dtype: torch.dtype | None,
) -> _Shard:
    dtype = check_head(input, linear_weight, linear_bias)
    check_matrix("linear_weight", linear_weight, least_classes=0)
    check_index_target(target, input.shape[:-1], input.device, options.task == TOKEN_STATS)
    check_chunking(chunk_size, logits_dtype)
    chunking = plan_chunks(input, dtype, checked_logits_dtype(dtype, logits_dtype), chunk_size)
    width = linear_weight.shape[0]
    options, columns = exchange.place_shard(options, vocab_start, vocab_size, width)
    if columns < width:
        linear_weight = linear_weight[:columns]
        linear_bias = None if linear_bias is None else linear_bias[:columns]
    chunking = replace(chunking, group=group)
    return _Shard(input, linear_weight, linear_bias, target, chunking, options)


def _agreed(shard: _Shard, *more_terms: int) -> _Shard:
    """The ranks compare arguments first, because the later collectives depend on them."""
    input, weight, bias, target, chunking, options = shard
    wanted = wanted_gradients(input, weight, bias)
    terms = [*input.shape, *target.shape, chunking.chunk_size, chunking.dtype.itemsize]
    terms += [int(chunking.float32_logits), int(wanted.hidden), *more_terms]
    target = exchange.compare_ranks(
        options, target.long().contiguous(), len(weight), terms, chunking.group
    )
    return replace(shard, target=target)


@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = ...,
    linear_bias: Tensor | None = ...,
    weight: Tensor | None = ...,
    reduction: str = ...,
    ignore_index: int | None = ...,
    label_smoothing: float = ...,
    chunk_size: int | None = ...,
    out_dtype: torch.dtype | None = ...,
    denominator: float | Tensor | None = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    z_loss: float = ...,
    options: object = ...,
    sample_weight: Tensor | None = ...,
    logits_dtype: torch.dtype | None = ...,
    return_stats: Literal[False] = ...,
) -> Tensor: ...


@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = ...,
    linear_bias: Tensor | None = ...,
    weight: Tensor | None = ...,
    reduction: str = ...,
    ignore_index: int | None = ...,
    label_smoothing: float = ...,
    chunk_size: int | None = ...,
    out_dtype: torch.dtype | None = ...,
    denominator: float | Tensor | None = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    z_loss: float = ...,
    options: object = ...,
    sample_weight: Tensor | None = ...,
    logits_dtype: torch.dtype | None = ...,
    return_stats: Literal[True],
) -> tuple[Tensor, TokenStats]: ...


def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = None,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    options: object = None,
    sample_weight: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`fused_ce.linear_cross_entropy` where this rank holds the head's rows from `vocab_start`.

    Every rank of `group` calls this with the same `input`, `target`, full-length `weight` and
    options. Rows at or past `vocab_size` are padding. The gradient of `input` comes back already
    summed over the ranks, so do not reduce it again.
    """
    name = name_of_group(group)
    with exchange.failing_together(name, input, 0):
        exchange.check_supported((input, linear_weight, linear_bias, target), denominator)
        numbers = make_options(
            ignore_index=-100 if ignore_index is None else ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
        )
        shard = _checked_shard(
            input, linear_weight, linear_bias, target, numbers, vocab_start=vocab_start,
            vocab_size=vocab_size, group=name, chunk_size=chunk_size, logits_dtype=logits_dtype,
        )  # fmt: skip
        check_reduction(reduction, denominator, out_dtype)
        check_class_weight(weight, vocab_size, input.device)
        check_sample_weight(sample_weight, input.shape[:-1], input.device)
        check_flag("return_stats", return_stats)
    shard = _agreed(shard, REDUCTIONS.index(reduction), int(return_stats))
    loss, own = chunked_cross_entropy(
        *shard,
        weight=weight,
        reduction=reduction,
        denominator=denominator,
        out_dtype=out_dtype,
        sample_weight=sample_weight,
        group=group,
        return_stats=return_stats,
    )
    return loss if own is None else (loss, _merged(own, shard, name))


def vocab_parallel_linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = None,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
) -> TokenStats:
    """`fused_ce.linear_token_stats` where this rank holds the head's rows from `vocab_start`.

    Every rank of `group` calls this with the same `input`, `target` and options, gets the same
    statistics, and must use them alike. Rows at or past `vocab_size` are padding. The gradient of
    `input` comes back already summed over the ranks, so do not reduce it again.
    """
    name = name_of_group(group)
    with exchange.failing_together(name, input, 0):
        exchange.check_supported((input, linear_weight, linear_bias, target), None)
        options = make_options(
            TOKEN_STATS,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
        )
        shard = _checked_shard(
            input, linear_weight, linear_bias, target, options, vocab_start=vocab_start,
            vocab_size=vocab_size, group=name, chunk_size=chunk_size, logits_dtype=logits_dtype,
        )  # fmt: skip
    shard = _agreed(shard)
    return _merged(chunked_token_stats(*shard, group=group), shard, name)


def _merged(own: ShardStats, shard: _Shard, group: str) -> TokenStats:
    columns = len(shard.linear_weight)
    return TokenStats(*merge_token_stats(own, shard.target, columns, shard.options, group))
