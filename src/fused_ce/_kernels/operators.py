"""The two operators that every kernel backend implements. csrc/binding.h checks their arguments.

They write into tensors that the caller allocates, so one pair serves every loss:

- `logits` is (positions, classes) or (outer, inner, classes), with unit stride along the classes or
  along `inner`. `other` (probability targets, or a teacher's logits) and `gradient` match it.
- `target` and `prediction` are int64 and the other tensors float32, all contiguous.
- `stats` is (4, positions): all that backward needs besides the inputs.
- A 0-d `value` is the sum over positions, divided by `denominator` or, if `kept_weight` is given,
  by the mean's own denominator, which is written there.
- Forward also writes `gradient` if given one, which may be `logits` itself. Backward leaves it
  alone if `guess` equals `upstream`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

CROSS_ENTROPY, TOKEN_STATS, DIVERGENCE = range(3)


class Scalars(NamedTuple):
    """The operators' last arguments."""

    task: int = CROSS_ENTROPY
    ignore_index: int = -100
    smoothing: float = 0.0
    scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    z_loss: float = 0.0
    class_offset: int = 0
    total_classes: int = 0  # 0 when the logits hold the whole vocabulary

    def gain(self) -> float:  # Dynamo in torch 2.10 cannot trace a property here
        """The statistics are of u, where the logit is gain * u."""
        return self.softcap or self.scale


class Operators(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., None]


_INPUTS = "Tensor logits, Tensor? target, Tensor? other, Tensor? weight, Tensor? denominator"
_SCALARS = ", ".join(f"{kind.__name__} {name}" for name, kind in Scalars.__annotations__.items())
_SCHEMAS = {
    "forward": "Tensor? upstream, Tensor(a!)? gradient, Tensor(b!) stats, Tensor(c!) value, "
    "Tensor(d!)? kept_weight, Tensor(e!)? prediction",
    "backward": "Tensor upstream, Tensor(a!) gradient, Tensor stats, Tensor? guess",
}

library = torch.library.Library("fused_ce", "FRAGMENT")
OPERATORS: dict[str, Operators] = {}


def _writes_nothing(*arguments: Any) -> None:
    """The fake kernel: the caller has already allocated every output."""


def define(backend: str) -> None:
    overloads = []
    for direction, arguments in _SCHEMAS.items():
        name = f"{backend}_{direction}"
        schema = f"{name}({_INPUTS}, {arguments}, {_SCALARS}) -> ()"
        library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fused_ce::{name}", _writes_nothing, lib=library)
        overloads.append(getattr(torch.ops.fused_ce, name).default)
    OPERATORS[backend] = Operators(*overloads)


for _backend in ("cpu", "cuda", "triton"):
    define(_backend)
