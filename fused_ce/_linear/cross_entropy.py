"""A linear layer and its cross-entropy, without holding the logits."""

import math
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from .._compat import replace, resolved_options, same_shape
from .._device import is_autocast
from .._kernels.arguments import CROSS_ENTROPY, REDUCTIONS
from .._logits.stats_type import TokenStats
from .._options import (
    check_class_weight,
    check_flag,
    check_index_target,
    check_reduction,
    check_sample_weight,
    loss_dtype,
    on_device,
)
from .._parallel import exchange
from .._parallel.exchange import Shard
from .autograd import run
from .call import Call, Reduction, logits_dtype
from .head import agreed, check_matrix, checked_call, with_target

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Chunks of fewer whole rows than this make slow GEMMs, so tiles and one more GEMM take less time.
_LEAST_ROWS_IN_A_CHUNK = 64


class Keywords(TypedDict, total=False):
    linear_bias: Tensor | None
    weight: Tensor | None
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    chunk_size: int | None
    out_dtype: torch.dtype | None
    denominator: float | Tensor | None
    logit_scale: float
    softcap: float | None
    z_loss: float
    options: object
    sample_weight: Tensor | None
    logits_dtype: torch.dtype | None
    low_memory: bool
    exclude: Tensor | None
    vocab_size: int | None


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = ...,
    **keywords: "Unpack[Keywords]",
) -> Tensor: ...


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **keywords: "Unpack[Keywords]",
) -> tuple[Tensor, TokenStats]: ...


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    options: object = None,
    sample_weight: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    return_stats: bool = False,
    low_memory: bool = False,
    exclude: Tensor | None = None,
    vocab_size: int | None = None,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`, without logits.

    `input` is (..., H) and `target` is (...). Keywords not below are those of `cross_entropy`.

    Args:
        chunk_size: The most rows of logits to hold at once.
        options: torch's `LinearCrossEntropyOptions`: its bound on memory, and float32 logits.
        logits_dtype: `torch.float32` keeps a 16-bit head's logits unrounded.
        return_stats: Also returns what `linear_token_stats` would, with no gradient and no GEMM.
        low_memory: Holds only the gradients and one tile of logits, at up to one more GEMM.
        exclude: (..., K) classes that leave each position's softmax, padded with -100.
        vocab_size: Rows of the weight from here on are padding.
    """
    return of_head(**locals())


def of_head(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    options: object = None,
    sample_weight: Tensor | None = None,
    return_stats: bool = False,
    exclude: Tensor | None = None,
    shard: Shard | None = None,
    is_only_call: bool | None = None,
    trains_stats: bool = False,
    float32_bias: Tensor | None = None,
    **head: Any,
) -> Any:
    with exchange.failing_together(shard, input):
        head["ignore_index"] = -100 if ignore_index is None else ignore_index
        call, numbers = checked_call(input, linear_weight, CROSS_ENTROPY, shard, **head)
        check_reduction(reduction, denominator, out_dtype)
        check_flag("return_stats", return_stats)
        if shard is not None:
            check_matrix("linear_weight", linear_weight, may_be_empty=True)
            exchange.check_denominator(denominator)
        positions, classes = input.shape[:-1], numbers.total_classes or linear_weight.shape[0]
        more = linear_weight.shape[1:-1]  # dimensions of a loss with several outputs
        dtype, call = logits_dtype(call), replace(call, reports_stats=return_stats)
        is_soft = isinstance(target, Tensor) and same_shape(
            target.shape, (*positions, classes, *more)
        )
        if shard is None and is_soft:
            _check_probabilities(target, input, ignore_index, return_stats, exclude)
            call = replace(call, probabilities=target)
            dtype = torch.promote_types(dtype, target.dtype)
            dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
            check_class_weight(None if weight is None else weight.detach(), classes, input.device)
        else:
            check_index_target(target, (*positions, *more), input.device)
            check_class_weight(weight, classes, input.device)
            call = with_target(call, numbers, target, exclude)
        check_sample_weight(sample_weight, (*positions, *more), input.device)
        if options is not None:
            call, is_only_call = _with_torchs_options(call, options, classes), True
    dtype = loss_dtype(dtype, is_autocast(input.device), out_dtype)
    call = replace(call, class_weight=weight)
    if float32_bias is not None:  # which a model adds to its head's 16-bit logits
        call = replace(call, bias=float32_bias, float32_bias=True, float32_logits=True)
    if shard is not None:
        divisor = None if denominator is None else on_device(denominator, input)
        call = agreed(call, numbers, shard, REDUCTIONS.index(reduction), sample_weight, divisor)
    reducing = Reduction(reduction, dtype, sample_weight, denominator)
    loss, *stats = run(
        call, numbers, reducing, trains_stats=trains_stats, is_only_call=is_only_call
    )
    return (loss, TokenStats(*stats[:4])) if return_stats else loss  # type: ignore[arg-type]


def _check_probabilities(
    target: Tensor, input: Tensor, ignore_index: object, return_stats: bool, exclude: object
) -> None:
    if ignore_index is not None:
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    if not target.is_floating_point() or target.device != input.device:
        raise RuntimeError(
            f"Expected floating point type for target with class probabilities on {input.device}, "
            f"got {target.dtype} on {target.device}"
        )
    if return_stats or exclude is not None:
        name = "return_stats" if return_stats else "exclude"
        raise ValueError(f"{name} needs class indices as the target, not probabilities")


def _with_torchs_options(call: Call, options: object, classes: int) -> Call:
    """In the memory of torch's chunks, and with float32 logits as there."""
    positions, features = math.prod(call.hidden.shape[:-1]), call.hidden.shape[-1]
    rows, sums_in_float32 = resolved_options(
        options, positions, features, classes, call.dtype, call.hidden.device, call.target is None
    )
    is_narrow = call.dtype.itemsize == 2
    needs_tiles = rows < _LEAST_ROWS_IN_A_CHUNK or (is_narrow and not sums_in_float32)
    return replace(
        call,
        chunk_size=min(rows, call.chunk_size or rows),
        low_memory=call.low_memory or needs_tiles,
        float32_logits=call.float32_logits or is_narrow,
    )
