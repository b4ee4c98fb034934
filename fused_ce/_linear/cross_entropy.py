"""A linear layer and its cross-entropy, without holding the logits."""

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._autograd import needs_gradient, needs_plain_torch
from .._compat import has_dispatch_mode, has_saved_tensor_hooks
from .._device import is_autocast, policy_for
from .._kernels import reference
from .._kernels.arguments import Options
from .._logits.cross_entropy import cross_entropy
from .._logits.token_stats import TokenStats, token_stats
from .._options import (
    check_class_weight,
    check_flag,
    check_index_target,
    check_reduction,
    check_sample_weight,
    flat,
    flat_if_given,
    loss_dtype,
    make_options,
    on_device,
)
from .arguments import Chunking, LinearInputs, Reports, logits_dtype_of
from .autograd import LinearPlan, run
from .head import (
    check_chunking,
    check_head,
    checked_logits_dtype,
    flatten_positions,
    plan_chunks,
    whole_logits,
)
from .token_stats import ShardStats, shard_stats


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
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
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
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


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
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
    return_stats: bool,
) -> Tensor | tuple[Tensor, TokenStats]: ...


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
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
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`, in chunks.

    `input` is (..., H) and `target` is (...). `chunk_size` limits the rows of logits held at
    once, and `logits_dtype=torch.float32` keeps a 16-bit head's logits unrounded. `options` is
    torch's chunking policy, accepted and unused. The other keywords are those of `cross_entropy`.

    With `return_stats`, the result is the loss and what `linear_token_stats` would give. Those
    statistics carry no gradient, and cost no further GEMM.
    """
    dtype = check_head(input, linear_weight, linear_bias)
    check_reduction(reduction, denominator, out_dtype)
    check_chunking(chunk_size, logits_dtype)
    logits_dtype = checked_logits_dtype(dtype, logits_dtype)
    positions, outputs = input.shape[:-1], linear_weight.shape[:-1]
    soft = isinstance(target, Tensor) and tuple(target.shape) == (*positions, *outputs)
    if soft and ignore_index is not None:
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    check_flag("return_stats", return_stats)
    if soft and return_stats:
        raise ValueError("return_stats needs class indices as the target, not probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index
    numbers: dict[str, Any] = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "z_loss": z_loss,
    }
    reducing: dict[str, Any] = {
        "reduction": reduction,
        "denominator": denominator,
        "out_dtype": out_dtype,
        "sample_weight": sample_weight,
    }
    keywords = {"dim": len(positions), **numbers, **reducing}

    if (
        soft
        or len(outputs) > 1
        or outputs[0] == 0
        or needs_plain_torch(input, linear_weight, linear_bias, target, weight, sample_weight)
        or needs_gradient(denominator)
    ):
        by_row = isinstance(target, Tensor) and not soft and target.shape == positions
        logits = whole_logits(
            input,
            linear_weight.flatten(0, -2),
            None if linear_bias is None else linear_bias.flatten(),
            dtype,
            logits_dtype,
            kept=target.long() != ignore_index if by_row and len(outputs) == 1 else None,
        )
        if weight is not None and logits_dtype != dtype:
            weight = weight.to(logits_dtype)
        logits = logits.unflatten(-1, outputs)
        loss = cross_entropy(logits, target, weight, **keywords)
        if not return_stats:
            return loss
        stats = token_stats(
            logits.detach(),
            target,
            dim=len(positions),
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
        )
        kept = target.long() != ignore_index
        log_prob, entropy, logsumexp = [torch.where(kept, field, 0) for field in stats[:3]]
        prediction = torch.where(kept, stats.prediction, -1)
        return loss, TokenStats(log_prob, entropy, logsumexp, prediction)

    check_index_target(target, positions, input.device)
    check_class_weight(weight, outputs[0], input.device)
    check_sample_weight(sample_weight, positions, input.device)
    checked = make_options(**numbers)
    is_plain = chunk_size is None and not return_stats and (weight is None or weight.dtype == dtype)
    if is_plain and _is_small(target, outputs[0], dtype, ignore_index):
        logits = F.linear(input, linear_weight, linear_bias)
        return cross_entropy(logits, target, weight, **keywords)
    loss, shard = chunked_cross_entropy(
        input,
        linear_weight,
        linear_bias,
        target,
        plan_chunks(input, dtype, logits_dtype, chunk_size),
        checked,
        weight=weight,
        return_stats=return_stats,
        **reducing,
    )
    return loss if shard is None else (loss, TokenStats(*shard[:4]))


def _is_small(target: Tensor, classes: int, dtype: torch.dtype, ignore_index: int) -> bool:
    """Whether the chunk loop would cost more than the GEMMs do, and have no row to skip.

    In 16 bits it is the more accurate way. The answer reads the target, which nothing that traces
    or replays a call could follow.
    """
    if torch.compiler.is_compiling() or dtype.itemsize == 2:
        return False
    policy = policy_for(target.device)
    if not 0 < target.numel() * classes <= policy.few_elements or target.is_meta:
        return False
    if policy.is_capturing() or has_dispatch_mode() or has_saved_tensor_hooks():
        return False
    return not (target.long() == ignore_index).any()


def chunked_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    chunking: Chunking,
    options: Options,
    *,
    weight: Tensor | None,
    reduction: str,
    denominator: float | Tensor | None,
    out_dtype: torch.dtype | None,
    sample_weight: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    return_stats: bool = False,
) -> tuple[Tensor, ShardStats | None]:
    """From checked arguments."""
    indices, weight = flat(target, torch.int64), flat_if_given(weight, chunking.dtype)
    if (factors := flat_if_given(sample_weight, chunking.dtype)) is not None:
        factors = torch.where(indices != options.ignore_index, factors, 0)
    if reduction == "mean" and denominator is None:
        denominator = reference.mean_divisor(indices, weight, factors, options.ignore_index)
    logits_dtype = logits_dtype_of(chunking.dtype, chunking)
    plan = LinearPlan(
        chunking,
        options,
        reduction,
        loss_dtype(logits_dtype, is_autocast(input.device), out_dtype),
        sample_weight=factors,
        divisor=None if denominator is None else on_device(denominator, input),
        reports=Reports(token_stats=return_stats),
        group=group,
    )
    hidden = flatten_positions(input)
    found = run(LinearInputs(hidden, linear_weight, linear_bias, indices, weight), plan)
    assert found.loss is not None
    loss = found.loss.view(target.shape) if reduction == "none" else found.loss
    return loss, shard_stats(found, input, target) if return_stats else None
