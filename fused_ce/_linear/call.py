"""What the linear losses' operators take and return: N positions, H features and C classes."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype

# What forward leaves for backward, besides each row's statistics. plan.py chooses.
#   nothing:  backward computes each tile of logits again.
#   logits:   backward turns them into their gradient, and multiplies that.
#   overlay:  the same, with as many as fit lying where the weight's gradient will be written.
#   dlogits:  the logits' gradient, up to one factor.
#   sums:     the gradients themselves, up to a factor. For token statistics, that of logsumexp
#             less its target columns.
Keep = Literal["nothing", "logits", "overlay", "dlogits", "sums"]


class Call(NamedTuple):
    """All of a loss from hidden states but its `Options`. The operators' schemas follow from it."""

    hidden: Tensor  # (N, H)
    weight: Tensor  # (C, H), and any rows of padding
    backend: str
    dtype: torch.dtype  # of the GEMMs
    bias: Tensor | None = None
    target: Tensor | None = None  # (N), or (N, K) for token statistics; a divergence's mask
    probabilities: Tensor | None = None  # (N, C)
    class_weight: Tensor | None = None
    exclude: Tensor | None = None  # (N, any number), padded with -100
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    teacher_dtype: torch.dtype | None = None
    mix: Tensor | None = None  # the shares of a divergence, and of the cross-entropy beside it
    row_weight: Tensor | None = None  # (N): the derivative of the result by each row's loss
    float32_logits: bool = False
    float32_bias: bool = False  # it is added to such logits, and not rounded with the weight
    chunk_size: int = 0  # 0 to fit the device's budget
    low_memory: bool = False
    group: str | None = None  # names the ranks over which the classes are split
    # Which results there are, beside the task's own.
    reports_stats: bool = False
    reports_mean_logit: bool = False
    reports_log_collision: bool = False
    # These are filled in by `autograd.run`.
    is_reduced: bool = False
    needs_dhidden: bool = False
    needs_dweight: bool = False
    needs_dbias: bool = False
    keeps: str = "nothing"


class Reduction(NamedTuple):
    """How the positions' losses become the result."""

    kind: str
    dtype: torch.dtype
    sample_weight: Tensor | None = None
    denominator: float | Tensor | None = None


class Results(NamedTuple):
    """By position. A skipped one has zeros, and a prediction of -1."""

    loss: Tensor | None = None
    log_prob: Tensor | None = None  # (N, K)
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    prediction: Tensor | None = None
    mean_logit: Tensor | None = None  # after any scale and cap
    log_collision: Tensor | None = None  # the logarithm of the sum of squared probabilities


class Upstream(NamedTuple):
    """The gradients of the first four results. None stands for zeros."""

    dloss: Tensor | None = None
    dlog_prob: Tensor | None = None
    dentropy: Tensor | None = None
    dlogsumexp: Tensor | None = None


class Kept(NamedTuple):
    stats: Tensor | None = None  # (N, each term's statistics in turn)
    sample: Tensor | None = None  # of the operands, by which a change to them shows
    logits: Tensor | None = None  # or their gradient; padded, and with the kept rows first
    dhidden: Tensor | None = None
    dweight: Tensor | None = None
    dbias: Tensor | None = None


class Gradients(NamedTuple):
    dhidden: Tensor | None = None
    dweight: Tensor | None = None
    dbias: Tensor | None = None


def kept_positions(target: Tensor, options: Options) -> Tensor:
    kept = target != options.ignore_index
    if options.task != TOKEN_STATS:
        return kept
    return kept.squeeze(-1) if kept.shape[-1] == 1 else kept.any(-1)


def sampled(call: Call) -> list[Tensor | None]:
    """The operands from which backward may compute the logits again."""
    teacher = (call.teacher_hidden, call.teacher_weight, call.teacher_bias)
    return [call.hidden, call.weight, call.bias, call.probabilities, *teacher]


def needs_gradients(call: Call) -> bool:
    return call.needs_dhidden or call.needs_dweight or call.needs_dbias


def has_stats(call: Call, options: Options) -> bool:
    return call.reports_stats or options.task == TOKEN_STATS


def is_fused(call: Call, options: Options) -> bool:
    """Whether one kernel gives the loss and its gradient from whole rows, and saves nothing."""
    is_alone = call.teacher_dtype is None and not has_stats(call, options) and call.group is None
    return is_alone and call.is_reduced and call.keeps in ("dlogits", "sums")


def logits_dtype(call: Call, dtype: torch.dtype | None = None) -> torch.dtype:
    """Of the head, or of a teacher that computes in `dtype`."""
    return torch.float32 if call.float32_logits else dtype or call.dtype


def hidden_sum_dtype(call: Call) -> torch.dtype:
    """float16 has too little range for a gradient that still lacks its factor."""
    narrow = call.hidden.dtype == call.dtype == torch.bfloat16 and call.group is None
    return torch.bfloat16 if narrow else statistics_dtype(call.dtype)


def gradient_dtypes(call: Call) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """The ranks have yet to add up their hidden gradients."""
    wide = statistics_dtype(call.dtype)
    hidden = call.hidden.dtype if call.group is None else wide
    return hidden, call.weight.dtype, wide if call.bias is None else call.bias.dtype
