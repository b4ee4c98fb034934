"""The divergence between two linear heads, without holding either's logits."""

from typing import cast

import torch
from torch import Tensor

from .._compat import replace, same_shape
from .._kernels.arguments import DIVERGENCE, statistics_dtype
from .._options import check_index_target, check_mask, check_number, check_reduction, on_device
from .autograd import run
from .call import Call, Reduction
from .head import (
    TEACHER,
    check_head,
    check_logits_dtype,
    check_matrix,
    check_vocab_size,
    checked_call,
)

_OF_THE_HEADS = (
    *("linear_bias", "logits_dtype", "chunk_size", "vocab_size", "temperature", "beta"),
    *("logit_scale", "softcap", "target_logit_scale", "target_softcap"),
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
    vocab_size: int | None = None,
    labels: Tensor | None = None,
    kl_weight: float = 1.0,
    ce_weight: float = 1.0,
) -> Tensor:
    """`kl_div_with_logits` of a student's head and a target's, in chunks.

    The heads share their positions and classes, and may differ in width and dtype. The temperature
    comes after each head's scale and cap. The target gets no gradient.

    With `labels`, each position's value is `kl_weight` times the divergence plus `ce_weight` times
    the student's cross-entropy, which takes no temperature. A label of -100 masks its position.
    Rows of either weight from `vocab_size` on are padding.
    """
    head = {name: value for name, value in dict(locals()).items() if name in _OF_THE_HEADS}
    call, options = checked_call(input, linear_weight, DIVERGENCE, **head)
    teacher_dtype = check_head(target_input, target_weight, target_bias, TEACHER)
    check_logits_dtype(teacher_dtype, logits_dtype)
    _check_pair(call, target_input, target_weight, vocab_size)
    check_reduction(reduction, denominator)
    check_mask(mask, input.shape[:-1], input.device)
    soft = check_number("kl_weight", kl_weight, zero_allowed=True)
    hard = check_number("ce_weight", ce_weight, zero_allowed=True)
    target = mix = None
    if labels is not None:
        check_index_target(labels, input.shape[:-1], input.device, name="labels")
        target, mix = labels.long(), torch.stack([on_device(soft, input), on_device(hard, input)])
    elif soft != 1 or hard != 1:
        raise ValueError("kl_weight and ce_weight need labels. Pass them, or scale the loss")
    if mask is not None:
        target = torch.where(mask, 0 if target is None else target, -100)
    call = replace(
        call,
        target=target,
        mix=mix,
        teacher_hidden=target_input.detach(),
        teacher_weight=target_weight.detach(),
        teacher_bias=None if target_bias is None else target_bias.detach(),
        teacher_dtype=teacher_dtype,
    )
    reducing = Reduction(reduction, statistics_dtype(call.dtype), None, denominator)
    return cast(Tensor, run(call, options, reducing).loss)


def _check_pair(
    call: Call, target_input: Tensor, target_weight: Tensor, vocab_size: int | None
) -> None:
    input, weight = call.hidden, call.weight
    check_matrix("linear_weight", weight)
    check_matrix("target_weight", target_weight)
    if (
        not same_shape(target_input.shape[:-1], input.shape[:-1])
        or target_input.device != input.device
    ):
        raise ValueError(
            f"target_input must have input's positions {tuple(input.shape[:-1])} on "
            f"{input.device}, not {tuple(target_input.shape[:-1])} on {target_input.device}"
        )
    if vocab_size is not None:
        check_vocab_size(vocab_size, "target_weight", target_weight)
    elif target_weight.shape[0] != weight.shape[0]:
        raise ValueError(
            f"target_weight has {target_weight.shape[0]} classes, "
            f"but linear_weight has {weight.shape[0]}. If one head only pads the same vocabulary, "
            f"pass vocab_size={min(weight.shape[0], target_weight.shape[0])}"
        )
