"""Presents any logits to the kernels as (positions, classes) or (outer, inner, classes)."""

import torch
from torch import Tensor


def fold(tensor: Tensor, dim: int) -> Tensor:
    """A view with the classes last and the positions in order; a copy only for rare layouts."""
    if tensor.dim() == 2 and dim == 1 and tensor.is_contiguous():
        return tensor
    moved = tensor.movedim(dim, -1)
    classes, class_stride = moved.shape[-1], moved.stride(-1)
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(moved.shape[:-1], moved.stride()[:-1], strict=True):
        if size == 1:
            continue
        if strides and strides[-1] == size * stride:
            sizes[-1] *= size
            strides[-1] = stride
        else:
            sizes.append(size)
            strides.append(stride)
    # The gradient copies the order of these strides, so exactly one may be the smallest.
    spaced = [*strides[:-1], class_stride] if strides and strides[-1] == 1 else strides
    adjacent = class_stride == 1 or (len(strides) > 0 and strides[-1] == 1)
    if len(sizes) <= 2 and adjacent and all(stride > 1 for stride in spaced):
        return moved.view(*(sizes or [1]), classes)
    return moved.contiguous().view(-1, classes)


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
            fits = stride == 1 or size == 1
        elif i == second.dim() - 1:
            fits = stride > 1
        else:
            fits = stride > 1 or size == 1 or (may_repeat and stride == 0)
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


def position_shape(tensor: Tensor, dim: int) -> tuple[int, ...]:
    shape = tuple(tensor.shape)
    return shape[:dim] + shape[dim + 1 :]
