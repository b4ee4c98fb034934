"""Cross-entropy on logits whose classes are split over ranks."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import name_of_group
from .._device import is_autocast
from .._inplace import claim, sharers_allowed
from .._kernels import operators
from .._kernels.arguments import Inputs, Options
from .._kernels.choice import choose_for
from .._layout import fold, position_shape
from .._options import (
    check_index_options,
    check_index_target,
    check_logits,
    check_options,
    check_sample_weight,
    class_dim,
    flat,
    flat_if_given,
    loss_dtype,
    make_options,
    on_device,
)
from . import exchange


class _Plan(NamedTuple):
    backend: str
    options: Options
    reduction: str
    dtype: torch.dtype
    group: str
    columns: int  # without the padding
    sharers: float


def _unpadded(tensor: Tensor, plan: _Plan) -> Tensor:
    return tensor if plan.columns == tensor.shape[-1] else tensor[..., : plan.columns]


class ShardedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        sample_weight: Tensor | None,
        denominator: Tensor | None,
        plan: _Plan,
    ) -> Tensor:
        inputs = Inputs(_unpadded(logits, plan), target, None, weight, sample_weight, denominator)
        found = operators.sharded_forward(
            plan.backend, inputs, plan.options, reduction=plan.reduction, group=plan.group
        )
        divisor = denominator if found.mean_divisor is None else found.mean_divisor
        ctx.save_for_backward(logits, target, weight, sample_weight, divisor, found.stats)
        ctx.plan = plan
        return found.value if found.value.dtype == plan.dtype else found.value.to(plan.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        exchange.refuse_higher_order()
        (logits, target, weight, sample_weight, divisor, stats), plan = ctx.saved_tensors, ctx.plan
        gradient, upstream = claim(logits, plan.sharers), upstream.to(stats.dtype).contiguous()
        real = _unpadded(logits, plan)
        inputs = Inputs(real, target, None, weight, sample_weight, divisor)
        call = (plan.backend, inputs, plan.options)
        if real.numel() == 0:
            gradient = torch.zeros_like(logits)
        elif gradient is None and plan.columns == logits.shape[-1]:
            gradient = operators.backward(*call, stats=stats, upstream=upstream)
        else:
            gradient = torch.empty_like(logits) if gradient is None else gradient
            gradient[..., plan.columns :] = 0
            out = _unpadded(gradient, plan)
            operators.backward_into(*call, stats=stats, upstream=upstream, gradient=out)
        return gradient, *[None] * 5


def _count_positions(input: Tensor, target: Tensor, dim: object) -> int:
    """The size of this rank's message, which has to be right even when an argument is not."""
    if not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        return target.numel()
    return math.prod(position_shape(input, dim % input.dim()))


def sharded_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "dist.ProcessGroup | None",
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dim: int | None,
    out_dtype: torch.dtype | None,
    denominator: float | Tensor | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    inplace_backward: bool = False,
    expected_grad: float | Tensor | None = None,
    sample_weight: Tensor | None = None,
) -> Tensor:
    dim, name = class_dim(input, None) if dim is None else dim, name_of_group(group)
    with exchange.failing_together(name, input, _count_positions(input, target, dim)):
        check_logits("input", input)
        axis = class_dim(input, dim)
        shape = position_shape(input, axis)
        check_index_target(target, shape, input.device)
        check_sample_weight(sample_weight, shape, input.device)
        check_options(
            reduction,
            out_dtype=out_dtype,
            denominator=denominator,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            inplace_backward=inplace_backward,
            expected_grad=expected_grad,
        )
        check_index_options(
            weight, vocab_size, input.device, ignore_index, reduction, label_smoothing
        )
        exchange.check_supported((input, target), denominator)
        options = make_options(
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
        )
        options, columns = exchange.place_shard(options, vocab_start, vocab_size, input.shape[axis])
        backend = choose_for(input.device, input.dtype)[0]
        empty_shape = (target.numel(), input.shape[axis])
        logits = fold(input, axis) if input.numel() else input.reshape(empty_shape)
    dtype = loss_dtype(input.dtype, is_autocast(input.device), out_dtype)
    sharers = sharers_allowed(input, logits) if inplace_backward else 0
    loss = ShardedFunction.apply(
        logits,
        flat(target, torch.int64),
        flat_if_given(weight, input.dtype),
        flat_if_given(sample_weight, input.dtype),
        None if denominator is None else on_device(denominator, input),
        _Plan(backend, options, reduction, dtype, name, columns, sharers),
    )
    return loss.view(shape) if reduction == "none" else loss
