"""Tells the code of transformers and its companions from a user's own.

The architecture sweep shows what the first does with logits. The second may do anything, such as
change them in place after the loss, and pays for the copies that make this safe.
"""

from typing import Any

from torch import nn

from ..._compat import constant_under_dynamo, output_hooks

_LIBRARIES = ("accelerate", "deepspeed", "fused_ce", "peft", "torch", "transformers")


def package_of(code: Any) -> str:
    """The top-level package of a function, a partial function or an object."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]


def has_foreign_hook(module: nn.Module) -> bool:
    return any(package_of(hook) not in _LIBRARIES for hook in output_hooks(module))


def is_foreign(module: nn.Module) -> bool:
    """Whether its forward, its loss function or a hook on it is a user's own."""
    own = vars(module)
    # accelerate's wrappers are known by what they keep of the forward that they replace.
    forward = own.get("_old_forward", own.get("_original_forward", own.get("forward")))
    function, loss_function = getattr(forward, "__func__", None), own.get("_loss_function")
    known = function is type(module).forward or package_of(function) == "fused_ce"
    return (
        (forward is not None and not known)
        or (loss_function is not None and package_of(loss_function) not in _LIBRARIES)
        or has_foreign_hook(module)
        or _is_foreign_class(type(module))
    )


@constant_under_dynamo
def _is_foreign_class(kind: type) -> bool:
    for each in kind.__mro__:
        for name in ("forward", "loss_function"):
            if name in vars(each):
                # A function that was patched into a class may have taken the name of its module.
                written_in = getattr(vars(each)[name], "__globals__", {}).get("__name__", "torch")
                if any(
                    m.partition(".")[0] not in _LIBRARIES for m in (each.__module__, written_in)
                ):
                    return True
    return False
