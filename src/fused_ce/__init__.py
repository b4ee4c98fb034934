"""A fused, drop-in cross-entropy loss for PyTorch."""

from . import distributed, integrations
from ._backends import use_backend
from ._cross_entropy import FusedCrossEntropyFunction, cross_entropy, explain
from ._linear import linear_cross_entropy
from ._modules import CrossEntropyLoss, LinearCrossEntropyLoss
from ._token_losses import TokenStats, kl_div_with_logits, token_stats

__version__ = "0.1.0"
__all__ = [
    "CrossEntropyLoss",
    "FusedCrossEntropyFunction",
    "LinearCrossEntropyLoss",
    "TokenStats",
    "cross_entropy",
    "distributed",
    "explain",
    "integrations",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "token_stats",
    "use_backend",
]
