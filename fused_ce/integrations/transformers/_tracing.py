"""Lets torch.compile see the loss that a model makes in its forward.

The compiler replaces an instance of `nn.CrossEntropyLoss`, if it is made in traced code, by a call
that ignores `__torch_function__`. It traces a subclass as any other module.
"""

import functools
import inspect
import re
import sys
import weakref
from typing import Any

import torch
from torch import nn

from ..._compat import constant_under_dynamo

# torch's class by a name that is not ours to change, and an assignment to some of the logits.
_UNTRACED = re.compile(r"nn\.CrossEntropyLoss\(|\blogits\[.*\] = ")
_source_of = functools.cache(inspect.getsource)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """Outside the compiler it makes instances of torch's class, so that no model holds this one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.__class__ = nn.CrossEntropyLoss  # type: ignore[assignment]


# The globals in which each fused model has that subclass under the name of torch's class.
_exposed: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def expose_loss(model: nn.Module, kinds: set[type]) -> None:
    """In the source files of these classes, and no longer in those that no fused model needs."""
    names = {base.__module__ for kind in kinds for base in kind.__mro__}
    earlier = _exposed.pop(model, [])
    _exposed[model] = [sys.modules[name] for name in names if name.startswith("transformers.")]
    needed = {source for sources in _exposed.values() for source in sources}
    for source in {*earlier, *needed}:
        if vars(source).get("CrossEntropyLoss") in (CrossEntropyLoss, nn.CrossEntropyLoss):
            source.CrossEntropyLoss = CrossEntropyLoss if source in needed else nn.CrossEntropyLoss


@constant_under_dynamo
def escapes_tracing(model_class: type) -> bool:
    """Whether its forward does something with logits that the compiler shows to no subclass."""
    forwards = [vars(kind)["forward"] for kind in model_class.__mro__ if "forward" in vars(kind)]
    try:
        return any(_UNTRACED.search(_source_of(forward)) for forward in forwards)
    except (OSError, TypeError):
        return True
