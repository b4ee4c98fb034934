"""The loss as a public autograd function, for users to call or to subclass."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor

from .._autograd import PLAIN_TYPES, differentiate, needs_plain_torch
from .._device import is_autocast
from .._kernels.choice import use_backend
from .._layout import unfold
from .._saved import restore, save
from .autograd import FusedLoss, by_position, prepare
from .cross_entropy import SIGNATURE, cross_entropy, plan_of, with_guess
from .route import Path

_NAMES = tuple(SIGNATURE.parameters)
_DIFFERENTIABLE = ("input", "target", "weight", "denominator")


class _TracedThroughApply(type(torch.autograd.Function)):  # type: ignore[misc]
    """Dynamo skips an overridden `apply` unless the class has a metaclass of its own."""


class FusedCrossEntropyFunction(torch.autograd.Function, metaclass=_TracedThroughApply):
    """`cross_entropy` as an autograd function, to call or to subclass.

    `apply` and `forward` take the arguments of `cross_entropy`, all by position if you like.
    `backward` returns one gradient for each of them, in that order.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is FusedCrossEntropyFunction and (
            torch.compiler.is_compiling()
            or not torch.is_grad_enabled()
            or needs_plain_torch(*args, *kwargs.values())
        ):
            return cross_entropy(**dict(zip(_NAMES, args, strict=False)), **kwargs)
        if kwargs:  # autograd follows only positional arguments
            bound = inspect.signature(cls.forward).bind(None, *args, **kwargs)
            bound.apply_defaults()
            (_, *positional), kwargs = bound.args, bound.kwargs
            args = tuple(positional)
        return super().apply(*args, **kwargs)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        dim: int | None = None,
        out_dtype: torch.dtype | None = None,
        denominator: float | Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
        expected_grad: float | Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        call = {name: value for name, value in dict(locals()).items() if name in _NAMES}
        # With grad, so that the plan is the caller's, and saved views lead back to the input.
        with torch.enable_grad():
            plan = plan_of(call) if type(input) in PLAIN_TYPES else None
            if plan is None or plan.path is not Path.OPERATORS:
                return _forward_in_torch(ctx, call)
            plan = with_guess(plan, expected_grad, input.device) if plan.two_pass else plan
            inputs, plan = prepare(plan, input, target, weight, sample_weight, denominator)
        ctx.call, ctx.shape = None, tuple(input.shape)
        # Autograd would refuse `loss *= k` on a view.
        return by_position(FusedLoss.forward(ctx, *inputs, plan), plan).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if ctx.call is None:
            flat = upstream.reshape(-1) if ctx.plan.reduction == "none" else upstream
            gradient, *_ = FusedLoss.backward(ctx, flat)
            found = {"input": unfold(gradient, ctx.shape, ctx.plan.axis)}
        else:
            found = _backward_in_torch(ctx, upstream)
        return tuple(found.get(name) for name in _NAMES)


def _forward_in_torch(ctx: Any, call: dict[str, Any]) -> Tensor:
    loss = cross_entropy(**call).detach()
    tensors = {name: x for name, x in call.items() if isinstance(x, Tensor)}
    save(ctx, *tensors.values())
    ctx.names, ctx.call = list(tensors), call | dict.fromkeys(tensors)
    ctx.autocast = is_autocast(loss.device)
    return loss


def _backward_in_torch(ctx: Any, upstream: Tensor) -> dict[str, Tensor]:
    """Repeats forward, as it ran: under its autocast, and on torch operations."""
    tensors = dict(zip(ctx.names, restore(ctx), strict=True))
    inputs = {k: x for k, x in tensors.items() if k in _DIFFERENTIABLE and x.requires_grad}
    if not inputs:
        return {}

    def loss(**new: Tensor) -> Tensor:
        kind = upstream.device.type
        with torch.autocast(kind) if ctx.autocast else contextlib.nullcontext():
            return cross_entropy(**ctx.call | tensors | new)

    with use_backend("torch"):
        return differentiate(loss, inputs, upstream)
