"""When backward may write the gradient over the logits."""

import torch
from torch import Tensor

from . import _compat
from ._layout import overlaps_itself


def aliases_allowed(input: Tensor, logits: Tensor) -> int:
    """Decides in forward: with how many tensors on their memory may the logits be overwritten?

    `logits` is the folded `input`. 0 means never.
    """
    root = _compat.root_of(input)
    if type(input) is not Tensor or overlaps_itself(logits):
        return 0
    # A leaf may be a weight, unless the caller hands over the very tensor. Reentrant checkpointing
    # makes such leaves of its inputs.
    if root.is_leaf and (root is not input or _compat.may_be_in_backward()):
        return 0
    return len({id(tensor) for tensor in (root, input, logits)})


def claim(logits: Tensor, aliases: int) -> Tensor | None:
    """Decides in backward: the logits' memory, or None if something else still holds it."""
    if not aliases or torch.compiler.is_compiling():  # compiled autograd plans its own buffers
        return None
    # Autograd now raises if it needs them again. Whatever it cannot see holds a tensor of its own.
    torch.autograd.graph.increment_version(logits)
    return logits.detach() if _compat.tensors_on_storage(logits) <= aliases else None
