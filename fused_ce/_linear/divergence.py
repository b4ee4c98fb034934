"""The divergence between two linear heads, without holding either's logits."""

import torch
from torch import Tensor

from .._autograd import needs_gradient, needs_plain_torch
from .._compat import replace
from .._kernels.arguments import DIVERGENCE, statistics_dtype
from .._options import (
    check_mask,
    check_reduction,
    make_options,
    on_device,
    target_from_mask,
)
from .arguments import LinearInputs
from .autograd import LinearPlan, composed, run
from .head import (
    TEACHER,
    check_chunking,
    check_head,
    check_matrix,
    checked_logits_dtype,
    flatten_positions,
    plan_chunks,
)


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    target_input: Tensor,
    target_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    target_bias: Tensor | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    target_logit_scale: float = 1.0,
    target_softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`kl_div_with_logits` of a student's head and a target's, in chunks.

    The heads share their positions and classes, and may differ in width and dtype. The temperature
    comes after each head's scale and cap. The target gets no gradient.
    """
    dtype = check_head(input, linear_weight, linear_bias)
    teacher_dtype = check_head(target_input, target_weight, target_bias, TEACHER)
    _check_pair(input, linear_weight, target_input, target_weight)
    options = make_options(
        DIVERGENCE,
        temperature=temperature,
        beta=beta,
        logit_scale=logit_scale,
        softcap=softcap,
        target_logit_scale=target_logit_scale,
        target_softcap=target_softcap,
    )
    check_reduction(reduction, denominator)
    check_mask(mask, input.shape[:-1], input.device)
    check_chunking(chunk_size, logits_dtype)
    for each in (dtype, teacher_dtype):
        checked_logits_dtype(each, logits_dtype)

    fallback_reason = needs_plain_torch(
        input, linear_weight, linear_bias, target_input, target_weight, target_bias, mask
    )
    if needs_gradient(denominator):
        fallback_reason = "the kernels give no gradient for the denominator"
    if teacher_dtype == torch.float64 and dtype != torch.float64:
        fallback_reason = f"the kernels do not take {teacher_dtype}"
    hidden = flatten_positions(input)
    if mask is None and hidden.shape[0] == 0:  # so that backward knows that no row counts
        mask = hidden.new_ones(0, dtype=torch.bool)
    if reduction == "mean" and denominator is None:
        denominator = hidden.shape[0] if mask is None else mask.sum()
    chunking = plan_chunks(input, dtype, logits_dtype, chunk_size, fallback_reason)
    plan = LinearPlan(
        replace(chunking, teacher_dtype=teacher_dtype),
        options,
        reduction,
        statistics_dtype(dtype),
        divisor=None if denominator is None else on_device(denominator, input),
    )
    inputs = LinearInputs(
        hidden,
        linear_weight,
        linear_bias,
        None if mask is None else target_from_mask(mask),
        teacher_hidden=flatten_positions(target_input.detach()),
        teacher_weight=target_weight.detach(),
        teacher_bias=None if target_bias is None else target_bias.detach(),
    )
    loss = composed(inputs, plan)[0] if fallback_reason else run(inputs, plan).loss
    assert loss is not None
    return loss.view(input.shape[:-1]) if reduction == "none" else loss


def _check_pair(input: Tensor, weight: Tensor, target_input: Tensor, target_weight: Tensor) -> None:
    check_matrix("linear_weight", weight)
    check_matrix("target_weight", target_weight)
    if target_input.shape[:-1] != input.shape[:-1] or target_input.device != input.device:
        raise ValueError(
            f"target_input must have input's positions {tuple(input.shape[:-1])} on "
            f"{input.device}, not {tuple(target_input.shape[:-1])} on {target_input.device}"
        )
    if target_weight.shape[0] != weight.shape[0]:
        raise ValueError(
            f"target_weight has {target_weight.shape[0]} classes, "
            f"but linear_weight has {weight.shape[0]}. If one head only pads the same vocabulary, "
            f"slice it and its bias with [:{min(weight.shape[0], target_weight.shape[0])}]"
        )
