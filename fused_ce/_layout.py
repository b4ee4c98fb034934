"""Presents any logits to the kernels as (positions, classes) or (outer, inner, classes)."""

import math

import torch
from torch import Tensor

from ._compat import surely


def folded_shape(
    shape: tuple[int, ...], strides: tuple[int, ...], dim: int
) -> tuple[int, ...] | None:
    """Of a view with the classes last and the positions in order. None if that takes a copy."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(without(shape, dim), without(strides, dim), strict=True):
        if surely(size == 1):
            continue
        if steps and surely(steps[-1] == size * stride):
            sizes[-1] *= size
            steps[-1] = stride
        else:
            sizes.append(size)
            steps.append(stride)
    # The gradient copies the order of these strides, so exactly one may be the smallest.
    positions_are_adjacent = len(steps) > 0 and surely(steps[-1] == 1)
    spaced = [*steps[:-1], strides[dim]] if positions_are_adjacent else steps
    adjacent = strides[dim] == 1 or positions_are_adjacent
    if len(sizes) <= 2 and adjacent and all(surely(stride > 1) for stride in spaced):
        return (*(sizes or [1]), shape[dim])
    return None


def fold(tensor: Tensor, dim: int, shape: tuple[int, ...] | None) -> Tensor:
    """`shape` is from `folded_shape`."""
    moved = tensor if dim == tensor.dim() - 1 else tensor.movedim(dim, -1)
    if shape is None:
        return moved.contiguous().view(math.prod(moved.shape[:-1]), moved.shape[-1])
    return (
        moved
        if moved.dim() == len(shape) and surely(moved.shape[0] == shape[0])
        else moved.view(*shape)
    )


def unfold(folded: Tensor, shape: tuple[int, ...], dim: int) -> Tensor:
    """Undoes `fold` of a tensor of this shape."""
    return folded.view(*shape[:dim], *shape[dim + 1 :], shape[dim]).movedim(-1, dim)


def fold_like(tensor: Tensor, dim: int, folded: Tensor) -> Tensor:
    """Folds a second tensor of the logits' shape so that the kernels can walk the two in step."""
    second = tensor.movedim(dim, -1).reshape(folded.shape)
    adjacent = folded.dim() - (1 if folded.stride(-1) == 1 or folded.shape[-1] == 1 else 2)
    # Its own gradient copies the order of its strides, as does the compiler, which would take a
    # stride of 0 for the innermost. So that order must leave no doubt.
    may_repeat = not torch.compiler.is_compiling()
    for i, (size, stride) in enumerate(zip(second.shape, second.stride(), strict=True)):
        if i == adjacent:
            fits = stride == 1 or surely(size == 1)
        elif i == second.dim() - 1:
            fits = stride > 1
        else:
            fits = surely(stride > 1) or surely(size == 1) or (may_repeat and stride == 0)
        if not fits:
            return torch.empty_like(folded, dtype=second.dtype).copy_(second)
    return second


def overlaps_itself(tensor: Tensor) -> bool:
    """True if two elements may share memory, as after `unfold`."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def without(sizes: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return (*sizes[:dim], *sizes[dim + 1 :])
