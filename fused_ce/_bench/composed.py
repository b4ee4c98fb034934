"""Our functions as people compose them from torch's operations, to be timed beside ours."""

import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    logits = _wide(logits) if options.get("out_dtype") else logits
    z = cap * torch.tanh(logits / cap) if (cap := options.get("softcap")) else logits
    loss = F.cross_entropy(z, target, label_smoothing=options.get("label_smoothing", 0.0))
    z_loss = options.get("z_loss")
    return loss + z_loss * z.logsumexp(-1).square().mean() if z_loss else loss


def causal_lm_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The steps of the stock loss function in transformers."""
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:]
    return F.cross_entropy(_wide(logits).flatten(0, 1), shifted.flatten())


def token_stats(logits: Tensor, target: Tensor) -> Any:
    log_p = _wide(logits).log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return SimpleNamespace(log_prob=log_p.gather(1, target[:, None])[:, 0], entropy=entropy)


def kl_div_with_logits(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1).mean()

    log_s, log_t = _wide(student).log_softmax(-1), _wide(teacher).log_softmax(-1)
    if beta in (0, 1):
        return kl(log_s, log_t) if beta else kl(log_t, log_s)
    log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
    return beta * kl(log_t, log_m) + (1 - beta) * kl(log_s, log_m)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def linear_token_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    return token_stats(F.linear(hidden, weight), target)


def linear_kl_div(*heads: Tensor, beta: float) -> Tensor:
    return kl_div_with_logits(F.linear(*heads[:2]), F.linear(*heads[2:]), beta)


def linear_top_k(hidden: Tensor, weight: Tensor, k: int, target: Tensor) -> Any:
    """With no rank, which would take another pass."""
    return SimpleNamespace(log_prob=_wide(F.linear(hidden, weight)).log_softmax(-1).topk(k).values)
