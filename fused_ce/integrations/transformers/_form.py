"""Logits that are not computed, in the form that the linear loss takes, and the operations on
logits that keep that form.

Each rule gives the form of an operation's result, or None where it could not be exact.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import replace
from ..._device import is_autocast, product_dtype
from ..._linear.cross_entropy import of_head

_EVERYTHING = slice(None)


class Form(NamedTuple):
    """`scale * product`, or `cap * tanh(scale * product)`, of `linear(hidden, weight, bias)`.

    An operation on positions goes to `hidden`, and one on classes to `weight` and `bias`.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None  # in gemm_dtype, unless it was added to wider logits
    gemm_dtype: torch.dtype
    dtype: torch.dtype
    device: torch.device
    is_small: bool  # the logits take less memory than a copy of the weight, which is large
    scale: float = 1.0
    cap: float | None = None
    class_dim: int = -1  # counted from the end; `hidden` has its features there
    normalized: bool = False  # a log_softmax came last
    same_layout: bool = True  # the logits are contiguous exactly if `hidden` is


def shape_of(form: Form) -> list[int]:
    sizes = list(form.hidden.shape)
    sizes[form.class_dim] = form.weight.shape[0]
    return sizes


def evaluate(form: Form) -> Tensor:
    """By torch's operations, for a gradient that reaches the logits by no loss."""
    with torch.autocast(form.weight.device.type, enabled=False):
        hidden, weight = form.hidden.to(form.gemm_dtype), form.weight.to(form.gemm_dtype)
        logits = (hidden.movedim(form.class_dim, -1) @ weight.t()).to(form.dtype)
        logits = (logits if form.bias is None else logits + form.bias) * form.scale
        logits = logits if form.cap is None else form.cap * logits.tanh()
        logits = logits.log_softmax(-1) if form.normalized else logits
    return logits.movedim(-1, form.class_dim).to(form.device, form.dtype)


def linear_loss(form: Form, target: Tensor, **options: Any) -> Any:
    """`linear_cross_entropy` of these logits, on the device of the head."""
    hidden, weight, bias = form.hidden.movedim(form.class_dim, -1), form.weight, form.bias
    device, dtype = weight.device, form.gemm_dtype
    widened = is_autocast(device) and form.dtype != torch.float64
    options = {"out_dtype": torch.float32 if widened else form.dtype, **options}
    options.update(logit_scale=form.scale * (form.cap or 1.0), softcap=form.cap)
    if options.get("weight") is not None:
        options["weight"] = options["weight"].to(device)
    options["linear_bias" if bias is None or bias.dtype == dtype else "float32_bias"] = bias
    is_as_at_the_head = product_dtype(hidden) == product_dtype(weight) == dtype
    with nullcontext() if is_as_at_the_head else torch.autocast(device.type, enabled=False):
        head = (hidden, weight) if is_as_at_the_head else (hidden.to(dtype), weight.to(dtype))
        return of_head(*head, target.to(device), **options)


# Dtypes, devices and positions. Rules that take `operation` try it on a tensor with no data, so
# that torch reads the arguments.

Operation = Callable[[Tensor], Any]


def _blank(form: Form, shape: list[int]) -> Tensor:
    return torch.empty((), dtype=form.dtype, device=form.device).expand(shape)


def _cast(form: Form, operation: Operation) -> Form | None:
    like = operation(_blank(form, [0] * form.hidden.dim()))
    rounds = torch.promote_types(like.dtype, form.gemm_dtype) != like.dtype
    if rounds or not like.is_floating_point():
        return None
    return _copy(form, dtype=like.dtype, device=like.device)


def _reshape(form: Form, operation: Operation) -> Form | None:
    shape = shape_of(form)
    like = operation(_blank(form, shape))
    if form.class_dim != -1 or like.dtype != form.dtype or list(like.shape[-1:]) != shape[-1:]:
        return None
    return replace(form, hidden=form.hidden.reshape(*like.shape[:-1], form.hidden.shape[-1]))


def _permute(form: Form, operation: Operation) -> Form | None:
    rank = form.hidden.dim()
    order = list(operation(_blank(form, list(range(rank)))).shape)  # each size names its dimension
    class_dim = order.index(form.class_dim % rank) - rank
    return replace(form, hidden=form.hidden.permute(order), class_dim=class_dim)


def _contiguous(form: Form) -> Form | None:
    return replace(form, hidden=form.hidden.contiguous(), same_layout=True)


def _dims_taken(index: Any) -> int | None:
    if index is None or index is ...:
        return 0
    if isinstance(index, Tensor):
        return index.dim() if index.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(index, list):
        return 1 if all(type(item) is int for item in index) else None
    return 1 if isinstance(index, (int, slice)) and not isinstance(index, bool) else None


def _split_index(form: Form, index: Any) -> tuple[list[Any], Any] | None:
    """The part of an index that picks positions, and the part that picks classes."""
    parts = list(index) if isinstance(index, tuple) else [index]
    taken = [_dims_taken(part) for part in parts]
    if form.class_dim != -1 or None in taken:
        return None
    spare = form.hidden.dim() - sum(count or 0 for count in taken)
    if spare > 0 and not any(part is ... for part in parts[:-1]):
        return parts, _EVERYTHING
    return (parts[:-1], parts[-1]) if parts and spare >= 0 and taken[-1] == 1 else None


def _takes_everything(index: Any) -> bool:
    is_bare = isinstance(index, slice) and index.start is index.stop is index.step is None
    return is_bare or index is ...


def _select(form: Form, index: Any) -> Form | None:
    if (split := _split_index(form, index)) is None:
        return None
    positions, classes = split
    form = replace(form, hidden=form.hidden[(*positions, _EVERYTHING)])
    if _takes_everything(classes):
        return form
    if not isinstance(classes, slice) or form.normalized:
        return None
    bias = None if form.bias is None else form.bias[classes]
    return replace(form, weight=form.weight[classes], bias=bias, same_layout=False)


# Arithmetic.


def _copy(form: Form, **changes: Any) -> Form:
    return replace(form, same_layout=form.same_layout and form.hidden.is_contiguous(), **changes)


def _is_linear(form: Form) -> bool:
    return form.class_dim == -1 and form.cap is None and not form.normalized


def _bias_or_zeros(form: Form) -> Tensor:
    if form.bias is None:
        return form.weight.new_zeros(form.weight.shape[0], dtype=form.gemm_dtype)
    return form.bias


def _dtype_with(form: Form, operand: Any) -> torch.dtype | None:
    """The dtype of arithmetic with one number for each class, or for all. Else None."""
    if not isinstance(operand, Tensor) or not _is_linear(form):
        return None
    sizes = list(operand.shape) or [1]
    per_class = all(size == 1 for size in sizes[:-1]) and sizes[-1] in (1, form.weight.shape[0])
    if not per_class or operand.dim() > form.hidden.dim() or not operand.is_floating_point():
        return None
    dtype = torch.promote_types(form.dtype, operand.dtype) if operand.dim() else form.dtype
    return dtype if (dtype == torch.float64) == (form.gemm_dtype == torch.float64) else None


def _rule_out(form: Form, index: Any, value: Any) -> Form | None:
    """Some models rule classes out by giving them a very low logit."""
    split = _split_index(form, index)
    plain = _is_linear(form) and form.scale == 1.0 and form.dtype == form.gemm_dtype
    if split is None or not plain or form.is_small or not isinstance(value, (int, float)):
        return None
    positions, classes = split
    if not all(_takes_everything(part) for part in positions):
        return None
    weight, bias = form.weight.clone(), _bias_or_zeros(form).clone()
    weight[classes], bias[classes] = 0.0, value
    return replace(form, weight=weight, bias=bias)


def _multiply(form: Form, factor: Any) -> Form | None:
    if isinstance(factor, (int, float)):
        if form.normalized or not 0 < factor < math.inf:
            return None
        if form.cap is None:
            return _copy(form, scale=form.scale * factor)
        return _copy(form, cap=form.cap * factor)
    # float16 operands might not have the range for the factor.
    dtype = _dtype_with(form, factor)
    if dtype is None or form.gemm_dtype == torch.float16 or (form.is_small and factor.numel() > 1):
        return None
    factor = factor.reshape(-1).to(form.weight.device)
    bias = None if form.bias is None else (form.bias * factor).to(form.bias.dtype)
    if factor.shape[0] == 1:
        return _copy(form, hidden=form.hidden * factor[0], bias=bias, dtype=dtype)
    weight = (form.weight * factor[:, None]).to(form.weight.dtype)
    return _copy(form, weight=weight, bias=bias, dtype=dtype)


def _divide(form: Form, divisor: Any) -> Form | None:
    return _multiply(form, 1 / divisor) if isinstance(divisor, (int, float)) and divisor else None


def _tanh(form: Form) -> Form | None:
    return _copy(form, cap=1.0) if form.cap is None and not form.normalized else None


def _add(form: Form, other: Any) -> Form | None:
    if isinstance(other, Form):
        return _add_adapter(*sorted((form, other), key=lambda each: -each.weight.shape[1]))
    dtype = _dtype_with(form, other)
    if dtype is None or form.scale != 1.0:
        return None
    bias = _bias_or_zeros(form)
    bias = bias.to(torch.promote_types(bias.dtype, dtype))
    return _copy(form, bias=bias + other.reshape(-1).to(bias), dtype=dtype)


def _add_adapter(head: Form, adapter: Form) -> Form | None:
    """A head and a low-rank layer beside it are one wider layer, in the head's dtype."""
    low_rank = 2 * adapter.weight.shape[1] <= head.weight.shape[1]
    linear = _is_linear(head) and _is_linear(adapter)
    dtype = torch.promote_types(head.dtype, adapter.dtype)
    if not low_rank or not linear or head.is_small or shape_of(head) != shape_of(adapter):
        return None
    dtypes = {head.gemm_dtype, adapter.gemm_dtype, dtype}
    if len(dtypes) > 1 and dtypes & {torch.float16, torch.float64}:  # too narrow, or too wide
        return None
    ratio, bias = adapter.scale / head.scale, head.bias
    if adapter.bias is not None:
        bias = _bias_or_zeros(head) + adapter.bias.to(head.weight.device) * ratio
    hidden = torch.cat([head.hidden, (adapter.hidden * ratio).to(head.hidden)], -1)
    weight = torch.cat([head.weight, adapter.weight.to(head.weight)], -1)
    return _copy(head, hidden=hidden, weight=weight, bias=bias, dtype=dtype)


def _log_softmax(form: Form, operation: Operation, dim: Any) -> Form | None:
    if not isinstance(dim, int) or (dim - form.class_dim) % form.hidden.dim():
        return None
    result = _cast(form, operation)
    return None if result is None else replace(result, normalized=True, same_layout=False)


CASTS = ("float", "to")
_RESHAPES = ("flatten", "reshape", "squeeze", "unsqueeze", "view")
_PERMUTATIONS = ("permute", "transpose")
# Each result may share memory with its operand.
VIEWS = (*_RESHAPES, *_PERMUTATIONS, "__getitem__", "contiguous")
IN_PLACE = ("__setitem__", "add_", "div_", "mul_")
_BY_ARGUMENTS: dict[tuple[str, int], Callable[..., Form | None]] = {
    ("__getitem__", 1): _select,
    ("__setitem__", 2): _rule_out,
    ("add", 1): _add,
    ("contiguous", 0): _contiguous,
    ("div", 1): _divide,
    ("mul", 1): _multiply,
    ("tanh", 0): _tanh,
}


def follow(name: str, function: Any, form: Form, args: Any, kwargs: Any) -> Form | None:
    """The form of `function(logits, *args, **kwargs)`, or None if it has none."""

    def operation(blank: Tensor) -> Any:
        return function(blank, *args, **kwargs)

    rule = _BY_ARGUMENTS.get((name[:-1] if name in IN_PLACE[1:] else name, len(args)))
    if rule is not None and not kwargs:
        return rule(form, *args)
    if any(isinstance(value, Form) for value in (*args, *kwargs.values())):
        return None
    if name in CASTS and not set(kwargs) - {"device", "dtype", "non_blocking"}:
        return _cast(form, operation)
    if name in _RESHAPES:
        return _reshape(form, operation)
    if name in _PERMUTATIONS:
        return _permute(form, operation)
    if name == "log_softmax" and "out" not in kwargs:
        return _log_softmax(form, operation, args[0] if args else kwargs.get("dim"))
    return None
