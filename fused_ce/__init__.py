"""A fused, drop-in cross-entropy loss for PyTorch."""

from . import _pickles, distributed, integrations
from ._kernels.choice import use_backend
from ._linear.cross_entropy import linear_cross_entropy
from ._linear.divergence import linear_kl_div
from ._linear.ranking import TopK
from ._linear.token_stats import linear_token_stats
from ._linear.top_k import linear_top_k
from ._logits.cross_entropy import cross_entropy, explain
from ._logits.divergence import kl_div_with_logits
from ._logits.function import FusedCrossEntropyFunction
from ._logits.token_stats import TokenStats, token_stats
from ._modules import CrossEntropyLoss, LinearCrossEntropyLoss
from ._patch import patch_torch

__version__ = "0.3.0"
__all__ = [
    "CrossEntropyLoss",
    "FusedCrossEntropyFunction",
    "LinearCrossEntropyLoss",
    "TokenStats",
    "TopK",
    "cross_entropy",
    "distributed",
    "explain",
    "integrations",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_token_stats",
    "linear_top_k",
    "patch_torch",
    "token_stats",
    "use_backend",
]

_pickles.restore_old_names()
