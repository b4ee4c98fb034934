"""What the functions of token statistics return."""

from typing import NamedTuple

import torch
from torch import Tensor


class TokenStats(NamedTuple):
    """One value per position, and `log_prob` per target. Only `prediction` has no gradient."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor


def from_rows(values: Tensor, prediction: Tensor, target: Tensor) -> TokenStats:
    """From K rows of log_prob, then entropy and logsumexp. `prediction` has the right shape."""

    def field(rows: Tensor, like: Tensor) -> Tensor:
        # A copy, so that changing one field in place does not invalidate the others for autograd.
        return rows.reshape(like.shape).clone(memory_format=torch.contiguous_format)

    if type(values) is Tensor:
        log_prob, entropy, logsumexp = values.split([values.shape[0] - 2, 1, 1])
    else:  # a DTensor cannot take the plain zeros that autograd gives an unused part
        log_prob, entropy, logsumexp = values[:-2], values[-2], values[-1]
    others = [field(each, prediction) for each in (entropy, logsumexp)]
    return TokenStats(field(log_prob.movedim(0, -1), target), others[0], others[1], prediction)
