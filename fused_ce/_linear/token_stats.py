"""Token statistics straight from hidden states."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._autograd import needs_plain_torch
from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype
from .._logits.token_stats import TokenStats, from_rows
from .._options import check_index_target, flat, make_options
from .._parallel.token_stats import ShardStats
from .arguments import Chunking, LinearInputs, Reports, RowResults, kept_positions
from .autograd import LinearPlan, composed, run
from .head import (
    check_chunking,
    check_head,
    check_matrix,
    checked_logits_dtype,
    flatten_positions,
    plan_chunks,
)


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
) -> TokenStats:
    """`token_stats(F.linear(input, linear_weight, linear_bias), target)`, in chunks.

    `input` is (..., H), and `target` is (...) or (..., K). A position whose targets are all
    ignored costs no work: its float fields are 0, and its prediction is -1. `temperature` divides
    the logits after `logit_scale` and `softcap`, as a sampler does.
    """
    dtype = check_head(input, linear_weight, linear_bias)
    check_matrix("linear_weight", linear_weight)
    positions = input.shape[:-1]
    check_index_target(target, positions, input.device, several=True)
    check_chunking(chunk_size, logits_dtype)
    options = make_options(
        TOKEN_STATS,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
    )
    fallback_reason = needs_plain_torch(input, linear_weight, linear_bias, target)
    logits_dtype = checked_logits_dtype(dtype, logits_dtype)
    chunking = plan_chunks(input, dtype, logits_dtype, chunk_size, fallback_reason)
    inputs = _inputs(input, linear_weight, linear_bias, target)
    plan = LinearPlan(chunking, options, "none", statistics_dtype(dtype))
    if not fallback_reason:
        return _shaped(run(inputs, plan), input, target)
    assert inputs.target is not None
    values, logits = composed(inputs, plan)
    prediction = torch.where(kept_positions(inputs.target, options), logits.argmax(1), -1)
    return from_rows(values, prediction.view(positions), target)


def _inputs(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> LinearInputs:
    hidden, count = flatten_positions(input), target.shape[-1] if target.dim() == input.dim() else 1
    return LinearInputs(
        hidden, weight, bias, flat(target, torch.int64).view(hidden.shape[0], count)
    )


def chunked_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    chunking: Chunking,
    options: Options,
    group: "dist.ProcessGroup | None" = None,
) -> ShardStats:
    """From checked arguments. The hidden gradient is summed over the group, if there is one."""
    dtype, reports = statistics_dtype(chunking.dtype), Reports(token_stats=True)
    plan = LinearPlan(chunking, options, "none", dtype, reports=reports, group=group)
    return shard_stats(run(_inputs(input, linear_weight, linear_bias, target), plan), input, target)


def _shaped(found: RowResults, input: Tensor, target: Tensor) -> TokenStats:
    log_prob, entropy, logsumexp = found.log_prob, found.entropy, found.logsumexp
    assert log_prob is not None and entropy is not None and logsumexp is not None
    assert found.prediction is not None
    by_position = [field.view(input.shape[:-1]) for field in (entropy, logsumexp, found.prediction)]
    return TokenStats(log_prob.view(target.shape), *by_position)


def shard_stats(found: RowResults, input: Tensor, target: Tensor) -> ShardStats:
    assert found.top_logit is not None and found.token_stats is not None
    top_logit = found.top_logit.view(input.shape[:-1])
    return ShardStats(*_shaped(found, input, target), top_logit, found.token_stats.T.contiguous())
