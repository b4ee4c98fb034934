"""What the linear losses' operators take and return."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._kernels.arguments import (
    CROSS_ENTROPY,
    TOKEN_STATS,
    Options,
    statistics_dtype,
    statistics_rows,
)
from . import gemm


class LinearInputs(NamedTuple):
    """The tensors of a loss from hidden states, with the positions flattened."""

    hidden: Tensor
    linear_weight: Tensor
    bias: Tensor | None = None
    target: Tensor | None = None  # (positions, K) for token statistics
    weight: Tensor | None = None
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None


class Chunking(NamedTuple):
    backend: str
    dtype: torch.dtype  # of the GEMMs
    teacher_dtype: torch.dtype | None = None
    float32_logits: bool = False
    chunk_size: int = 0  # 0 to fit the device's budget
    group: str | None = None  # names the ranks over which the classes are split
    normalized: bool = True  # if not, token statistics give the targets' logits as their log_prob


class Wanted(NamedTuple):
    """Which tensors get a gradient."""

    hidden: bool
    linear_weight: bool
    bias: bool


class Reports(NamedTuple):
    """What else to read from each chunk of logits, with no gradient."""

    token_stats: bool = False  # whatever the task, and with `top_logit`
    mean_logit: bool = False
    log_collision: bool = False


class Upstream(NamedTuple):
    """The gradients of the results, by position. None stands for zeros."""

    value: Tensor | None = None  # of the loss, or (positions, K) of log_prob
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None


class RowResults(NamedTuple):
    """By position, along the first dimension. A skipped one has zeros, and a prediction of -1."""

    loss: Tensor | None = None
    log_prob: Tensor | None = None  # (positions, K)
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    prediction: Tensor | None = None
    top_logit: Tensor | None = None  # at the prediction, before any scale or cap
    mean_logit: Tensor | None = None  # after them
    log_collision: Tensor | None = None  # the logarithm of the sum of squared probabilities
    # For backward: what the kernels save for the loss and for token statistics, transposed.
    loss_stats: Tensor | None = None
    token_stats: Tensor | None = None
    target_logits: Tensor | None = None  # (positions, K)


# What forward leaves for backward, besides each row's results. memory.py chooses.
#   nothing:  backward computes the logits again.
#   logits:   backward turns them into their gradient, and multiplies that.
#   gradient: the logits' gradient, up to one factor. Backward multiplies it.
#   sums:     the gradients themselves, up to a factor. For token statistics, that of logsumexp
#             less its target columns.
Hold = Literal["nothing", "logits", "gradient", "sums"]


class Held(NamedTuple):
    whole: Tensor | None = None  # the logits or their gradient, padded, with the kept rows first
    hidden_sum: Tensor | None = None
    weight_sum: Tensor | None = None
    bias_sum: Tensor | None = None
    weight_unit: Tensor | None = None  # multiplies `weight_sum`, in float16


class Saved(NamedTuple):
    """What the backward operator reads of forward's results."""

    stats: Tensor | None = None  # `loss_stats`, or `token_stats` if they are the task
    target_logits: Tensor | None = None
    held: Tensor | None = None  # `whole`, or the `hidden_sum` of token statistics
    bias_sum: Tensor | None = None  # beside `whole`


class Gradients(NamedTuple):
    hidden: Tensor | None = None
    linear_weight: Tensor | None = None
    bias: Tensor | None = None


class ForwardCall(NamedTuple):
    inputs: LinearInputs
    sample_weight: Tensor | None
    reports: Reports
    wanted: Wanted
    hold: Hold
    chunking: Chunking
    options: Options


class BackwardCall(NamedTuple):
    inputs: LinearInputs
    upstream: Upstream  # for a loss, None stands for ones
    factor: Tensor | None  # one number
    saved: Saved
    wanted: Wanted
    hold: Hold
    chunking: Chunking
    options: Options


def kept_positions(target: Tensor, options: Options) -> Tensor:
    kept = target != options.ignore_index
    if kept.dim() == 1:
        return kept
    return kept.squeeze(1) if kept.shape[1] == 1 else kept.any(1)


def logits_dtype_of(dtype: torch.dtype, chunking: Chunking) -> torch.dtype:
    """Of a head that computes in `dtype`."""
    return torch.float32 if chunking.float32_logits else dtype


def hidden_sum_dtype(hidden: Tensor, chunking: Chunking) -> torch.dtype:
    """float16 has too little range for a gradient that still lacks its factor."""
    narrow = hidden.dtype == chunking.dtype == torch.bfloat16 and chunking.group is None
    return torch.bfloat16 if narrow else statistics_dtype(chunking.dtype)


def gradient_dtypes(inputs: LinearInputs, chunking: Chunking) -> tuple[torch.dtype, ...]:
    """The ranks have yet to add up their hidden gradients."""
    wide = statistics_dtype(chunking.dtype)
    hidden = inputs.hidden.dtype if chunking.group is None else wide
    return hidden, inputs.linear_weight.dtype, wide if inputs.bias is None else inputs.bias.dtype


def allocate_row_results(call: ForwardCall) -> RowResults:
    inputs, _, reports, _, hold, chunking, options = call
    hidden, wide = inputs.hidden, statistics_dtype(chunking.dtype)
    token = options.task == TOKEN_STATS
    targets = inputs.target.shape[1] if token and inputs.target is not None else 1

    def empty(needed: bool, *shape: int, dtype: torch.dtype = wide) -> Tensor | None:
        return hidden.new_empty((hidden.shape[0], *shape), dtype=dtype) if needed else None

    tokens = token or reports.token_stats
    # With whole rows, one kernel gives cross-entropy and its gradient, and needs no statistics.
    in_one_kernel = options.task == CROSS_ENTROPY and chunking.group is None
    return RowResults(
        loss=empty(not token),
        log_prob=empty(tokens, targets),
        entropy=empty(tokens),
        logsumexp=empty(tokens),
        prediction=empty(tokens, dtype=torch.int64),
        top_logit=empty(reports.token_stats),
        mean_logit=empty(reports.mean_logit),
        log_collision=empty(reports.log_collision),
        loss_stats=empty(not token and not in_one_kernel, statistics_rows(options.task)),
        token_stats=empty(tokens, statistics_rows(TOKEN_STATS)),
        target_logits=empty(token and hold == "sums", targets),
    )


def allocate_logits(
    rows: int, weight: Tensor, gemm_dtype: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """With their padding, which is never read."""
    width = gemm.padded_width(weight.shape[0], weight.device, gemm_dtype)
    return weight.new_empty((rows, width), dtype=dtype)


def allocate_held(inputs: LinearInputs, wanted: Wanted, hold: Hold, chunking: Chunking) -> Held:
    hidden, weight, dtype = inputs.hidden, inputs.linear_weight, chunking.dtype
    wide, sums = statistics_dtype(dtype), hold == "sums"

    def empty(needed: bool, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        return hidden.new_empty(shape, dtype=dtype) if needed else None

    # The bias takes a float32 gradient of the logits before that is rounded.
    rounds = hold == "gradient" and logits_dtype_of(dtype, chunking) != dtype
    whole = hold in ("logits", "gradient")
    return Held(
        whole=allocate_logits(hidden.shape[0], weight, dtype, dtype) if whole else None,
        hidden_sum=empty(sums and wanted.hidden, hidden.shape, hidden_sum_dtype(hidden, chunking)),
        weight_sum=empty(sums and wanted.linear_weight, weight.shape, wide),
        bias_sum=empty((sums or rounds) and wanted.bias, weight.shape[:1], wide),
        weight_unit=empty(sums and wanted.linear_weight and dtype == torch.float16, (), wide),
    )


def allocate_gradients(inputs: LinearInputs, wanted: Wanted, chunking: Chunking) -> Gradients:
    hidden, weight = inputs.hidden, inputs.linear_weight
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    kinds = zip(wanted, shapes, gradient_dtypes(inputs, chunking), strict=True)
    return Gradients(
        *[hidden.new_empty(shape, dtype=dtype) if want else None for want, shape, dtype in kinds]
    )
