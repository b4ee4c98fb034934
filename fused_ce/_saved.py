"""Saves a loss's operands for backward, so that a change to one in place never goes unnoticed.

Autograd compares versions only for what it saves itself, in eager mode. Stock torch seldom needs
more, since it saves a result of its own where we save the caller's logits.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from . import _compat

_forward_numbers = itertools.count()


def saveable(tensor: Tensor) -> Tensor:
    """Autograd refuses a tensor from inference mode, which has no version."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not tensor.is_inference():
        return tensor
    return tensor.clone()


def without_version(tensor: Tensor) -> Tensor:
    """As `saveable`, with no copy. The caller has to see for itself whether it has changed."""
    if torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version and not its memory, which a hook may want to free."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def _check_version(shape: torch.Size, counter: Tensor, expected: int) -> None:
    if (now := _compat.version_of(counter)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: an operand of fused_ce's loss, of shape {list(shape)}, "
            f"is at version {now}; expected version {expected} instead. Make that change out "
            "of place, as in `z = z / 4`, or after backward."
        )


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, for `restore`."""
    if (
        torch.compiler.is_compiling()
        or not _compat.has_saved_tensor_hooks()
        # These have no version. Autograd refuses them, unless there is to be no backward.
        or any(tensor is not None and tensor.is_inference() for tensor in tensors)
    ):
        ctx.save_for_backward(*tensors)
        ctx.versions = None
        return
    given = [tensor for tensor in tensors if tensor is not None]
    number, versions = next(_forward_numbers), [_compat.version_of(tensor) for tensor in given]
    ctx.versions = number, [_version_counter(tensor) for tensor in given], _compat.allows_mutation()
    # Through the hooks, so that checkpointing replaces the record along with the tensors.
    ctx.save_for_backward(*tensors, torch.tensor([number, *versions], device="cpu"))


def restore(ctx: Any) -> tuple[Any, ...]:
    """What `save` was given. Raises as autograd does if any of it has been changed since."""
    if ctx.versions is None:
        return ctx.saved_tensors
    (*tensors, record), (first_number, counters, allows_mutation) = ctx.saved_tensors, ctx.versions
    has_values = type(record) is Tensor and not record.is_meta  # not so in a dry run
    if torch.compiler.is_compiling() or allows_mutation or not has_values:
        return tuple(tensors)
    number, *versions = record.tolist()
    given = [tensor for tensor in tensors if tensor is not None]
    is_replayed = number != first_number
    for tensor, counter, version in zip(given, counters, versions, strict=True):
        _check_version(tensor.shape, tensor if is_replayed else counter, version)
    return tuple(tensors)


class _Guard(torch.autograd.Function):
    """Holds the operands themselves, as dynamo's function does: no hook or replay replaces them."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Tensor) -> Tensor:
        ctx.versions = [(x, _compat.version_of(x)) for x in operands if not x.is_inference()]
        ctx.count = len(operands)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        for operand, version in ctx.versions:
            _check_version(operand.shape, operand, version)
        return upstream, *[None] * ctx.count


# Dynamo would replace the function by one that checks nothing. It does not look inside an operator,
# and the next stage traces through this one, with its check, and leaves nothing to run.
_library = torch.library.Library("fused_ce", "FRAGMENT")
_library.define("guard(Tensor result, Tensor[] operands) -> Tensor")
_library.impl(
    "guard", lambda result, operands: _Guard.apply(result, *operands), "CompositeImplicitAutograd"
)


def guarded(result: Tensor, *operands: Tensor | None) -> Tensor:
    """For an autograd function's result: has the compiler check the versions of its operands."""
    if not torch.compiler.is_compiling() or not result.requires_grad:
        return result
    return torch.ops.fused_ce.guard(result, [x.detach() for x in operands if x is not None])
