"""Lets torch.compile see the loss that a model makes in its forward."""

import sys

from torch import nn


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """torch's loss in all but identity."""


def expose_loss(model_class: type) -> None:
    """Gives the model's source file a subclass of `nn.CrossEntropyLoss` under that name.

    The compiler replaces an instance of torch's own class, if it is made in traced code, by a
    call that ignores `__torch_function__`. It traces a subclass as any other module.
    """
    for kind in model_class.__mro__:
        source = sys.modules.get(kind.__module__)
        imported = getattr(source, "CrossEntropyLoss", None)
        if kind.__module__.startswith("transformers") and imported is nn.CrossEntropyLoss:
            vars(source)["CrossEntropyLoss"] = CrossEntropyLoss
