"""Token statistics straight from hidden states."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd import needs_plain_torch
from .._kernels.arguments import TOKEN_STATS, LinearInputs, statistics_dtype
from .._logits.token_stats import TokenStats, from_rows
from .._options import check_index_target, flat, make_options
from .autograd import LinearPlan, LinearTokenStatsFunction, composed
from .head import (
    check_chunking,
    check_head,
    check_matrix,
    checked_logits_dtype,
    flatten_positions,
    plan_chunks,
    wanted_gradients,
)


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


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
) -> TokenStats:
    """`token_stats(F.linear(input, linear_weight, linear_bias), target)`, in chunks.

    `input` is (..., H), and `target` is (...) or (..., K). A position whose targets are all
    ignored costs no work: its float fields are 0, and its prediction is -1.
    """
    dtype = check_head(input, linear_weight, linear_bias)
    check_matrix("linear_weight", linear_weight)
    positions = input.shape[:-1]
    check_index_target(target, positions, input.device, several=True)
    check_chunking(chunk_size, logits_dtype)
    options = make_options(
        TOKEN_STATS, ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap
    )
    obstacle = needs_plain_torch(input, linear_weight, linear_bias, target)
    logits_dtype = checked_logits_dtype(dtype, logits_dtype)
    plan = LinearPlan(
        plan_chunks(input, dtype, logits_dtype, chunk_size, obstacle),
        options,
        wanted_gradients(input, linear_weight, linear_bias),
        "none",
        statistics_dtype(dtype),
    )
    hidden, count = flatten_positions(input), target.shape[-1] if target.dim() == input.dim() else 1
    indices = flat(target, torch.int64).view(hidden.shape[0], count)
    if obstacle:
        values, logits = composed(LinearInputs(hidden, linear_weight, linear_bias, indices), plan)
        prediction = torch.where((indices != options.ignore_index).any(1), logits.argmax(1), -1)
    else:
        apply = LinearTokenStatsFunction.apply
        values, prediction = apply(hidden, linear_weight, linear_bias, indices, plan)
    return from_rows(values, prediction.view(positions), target)
