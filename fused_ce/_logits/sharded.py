"""Losses on logits whose classes are split over ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import name_of_group
from .._device import is_autocast
from .._kernels.arguments import Options
from .._layout import position_shape
from .._options import (
    check_class_weight,
    check_expected_grad,
    check_flag,
    check_index_target,
    check_logits,
    check_reduction,
    check_sample_weight,
    class_dim,
    loss_dtype,
    make_options,
)
from .._parallel import exchange
from . import autograd
from .route import Mode, Plan, Shard, Spec, describe, look_up, route


def _plan(
    mode: Mode,
    options: Options,
    logits: Any,
    axis: int,
    reduction: str,
    dtype: torch.dtype,
    shard: Shard,
    inplace: bool,
) -> Plan:
    return route(mode, options, Spec(*logits), axis, reduction, dtype, shard=shard, inplace=inplace)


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
    group: "dist.ProcessGroup | None" = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = -1,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    expected_grad: float | Tensor | None = None,
    sample_weight: Tensor | None = None,
) -> Tensor:
    dim, name = class_dim(input.dim(), None) if dim is None else dim, name_of_group(group)
    with exchange.failing_together(name, input, _count_positions(input, target, dim)):
        check_logits("input", input)
        axis = class_dim(input.dim(), dim)
        shape = position_shape(input, axis)
        check_index_target(target, shape, input.device)
        check_sample_weight(sample_weight, shape, input.device)
        check_class_weight(weight, vocab_size, input.device)
        check_reduction(reduction, denominator, out_dtype)
        check_flag("inplace_backward", inplace_backward)
        check_expected_grad(expected_grad)
        exchange.check_supported((input, target), denominator)
        options = make_options(
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
        )
        options, columns = exchange.place_shard(options, vocab_start, vocab_size, input.shape[axis])
        dtype = loss_dtype(input.dtype, is_autocast(input.device), out_dtype)
        shard = Shard(name, columns)
        plan = look_up(
            _plan, options, describe(input), axis, reduction, dtype, shard, inplace_backward
        )
        inputs, plan = autograd.prepare(plan, input, target, weight, sample_weight, denominator)
    return autograd.by_position(autograd.apply(inputs, plan), plan)
