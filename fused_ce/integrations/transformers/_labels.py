"""Finds the cross-entropy that a model computes against its labels, by following the labels."""

from typing import Any

import torch
from torch import Tensor

from ._step import Step, bind_loss


class Labels(Tensor):
    """The labels, or integers made from them. Every other result is a plain tensor.

    A `TorchFunctionMode` would find the loss too, but would slow every operation of the model.
    """

    step: Step
    plain: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found: list[Labels] = []
        args = _unmarked(args, found)
        kwargs = {name: _unmarked(value, found) for name, value in (kwargs or {}).items()}
        step = found[0].step
        if function.__name__ == "cross_entropy":
            logits, target, options = bind_loss(*args, **kwargs)
            return step.cross_entropy(logits, target, **options)
        return mark(function(*args, **kwargs), step)


def mark(value: Any, step: Step) -> Any:
    if type(value) in (tuple, list):
        return type(value)([mark(item, step) for item in value])
    if type(value) is not Tensor or value.dtype not in (torch.int64, torch.int32, torch.uint8):
        return value
    labels = value.as_subclass(Labels)
    labels.step, labels.plain = step, value
    return labels


def _unmarked(value: Any, found: list[Labels]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_unmarked(item, found) for item in value])
    if not isinstance(value, Labels):
        return value
    found.append(value)
    return value.plain
