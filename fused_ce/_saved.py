"""Keeps a loss's operands for backward, so that it never reads what the caller has changed.

Stock torch saves a result of its own where we need the caller's logits. On the CPU, a copy that
shares their memory until either is written does as well. Elsewhere we compare versions, which
autograd does only for what it saves itself, in eager mode and without hooks.
"""

import contextlib
import itertools
import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from . import _compat
from ._device import policy_for

_forward_numbers = itertools.count()
_library = torch.library.Library("fused_ce", "FRAGMENT")


def saveable(tensor: Tensor) -> Tensor:
    """Autograd refuses a tensor from inference mode, and dynamo one tensor as two operands."""
    if is_compiling():
        return tensor.view_as(tensor)
    return tensor.clone() if tensor.is_inference() and is_grad_enabled() else tensor


def without_version(tensor: Tensor) -> Tensor:
    """As `saveable`, with no copy. The caller has to see for itself whether it has changed."""
    if is_compiling() or not tensor.is_inference():
        return tensor
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _is_most_of(part: int, whole: int) -> bool:
    return 8 * part >= 7 * whole


def _is_whole(tensor: Tensor) -> bool:
    return _is_most_of(tensor.nbytes, tensor.untyped_storage().nbytes())


def _lazy_copy(tensor: Tensor) -> Tensor | None:
    """NumPy marks the memory that it has a view of as not resizable. A write to any part of the
    memory copies all of it."""
    is_fit = tensor.untyped_storage().resizable() and _is_whole(tensor)
    is_sound = policy_for(tensor.device).copies_on_write and not tensor.is_inference()
    return _compat.lazy_clone(tensor) if is_fit and is_sound else None


def shared(tensor: Tensor) -> Tensor:
    """The tensor as it is now, if that takes no copy until the caller changes it."""
    copy = None if is_compiling() or not is_grad_enabled() else _lazy_copy(tensor)
    return saveable(tensor) if copy is None else copy


def own(logits: Tensor) -> Tensor:
    """As `shared`, but a copy is better than holding much more memory, or than a write unseen."""
    copies_on_write = policy_for(logits.device).copies_on_write
    if is_compiling():
        sizes = (logits.numel() * logits.itemsize, _reach(logits))
        has_gaps = not _is_most_of(*[_compat.size_hint(size) for size in sizes])
        is_copied = has_gaps or copies_on_write
        return torch.ops.fused_ce.own(logits, has_gaps) if is_copied else saveable(logits)
    if not copies_on_write:
        return saveable(logits) if _is_whole(logits) else logits.clone()
    # DLPack may have given out the address of an alias, which a lazy copy would take with it.
    is_aliased = _compat.has_detached_alias(logits)
    if _compat.has_saved_tensor_hooks():  # a selective checkpoint must replay the same operators
        return torch.ops.fused_ce.own(logits, is_aliased or not _is_whole(logits))
    return logits.clone() if is_aliased or (copy := _lazy_copy(logits)) is None else copy


def _reach(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = [
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return (1 + sum(steps)) * tensor.itemsize


def _empty_copy(logits: Tensor, is_compact: bool) -> Tensor:
    return (
        torch.empty_like(logits)
        if is_compact
        else logits.new_empty_strided(logits.shape, logits.stride())
    )


def _copy_in_a_graph(logits: Tensor, is_compact: bool) -> Tensor:
    """The compiler has been promised the layout, which starts where its memory does."""
    copy = None if is_compact or logits.storage_offset() else _lazy_copy(logits)
    return _empty_copy(logits, is_compact).copy_(logits) if copy is None else copy


_library.define("own(Tensor logits, bool is_compact) -> Tensor", tags=torch.Tag.needs_exact_strides)
_library.impl("own", _copy_in_a_graph, "CompositeExplicitAutograd")
torch.library.register_fake("fused_ce::own", _empty_copy, lib=_library)
torch.library.register_autograd("fused_ce::own", lambda _, dlogits: (dlogits, None), lib=_library)


def _version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version and not its memory, which should be free to go."""
    counter = tensor.detach()
    if type(counter) is Tensor:
        counter.data = tensor.new_empty(0)
    return counter


def _changed(how: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: an operand of fused_ce's loss {how}. Make that change out of place, as in "
        "`z = z / 4`, or after the last backward."
    )


def _check_version(shape: torch.Size, counter: Tensor, expected: int) -> None:
    if (now := _compat.version_of(counter)) != expected:
        raise _changed(f"of shape {list(shape)} is at version {now}, not {expected}")


def check_memory(tensor: Tensor) -> None:
    needed = tensor.storage_offset() * tensor.itemsize + _reach(tensor)
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise _changed(f"of shape {list(tensor.shape)} has had its memory freed")


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.dim() > 1 else tensor.detach()[None]


def empty_sample(*tensors: Tensor | None) -> Tensor:
    given = [_as_rows(x) for x in tensors if x is not None]
    size = sum(math.prod(x.shape[:-1]) + x.shape[-1] for x in given)
    return max(given, key=Tensor.element_size).new_empty(size)


def sample_of(*tensors: Tensor | None) -> Tensor:
    """Each one's first row and column: a change to any whole row or column meets them."""
    out, given = (
        empty_sample(*tensors),
        [_as_rows(x) for x in tensors if x is not None],
    )
    if not all(x.numel() for x in given):
        return out.zero_()
    parts = [part for x in given for part in (x[(0,) * (x.dim() - 1)], x[..., 0].flatten())]
    return torch.cat(parts, out=out)


def check_sample(sample: Tensor, *tensors: Tensor | None) -> None:
    """For what is too large to copy. No version counter sees a write through `.data` or NumPy."""
    if type(sample) is not Tensor or sample.is_meta or policy_for(sample.device).is_capturing():
        return
    if (sample_of(*tensors).view(torch.uint8) ^ sample.view(torch.uint8)).any():  # a bit differs
        raise _changed("no longer holds the numbers that forward read")


def save(ctx: Any, *tensors: Tensor | None, reads_all: bool = True) -> None:
    """`ctx.save_for_backward`, for `restore`."""
    given, ctx.versions = [tensor for tensor in tensors if tensor is not None], None
    if (
        is_compiling()
        or (reads_all and not _compat.has_saved_tensor_hooks())
        # These have no version. Autograd refuses them, unless there is to be no backward.
        or any(tensor.is_inference() for tensor in given)
    ):
        return ctx.save_for_backward(*tensors)
    number, versions = next(_forward_numbers), [_compat.version_of(tensor) for tensor in given]
    ctx.versions = number, [_version_counter(tensor) for tensor in given], _compat.allows_mutation()
    # Through the hooks, so that checkpointing replaces the record along with the tensors.
    ctx.save_for_backward(*tensors, torch.tensor([number, *versions], device="cpu"))


def without_autograds_check() -> contextlib.AbstractContextManager[Any]:
    """Around a function whose backward may not read all that it saves. Any hook turns it off."""
    if is_compiling() or _compat.has_saved_tensor_hooks() or not _compat.allows_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


def restore(ctx: Any, unread: Container[int] = ()) -> tuple[Any, ...]:
    """What `save` was given. Raises if any has been changed since, but for those at `unread`."""
    tensors = ctx.saved_tensors
    if is_compiling():
        return tensors if ctx.versions is None else tensors[:-1]
    if ctx.versions is not None:
        (*tensors, record), (first, counters, allows_mutation) = tensors, ctx.versions
    given = [(place, x) for place, x in enumerate(tensors) if x is not None]
    for place, tensor in given:
        if place not in unread and type(tensor) in (Tensor, torch.nn.Parameter):
            check_memory(tensor)
    # A dry run has no values.
    if ctx.versions and not allows_mutation and type(record) is Tensor and not record.is_meta:
        number, *versions = record.tolist()
        for (place, tensor), counter, version in zip(given, counters, versions, strict=True):
            if place not in unread:  # a replay has made new tensors
                _check_version(tensor.shape, counter if number == first else tensor, version)
    return tuple(tensors)


class _Guard(torch.autograd.Function):
    """Watches the operands themselves, which dynamo's function holds through any hook or replay."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Tensor) -> Tensor:
        watched = [x for x in operands if not x.is_inference()]
        ctx.versions = [(x.shape, _version_counter(x), _compat.version_of(x)) for x in watched]
        ctx.count = len(operands)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        for each in ctx.versions:
            _check_version(*each)
        return upstream, *[None] * ctx.count


# Dynamo would replace the function by one that checks nothing. It does not look inside an operator,
# and the next stage traces through this one, with its check, and leaves nothing to run.
_library.define("guard(Tensor result, Tensor[] operands) -> Tensor")
_library.impl(
    "guard", lambda result, operands: _Guard.apply(result, *operands), "CompositeImplicitAutograd"
)


def guarded(result: Tensor, *operands: Tensor | None) -> Tensor:
    """For an autograd function's result: has the compiler check the versions of its operands."""
    if not is_compiling() or not result.requires_grad:
        return result
    return torch.ops.fused_ce.guard(result, [x.detach() for x in operands if x is not None])
