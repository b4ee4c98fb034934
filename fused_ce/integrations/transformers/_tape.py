"""Records the head's product and the operations since, as the model called them.

Replaying them gives the tensors that the stock model would have had, with the same rounding, views
and changes in place.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import saved_tensor_hooks, version_of
from ..._device import is_autocast
from ._arguments import replaced
from ._form import Form
from ._step import HeadStep


class Slot:
    """One tensor of logits: its form, until it has a value."""

    def __init__(self, form: Form | None, blank: Tensor, value: Tensor | None = None) -> None:
        self.form, self.blank, self.value = form, blank, value
        self.has_views = False
        self.version = 0  # of the value, when autograd last learnt of it


class _Entry(NamedTuple):
    function: Any
    args: Any  # with slots for logits, and copies of the other tensors
    kwargs: Any
    autocast: torch.dtype | None
    result: Slot


class Tape:
    """The operations behind the stand-ins that come from one product, or from a sum of several."""

    def __init__(self, step: HeadStep, weight: Tensor) -> None:
        self.step, self.device = step, weight.device
        self.entries: list[_Entry] = []
        self.weights = [(weight, count_changes(weight))]
        self.saved_hooks = saved_tensor_hooks()
        self.joined: Tape | None = None
        self.has_loss = False  # a cross-entropy has taken these logits
        self.skipped = False  # it did without them, or could have
        self.differentiated = False  # its gradient goes around them
        self.watched = False  # the model has asked to see their gradient

    def root(self) -> "Tape":
        return self if self.joined is None else self.joined.root()

    def record(self, function: Any, args: Any, kwargs: Any, result: Slot) -> None:
        self.entries.append(_Entry(function, args, kwargs, _autocast_dtype(self.device), result))

    def absorb(self, other: "Tape") -> None:
        if other is not self:
            self.entries, self.weights = self.entries + other.entries, self.weights + other.weights
            for flag in ("has_loss", "skipped", "differentiated"):
                setattr(self, flag, getattr(self, flag) or getattr(other, flag))
            other.entries, other.weights, other.joined = [], [], self

    def check_weights(self) -> None:
        if any(count_changes(weight) != version for weight, version in self.weights):
            raise RuntimeError(
                f"the weight of the head of {self.step.fusion.model_name} has been modified by an "
                "inplace operation while its logits were still in use. Change it before forward, "
                "or after backward"
            )

    def check_unwatched(self) -> None:
        """For a gradient that goes around the logits, straight to the head's operands."""
        if self.watched:
            raise RuntimeError(
                f"{self.step.fusion.model_name} asks for the gradient of logits that it has "
                "already used, and fuse_lm_head has led that gradient around them. Call "
                "register_hook or retain_grad on the logits first, or use fuse_loss"
            )

    def replay(self) -> None:
        """Computes the logits, as and where the head would have."""
        self.check_weights()
        self.step.gather()
        entries, self.entries, self.weights = self.entries, [], []
        with self._as_at_the_head():
            while entries:  # each entry is dropped in turn, and with it any logits that are done
                function, args, kwargs, autocast, result = entries.pop(0)
                args = replaced(Slot, lambda slot: slot.value, args)
                if autocast == _autocast_dtype(self.device):
                    value = function(*args, **kwargs)
                else:
                    with torch.autocast(self.device.type, autocast, autocast is not None):
                        value = function(*args, **kwargs)
                if result.value is None:  # or else this changed it in place
                    result.form, result.value = None, value
                result.version = count_changes(result.value)

    def _as_at_the_head(self) -> Any:
        if torch.compiler.is_compiling():
            return torch.set_grad_enabled(self.step.grad_enabled)
        stack = contextlib.ExitStack()
        if torch.is_inference_mode_enabled() and self.step.grad_enabled:
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(self.step.grad_enabled))
        # A checkpoint would expect this work at the same point of its replay, where it may not be.
        if saved_tensor_hooks() != self.step.saved_hooks:
            hooks = self.step.saved_hooks or (Tensor.detach, lambda tensor: tensor)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
        return stack

    def enters_checkpoint(self) -> bool:
        hooks = saved_tensor_hooks()
        return hooks is not None and hooks not in (self.saved_hooks, self.step.saved_hooks)


def count_changes(tensor: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or tensor.is_inference() else version_of(tensor)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if is_autocast(device) else None
