"""The operators that every backend has, as `fused_ce_cpu::forward` and so on.

csrc/binding.h implements them for the native backends, and `_InPython` for the others.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import (
    KERNEL_DTYPES,
    REDUCTIONS,
    TOKEN_STATS,
    Inputs,
    Options,
    Results,
    Upstream,
    header_length,
    statistics_dtype,
    statistics_rows,
)
from .library import Operator

_SCHEMAS = {
    "forward": (
        "forward(str options, Tensor logits, Tensor? target, Tensor? soft_target, Tensor? weight, "
        "Tensor? sample_weight, Tensor? denominator, int reduction, int dtype)"
        " -> (Tensor, Tensor, Tensor?, Tensor?)"
    ),
    "two_pass": (
        "two_pass(str options, Tensor logits, Tensor? target, Tensor? soft_target, Tensor? weight, "
        "Tensor? sample_weight, Tensor? denominator, int reduction, int dtype, Tensor? guess, "
        "float host_guess) -> (Tensor, Tensor, Tensor?, Tensor, Tensor)"
    ),
    "forward_into": (
        "forward_into(str options, Tensor(a!) gradient, Tensor logits, Tensor? target, "
        "Tensor? soft_target, Tensor? weight, Tensor? sample_weight, Tensor? denominator, "
        "Tensor upstream) -> Tensor"
    ),
    "backward": (
        "backward(str options, Tensor logits, Tensor? target, Tensor? soft_target, Tensor? weight, "
        "Tensor? sample_weight, Tensor? denominator, Tensor stats, Tensor upstream) -> Tensor"
    ),
    "backward_into": (
        "backward_into(str options, Tensor(a!) gradient, Tensor logits, Tensor? target, "
        "Tensor? soft_target, Tensor? weight, Tensor? sample_weight, Tensor? denominator, "
        "Tensor stats, Tensor upstream, Tensor? expected_upstream, "
        "Tensor(b!)? seen_upstream) -> ()"
    ),
    "pack": "pack(str options, Tensor stats, Tensor target, int[] header) -> Tensor",
    "merge": (
        "merge(str options, Tensor messages, Tensor target, Tensor? weight, Tensor? sample_weight, "
        "Tensor? denominator, int reduction) -> (Tensor, Tensor, Tensor?)"
    ),
}


class Operators(NamedTuple):
    forward: Operator
    two_pass: Operator
    forward_into: Operator
    backward: Operator
    backward_into: Operator
    pack: Operator
    merge: Operator


def _allocate(inputs: Inputs, options: Options, reduction: str, code: int = 0) -> Results:
    """For a merge, the logits are the ranks' messages, and only the target has the positions."""
    logits, target, is_token = inputs.logits, inputs.target, options.task == TOKEN_STATS
    positions = math.prod(logits.shape[:-1]) if target is None else target.numel()
    wide, counts = (
        statistics_dtype(logits.dtype),
        reduction == "mean" and inputs.denominator is None,
    )
    shape = (3, positions) if is_token else (positions,) if reduction == "none" else ()
    return Results(
        value=logits.new_empty(shape, dtype=KERNEL_DTYPES[code] if code else wide),
        stats=logits.new_empty((statistics_rows(options.task), positions), dtype=wide),
        mean_divisor=logits.new_empty((), dtype=wide) if counts else None,
        prediction=logits.new_empty(positions, dtype=torch.int64) if is_token else None,
    )


class _InPython:
    """The operators of a backend in Python: a module like blocks.py, which fills in the results
    that are allocated here. With no backend, their fakes, which only allocate."""

    def __init__(self, load: Callable[[], ModuleType] | None) -> None:
        self.load = load

    def _run_forward(self, inputs: Inputs, options: Options, out: Results, *rest: Any) -> None:
        if self.load and inputs.logits.numel():
            self.load().forward(inputs, options, out, *rest)
        elif self.load:  # in a compiled graph whose size depends on the data
            out.value.fill_(0 if out.mean_divisor is None else math.nan)

    def forward(self, options: Options, *arguments: Any) -> tuple[Tensor | None, ...]:
        *tensors, reduction, dtype = arguments
        inputs = Inputs(*tensors)
        out = _allocate(inputs, options, REDUCTIONS[reduction], dtype)
        self._run_forward(inputs, options, out, None)
        return out.value, out.stats, out.mean_divisor, out.prediction

    def two_pass(self, options: Options, *arguments: Any) -> tuple[Tensor | None, ...]:
        *tensors, reduction, dtype, guess, host_guess = arguments
        inputs = Inputs(*tensors)
        out = _allocate(inputs, options, REDUCTIONS[reduction], dtype)
        out = out._replace(gradient=torch.empty_like(inputs.logits))
        upstream = Upstream(host_guess if guess is None else guess, torch.empty_like(out.value))
        self._run_forward(inputs, options, out, upstream)
        return out.value, out.stats, out.mean_divisor, out.gradient, upstream.saved_guess

    def forward_into(self, options: Options, gradient: Tensor, *arguments: Any) -> Tensor:
        *tensors, upstream = arguments
        inputs = Inputs(*tensors)
        out = _allocate(inputs, options, "none")._replace(gradient=gradient)
        self._run_forward(inputs, options, out, Upstream(upstream))
        return out.value

    def backward(self, options: Options, logits: Tensor, *arguments: Any) -> Tensor:
        gradient = torch.empty_like(logits)
        self.backward_into(options, gradient, logits, *arguments, None, None)
        return gradient

    def backward_into(self, options: Options, gradient: Tensor, *arguments: Any) -> None:
        *tensors, stats, given, expected, seen = arguments
        if self.load and gradient.numel():
            upstream = Upstream(given, expected=expected, seen=seen)
            self.load().backward(Inputs(*tensors), options, stats, upstream, gradient)

    def pack(self, options: Options, stats: Tensor, target: Tensor, header: list[int]) -> Tensor:
        message = stats.new_empty(header_length(stats.dtype) + stats.numel())
        if self.load:
            self.load().pack(stats, target, header, message)
        return message

    def merge(self, options: Options, messages: Tensor, target: Tensor, *arguments: Any) -> Any:
        weight, sample_weight, denominator, reduction = arguments
        inputs = Inputs(messages, target, None, weight, sample_weight, denominator)
        out = _allocate(inputs, options, REDUCTIONS[reduction])
        if self.load:
            self.load().merge(inputs, options, out)
        return out.value, out.stats, out.mean_divisor


FAKES = _InPython(None)


def define_operators(backend: str, load: Callable[[], ModuleType] | None) -> Operators:
    """`load` gives a backend in Python. A native library registers its own kernels."""
    defined = {
        name: Operator(
            schema,
            run=getattr(_InPython(load), name) if load else None,
            fake=getattr(FAKES, name),
            namespace=f"fused_ce_{backend}",
        )
        for name, schema in _SCHEMAS.items()
    }
    return Operators(**defined)
