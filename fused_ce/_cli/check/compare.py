"""Holds one case's results to float64.

The bounds are up to ten times those that the test suite holds, so that no right kernel fails on
one element in a billion, and far below what a wrong one does.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fused_ce

from ... import _oracle
from ..._bench.machine import is_out_of_memory
from ..._kernels.tuning import DTYPES
from .cases import Case
from .inputs import Inputs

# The oracle under all of the product's names. One rank holds the whole vocabulary.
_EXACT = SimpleNamespace(
    **vars(_oracle),
    CrossEntropyLoss=lambda **options: functools.partial(_oracle.cross_entropy, **options),
    distributed=SimpleNamespace(
        vocab_parallel_cross_entropy=_oracle.cross_entropy,
        vocab_parallel_linear_cross_entropy=_oracle.linear_cross_entropy,
        vocab_parallel_token_stats=_oracle.token_stats,
        vocab_parallel_linear_token_stats=_oracle.linear_token_stats,
    ),
)


class Results(NamedTuple):
    outputs: tuple[Tensor, ...]
    gradients: tuple[Tensor, ...]


def _results(api: Any, case: Case, inputs: Inputs, backward: bool) -> Results:
    returned = case.loss.call(api, inputs)
    outputs = (returned,) if isinstance(returned, Tensor) else tuple(returned)
    differentiable = [output for output in outputs if output.requires_grad]
    upstream = [inputs.upstream(output) for output in differentiable]
    backward = backward and bool(differentiable)
    gradients = torch.autograd.grad(differentiable, inputs.leaves, upstream) if backward else ()
    return Results(tuple(output.detach() for output in outputs), gradients)


def _first_outside(found: Tensor, expected: Tensor, bound: Tensor | float) -> str | None:
    if found.shape != expected.shape:
        return f"has shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    right = (found == expected) | ((found - expected).abs() <= bound) & expected.isfinite()
    if right.all():
        return None
    index = tuple((~right).nonzero()[0].tolist())
    return f"at {index} is {found[index].item():.8g}, not {expected[index].item():.8g}"


def _output_error(found: Tensor, expected: Tensor, positions: int) -> str | None:
    bound = 2e-5 * expected.abs() + 1e-5 if expected.is_floating_point() else 0
    return _first_outside(found, expected, bound)


def _relative_error(found: Tensor, expected: Tensor, positions: int) -> str | None:
    """For confident rows, where an absolute bound would pass zeros."""
    info, size = torch.finfo(found.dtype), expected.abs()
    rounding = info.eps * size.clamp(min=info.tiny)
    return _first_outside(found, expected, 3e-4 * size.clamp(min=1e-25) + rounding)


def _norm_error(error: Tensor, allowed: Tensor, what: str) -> str | None:
    if (norm := error.norm()) <= allowed:
        return None
    return f"is off by {norm:.3g} in {what}, against {allowed:.3g} allowed"


def _gradient_error(found: Tensor, expected: Tensor, positions: int) -> str | None:
    info, size = torch.finfo(found.dtype), expected.abs()
    rounding, largest = info.eps * size.clamp(min=info.tiny), size.max()
    # Most elements of a long row are far below any bound that the largest one can meet.
    small = size < 1e-3 * largest
    allowed = ((1e-3 * size + rounding) * small).norm() + 1e-6 * largest * positions**0.5
    return _first_outside(found, expected, 1e-4 * size + rounding + 1e-5 * largest) or _norm_error(
        (found - expected) * small, allowed, "the norm of its small elements"
    )


def _product_error(found: Tensor, expected: Tensor, positions: int) -> str | None:
    """A GEMM sums rounded terms, which may cancel in any one element."""
    info = torch.finfo(found.dtype)
    underflow = info.eps * info.tiny * found.numel() ** 0.5
    return _norm_error(
        found - expected, (1e-4 + 2 * info.eps) * expected.norm() + underflow, "norm"
    )


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """The environment can switch it on, and it rounds a float32 GEMM's operands to 11 bits."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@_without_tf32()
def mismatch(case: Case, device: torch.device, backward: bool = True) -> str | None:
    """What is wrong with the backend in force, if anything. Lack of memory is raised."""
    dtype, confident = DTYPES[case.dtype], case.loss.has("confident")
    narrow, wide = (Inputs(case.layout, dtype, device, each, confident) for each in (False, True))
    output_error = _relative_error if confident else _output_error
    # Under a cap, a confident row's slope is a difference of nearly equal numbers.
    element_error = _relative_error if confident and not case.loss.has("cap") else _gradient_error
    gradient_error = _product_error if case.loss.has("linear") else element_error
    try:
        found = _results(fused_ce, case, narrow, backward)
        expected = _results(_EXACT, case, wide, backward)
        for kind, judge in (("output", output_error), ("gradient", gradient_error)):
            pairs = zip(getattr(found, f"{kind}s"), getattr(expected, f"{kind}s"), strict=True)
            for number, (ours, right) in enumerate(pairs):
                if error := judge(ours, right, wide.count):
                    return f"{kind} {number} {error}"
    except Exception as raised:  # a GPU reports a kernel's fault at any later call
        if is_out_of_memory(raised):
            raise
        return f"{type(raised).__name__}: {raised}".splitlines()[0]
    return None
