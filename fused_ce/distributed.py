"""Losses for an output layer that is split by vocabulary over the ranks of a process group.

Every rank of `group` calls one with the same targets and options, gets the same results, and must
use them alike. Targets, class weights and predictions count classes in the whole vocabulary. This
rank holds those from `vocab_start`, and any at or past `vocab_size` are padding.
"""

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from ._linear import cross_entropy as linear_cross_entropy
from ._linear import token_stats as linear_token_stats
from ._logits.cross_entropy import of_a_shard
from ._logits.stats_type import TokenStats
from ._logits.token_stats import of_logits
from ._parallel.exchange import shard_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "vocab_parallel_cross_entropy",
    "vocab_parallel_linear_cross_entropy",
    "vocab_parallel_linear_token_stats",
    "vocab_parallel_token_stats",
]


def _with_shard(group: Any, vocab_start: int, vocab_size: int, **others: Any) -> dict[str, Any]:
    return {**others, "shard": shard_of(group, vocab_start, vocab_size)}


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

    Forward uses one collective, and backward none. `expected_grad` has no effect, as no rank knows
    a row's sum in time.
    """
    return of_a_shard(**_with_shard(**locals()))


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

    Backward needs no collective.
    """
    return of_logits(**_with_shard(**locals()))


class _Keywords(linear_cross_entropy.Keywords, total=False):
    vocab_start: int
    group: "dist.ProcessGroup | None"


@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = ...,
    **keywords: "Unpack[_Keywords]",
) -> Tensor: ...


@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **keywords: "Unpack[_Keywords]",
) -> tuple[Tensor, TokenStats]: ...


def vocab_parallel_linear_cross_entropy(  # type: ignore[misc]  # it needs two of the keywords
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
    low_memory: bool = False,
    exclude: Tensor | None = None,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`fused_ce.linear_cross_entropy` where this rank holds the head's rows from `vocab_start`.

    Every rank passes the same `input`. Its gradient comes back already summed over the ranks, so do
    not reduce it again.
    """
    return linear_cross_entropy.of_head(**_with_shard(**locals()))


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
    low_memory: bool = False,
    exclude: Tensor | None = None,
) -> TokenStats:
    """`fused_ce.linear_token_stats` where this rank holds the head's rows from `vocab_start`.

    Every rank passes the same `input`. Its gradient comes back already summed over the ranks, so do
    not reduce it again.
    """
    return linear_token_stats.of_head(**_with_shard(**locals()))
