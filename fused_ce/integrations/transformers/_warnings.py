"""Tells the user, once, when a fused model does less than it was fused for."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._compat import after_backward, constant_under_dynamo, running_node
from ._arguments import instances

NO_LABELS = (
    "it is called without labels, so the loss is computed outside it. Trainer does that when "
    "label_smoothing_factor or compute_loss_func is set; for smoothing, pass label_smoothing to "
    "{function} instead"
)
EVALUATING = "it is in evaluation mode. Call model.train(), or pass evaluation=True to {function}"
NO_FORWARD = (
    "its backbone is run without its forward. trl's trainers do that, and use a head and a loss "
    "of their own: for those, call fused_ce.integrations.trl.patch_trl() instead (docs/trl.md)"
)
OTHER_LOSS = (
    "backward does not start from the loss that it returns. Train on that loss, or call "
    "fused_ce.cross_entropy in your own"
)


class Reporter:
    """A model's warnings. No result depends on this state, so threads may share it."""

    def __init__(self, function: str, model_name: str) -> None:
        self.function, self.model_name = function, model_name
        self.told: set[str] = set()
        self.bypassed = False
        self.loss_computed = False  # in the training step that is under way
        self.loss_trained = False  # backward has gone through the latest fused loss
        self.stepped = False  # backward has gone through a pass that had no fused loss

    def warn(self, message: str) -> None:
        if torch.compiler.is_compiling():
            _warn_while_tracing(message)
        elif message not in self.told:
            self.told.add(message)
            warnings.warn(message, stacklevel=2)

    def no_effect(self, cause: str) -> None:
        cause = cause.format(function=self.function)
        self.warn(f"{self.function} has no effect on this training of {self.model_name}: {cause}.")

    def note_loss(self, *results: Tensor) -> None:
        """A fused loss against the labels has been computed. Training may start from any."""
        compiling = torch.compiler.is_compiling()
        for result in results:
            if not compiling and result.requires_grad:
                result.register_hook(self._note_training)
        if running_node() is None:  # or else this is a replay
            self.loss_computed, self.stepped = True, False
            self.loss_trained = compiling  # a compiled backward cannot be watched

    def awaits_backward(self) -> bool:
        return self.loss_computed and not self.loss_trained

    def _note_training(self, gradient: Tensor) -> None:
        self.loss_trained = True

    def watch(self, output: Any, cause: str) -> None:
        """Warns if backward goes through `output`, and the fused loss takes no part."""
        if self.bypassed or not torch.is_grad_enabled() or running_node() is not None:
            return
        if torch.compiler.is_compiling():
            if cause != OTHER_LOSS and not self.loss_computed:
                self.no_effect(cause)
            return
        if self.stepped:
            self.loss_computed = self.stepped = False
        judge = functools.partial(self._judge, cause)
        for tensor in instances(Tensor, output):
            if type(tensor) is Tensor and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: after_backward(judge))

    def _judge(self, cause: str) -> None:
        self.stepped |= cause != OTHER_LOSS
        took_part = self.loss_trained if cause == OTHER_LOSS else self.loss_computed
        if not took_part and not self.bypassed:
            self.bypassed = True
            self.no_effect(cause)


@constant_under_dynamo
def _warn_while_tracing(message: str) -> bool:
    """The compiler runs this once and leaves it out of the graph, which a warning would break."""
    warnings.warn(message, stacklevel=2)
    return True
