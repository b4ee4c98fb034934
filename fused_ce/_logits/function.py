"""The loss as a public autograd function, for users to call or to subclass."""

import inspect
from typing import Any

import torch
from torch import Tensor

from .._autograd import differentiate, needs_plain_torch
from .._compat import replace
from .._layout import unfold
from .._options import class_dim
from .autograd import run_backward, run_forward
from .call import Call, checked
from .cross_entropy import cross_entropy, follow, positions_of, prepare, route
from .route import Path, Route

_DIFFERENTIABLE = ("input", "target", "weight", "denominator")


class _TracedThroughApply(type(torch.autograd.Function)):  # type: ignore[misc]
    """Dynamo skips an overridden `apply` unless the class has a metaclass of its own."""


class FusedCrossEntropyFunction(torch.autograd.Function, metaclass=_TracedThroughApply):
    """`apply` and `forward` take the arguments of `cross_entropy`.

    `backward` returns one gradient for each of them, in that order.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is FusedCrossEntropyFunction and (
            torch.compiler.is_compiling()
            or not torch.is_grad_enabled()
            or needs_plain_torch(*args, *kwargs.values())
        ):
            return cross_entropy(**Call(*args, **kwargs)._asdict())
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
        call = checked(
            Call(
                input, target, weight, size_average, ignore_index, reduce, reduction,
                label_smoothing, dim, out_dtype, denominator, logit_scale, softcap, z_loss,
                inplace_backward, expected_grad, sample_weight,
            )
        )  # fmt: skip
        # With grad, so that the route is the caller's, and saved views lead back to the input.
        with torch.enable_grad():
            ctx.route = found = route(call)
            if found.path is Path.OPERATORS:
                inputs, plan = prepare(call, found.backend)
            else:
                return _forward_in_torch(ctx, found, call)
        ctx.layout = tuple(input.shape), class_dim(input, dim)
        loss = run_forward(ctx, inputs, plan)
        # Autograd would refuse `loss *= k` on a view.
        return loss.view(positions_of(call)).detach() if call.reduction == "none" else loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if ctx.route.path is Path.OPERATORS:
            flat = upstream.reshape(-1) if ctx.plan.reduction == "none" else upstream
            gradient, _ = run_backward(ctx, flat, of_logits=True, of_teacher=False)
            assert gradient is not None
            found = {"input": unfold(gradient, *ctx.layout)}
        else:
            found = _backward_in_torch(ctx, upstream)
        return tuple(found.get(name) for name in Call._fields)


def _forward_in_torch(ctx: Any, found: Route, call: Call) -> Tensor:
    tensors = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
    ctx.save_for_backward(*tensors.values())
    ctx.names, ctx.call = list(tensors), replace(call, **dict.fromkeys(tensors))
    return follow(found, call).detach()


def _backward_in_torch(ctx: Any, upstream: Tensor) -> dict[str, Tensor]:
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    learners = {k: x for k, x in tensors.items() if k in _DIFFERENTIABLE and x.requires_grad}
    if not learners:
        return {}
    call = replace(ctx.call, **tensors)
    return differentiate(lambda **new: follow(ctx.route, replace(call, **new)), learners, upstream)
