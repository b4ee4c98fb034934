"""Finds the cross-entropy that a model computes against its labels, by following the labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import root_of
from ..._options import ID_DTYPES
from ._arguments import bind_loss, instances, name_of, replaced
from ._step import Step

# An entry's origin is its label's flat index plus this, so that padding is no label's origin.
FIRST_ORIGIN = 1 << 40

# Operations that move their first argument's entries about. They move the origins alike.
_MOVES = (
    "T", "__getitem__", "cat", "chunk", "clone", "concat", "constant_pad_nd", "contiguous",
    "empty_like", "expand", "flatten", "flip", "full_like", "gather", "index_select", "mT",
    "masked_select", "movedim", "narrow", "new_empty", "new_full", "new_zeros", "pad", "permute",
    "ravel", "repeat", "repeat_interleave", "reshape", "reshape_as", "roll", "select", "split",
    "squeeze", "stack", "t", "tensor_split", "transpose", "unbind", "unflatten", "unsqueeze",
    "view", "view_as", "zeros_like",
)  # fmt: skip
# Operations that leave each entry where it is, and most of them as they are.
_ENTRYWISE = (
    "clamp", "clamp_", "clamp_max", "clamp_min", "cpu", "cuda", "data", "detach", "fill_", "int",
    "long", "masked_fill", "masked_fill_", "to", "type", "type_as", "where",
)  # fmt: skip
# Operations that take only a dtype, a device or a shape from their second argument.
_LIKE = ("expand_as", "reshape_as", "to", "type_as", "view_as")
# Operations whose result a model goes on to assign to, as for its decoder's inputs. The compiler
# hides that from a subclass, and then fails to carry the subclass across a graph break.
_TO_ASSIGN_TO = (
    "clone", "empty_like", "full_like", "new_empty", "new_full", "new_zeros", "zeros_like",
)  # fmt: skip


class Labels(Tensor):
    """The labels, or targets made from them. Every other result is a plain tensor.

    A `TorchFunctionMode` would find the loss too, but would slow every operation of the model.
    """

    step: Step
    plain: Tensor
    # Which of the caller's labels each entry stands for. None if unknown, or not needed.
    origins: Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        living = [each for each in instances(Labels, (args, kwargs)) if not each.step.is_over()]
        if not living:
            return function(*unmarked(args), **unmarked(kwargs))
        first, step = living[0], living[0].step
        follows_nll = name == "nll_loss" and step.fusion.settings.function == "fuse_lm_head"
        if name == "cross_entropy" or follows_nll:
            logits, target, options = bind_loss(*args, **kwargs)
            if isinstance(target, Labels):
                loss = step.nll_loss if follows_nll else step.cross_entropy
                return loss(logits, target.plain, origins_of(target), **options)
        result = function(*unmarked(args), **unmarked(kwargs))
        is_write = name in ("__setitem__", "copy_", "masked_scatter_", "scatter_", "index_put_")
        if is_write and args[0] is not first and instances(Labels, (args[-1], kwargs)):
            _adopt(args[0], step)
        origins = _follow(name, function, args, kwargs, result) if step.wants_metrics else None
        if name in _LIKE and args[0] is not first:
            return result
        if name in _TO_ASSIGN_TO and torch.compiler.is_compiling():
            return result
        # Probabilities are labels too, but only until they are computed with.
        probabilities = first.plain.is_floating_point() and (name in _MOVES or name in _LIKE)
        return _mark_results(result, step, origins, probabilities)


def unmarked(value: Any) -> Any:
    return replaced(Labels, lambda labels: labels.plain, value)


def _adopt(tensor: Any, step: Step) -> None:
    """Labels have been written into this tensor, so it is labels from here on."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, Labels):
        return
    root: Any = root_of(unmarked(tensor))
    if root.dtype in ID_DTYPES:
        for each in (root, tensor):  # where a view lies in its base is not known here
            alias = unmarked(each).detach()
            each.__class__, each.step, each.plain, each.origins = Labels, step, alias, None
        tensor.origins = (
            torch.zeros_like(tensor.plain, dtype=torch.int64) if root is tensor else None
        )


def origins_of(labels: Labels) -> Tensor | None:
    origins, lost = labels.origins, labels.step.lost
    return None if origins is None or any(root_of(origins) is each for each in lost) else origins


def _follow(name: str, function: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """The origins of an operation's result, or None if they cannot be told."""
    found = instances(Labels, (args, kwargs))
    known = all(origins_of(each) is not None for each in found)
    written = kwargs.get("out", args[0] if args else None)
    # The origins of what a number replaces may stay, since that is no longer their label.
    assigns = name == "__set__" or (name == "__setitem__" and isinstance(args[2], Tensor))
    in_place = name.endswith("_") and not name.endswith("__") and name not in _ENTRYWISE
    if assigns or in_place or "out" in kwargs:
        if not isinstance(written, Labels) or written.origins is None:
            return None
        if known and name == "__setitem__" and isinstance(args[2], Labels):
            written.origins[unmarked(args[1])] = found[-1].origins
        elif known and name == "copy_" and len(found) == 2:
            written.origins.copy_(found[1].origins)
        else:  # nor are those of its views known any longer
            written.step.lost.append(root_of(written.origins))
        return written.origins
    if not args or not known:
        return None
    traced, named = replaced(Labels, lambda labels: labels.origins, (args, kwargs))
    if name in _MOVES and instances(Labels, args[0]):
        return function(traced[0], *unmarked(args[1:]), **unmarked(kwargs))
    if name == "where" and len(found) == 2:
        return function(*traced, **named)
    if name in _ENTRYWISE:
        # Origins share memory where their labels do, since both may be assigned to.
        shared = result is found[0].plain or name in ("data", "detach")
        return found[0].origins if shared else found[0].origins.clone()
    return None


def _mark_results(result: Any, step: Step, origins: Any, probabilities: bool) -> Any:
    if type(result) in (tuple, list):
        parts = [None] * len(result) if type(origins) is not type(result) else origins
        pairs = zip(result, parts, strict=True)
        return type(result)([_mark_results(x, step, own, probabilities) for x, own in pairs])
    if not isinstance(result, Tensor) or not (probabilities or result.dtype in ID_DTYPES):
        return result
    known = origins is not None and origins.shape == result.shape
    return _mark(result, step, origins.to(result.device) if known else None)


def _mark(value: Any, step: Step, origins: Tensor | None) -> Any:
    # A subclass that stands for its data, as a DTensor does, cannot become another.
    kind = type(value)
    if (
        kind is not Tensor
        and getattr(kind, "__torch_dispatch__", 0) is not Tensor.__torch_dispatch__
    ):
        return value
    labels = value.as_subclass(Labels)
    labels.step, labels.plain, labels.origins = step, value, origins
    return labels


def mark_labels(step: Step, labels: Any, shift_labels: Any) -> tuple[Any, Any]:
    """A call's `labels` and `shift_labels`, to be followed."""
    origins = shifted = None
    if step.wants_metrics:
        origins = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
        origins = origins + FIRST_ORIGIN
        if isinstance(shift_labels, Tensor) and shift_labels.numel() == labels.numel():
            # An entry that is not the next label, as at the end of a shard, stands for none.
            targets = shift_labels.reshape(labels.shape)
            shifted = F.pad(origins[..., 1:] * (targets[..., :-1] == labels[..., 1:]), (0, 1))
            # For context parallelism, callers give the shifted labels under both names.
            shifted = torch.where((targets == labels).all(), origins, shifted)
            shifted = shifted.view(shift_labels.shape)
    return _mark(labels, step, origins), _mark(shift_labels, step, shifted)
