"""The public losses from plain torch operations, for float64. Hints have no effect on them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import TokenStats
from ..._bench.composed import divergences

_IGNORED = -100


def _logits(x: Tensor, dim: int, logit_scale: float, softcap: float | None) -> Tensor:
    z = x.movedim(dim, -1) * logit_scale
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def _reduce(losses: Tensor, reduction: str, denominator: Tensor | float) -> Tensor:
    return (
        losses
        if reduction == "none"
        else losses.sum() / (denominator if reduction == "mean" else 1)
    )


def cross_entropy(
    x: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = -1,
    denominator: float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    **hints: object,
) -> Tensor:
    z, soft = _logits(x, dim, logit_scale, softcap), target.is_floating_point()
    positions, z = z.shape[:-1], z.flatten(0, -2)
    target = target.movedim(dim, -1).flatten(0, -2) if soft else target.flatten()
    losses = F.cross_entropy(z, target, weight, reduction="none", label_smoothing=label_smoothing)
    counts = torch.ones_like(losses) if soft else (target != _IGNORED).double()
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1).square() * counts
    if weight is not None and not soft:
        counts = counts * weight[target.clamp(min=0)]
    if sample_weight is not None:
        losses, counts = losses * sample_weight.flatten(), counts * sample_weight.flatten()
    return _reduce(losses.view(positions), reduction, denominator or counts.sum())


def CrossEntropyLoss(**options: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return functools.partial(cross_entropy, **options)


def token_stats(
    x: Tensor,
    target: Tensor,
    *,
    dim: int = -1,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> TokenStats:
    z = _logits(x, dim, logit_scale, softcap)
    log_p = z.log_softmax(-1)
    chosen = log_p.gather(-1, target.clamp(min=0).view(*z.shape[:-1], -1)).view_as(target)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return TokenStats(chosen * (target != _IGNORED), entropy, z.logsumexp(-1), z.argmax(-1))


def kl_div_with_logits(
    x: Tensor,
    teacher: Tensor,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    reduction: str = "mean",
    beta: float = 0.0,
    mask: Tensor | None = None,
) -> Tensor:
    losses = divergences(
        x.movedim(dim, -1) / temperature, teacher.movedim(dim, -1) / temperature, beta
    )
    counts = torch.ones_like(losses) if mask is None else mask.double()
    return _reduce(losses * counts, reduction, counts.sum())


def linear_cross_entropy(hidden: Tensor, head: Tensor, target: Tensor, **options: Any) -> Tensor:
    return cross_entropy(F.linear(hidden, head), target, **options)


def linear_token_stats(hidden: Tensor, head: Tensor, target: Tensor, **hints: object) -> TokenStats:
    stats, kept = token_stats(F.linear(hidden, head), target), target != _IGNORED
    prediction = stats.prediction.where(kept, -1)
    return TokenStats(stats.log_prob, stats.entropy * kept, stats.logsumexp * kept, prediction)


def linear_kl_div(
    hidden: Tensor,
    head: Tensor,
    teacher: Tensor,
    teacher_head: Tensor,
    *,
    chunk_size: int,
    softcap: float | None = None,
    target_softcap: float | None = None,
    **options: Any,
) -> Tensor:
    student_logits = _logits(F.linear(hidden, head), -1, 1.0, softcap)
    teacher_logits = _logits(F.linear(teacher, teacher_head), -1, 1.0, target_softcap)
    return kl_div_with_logits(student_logits, teacher_logits, **options)


class distributed:
    """One rank holds the whole vocabulary."""

    vocab_parallel_cross_entropy = staticmethod(cross_entropy)
    vocab_parallel_linear_cross_entropy = staticmethod(linear_cross_entropy)
