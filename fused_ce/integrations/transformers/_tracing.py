"""Lets torch.compile see the loss that a model makes in its forward.

The compiler replaces an instance of `nn.CrossEntropyLoss`, if it is made in traced code, by a call
that ignores `__torch_function__`. It traces a subclass as any other module.
"""

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import nn

from ..._compat import constant_under_dynamo

# torch's class by a name that is not ours to change, and an assignment to some of the logits.
_UNTRACED = re.compile(r"nn\.CrossEntropyLoss\(|\blogits\[.*\] = ")


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """Outside the compiler it makes instances of torch's class, so that no model holds this one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.__class__ = nn.CrossEntropyLoss  # type: ignore[assignment]


def expose_loss(model_class: type) -> None:
    """Gives the model's source file that subclass, under the name of torch's class."""
    for kind in model_class.__mro__:
        source = sys.modules.get(kind.__module__)
        imported = getattr(source, "CrossEntropyLoss", None)
        if kind.__module__.startswith("transformers") and imported is nn.CrossEntropyLoss:
            vars(source)["CrossEntropyLoss"] = CrossEntropyLoss


@constant_under_dynamo
def escapes_tracing(model_class: type) -> bool:
    """Whether its forward does something with logits that the compiler shows to no subclass."""
    forwards = [vars(kind)["forward"] for kind in model_class.__mro__ if "forward" in vars(kind)]
    return any(_escapes_tracing(forward) for forward in forwards)


@functools.cache
def _escapes_tracing(forward: Any) -> bool:
    try:
        return _UNTRACED.search(inspect.getsource(forward)) is not None
    except (OSError, TypeError):
        return True
