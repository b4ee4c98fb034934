"""The likeliest classes straight from hidden states."""

from typing import Any

import torch
from torch import Tensor

from .._kernels.arguments import TOKEN_STATS
from .._options import check_index_target, check_integer
from . import operators, whole
from .autograd import flattened
from .head import check_matrix, checked_call, with_target
from .ranking import TopK, Wanted


def linear_top_k(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    target: Tensor | None = None,
    exclude: Tensor | None = None,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
) -> TopK:
    """The `k` likeliest classes at each position and their log-probabilities, a tile at a time.

    Of equal logits the lower class comes first. `rank` counts the classes before `target`, and is
    None without one. Where the target is ignored, or no class is left, the fields are -100, 0 and
    -1. None has a gradient: for one, give `classes` to `linear_token_stats`, whose keywords these
    are.
    """
    return _of_head(**locals())


def _of_head(k: int, target: Tensor | None, exclude: Tensor | None, **head: Any) -> TopK:
    call, options = checked_call(task=TOKEN_STATS, **head)
    input, linear_weight = call.hidden, call.weight
    check_matrix("linear_weight", linear_weight)
    check_integer("k", k)
    classes = options.total_classes or linear_weight.shape[0]
    if not 1 <= k <= classes:
        raise ValueError(f"k must be from 1 to the number of classes, {classes}, not {k}")
    positions = input.shape[:-1]
    if target is not None:
        check_index_target(target, positions, input.device)
    call = with_target(call, options, None if target is None else target[..., None], exclude)
    with torch.no_grad():
        # The tiles compare logits by their float32 bits.
        if call.dtype == torch.float64 or whole.is_needed(call):
            return whole.top_k(call, options, int(k))
        (found,) = operators.top_k(flattened(call, options), options, Wanted(int(k)))
    rank = None if found.rank is None else found.rank.view(positions)
    return TopK(found.classes.view(*positions, k), found.log_prob.view(*positions, k), rank)
