"""Stands in for a model's logits, and records what the model does to them before its loss."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn


def refusal(model_name: str, cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"fuse_lm_head cannot fuse {model_name}: {cause}. Leave this model's head unfused; "
        "causal_lm_loss may still serve as its loss_function."
    )


class DeferredLogits:
    """inner * head(hidden), or outer * tanh(that). Any other operation is refused."""

    def __init__(
        self, name: str, head: nn.Linear, hidden: Tensor, inner: float, outer: float | None
    ) -> None:
        self.name, self.head, self.hidden, self.inner, self.outer = name, head, hidden, inner, outer
        self.shape = torch.Size((*hidden.shape[:-1], head.out_features))
        self.device = hidden.device

    def transform(self) -> dict[str, Any]:
        return {"logit_scale": self.inner * (self.outer or 1.0), "softcap": self.outer}

    def _refuse(self, operation: str) -> NoReturn:
        raise refusal(self.name, f"it applies {operation} to its logits")

    def _factor(self, number: Any) -> float:
        if not isinstance(number, (int, float)) or number <= 0:
            self._refuse("a factor that is not a positive number")
        return number

    def __mul__(self, number: Any) -> "DeferredLogits":
        factor, source = self._factor(number), (self.name, self.head, self.hidden)
        if self.outer is None:
            return DeferredLogits(*source, self.inner * factor, None)
        return DeferredLogits(*source, self.inner, self.outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> "DeferredLogits":
        return self * (1 / self._factor(number))

    def tanh(self) -> "DeferredLogits":
        if self.outer is not None:
            self._refuse("a second tanh")
        return DeferredLogits(self.name, self.head, self.hidden, self.inner, 1.0)

    def contiguous(self) -> "DeferredLogits":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        values = torch.utils._pytree.tree_leaves((args, kwargs))
        next(x for x in values if isinstance(x, cls))._refuse(function.__name__)

    def __getattr__(self, name: str) -> Any:
        if name == "float":  # the kernels compute in float32 anyway
            return self.contiguous
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse(f".{name}")

    def _refuse_operator(self, *operands: Any) -> NoReturn:
        self._refuse("arithmetic or indexing other than scaling")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __matmul__ = _refuse_operator
    __rtruediv__ = __getitem__ = __setitem__ = __lt__ = __gt__ = _refuse_operator


class DeferringLinear(nn.Linear):
    """An ordinary linear layer, except while a fused model's training step is under way."""

    defer_for: str | None = None  # that model's name

    def forward(self, input: Tensor) -> Any:
        if self.defer_for is None:
            return super().forward(input)
        return DeferredLogits(self.defer_for, self, input, 1.0, None)
