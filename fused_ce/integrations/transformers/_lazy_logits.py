"""Stands in for a model's logits, and follows what the model does to them up to its loss."""

import dataclasses
import math
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._compat import replace
from ..._device import is_autocast
from ..._linear.cross_entropy import linear_cross_entropy
from ._step import KEEP_LOGITS, LEAVE_UNFUSED, Step, bind_loss

_EVERYTHING = slice(None)
_ARITHMETIC = ("add", "sub", "mul", "div", "tanh")
_OTHERS = ("reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze", "log_softmax")


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take this tensor, here and now."""
    if is_autocast(tensor.device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


class _Writes:
    """Counts in-place changes. Logits that would share memory share one of these."""

    def __init__(self) -> None:
        self.count = 0


class _Form(NamedTuple):
    """The logits are `scale * product`, or `cap * tanh(scale * product)`."""

    gemm_dtype: torch.dtype
    dtype: torch.dtype
    device: torch.device
    writes: _Writes
    writes_seen: int = 0
    scale: float = 1.0
    cap: float | None = None
    class_dim: int = -1  # counted from the end; `hidden` has its features there
    normalized: bool = False  # a log_softmax came last


@dataclasses.dataclass(eq=False, repr=False)
class LazyLogits:
    """`linear(hidden, weight, bias)`, not yet computed. What cannot be followed is refused.

    An operation on positions goes to `hidden`, and one on classes to `weight` and `bias`. This is
    a dataclass so that FSDP finds those tensors in a unit's output, and hooks their backward.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    form: _Form
    step: Step

    @staticmethod
    def of(hidden: Tensor, weight: Tensor, bias: Tensor | None, step: Step) -> "LazyLogits":
        dtype = product_dtype(hidden)
        return LazyLogits(hidden, weight, bias, _Form(dtype, dtype, hidden.device, _Writes()), step)

    def _refuse(self, operation: str) -> NoReturn:
        # After its own log_softmax a model calls no cross-entropy that fuse_loss could find.
        advice = LEAVE_UNFUSED if self.form.normalized else KEEP_LOGITS
        self.step.refuse(f"it applies {operation} to its logits", advice)

    def _check_current(self) -> None:
        if self.form.writes_seen != self.form.writes.count:
            self._refuse("an in-place change, through another view,")

    def _view(self, hidden: Tensor, **changes: Any) -> "LazyLogits":
        self._check_current()
        return LazyLogits(hidden, self.weight, self.bias, replace(self.form, **changes), self.step)

    def _copy(self, **changes: Any) -> "LazyLogits":
        if self.form.normalized:
            self._refuse("arithmetic after log_softmax")
        return self._view(self.hidden, writes=_Writes(), writes_seen=0, **changes)

    def _become(self, other: "LazyLogits") -> "LazyLogits":
        writes = self.form.writes
        writes.count += 1
        self.hidden, self.weight, self.bias = other.hidden, other.weight, other.bias
        self.form = replace(other.form, writes=writes, writes_seen=writes.count, dtype=self.dtype)
        return self

    def _need_classes_last(self, operation: str) -> None:
        if self.form.class_dim != -1:
            self._refuse(f"{operation} after moving the classes")

    def _need_linear(self, operation: str) -> None:
        self._need_classes_last(operation)
        if self.form.cap is not None:
            self._refuse(f"{operation} after a tanh")

    # What a tensor would say of itself.

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden.shape)
        sizes[self.form.class_dim] = self.weight.shape[0]
        return torch.Size(sizes)

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def device(self) -> torch.device:
        return self.form.device

    @property
    def ndim(self) -> int:
        return self.hidden.dim()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_contiguous(self) -> bool:
        return True

    # Dtypes, devices and positions.

    def contiguous(self) -> "LazyLogits":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyLogits":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            self._refuse(f"a cast to {like.dtype}")
        return self._view(self.hidden, dtype=like.dtype, device=like.device)

    def reshape(self, *shape: Any) -> "LazyLogits":
        self._need_classes_last("a reshape")
        if isinstance(shape[0], torch.dtype):
            self._refuse("a view as another dtype")
        *positions, classes = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        if classes == -1 and math.prod(positions) == math.prod(self.shape[:-1]):
            classes = self.shape[-1]
        if classes != self.shape[-1]:
            self._refuse("a reshape that splits or joins the classes")
        return self._view(self.hidden.reshape(*positions, self.hidden.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "LazyLogits":
        shape = self.shape
        return self.reshape(*shape[:start_dim], -1, *shape[end_dim % self.ndim + 1 :])

    def unsqueeze(self, dim: int) -> "LazyLogits":
        dim %= self.ndim + 1
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    def squeeze(self, dim: int | None = None) -> "LazyLogits":
        dims = range(self.ndim) if dim is None else [dim % self.ndim]
        return self.reshape([n for i, n in enumerate(self.shape) if n != 1 or i not in dims])

    def permute(self, *dims: Any) -> "LazyLogits":
        order = [d % self.ndim for d in (dims[0] if isinstance(dims[0], (tuple, list)) else dims)]
        class_dim = order.index(self.form.class_dim % self.ndim) - self.ndim
        return self._view(self.hidden.permute(order), class_dim=class_dim)

    def transpose(self, dim0: int, dim1: int) -> "LazyLogits":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def _split_index(self, index: Any) -> tuple[list[Any], Any]:
        """The part of an index that picks positions, and the part that picks classes."""
        self._need_classes_last("indexing")
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(part is ... for part in parts):
            parts.append(...)
        spare = self.ndim - sum(_dims_taken(part) for part in parts)
        explicit: list[Any] = []
        for part in parts:
            explicit.extend([_EVERYTHING] * spare if part is ... else [part])
        if _dims_taken(explicit[-1]) != 1:
            self._refuse("an index that mixes positions and classes")
        return explicit[:-1], explicit[-1]

    def __getitem__(self, index: Any) -> "LazyLogits":
        positions, classes = self._split_index(index)
        result = self._view(self.hidden[(*positions, _EVERYTHING)])
        if not _takes_everything(classes):
            if not isinstance(classes, slice) or self.form.normalized:
                self._refuse("an index that picks classes")
            result.weight = self.weight[classes]
            result.bias = None if self.bias is None else self.bias[classes]
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        """Some models rule classes out by giving them a very low logit."""
        self._need_linear("an assignment")
        positions, classes = self._split_index(index)
        whole = all(_takes_everything(part) for part in positions)
        if not whole or not isinstance(value, (int, float)) or self.form.scale != 1.0:
            self._refuse("an assignment other than one number to whole classes")
        result = self._copy()
        result.weight, result.bias = self.weight.clone(), self._bias_or_zeros().clone()
        result.weight[classes] = 0.0
        lowest = max(torch.finfo(result.bias.dtype).min, torch.finfo(self.form.gemm_dtype).min)
        result.bias[classes] = max(value, lowest)
        self._become(result)

    # Arithmetic.

    def _bias_or_zeros(self) -> Tensor:
        return self.weight.new_zeros(self.weight.shape[0]) if self.bias is None else self.bias

    def _with_operand(self, other: Tensor) -> tuple["LazyLogits", Tensor]:
        """A copy in the dtype of the result, and the operand as a vector."""
        if other.dim() > self.ndim or any(size != 1 for size in other.shape[:-1]):
            self._refuse("arithmetic that differs between positions")
        dtype = torch.promote_types(self.dtype, other.dtype) if other.dim() else self.dtype
        return self._copy(dtype=dtype), other.reshape(-1).to(self.weight.device)

    def mul(self, factor: Any) -> "LazyLogits":
        if isinstance(factor, Tensor):  # learned, for all classes or for each
            self._need_linear("a tensor factor")
            result, factor = self._with_operand(factor)
            if factor.shape[0] == 1:
                result.hidden = self.hidden * factor[0]
            else:
                result.weight = (self.weight * factor[:, None]).to(self.weight.dtype)
            result.bias = None if self.bias is None else self.bias * factor
            return result
        if not isinstance(factor, (int, float)) or factor <= 0:
            self._refuse("a factor that is not positive")
        if self.form.cap is None:
            return self._copy(scale=self.form.scale * factor)
        return self._copy(cap=self.form.cap * factor)

    def div(self, divisor: Any) -> "LazyLogits":
        return self.mul(1 / divisor)

    def tanh(self) -> "LazyLogits":
        if self.form.cap is not None:
            self._refuse("a second tanh")
        return self._copy(cap=1.0)

    def add(self, other: Any) -> "LazyLogits":
        self._need_linear("a sum")
        if isinstance(other, LazyLogits):
            return self._widened(other)
        if isinstance(other, Tensor):
            result, other = self._with_operand(other)
        else:
            result = self._copy()
        result.bias = self._bias_or_zeros() + other / self.form.scale
        return result

    def sub(self, other: Any) -> "LazyLogits":
        return self.add(-other)

    def _widened(self, other: "LazyLogits") -> "LazyLogits":
        """The sum of two linear layers, such as a head and its LoRA, is one wider layer."""
        if other.hidden.shape[-1] > self.hidden.shape[-1]:
            return other.add(self)  # the wider one sets the dtype of the product
        other._need_linear("a sum")
        if other.shape != self.shape:
            self._refuse("a sum that broadcasts")
        other, ratio = other._copy(), other.form.scale / self.form.scale
        result = self._copy(dtype=torch.promote_types(self.dtype, other.dtype))
        result.hidden = torch.cat([self.hidden, (other.hidden * ratio).to(self.hidden)], -1)
        result.weight = torch.cat([self.weight, other.weight.to(self.weight)], -1)
        if other.bias is not None:
            result.bias = self._bias_or_zeros() + other.bias.to(self.weight.device) * ratio
        return result

    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __truediv__ = div
    __sub__ = sub

    def mul_(self, factor: Any) -> "LazyLogits":
        return self._become(self.mul(factor))

    def div_(self, divisor: Any) -> "LazyLogits":
        return self._become(self.div(divisor))

    def add_(self, other: Any) -> "LazyLogits":
        return self._become(self.add(other))

    def sub_(self, other: Any) -> "LazyLogits":
        return self._become(self.sub(other))

    __imul__, __itruediv__, __iadd__, __isub__ = mul_, div_, add_, sub_

    # The loss.

    def log_softmax(self, dim: int | None = None, dtype: Any = None, **_: Any) -> "LazyLogits":
        result = self._copy(normalized=True, dtype=dtype or self.dtype)
        if dim is None or (dim - self.form.class_dim) % self.ndim:
            result._refuse("log_softmax over another dimension than the classes")
        return result

    def cross_entropy(self, target: Tensor, dim: int, **options: Any) -> Tensor:
        self._check_current()
        if (dim - self.form.class_dim) % self.ndim:
            self._refuse("a cross-entropy over another dimension than the classes")
        if target.is_floating_point():
            self._refuse("a cross-entropy with probability targets")
        form, weight = self.form, self.weight
        hidden, target = self.hidden.movedim(dim, -1), target.to(weight.device)
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        widened = is_autocast(weight.device) and form.dtype != torch.float64
        options = {
            "out_dtype": torch.float32 if widened else form.dtype,
            **self.step.merge(options),
        }
        options.update(logit_scale=form.scale * (form.cap or 1.0), softcap=form.cap)
        if options.get("weight") is not None:
            options["weight"] = options["weight"].to(weight.device)
        self.step.reach()
        if product_dtype(hidden) == product_dtype(weight) == form.gemm_dtype:
            loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options)
        else:  # autocast has changed since the head, or a hook has cast the head's output
            hidden, weight = hidden.to(form.gemm_dtype), weight.to(form.gemm_dtype)
            bias = None if bias is None else bias.to(form.gemm_dtype)
            with torch.autocast(weight.device.type, enabled=False):
                loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options)
        return loss.to(form.device)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        self = _first_in([args, kwargs])
        if name in ("cross_entropy", "nll_loss"):
            logits, target, options = bind_loss(*args, **kwargs)
            if logits is self and self.form.normalized == (name == "nll_loss"):
                return self.cross_entropy(target, min(1, self.ndim - 1), **options)
        elif name in ("add", "mul") and not kwargs and args[1] is self:
            return getattr(self, name)(args[0])
        elif args and args[0] is self and (name in _OTHERS or (name in _ARITHMETIC and not kwargs)):
            return getattr(self, name)(*args[1:], **kwargs)
        self._refuse(name)

    def __getattr__(self, name: str) -> Any:
        if name == "float":  # as a method, it would hide the type in this class's annotations
            return lambda: self.to(torch.float32)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse(f".{name}")

    def _refuse_operator(self, *operands: Any) -> NoReturn:
        self._refuse("arithmetic other than scaling and a bias")

    __rsub__ = __rtruediv__ = __neg__ = __abs__ = __pow__ = __matmul__ = _refuse_operator
    __lt__ = __le__ = __gt__ = __ge__ = _refuse_operator
    __iter__ = None  # a ModelOutput tries to iterate over its only field


# Older versions of FSDP look into a unit's output as a pytree.
torch.export.register_dataclass(LazyLogits)


def _dims_taken(index: Any) -> int:
    if index is None or index is ... or isinstance(index, bool):
        return 0
    return index.dim() if isinstance(index, Tensor) and index.dtype == torch.bool else 1


def _takes_everything(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _first_in(value: Any) -> Any:
    """The first stand-in within nested containers, or None."""
    if isinstance(value, (dict, tuple, list)):
        for item in value.values() if isinstance(value, dict) else value:
            if (found := _first_in(item)) is not None:
                return found
    return value if isinstance(value, LazyLogits) else None


def without_logits(output: Any) -> Any:
    """A model's output, with None in place of each stand-in."""
    if _first_in(output) is None:
        return output
    if isinstance(output, dict):
        return type(output)(**{name: without_logits(item) for name, item in output.items()})
    if isinstance(output, (tuple, list)):
        return type(output)([without_logits(item) for item in output])
    return None
