"""Token statistics and KL divergence, from the same sweeps as the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import reference
from .._kernels.choice import choose, obstacle_in
from .._kernels.operators import DIVERGENCE, TOKEN_STATS, Scalars
from .._layout import fold, fold_like, position_shape
from .._logits.autograd import Plan, Sweep
from .._options import (
    check_index_target,
    check_integer,
    check_logits,
    check_number,
    check_options,
    check_reduction,
    class_dim,
)


class TokenStats(NamedTuple):
    """One value per position. All but `prediction` are differentiable."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor


def _class_dim(input: Tensor, dim: int) -> int:
    check_logits("input", input)
    check_integer("dim", dim)
    axis = class_dim(input, dim)
    if input.shape[axis] == 0:
        raise ValueError(f"input has no classes along dim {dim}")
    return axis


def _backend(input: Tensor, second: Tensor) -> str:
    return choose(input.device, obstacle_in(input, second))[0] if input.numel() else "torch"


def token_stats(
    input: Tensor,
    target: Tensor,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> TokenStats:
    """Each position's log-likelihood, entropy, logsumexp and first maximum, from one read.

    The values are float32, or float64 from float64. At an ignored position `log_prob` is 0, and
    the others are computed as usual.
    """
    axis = _class_dim(input, dim)
    shape = position_shape(input, axis)
    check_index_target(target, shape, input.device)
    check_integer("ignore_index", ignore_index)
    check_options("none", logit_scale=logit_scale, softcap=softcap)
    backend = _backend(input, target)
    if backend == "torch":
        fields = reference.token_stats(input, target, axis, ignore_index, logit_scale, softcap)
        return TokenStats(*fields, input.argmax(axis))
    scalars = Scalars(TOKEN_STATS, int(ignore_index), 0.0, float(logit_scale), float(softcap or 0))
    plan = Plan(backend, scalars, "none", (3, *shape), torch.float32)
    indices = target.long().contiguous()
    values, prediction = Sweep.apply(fold(input, axis), indices, None, None, None, None, plan)
    # Copies, so that changing one field in place does not invalidate the others for autograd.
    return TokenStats(values[0].clone(), values[1].clone(), values[2].clone(), prediction)


def kl_div_with_logits(
    input: Tensor,
    target_logits: Tensor,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    reduction: str = "mean",
) -> Tensor:
    """KL(softmax(target_logits / T) ‖ softmax(input / T)), with no T² factor.

    "mean" averages over positions. The result is float32, or float64 from float64.
    """
    axis = _class_dim(input, dim)
    check_logits("target_logits", target_logits)
    if target_logits.shape != input.shape or target_logits.device != input.device:
        raise ValueError(
            f"target_logits must match input's shape {tuple(input.shape)} and device "
            f"{input.device}, not {tuple(target_logits.shape)} on {target_logits.device}"
        )
    check_number("temperature", temperature)
    check_reduction(reduction)
    scale = 1 / float(temperature)
    backend = _backend(input, target_logits)
    if backend == "torch":
        return reference.divergence(input, target_logits, axis, scale, reduction)
    logits = fold(input, axis)
    teacher = fold_like(target_logits, axis, logits)
    if teacher is logits:
        teacher = teacher.view_as(teacher)  # dynamo refuses one tensor as two arguments
    shape = position_shape(input, axis) if reduction == "none" else ()
    plan = Plan(backend, Scalars(DIVERGENCE, scale=scale), reduction, shape, torch.float32)
    return Sweep.apply(logits, None, teacher, None, None, None, plan)
