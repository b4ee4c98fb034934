"""The losses as people compose them from torch's operations, to be timed beside ours."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .peers import policy_loss

SOFTCAP = 30.0


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def causal(logits: Tensor, labels: Tensor) -> Tensor:
    """The steps of the stock loss function in transformers."""
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:]
    return F.cross_entropy(_wide(logits).flatten(0, 1), shifted.flatten())


def policy(logits: Tensor, target: Tensor, entropy: bool = True) -> Tensor:
    log_p = _wide(logits).log_softmax(-1)
    entropies = -(log_p.exp() * log_p).sum(-1) if entropy else None
    return policy_loss(log_p.gather(1, target[:, None])[:, 0], entropies)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1).mean()

    log_s, log_t = _wide(student).log_softmax(-1), _wide(teacher).log_softmax(-1)
    if beta in (0, 1):
        return kl(log_s, log_t) if beta else kl(log_t, log_s)
    log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
    return beta * kl(log_t, log_m) + (1 - beta) * kl(log_s, log_m)


def capped(
    logits: Tensor, target: Tensor, z_loss: float = 0.0, label_smoothing: float = 0.0
) -> Tensor:
    z = SOFTCAP * torch.tanh(_wide(logits) / SOFTCAP)
    loss = F.cross_entropy(z, target, label_smoothing=label_smoothing)
    return loss + z_loss * z.logsumexp(-1).square().mean()
