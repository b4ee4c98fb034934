"""The two operators in torch operations, for index targets, in float32 or float64.

With these, the linear and sharded losses keep their memory use and their one collective where
there is no kernel. They give per-position values only. docs/mathematics.md has the formulas.
"""

from typing import Any

import torch
from torch import Tensor

from .operators import Scalars


def check_targets(target: Tensor, ignore_index: int, classes: int) -> None:
    """Fails as torch does: at once on the CPU, and by an assertion on a GPU."""
    bad = (target != ignore_index) & ((target < 0) | (target >= classes))
    if not target.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(~bad.any(), "a target is out of bounds")
    elif bad.any():
        raise IndexError(f"Target {target[bad][0].item()} is out of bounds.")


def loss_from(stats: Tensor, kept: Tensor, s: Scalars) -> Tensor:
    top, total, mass, gap = stats
    log_total = torch.where(total > 0, total, torch.nan).log()
    loss = mass * log_total + s.gain() * gap
    if s.z_loss:
        loss += s.z_loss * (s.gain() * top + log_total).square()
    return torch.where(kept, loss, 0)


def _elements(
    logits: Tensor, target: Tensor, weight: Tensor | None, dtype: torch.dtype, s: Scalars
) -> tuple[Tensor, Tensor]:
    """u, and the target's weighted probabilities a."""
    u = logits.flatten(0, -2).to(dtype)
    if s.softcap:
        u = torch.tanh(u * (s.scale / s.softcap))
    end = s.class_offset + u.shape[1]
    hit = target.view(-1, 1) == torch.arange(s.class_offset, end, device=u.device)
    a = hit.to(dtype).mul_(1 - s.smoothing).add_(s.smoothing / (s.total_classes or end))
    return u, a if weight is None else a.mul_(weight[s.class_offset : end])


def forward(
    logits: Tensor,
    target: Tensor,
    other: None,
    weight: Tensor | None,
    denominator: Tensor | None,
    upstream: Tensor | None,
    gradient: Tensor | None,
    stats: Tensor,
    value: Tensor,
    kept_weight: None,
    prediction: None,
    *scalars: Any,
) -> None:
    s = Scalars(*scalars)
    check_targets(target, s.ignore_index, s.total_classes or logits.shape[-1])
    kept = target.view(-1) != s.ignore_index
    u, a = _elements(logits, target, weight, stats.dtype, s)
    top = u.amax(1).clamp(min=torch.finfo(stats.dtype).min)
    d = u - top[:, None]
    gap = -(a * d if s.smoothing else torch.where(a != 0, a * d, 0)).sum(1)
    found = torch.stack([top, d.mul_(s.gain()).exp_().sum(1), a.sum(1), gap])
    stats.copy_(torch.where(kept, found, 0))
    value.copy_(loss_from(stats, kept, s).view_as(value))
    if upstream is not None and gradient is not None:
        backward(logits, target, None, weight, denominator, upstream, gradient, stats, None, *s)


def backward(
    logits: Tensor,
    target: Tensor,
    other: None,
    weight: Tensor | None,
    denominator: Tensor | None,
    upstream: Tensor,
    gradient: Tensor,
    stats: Tensor,
    guess: None,
    *scalars: Any,
) -> None:
    s = Scalars(*scalars)
    u, a = _elements(logits, target, weight, stats.dtype, s)
    top, total, mass, _ = stats[:, :, None]
    if s.z_loss:
        mass = mass + 2 * s.z_loss * (s.gain() * top + total.log())
    out = (u - top).mul_(s.gain()).exp_().mul_(mass / total).sub_(a)
    if s.softcap:
        out *= 1 - u.square()
    out *= upstream.view(-1, 1) * s.scale / (1 if denominator is None else denominator)
    gradient.copy_(out.masked_fill_(target.view(-1, 1) == s.ignore_index, 0).view_as(gradient))
