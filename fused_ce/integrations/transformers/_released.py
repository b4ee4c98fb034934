"""Opens the models that version 0.1 pickled, which name its private classes and functions."""

import dataclasses
import functools
import sys
import types
from typing import Any

from torch import nn

from ._loss import causal_lm_loss, options_on_hook
from ._model import attach, fused_class, hook_wrapper
from ._step import Fusion, Settings


class _Settings:
    """It was a named tuple, which a pickle makes by `__new__` alone."""

    def __new__(cls, *fields: Any) -> Any:
        return Settings(*fields)


def _new_fused(base: Any) -> Any:
    return object.__new__(type(base.__name__, (fused_class(base),), {"__setstate__": _load}))


def _load(model: Any, state: dict[str, Any]) -> None:
    settings = state.pop("_fused_ce_settings", Settings("fuse_lm_head"))
    model.__class__ = type(model).__base__
    model.__setstate__(state)
    for module in model.modules():
        for name in ("_fused_ce_step", "_fused_ce_watch", "fused_step"):
            vars(module).pop(name, None)
    attach(model, _with_options_of_hook(settings, model, "_loss_function"))


def _with_options_of_hook(settings: Settings, owner: Any, attribute: str) -> Settings:
    """Takes them off the hook. Options that clash stay there, and raise at the first call."""
    options = options_on_hook(owner)
    if not options or any(getattr(settings, k) not in (0, value) for k, value in options.items()):
        return settings
    others = {k: v for k, v in vars(owner)[attribute].keywords.items() if k not in options}
    vars(owner)[attribute] = functools.partial(causal_lm_loss, **others)
    return dataclasses.replace(settings, **options)  # type: ignore[arg-type]


def _hand_down_hook(wrapper: Any, args: Any) -> None:
    """A PEFT model's own hook. That model is loaded by torch alone, so this waits for a call."""
    fusion = wrapper.get_base_model()._fused_ce
    fusion.settings = _with_options_of_hook(fusion.settings, wrapper, "loss_function")
    hook_wrapper(wrapper)


def register_old_names() -> None:
    """Unpickling imports the parent package first, and so finds these modules already there."""
    package = sys.modules[__package__]
    vars(package).update(
        _Settings=_Settings, _new_fused=_new_fused, _hand_down_hook=_hand_down_hook
    )
    modules: dict[str, dict[str, Any]] = {
        "_bypass": {"BypassWatch": Fusion},
        "_deferred": {"DeferringLinear": nn.Linear, "_new_deferring": object.__new__},
        "_tracing": {"CrossEntropyLoss": nn.CrossEntropyLoss},
    }
    for name, members in modules.items():
        module = types.ModuleType(f"fused_ce.integrations.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
