"""Changes a module's forward by changing its class, which copies, pickles and replicas keep."""

import types
from typing import Any

from torch import nn


def subclass(base: Any, new: Any, **members: Any) -> Any:
    """Under the same name, which checkpoints record. `new(base)` makes an empty instance."""
    members["__reduce_ex__"] = lambda self, protocol: (new, (base,), self.__getstate__())
    members["__module__"] = base.__module__
    return type(base)(base.__name__, (base,), members)


def is_wrapped(module: nn.Module) -> bool:
    """Whether its forward was replaced in a way that a change of class cannot get under."""
    forward = vars(module).get("forward")
    if "_hf_hook" in vars(module):  # a device map
        forward = vars(module).get("_old_forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def change_class(module: nn.Module, new: Any) -> None:
    """accelerate's hooks keep the bound forward, and put it on the module when they are removed."""
    old = type(module).forward
    module.__class__ = new
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old:
            setattr(module, name, types.MethodType(new.forward, module))
