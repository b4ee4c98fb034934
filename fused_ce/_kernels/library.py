"""Defines an operator whose first argument is the options, and calls it, compiled or not.

An operator returns its results. One that only wrote into its arguments would be skipped when
selective checkpointing replays it, so such forms are for work that is never replayed.
"""

import functools
import re
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tag, Tensor

from .._compat import bare_call, constant_under_dynamo
from .arguments import Options

_INTEGERS = sum(kind is int for kind in Options.__annotations__.values())  # they come first
_BYTES = struct.Struct(f"={_INTEGERS}q{len(Options._fields) - _INTEGERS}d")
_FAILED_ALLOCATION = re.compile(r"fused_ce tried to allocate (\d+) bytes")  # see csrc/allocator.h


@constant_under_dynamo
def encode(*options: float) -> str:
    """As one argument, since each argument costs a small batch time. csrc/binder.h decodes it."""
    return _BYTES.pack(*options).hex()


@functools.lru_cache(maxsize=256)
def decode(digits: str) -> Options:
    return Options(*_BYTES.unpack(bytes.fromhex(digits)))


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """Kept, since its definitions last only as long as it does."""
    return torch.library.Library(namespace, "FRAGMENT")


def raise_if_out_of_memory(error: RuntimeError, like: Tensor) -> None:
    """A native operator cannot pass on torch's exception, so torch is asked for the bytes again."""
    if failed := _FAILED_ALLOCATION.search(str(error)):
        like.new_empty(int(failed[1]), dtype=torch.uint8)
        raise torch.OutOfMemoryError(str(error)) from None


def _constant_if_usual(value: Any) -> Any:
    for usual in (0.0, 1.0) if isinstance(value, float) else (0, 1, 2, -100):
        if value == usual:
            return usual
    return value


class Operator:
    """`schema` starts with `str options`, and then a tensor on the device to run on.

    `run` and `fake` take `Options` in that first place, as a call does. Without `run`, a native
    library registers the kernel.
    """

    def __init__(
        self,
        schema: str,
        *,
        run: Callable[..., Any] | None,
        fake: Callable[..., Any],
        namespace: str = "fused_ce",
    ) -> None:
        name, _, rest = schema.partition("(str options, ")
        definitions = library(namespace)
        # With only the order fixed, Inductor need not copy logits whose rows it has padded.
        layout = Tag.needs_exact_strides if "!" in schema else Tag.needs_fixed_stride_order

        def declare(overload: str, options: str, fake: Callable[..., Any], *tags: Tag) -> None:
            tags = (layout, Tag.pt2_compliant_tag, *tags)
            definitions.define(f"{overload}({options}, {rest}", tags=tags)
            definitions.impl(overload, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake(f"{namespace}::{overload}", fake, lib=definitions)

        def decoding(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda options, *arguments: function(decode(options), *arguments)

        def run_varying(integers: list[int], reals: Tensor, *arguments: Any) -> Any:
            return self.default(encode(*integers, *reals.tolist()), *arguments)

        def fake_varying(integers: list[int], reals: Tensor, *arguments: Any) -> Any:
            return fake(Options(*integers), *arguments)

        declare(name, "str options", decoding(fake))
        if run:
            definitions.impl(name, decoding(run), "CompositeExplicitAutograd")
        # For options that change between a compiled graph's runs. A CUDA graph would freeze them.
        varying = f"{name}.varying"
        declare(varying, "SymInt[] integers, Tensor reals", fake_varying, Tag.cudagraph_unsafe)
        definitions.impl(varying, run_varying, "CompositeExplicitAutograd")

        self.overloads = getattr(getattr(torch.ops, namespace), name)
        self.default: Callable[..., Any] = bare_call(self.overloads.default)

    def __call__(self, options: Options, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._trace(options, arguments)
        try:
            return self.default(encode(*options), *arguments)
        except RuntimeError as error:
            raise_if_out_of_memory(error, arguments[0])
            raise

    def _trace(self, options: Options, arguments: tuple[Any, ...]) -> Any:
        from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

        # Under dynamic=True even a default is a symbol. A guard makes it a constant again.
        values = [_constant_if_usual(value) for value in options]
        if all(has_static_value(value) for value in values):
            return self.overloads.default(encode(*[guard_scalar(v) for v in values]), *arguments)
        # A float argument is compiled in, for one graph per value. A product with a tensor is not.
        one = torch.ones((), dtype=torch.float64, device="cpu")
        reals = torch.stack([one * value for value in values[_INTEGERS:]])
        return self.overloads.varying(values[:_INTEGERS], reals, *arguments)
