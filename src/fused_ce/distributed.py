"""Losses for an output layer that is split by vocabulary over the ranks of a process group."""

from typing import Any

import torch
from torch import Tensor

from ._kernels import blocks as unfused
from ._linear.chunks import default_rows
from ._linear.cross_entropy import backend_for, check_head, run_chunked, wanted_gradients
from ._options import (
    REDUCTIONS,
    check_index_options,
    check_index_target,
    check_integer,
    check_options,
    make_scalars,
    statistics_dtype,
)
from ._parallel import exchange as _shards
from ._parallel.cross_entropy import vocab_parallel_cross_entropy

__all__ = ["vocab_parallel_cross_entropy", "vocab_parallel_linear_cross_entropy"]


def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: Any = None,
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
    ignore_index = -100 if ignore_index is None else ignore_index
    # The ranks compare arguments first, because the chunks' collectives depend on them.
    with _shards.failing_together(group, input, 0):
        gemm_dtype = check_head(input, linear_weight, linear_bias)
        if linear_weight.dim() != 2:
            raise ValueError(f"linear_weight must have 2 dimensions, not {linear_weight.dim()}")
        shard = _shards.make_shard(group, vocab_start, vocab_size, len(linear_weight))
        check_index_target(target, input.shape[:-1], input.device)
        check_index_options(
            weight, shard.size, input.device, ignore_index, reduction, label_smoothing
        )
        check_options(reduction, out_dtype, denominator, logit_scale, softcap, z_loss)
        if chunk_size is not None:
            check_integer("chunk_size", chunk_size, 1)
        chunk_size = int(chunk_size or 0)
        _shards.check_supported((input, linear_weight, linear_bias, target), denominator)
        target = target.long().contiguous()
        unfused.check_targets(target, ignore_index, shard.size)
        backend = backend_for(input, gemm_dtype)
        transform = (logit_scale, softcap, z_loss)
        scalars = make_scalars(ignore_index, label_smoothing, *transform, shard.start, shard.size)
        wanted = wanted_gradients(input, linear_weight, linear_bias)
        same = (*scalars[:-2], REDUCTIONS.index(reduction), *input.shape, chunk_size)
        same += (wanted[0], any(wanted), gemm_dtype.itemsize, *backend.encode())
        header = _shards.describe(shard, target, same)
    nothing = input.new_empty(4, 0, dtype=statistics_dtype(input))
    _shards.exchange(shard, header, nothing)

    # From an even share, so that every rank cuts the same chunks.
    share = -(-shard.size // torch.distributed.get_world_size(group))
    rows = chunk_size or default_rows(share, gemm_dtype, input.device, backend)
    if shard.columns < len(linear_weight):
        linear_weight = linear_weight[: shard.columns]
        linear_bias = None if linear_bias is None else linear_bias[: shard.columns]
    return run_chunked(
        input, linear_weight, linear_bias, target, weight, denominator, out_dtype,
        reduction, scalars, gemm_dtype, rows, backend, shard,
    )  # fmt: skip
