"""Checks what the losses from hidden states have in common, and starts their `Call`."""

from typing import Any

import torch
from torch import Tensor

from .._compat import replace
from .._device import product_dtype
from .._kernels.arguments import TOKEN_STATS, Options
from .._kernels.choice import choose_for
from .._options import (
    check_dtype,
    check_flag,
    check_index_target,
    check_integer,
    check_logits,
    make_options,
)
from .._parallel import exchange
from .._parallel.dtensor import is_dtensor
from .call import Call

STUDENT = ("input", "linear_weight", "linear_bias")
TEACHER = ("target_input", "target_weight", "target_bias")


def check_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str] = STUDENT
) -> torch.dtype:
    """Returns the dtype that `F.linear` would compute in. The exception types are torch's."""
    input_name, weight_name, bias_name = names
    tensors = {input_name: input, weight_name: weight} | ({} if bias is None else {bias_name: bias})
    dtypes = []
    for name, tensor in tensors.items():
        check_logits(name, tensor)
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor. Under FSDP2, compute the loss in the forward of the module "
                "that owns the weight, or pass full_tensor(). For a head that is split by "
                "vocabulary, give to_local() to a loss of fused_ce.distributed"
            )
        if tensor.device != input.device:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but {input_name} is on {input.device}"
            )
        dtypes.append(product_dtype(tensor))
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(
            f"expected {input_name}, {weight_name} and {bias_name} of one dtype, got {dtypes}. "
            "Cast them, or compute the loss under torch.autocast"
        )
    if input.dim() < 1 or weight.dim() < 2:
        raise RuntimeError(
            f"expected {input_name} with dimensionality at least 1 and {weight_name} with "
            f"dimensionality at least 2, got {input.dim()} and {weight.dim()}"
        )
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"expected equal {input_name} and {weight_name} last dimensions (in_features), "
            f"got {input.shape[-1]} and {weight.shape[-1]}, respectively"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        expected = tuple(weight.shape[:-1])
        raise RuntimeError(f"expected {bias_name} shape {expected}, got {tuple(bias.shape)}")
    return dtypes[0]


def check_matrix(name: str, weight: Tensor, may_be_empty: bool = False) -> None:
    if weight.dim() != 2:
        raise ValueError(f"{name} must have 2 dimensions, not {weight.dim()}")
    if weight.shape[0] == 0 and not may_be_empty:
        raise ValueError(f"{name} has no classes")


def check_chunking(chunk_size: object, logits_dtype: object, low_memory: object) -> None:
    check_flag("low_memory", low_memory)
    if chunk_size is not None:
        check_integer("chunk_size", chunk_size, 1)
    check_dtype("logits_dtype", logits_dtype)


def check_logits_dtype(dtype: torch.dtype, logits_dtype: torch.dtype | None) -> None:
    """For a head that computes in `dtype`."""
    widens = logits_dtype == torch.float32 and dtype != torch.float64
    if logits_dtype is not None and logits_dtype != dtype and not widens:
        raise ValueError(
            f"logits_dtype must be the head's {dtype}, or torch.float32 for a 16-bit head, "
            f"not {logits_dtype}"
        )


def check_vocab_size(vocab_size: int, name: str, weight: Tensor) -> None:
    check_integer("vocab_size", vocab_size, 1)
    if vocab_size > weight.shape[0]:
        raise ValueError(f"vocab_size is {vocab_size}, but {name} has only {weight.shape[0]} rows")


def checked_call(
    input: Tensor,
    linear_weight: Tensor,
    task: int,
    shard: exchange.Shard | None = None,
    *,
    linear_bias: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
    low_memory: bool = False,
    vocab_size: int | None = None,
    **numbers: Any,
) -> tuple[Call, Options]:
    """The call with no target yet, and the options with the vocabulary's place and size."""
    options, dtype = make_options(task, **numbers), check_head(input, linear_weight, linear_bias)
    check_chunking(chunk_size, logits_dtype, low_memory)
    check_logits_dtype(dtype, logits_dtype)
    if vocab_size is not None:
        check_vocab_size(vocab_size, "linear_weight", linear_weight)
        options = replace(options, total_classes=int(vocab_size))
    call = Call(
        input,
        linear_weight,
        choose_for(input.device, dtype)[0],
        dtype,
        linear_bias,
        float32_logits=logits_dtype == torch.float32,
        chunk_size=0 if chunk_size is None else int(chunk_size),
        low_memory=low_memory,
        group=None if shard is None else shard.group,
    )
    return call, exchange.place(shard, options, input, linear_weight, linear_bias)


def with_target(
    call: Call, options: Options, target: Tensor | None, exclude: Tensor | None
) -> Call:
    """A position's own targets are taken out of its excluded classes."""
    target = None if target is None else target.long()
    if exclude is None:
        return replace(call, target=target)
    if options.softcap or options.label_smoothing:
        raise ValueError(
            "exclude cannot go with softcap or label_smoothing, which give every class some "
            "probability. Leave one of them out"
        )
    check_matrix("linear_weight", call.weight, may_be_empty=True)
    count = exclude.shape[-1:] if isinstance(exclude, Tensor) and exclude.dim() else (1,)
    shape = (*call.hidden.shape[:-1], *count)
    check_index_target(exclude, shape, call.hidden.device, name="exclude")
    exclude = exclude.long()
    if target is not None and exclude.numel():
        own = target if options.task == TOKEN_STATS else target[..., None]
        own = own.masked_fill(own == options.ignore_index, -1).sort(-1).values.contiguous()
        places = torch.searchsorted(own, exclude.contiguous()).clamp(max=own.shape[-1] - 1)
        exclude = exclude.masked_fill((own.gather(-1, places) == exclude) & (exclude >= 0), -100)
    return replace(call, target=target, exclude=exclude if exclude.shape[-1] else None)


def agreed(
    call: Call, options: Options, shard: exchange.Shard | None, *terms: int | Tensor | None
) -> Call:
    """The ranks compare arguments first, because the later collectives depend on them."""
    if shard is None or call.target is None:
        return call
    sizes = [x.itemsize for x in (call.dtype, call.hidden.dtype, call.weight.dtype)]
    needs_dhidden = call.hidden.requires_grad and torch.is_grad_enabled()
    flags = [call.float32_logits, call.low_memory, call.reports_stats, needs_dhidden]
    shared = [*call.hidden.shape, call.chunk_size, *sizes, *map(int, flags), *terms]
    shared += [call.class_weight, call.exclude]
    target = exchange.agree(shard, options, call.target, call.weight.shape[0], *shared)
    return replace(call, target=target)
