"""Puts the fused losses under torch's own names, for code that cannot be edited."""

import contextlib
import pkgutil
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from ._compat import scripted_as, stock_cross_entropy
from ._kernels.arguments import REDUCTIONS
from ._linear.cross_entropy import linear_cross_entropy as fused_linear_cross_entropy
from ._logits.cross_entropy import cross_entropy as fused_cross_entropy
from ._parallel.dtensor import is_dtensor

_stock_linear: Any = getattr(F, "linear_cross_entropy", None)  # an older torch has none


def _overriding(*values: Any) -> tuple[Any, ...]:
    """The arguments that handle torch's functions themselves. They know those by identity."""
    others = tuple(v for v in values if v is not None and type(v) not in (Tensor, nn.Parameter))
    return others if others and has_torch_function(others) else ()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, while `fused_ce.patch_torch` is in force."""
    if overriding := _overriding(input, target, weight):
        return handle_torch_function(
            stock_cross_entropy, overriding, input, target, weight=weight,
            size_average=size_average, ignore_index=ignore_index, reduce=reduce,
            reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
    return fused_cross_entropy(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`torch.nn.functional.linear_cross_entropy`, while `fused_ce.patch_torch` is in force."""
    arguments, tensors = dict(locals()), (input, linear_weight, target, linear_bias, weight)
    if overriding := _overriding(*tensors):
        keywords = dict(list(arguments.items())[3:])
        return handle_torch_function(_stock_linear, overriding, *tensors[:3], **keywords)
    is_usual = (  # torch takes looser forms too
        all(x is None or (isinstance(x, Tensor) and not is_dtensor(x)) for x in tensors)
        and all(x is None or x.layout == torch.strided for x in tensors)
        and not (input.dim() == 1 and target.shape == (1,))
        and isinstance(ignore_index, (int, type(None)))
        and isinstance(label_smoothing, (int, float))
        and reduction in REDUCTIONS
    )
    return (fused_linear_cross_entropy if is_usual else _stock_linear)(**arguments)


scripted_as(cross_entropy, stock_cross_entropy)
scripted_as(linear_cross_entropy, _stock_linear)

_STOCK: dict[str, Any] = {
    "cross_entropy": stock_cross_entropy,
    "linear_cross_entropy": _stock_linear,
}
_REPLACEMENTS: dict[str, Any] = {"cross_entropy": cross_entropy}
if _stock_linear is not None:
    _REPLACEMENTS["linear_cross_entropy"] = linear_cross_entropy

_lock = threading.Lock()
_in_force: set["_Patch"] = set()
_replaced: dict[str, Any] = {}


class _Detour:
    """Keeps torch's function picklable while ours has its name, and needs no fused_ce to load.

    A function is pickled by a name that leads back to it. `name.__sizeof__.__self__` does so for
    any function, and under the patch it goes through this object.
    """

    def __init__(self, name: str) -> None:
        self.name, self.__self__ = name, _STOCK[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"torch.nn.functional:{self.name}.__sizeof__",)


class _Patch:
    """torch's names are restored when the last patch ends, in whichever order they end."""

    def __enter__(self) -> None:
        with _lock:
            _in_force.add(self)
            for name, ours in _REPLACEMENTS.items():
                if getattr(F, name) is not ours:
                    _replaced[name] = getattr(F, name)
                    ours.__sizeof__ = _Detour(name)
                    _STOCK[name].__qualname__ = f"{name}.__sizeof__.__self__"
                    setattr(F, name, ours)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _in_force.discard(self)
            while _replaced and not _in_force:
                name, replaced = _replaced.popitem()
                setattr(F, name, replaced)
                _STOCK[name].__qualname__ = name


def patch_torch() -> contextlib.AbstractContextManager[None]:
    """Sends `F.cross_entropy`, `F.linear_cross_entropy` and their modules to the fused losses.

    It is in force from this call, in every thread. As a context manager, it is undone on exit.
    Patches nest. A name that was imported from `torch.nn.functional` earlier stays torch's.
    """
    # The compiler lists torch's functions by name when it is first asked about one, and does not
    # look inside them. Were ours on that list, compiled code would never reach the kernels.
    with contextlib.suppress(RuntimeError):  # this Python has no compiler
        torch.compile(stock_cross_entropy, backend="eager")
    patch = _Patch()
    patch.__enter__()
    return patch
