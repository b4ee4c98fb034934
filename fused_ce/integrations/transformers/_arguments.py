"""Reads the calls that `__torch_function__` is given, and the outputs of models."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._logits.call import modern_arguments

LOSSES = ("cross_entropy", "nll_loss")
_OPERATORS = {
    "__add__": "add",
    "__radd__": "add",
    "__iadd__": "add_",
    "__mul__": "mul",
    "__rmul__": "mul",
    "__imul__": "mul_",
    "__truediv__": "div",
    "__itruediv__": "div_",
    "__idiv__": "div_",
}


def name_of(function: Any) -> str:
    """One name for a function, its method and its operator. For a property, the property's."""
    name = function.__name__
    if name == "__get__":
        return getattr(function.__self__, "__name__", name)
    return _OPERATORS.get(name, name)


def bind_loss(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Any, Any, dict[str, Any]]:
    """Sorts the arguments of `F.cross_entropy` or `F.nll_loss` into input, target and options."""
    ignore_index, reduction, label_smoothing = modern_arguments(
        size_average, ignore_index, reduce, reduction, label_smoothing
    )
    options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    return input, target, {**options, "label_smoothing": label_smoothing}


def instances(kind: type, value: Any) -> list[Any]:
    """Each instance of `kind` within nested tuples, lists, dicts and slices."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, (dict, tuple, list)):
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in instances(kind, item)]
    return [value] if isinstance(value, kind) else []


def replaced(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to each of those instances."""
    if isinstance(value, kind):
        return function(value)
    if not instances(kind, value):
        return value
    if isinstance(value, slice):
        return slice(*replaced(kind, function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        entries = {key: replaced(kind, function, item) for key, item in value.items()}
        return entries if type(value) is dict else type(value)(**entries)
    items = [replaced(kind, function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
