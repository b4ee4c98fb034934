"""Warns when a fused model trains, and its fused loss takes no part."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import constant_under_dynamo

NO_LABELS = (
    "it is called without labels, so the loss is computed outside it. Trainer does that when "
    "label_smoothing_factor or compute_loss_func is set; for smoothing, pass label_smoothing to "
    "{function} instead"
)
EVALUATING = "it is in evaluation mode. Call model.train(), or pass evaluation=True to {function}"
NO_FORWARD = (
    "its backbone is run without its forward. trl's trainers do that, and use a head and a loss "
    "of their own"
)


class BypassWatch:
    """Is also the backbone's forward hook. Only a pass that backward goes through counts."""

    def __init__(self, function: str, model_name: str) -> None:
        self.function, self.model_name = function, model_name
        self.in_forward = False  # of the fused model
        self.reached = False  # since the last training step began
        self.stepped = False
        self.warned = False

    def __call__(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if not self.in_forward and backbone.training:
            self.watch(output, NO_FORWARD)

    def note_loss(self) -> None:
        self.reached, self.stepped = True, False

    def watch(self, output: Any, cause: str) -> None:
        if self.warned or not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            if not self.reached:
                _warn_while_tracing(self.function, self.model_name, cause)
            return
        if self.stepped:
            self.reached = self.stepped = False
        items = output.values() if isinstance(output, dict) else output
        for item in items if isinstance(output, (dict, tuple, list)) else [output]:
            if isinstance(item, Tensor) and item.grad_fn is not None:
                item.register_hook(lambda _: self._in_backward(cause))

    def _in_backward(self, cause: str) -> None:
        self.stepped = True
        if not self.reached and not self.warned:
            self.warned = True
            _warn(self.function, self.model_name, cause)


def _warn(function: str, model_name: str, cause: str) -> None:
    warnings.warn(
        f"{function} has no effect on this training of {model_name}: "
        f"{cause.format(function=function)}.",
        stacklevel=2,
    )


@constant_under_dynamo
def _warn_while_tracing(function: str, model_name: str, cause: str) -> bool:
    """The compiler runs this once and leaves it out of the graph, which a warning would break."""
    _warn(function, model_name, cause)
    return True
