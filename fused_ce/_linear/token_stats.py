"""Token statistics straight from hidden states."""

from typing import Any

import torch
from torch import Tensor

from .._kernels.arguments import TOKEN_STATS
from .._logits.stats_type import TokenStats
from .._options import check_index_target
from .._parallel import exchange
from .._parallel.exchange import Shard
from .autograd import run
from .head import agreed, check_matrix, checked_call, with_target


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
    low_memory: bool = False,
    exclude: Tensor | None = None,
    vocab_size: int | None = None,
) -> TokenStats:
    """`token_stats(F.linear(input, linear_weight, linear_bias), target)`, a tile at a time.

    `input` is (..., H), and `target` is (...) or (..., K). A position whose targets are all
    ignored costs no work: its float fields are 0, and its prediction is -1. `temperature` divides
    the logits after `logit_scale` and `softcap`, as a sampler does. The other keywords are those of
    `linear_cross_entropy`.
    """
    return of_head(**locals())


def of_head(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    exclude: Tensor | None,
    shard: Shard | None = None,
    **head: Any,
) -> TokenStats:
    with exchange.failing_together(shard, input):
        call, options = checked_call(input, linear_weight, TOKEN_STATS, shard, **head)
        check_matrix("linear_weight", linear_weight, may_be_empty=shard is not None)
        check_index_target(target, input.shape[:-1], input.device, several=True)
        ids = target if target.dim() == input.dim() else target[..., None]
        call = with_target(call, options, ids, exclude)
    _, log_prob, *others = run(agreed(call, options, shard), options)
    assert log_prob is not None
    return TokenStats(log_prob.view(target.shape), *others[:3])  # type: ignore[arg-type]
