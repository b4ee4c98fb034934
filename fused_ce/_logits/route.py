"""Where a call on logits runs. Each call is routed once, and `explain` reads the same route."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd import needs_gradient, needs_plain_torch
from .._device import policy_for
from .._kernels.choice import KERNEL_DTYPES, choose, choose_for


class Path(enum.Enum):
    OPERATORS = enum.auto()  # our autograd function, on any backend
    COMPOSED = enum.auto()  # differentiable torch operations
    SHARDED = enum.auto()  # a DTensor's own columns on each rank
    STOCK = enum.auto()  # torch's own loss


class Route(NamedTuple):
    path: Path
    backend: str
    reason: str


def _too_small_for_blocks(logits: Tensor, axis: int) -> bool:
    """torch's softmax loses small terms from a long float32 sum, so those stay in blocks."""
    accurate = logits.dtype == torch.float64 or logits.shape[axis] <= 16
    return accurate and logits.numel() <= policy_for(logits.device).few_elements


def route_for(
    logits: Tensor,
    axis: int,
    operands: tuple[Tensor | None, ...],
    constants: tuple[object, ...] = (),
) -> Route:
    """For checked arguments. The operators give no gradient for the `constants`."""
    if logits.numel() == 0:
        return Route(Path.COMPOSED, "torch", "the input is empty, so there is no kernel to run")
    obstacle = needs_plain_torch(logits, *operands, *constants)
    for dtype in [tensor.dtype for tensor in (logits, *operands) if tensor is not None]:
        # The torch backend's operators work in float64 for logits in float64.
        if dtype.is_floating_point and dtype not in KERNEL_DTYPES and logits.dtype != torch.float64:
            obstacle = f"the kernels do not take {dtype}"
    if obstacle is None and needs_gradient(*constants):
        obstacle = "the kernels give no gradient for the target, weight or denominator"
    if obstacle is not None:
        return Route(Path.COMPOSED, *choose(logits.device, obstacle))
    backend, reason = choose_for(logits.device, logits.dtype)
    # The compiler fuses torch operations better than the torch backend can.
    whole = backend == "torch" and (
        torch.compiler.is_compiling() or _too_small_for_blocks(logits, axis)
    )
    return Route(Path.COMPOSED if whole else Path.OPERATORS, backend, reason)
