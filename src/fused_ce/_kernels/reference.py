"""The torch backend: each loss in differentiable torch operations that TorchScript can compile."""

import torch
import torch.nn.functional as F
from torch import Tensor


def classes_second(tensor: Tensor, dim: int | None) -> Tensor:
    """Moves the classes to where torch expects them."""
    return tensor if dim is None else tensor.movedim(dim, min(1, tensor.dim() - 1))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _transform(x: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if softcap is not None:
        return softcap * torch.tanh(x * (logit_scale / softcap))
    return x if logit_scale == 1.0 else x * logit_scale


def kept_weight(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """The mean's denominator for int64 targets. A bad target is left for the loss to report."""
    kept = target != ignore_index
    if weight is None:
        return kept.sum()
    weights = weight.index_select(0, target.flatten().clamp(0, weight.shape[0] - 1))
    return torch.where(kept.flatten(), weights, 0.0).sum()


def reduce(losses: Tensor, reduction: str, divisor: Tensor | None) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if divisor is None else losses.sum() / divisor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dim: int | None,
    denominator: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    """The loss in at least float32."""
    soft = target.is_floating_point()
    x = _widen(classes_second(input, dim))
    target = _widen(classes_second(target, dim)) if soft else target.long()
    if weight is not None:
        weight = _widen(weight) if soft else weight.to(x.dtype)
    single = x.dim() == 1
    if single:
        x, target = x[None], target[None] if soft else target.reshape(1)

    kept = torch.ones_like(target.sum(1), dtype=torch.bool) if soft else target != ignore_index
    if not soft:
        x = torch.where(kept.unsqueeze(1), x, 0.0)
    z = _transform(x, logit_scale, softcap)
    loss = F.cross_entropy(
        z, target, weight, None, ignore_index, None, "none", label_smoothing=label_smoothing
    )
    if z_loss != 0.0:
        # Not logsumexp, whose gradient is lost when the logits share a large offset.
        top = z.detach().amax(1, keepdim=True)
        logsumexp = top.squeeze(1) + (z - top).exp().sum(1).log()
        loss = loss + torch.where(kept, z_loss * logsumexp.square(), 0.0)

    if reduction == "mean" and denominator is None:
        denominator = kept.sum() if soft else kept_weight(target, weight, ignore_index)
    return reduce(loss[0] if single else loss, reduction, denominator)


def token_stats(
    input: Tensor,
    target: Tensor,
    dim: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Log-likelihood, entropy and logsumexp."""
    input = _widen(input)  # once, so that the three gradients add up before they are rounded
    loss = cross_entropy(
        input, target, None, ignore_index, "none", 0.0, dim, None, logit_scale, softcap, 0.0
    )
    z = _transform(input, logit_scale, softcap)
    top = z.detach().amax(dim, keepdim=True)
    log_sum = (z - top).exp().sum(dim, keepdim=True).log()
    log_p = z - top - log_sum
    entropy = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0.0)).sum(dim)
    return -loss, entropy, (top + log_sum).squeeze(dim)


def divergence(input: Tensor, teacher: Tensor, dim: int, scale: float, reduction: str) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(input.dtype, teacher.dtype), torch.float32)
    log_p = F.log_softmax(input.to(dtype) * scale, dim)
    log_q = F.log_softmax(teacher.to(dtype) * scale, dim)
    p, q = log_p.exp(), log_q.exp()
    r = (log_p - log_q).masked_fill(q == 0, 0.0)
    # p - q sums to 0. Adding it makes every term non-negative, so nothing cancels between terms.
    excess = torch.where((r < 1) & (q != 0), q * torch.expm1(r.clamp(max=1.0)), p - q)
    loss = (excess - q * r).sum(dim)
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()
