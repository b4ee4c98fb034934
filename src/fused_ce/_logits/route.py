"""Where a call on logits runs. Each call is routed once, and `explain` reads the same route."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd import needs_gradient, needs_plain_torch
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


def route_for(
    logits: Tensor, operands: tuple[Tensor | None, ...], constants: tuple[object, ...] = ()
) -> Route:
    """For checked arguments. The operators give no gradient for the `constants`."""
    if logits.numel() == 0:
        return Route(Path.COMPOSED, "torch", "the input is empty, so there is no kernel to run")
    obstacle = needs_plain_torch(logits, *operands, *constants)
    for tensor in (logits, *operands):
        floating = tensor is not None and tensor.is_floating_point()
        # The torch backend's operators work in float64 for logits in float64.
        if floating and tensor.dtype not in KERNEL_DTYPES and logits.dtype != torch.float64:  # type: ignore[union-attr]
            obstacle = f"the kernels do not take {tensor.dtype}"  # type: ignore[union-attr]
    if obstacle is None and needs_gradient(*constants):
        obstacle = "the kernels give no gradient for the target, weight or denominator"
    if obstacle is not None:
        return Route(Path.COMPOSED, *choose(logits.device, obstacle))
    backend, reason = choose_for(logits.device, logits.dtype)
    # The compiler fuses torch operations better than the torch backend can.
    fusible = backend == "torch" and torch.compiler.is_compiling()
    return Route(Path.COMPOSED if fusible else Path.OPERATORS, backend, reason)
