"""Losses for an output layer that is split by vocabulary over the ranks of a process group."""

import torch
import torch.distributed as dist
from torch import Tensor

from ._compat import name_of_group, replace
from ._kernels.arguments import REDUCTIONS
from ._linear.cross_entropy import chunked_cross_entropy
from ._linear.head import check_chunking, check_head, check_matrix, plan_chunks, wanted_gradients
from ._logits.sharded import sharded_cross_entropy
from ._options import check_class_weight, check_index_target, check_reduction, make_options
from ._parallel import exchange

__all__ = ["vocab_parallel_cross_entropy", "vocab_parallel_linear_cross_entropy"]


def vocab_parallel_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None" = None,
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
    return sharded_cross_entropy(
        input,
        target,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
        group=group,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        dim=dim,
        out_dtype=out_dtype,
        denominator=denominator,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        inplace_backward=inplace_backward,
        expected_grad=expected_grad,
    )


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
) -> Tensor:
    """`linear_cross_entropy` where this rank holds the head's rows from `vocab_start`.

    Every rank of `group` calls this with the same `input`, `target`, full-length `weight` and
    options. Rows at or past `vocab_size` are padding. The gradient of `input` comes back already
    summed over the ranks, so do not reduce it again.
    """
    ignore_index, name = -100 if ignore_index is None else ignore_index, name_of_group(group)
    with exchange.failing_together(name, input, 0):
        dtype = check_head(input, linear_weight, linear_bias)
        check_matrix("linear_weight", linear_weight, least_classes=0)
        check_index_target(target, input.shape[:-1], input.device)
        check_reduction(reduction, denominator, out_dtype)
        check_class_weight(weight, vocab_size, input.device)
        check_chunking(chunk_size, None)
        exchange.check_supported((input, linear_weight, linear_bias, target), denominator)
        options = make_options(
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
        )
        width = linear_weight.shape[0]
        options, columns = exchange.place_shard(options, vocab_start, vocab_size, width)
        chunking = replace(plan_chunks(input, dtype, None, chunk_size), group=name)

    # The ranks compare arguments first, because the chunks' collectives depend on them.
    wanted = wanted_gradients(input, linear_weight, linear_bias)
    terms = [REDUCTIONS.index(reduction), *input.shape, chunking.chunk_size, dtype.itemsize]
    terms += [int(wanted[0]), int(any(wanted))]
    target = target.long().contiguous()
    target = exchange.compare_ranks(options, target, columns, terms, chunking.backend, name)
    if columns < width:
        linear_weight = linear_weight[:columns]
        linear_bias = None if linear_bias is None else linear_bias[:columns]
    return chunked_cross_entropy(
        input,
        linear_weight,
        linear_bias,
        target,
        chunking,
        options,
        weight=weight,
        reduction=reduction,
        denominator=denominator,
        out_dtype=out_dtype,
        group=group,
    )[0]
