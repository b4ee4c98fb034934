"""What FSDP and DeepSpeed's ZeRO-3 need of a head whose product is put off until the loss."""

import sys
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._foreign import package_of


def is_fsdp_unit(module: nn.Module) -> bool:
    # By name, since importing FSDP is slow, and not every build of torch has it.
    names = ("FSDPModule", "FullyShardedDataParallel")
    return any(kind.__name__ in names for kind in type(module).__mro__)


def is_fsdp_hook(hook: Any) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith("torch.distributed.fsdp")


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """ZeRO-3 empties a parameter until it is gathered."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def is_zero_3_hook() -> bool:
    """Whether the caller is the identity that ZeRO-3 puts on each output, to gather the module's
    parameters in backward. The head's are gathered for the module that computes the loss."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals["__name__"].startswith("fused_ce."):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].startswith("deepspeed.")


def uncover_product(head: nn.Module) -> None:
    """ZeRO-3 replaces `F.linear` by an autograd function, within which nothing can be put off."""
    stock = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    if stock and package_of(F.linear) == "deepspeed":
        head.forward = types.MethodType(_linear, head)


def cover_product(module: nn.Module) -> None:
    if getattr(vars(module).get("forward"), "__func__", None) is _linear:
        del module.forward


def _linear(head: nn.Linear, input: Tensor) -> Tensor:
    return torch.ops.aten.linear(input, head.weight, head.bias)
