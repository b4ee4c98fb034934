"""Tells the code of transformers and its companions from a user's own.

The architecture sweep shows what the first does with logits. The second may do anything, such as
change them in place after the loss, and pays for the copies that make this safe.
"""

import inspect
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
    from transformers.loss.loss_utils import LOSS_MAPPING

    own = vars(module)
    # accelerate's wrappers are known by what they keep of the forward that they replace.
    forward = own.get("_old_forward", own.get("_original_forward", own.get("forward")))
    function, loss_function = getattr(forward, "__func__", None), own.get("_loss_function")
    known = function is type(module).forward or package_of(function) == "fused_ce"
    return (
        (forward is not None and not known)
        or (loss_function is not None and package_of(loss_function) not in _LIBRARIES)
        or name_in_transformers(LOSS_MAPPING["ForCausalLM"]) is None  # a trainer has replaced it
        or has_foreign_hook(module)
        or _is_foreign_class(type(module))
    )


def name_in_transformers(loss_function: Any) -> str | None:
    """If the function is transformers' own, and so is all that it calls."""
    from transformers.loss import loss_utils

    return _name_if_stock(
        loss_function, loss_utils.fixed_cross_entropy, nn.functional.cross_entropy
    )


def _home(function: Any) -> str:
    """Where it was written. A replacement may have taken the name and module of the original."""
    return getattr(function, "__globals__", {}).get("__name__", "")


@constant_under_dynamo
def _name_if_stock(function: Any, helper: Any, cross_entropy: Any) -> str | None:
    is_stock = all(_home(each).startswith("transformers.loss.") for each in (function, helper))
    is_stock = is_stock and _home(cross_entropy) in ("torch.nn.functional", "fused_ce._patch")
    return function.__code__.co_name if is_stock else None


@constant_under_dynamo
def _is_foreign_class(kind: type) -> bool:
    members = [vars(x).get(name) for x in kind.__mro__ for name in ("forward", "loss_function")]
    functions = [getattr(each, "fget", each) for each in members if each]
    homes = [_home(each) for function in functions for each in (function, inspect.unwrap(function))]
    return any(home.partition(".")[0] not in _LIBRARIES for home in homes)
