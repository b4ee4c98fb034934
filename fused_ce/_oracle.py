"""The right answers: each public loss by its definition, in the dtype given, which is float64.

`fused-ce check`, the benchmark and the tests hold the product to these. They share no code with
it. Keywords that change only how a result is computed or rounded are accepted as `hints`.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class TokenStats(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor


class TopK(NamedTuple):
    classes: Tensor
    log_prob: Tensor
    rank: Tensor | None


def transformed(
    x: Tensor, logit_scale: float = 1.0, softcap: float | None = None, temperature: float = 1.0
) -> Tensor:
    z = x if logit_scale == 1 else x * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    return z if temperature == 1 else z / temperature


def log_softmax(z: Tensor) -> Tensor:
    """Over the last dimension. Unlike torch's, it and its gradient stay exact on confident rows.

    The top class's term is 1, so it is left out of the sum and `log1p` puts it back.
    """
    top, top_class = z.max(-1, keepdim=True)
    gaps = (z - top).scatter_(-1, top_class, 0)
    others = gaps.scatter(-1, top_class, -math.inf).exp_().sum(-1, keepdim=True)
    # A row whose top is not finite has no softmax, and `0 * top` makes it NaN.
    return gaps - (others + 0 * top).log1p()


def _kept_rows(z: Tensor, kept: Tensor) -> Tensor:
    """Whatever another row holds, it reaches neither a result nor a gradient."""
    return z.where(kept[..., None], 0)


def _reduce(losses: Tensor, reduction: str, denominator: Tensor | float) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / denominator if reduction == "mean" else losses.sum()


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    denominator: Tensor | float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    **hints: object,
) -> Tensor:
    dim = min(1, x.dim() - 1) if dim is None else dim
    soft, x = target.shape == x.shape, x.movedim(dim, -1)
    kept = torch.ones_like(x[..., 0], dtype=torch.bool) if soft else target.long() != ignore_index
    z = transformed(x if soft else _kept_rows(x, kept), logit_scale, softcap)
    terms = log_softmax(z) if weight is None else log_softmax(z) * weight
    counts = kept.to(z.dtype)
    if soft:
        losses = -(terms * target.movedim(dim, -1)).sum(-1)
    else:
        index = target.long().where(kept, 0)
        losses = -terms.gather(-1, index[..., None])[..., 0]
        counts = counts if weight is None else counts * weight[index]
    if label_smoothing > 0:
        losses = (1 - label_smoothing) * losses - label_smoothing * terms.mean(-1)
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1).square()
    if sample_weight is not None:
        factors = sample_weight.where(kept, 0)
        losses, counts = losses * factors, counts * factors
    total = counts.sum() if denominator is None else denominator
    return _reduce(losses.where(kept, 0), reduction, total)


def token_stats(
    x: Tensor,
    target: Tensor,
    dim: int = -1,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    **hints: object,
) -> TokenStats:
    """For one target at each position, or K."""
    z = transformed(x.movedim(dim, -1), logit_scale, softcap, temperature)
    log_p, several = log_softmax(z), target if target.dim() == x.dim() else target[..., None]
    kept = several != ignore_index
    log_prob = log_p.gather(-1, several * kept).where(kept, 0).view(target.shape)
    entropy = -(log_p.exp() * log_p.nan_to_num(neginf=0)).sum(-1)
    return TokenStats(log_prob, entropy, z.logsumexp(-1), z.argmax(-1))


def kl_div_with_logits(
    student: Tensor,
    teacher: Tensor,
    dim: int = -1,
    temperature: float = 1.0,
    reduction: str = "mean",
    beta: float = 0.0,
    mask: Tensor | None = None,
    denominator: Tensor | float | None = None,
    **hints: object,
) -> Tensor:
    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return (log_p.exp() * torch.where(log_p.isneginf(), 0, log_p - log_q)).sum(-1)

    sides = [transformed(x.movedim(dim, -1), temperature=temperature) for x in (student, teacher)]
    kept = torch.ones_like(sides[0][..., 0], dtype=torch.bool) if mask is None else mask
    log_s, log_t = (log_softmax(_kept_rows(z, kept)) for z in sides)
    if beta in (0, 1):
        losses = kl(log_s, log_t) if beta else kl(log_t, log_s)
    else:
        log_m = (beta * log_t.exp() + (1 - beta) * log_s.exp()).clamp(min=1e-300).log()
        losses = beta * kl(log_t, log_m) + (1 - beta) * kl(log_s, log_m)
    return _reduce(losses, reduction, kept.sum() if denominator is None else denominator)


def _head(hidden: Tensor, weight: Tensor, target: Tensor | None, options: dict[str, Any]) -> Tensor:
    """The logits without the padding, and at -inf for an excluded class that is no target."""
    logits = F.linear(hidden, weight, options.get("linear_bias"))[..., : options.get("vocab_size")]
    if (exclude := options.get("exclude")) is None:
        return logits

    def among(ids: Tensor) -> Tensor:
        ids = ids.long() if ids.dim() == logits.dim() else ids.long()[..., None]
        flags = F.pad(torch.zeros_like(logits, dtype=torch.bool), (1, 0))
        return flags.scatter(-1, ids.clamp(min=-1) + 1, True)[..., 1:]

    ignored = options.get("ignore_index", -100)
    own = exclude[..., :0] if target is None else target.long().masked_fill(target == ignored, -1)
    return logits.masked_fill(among(exclude) & ~among(own), -math.inf)


def linear_token_stats(
    hidden: Tensor, weight: Tensor, target: Tensor, **options: Any
) -> TokenStats:
    logits = _head(hidden, weight, target, options)
    log_prob, entropy, logsumexp, prediction = token_stats(logits, target.long(), **options)
    kept = (target != options.get("ignore_index", -100)).view(*hidden.shape[:-1], -1).any(-1)
    return TokenStats(log_prob, entropy * kept, logsumexp * kept, prediction.where(kept, -1))


def linear_cross_entropy(
    hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Any:
    loss = cross_entropy(_head(hidden, linear_weight, target, options), target, dim=-1, **options)
    if not options.get("return_stats"):
        return loss
    with torch.no_grad():
        return loss, linear_token_stats(hidden, linear_weight, target, **options)


def linear_kl_div(
    hidden: Tensor, weight: Tensor, target_hidden: Tensor, target_weight: Tensor, **options: Any
) -> Tensor:
    def capped(logits: Tensor, side: str) -> Tensor:
        scale, cap = options.get(f"{side}logit_scale", 1.0), options.get(f"{side}softcap")
        return transformed(logits[..., : options.get("vocab_size")], scale, cap)

    student = capped(F.linear(hidden, weight, options.get("linear_bias")), "")
    teacher = capped(F.linear(target_hidden, target_weight, options.get("target_bias")), "target_")
    if (labels := options.get("labels")) is None:
        return kl_div_with_logits(student, teacher, **options)
    mask = (labels != -100) & options.pop("mask", True)
    how = {name: options[name] for name in ("reduction", "denominator") if name in options}
    hard = cross_entropy(student, labels.long().where(mask, -100), dim=-1, **how)
    soft = kl_div_with_logits(student, teacher, mask=mask, **options)
    return options.get("kl_weight", 1.0) * soft + options.get("ce_weight", 1.0) * hard


def linear_top_k(
    hidden: Tensor, weight: Tensor, k: int, target: Tensor | None = None, **options: Any
) -> TopK:
    logits = _head(hidden, weight, target, options).detach()
    # Sorted before the cap, which rounds large logits to one value.
    ordered, order = logits.sort(descending=True, stable=True)
    classes, rank = order.masked_fill(ordered == -math.inf, -100)[..., :k], None
    if target is not None:
        kept = target != options.get("ignore_index", -100)
        classes = classes.where(kept[..., None], -100)
        rank = (order == target[..., None]).long().argmax(-1).where(kept, -1)
    stats = token_stats(logits, classes, **options | {"ignore_index": -100})
    return TopK(classes, stats.log_prob, rank)
