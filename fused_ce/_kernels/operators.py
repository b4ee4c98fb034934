"""The operator boundary: the one file that knows the order of the operators' arguments.

An operator returns its results. One that only wrote into its arguments would be skipped when
selective checkpointing replays it, so the two `_into` forms are for work that is never replayed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tag, Tensor

from .arguments import (
    REDUCTIONS,
    Chunking,
    Inputs,
    LinearInputs,
    LinearResults,
    Options,
    Results,
    allocate_linear_results,
    allocate_results,
    header_length,
)

_INPUTS = (
    "Tensor logits, Tensor? target, Tensor? soft_target, Tensor? weight, Tensor? sample_weight, "
    "Tensor? denominator"
)
_OPTIONS = (
    "int task, int ignore_index, int class_offset, int total_classes, float label_smoothing, "
    "float logit_scale, float softcap, float z_loss, float beta, float teacher_scale, "
    "float teacher_softcap"
)
# Each backend has these, as fused_ce::cpu_forward and so on.
_KERNEL_SCHEMAS = (
    f"forward({_INPUTS}, int reduction, Tensor? upstream, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    f"forward_into(Tensor(a!) gradient, {_INPUTS}, Tensor upstream, {_OPTIONS}) -> Tensor",
    f"backward({_INPUTS}, Tensor stats, Tensor upstream, {_OPTIONS}) -> Tensor",
    f"backward_into(Tensor(a!) gradient, {_INPUTS}, Tensor stats, Tensor upstream, "
    f"Tensor? expected_upstream, {_OPTIONS}) -> ()",
    "pack(Tensor stats, Tensor target, int[] header) -> Tensor",
    "merge(Tensor messages, Tensor target, Tensor? weight, Tensor? sample_weight, "
    f"Tensor? denominator, int reduction, {_OPTIONS}) -> (Tensor, Tensor, Tensor?)",
)
# Python written on those. As operators, their loops, waits and collectives are hidden from the
# compiler and from checkpointing.
_LINEAR_SCHEMA = (
    "linear_chunks(Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor? target, "
    "Tensor? weight, Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias, "
    "Tensor? upstream, Tensor? shortcut, bool[] wanted, str backend, ScalarType dtype, "
    f"ScalarType? teacher_dtype, bool float32_logits, SymInt chunk_size, str? group, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
_SHARDED_SCHEMA = (
    f"sharded_forward({_INPUTS}, int reduction, str backend, str group, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor?)"
)
_COMPARE_SCHEMA = (
    "compare_ranks(Tensor target, SymInt columns, SymInt[] terms, str backend, str group, "
    f"{_OPTIONS}) -> Tensor"
)

_library = torch.library.Library("fused_ce", "FRAGMENT")
OPERATORS: dict[str, Callable[..., Any]] = {}
BACKENDS: list[str] = []
_INTEGERS = sum(kind is int for kind in Options.__annotations__.values())  # they come first


def forward(
    backend: str,
    inputs: Inputs,
    options: Options,
    *,
    reduction: str = "none",
    upstream: Tensor | None = None,
) -> Results:
    """Given `upstream`, cross-entropy returns its gradient too. A mean then needs a denominator."""
    arguments = (*inputs, REDUCTIONS.index(reduction), upstream)
    return Results(*_call(backend + "_forward", arguments, options))


def forward_into(
    backend: str, inputs: Inputs, options: Options, *, upstream: Tensor, gradient: Tensor
) -> Tensor:
    """Returns each position's cross-entropy, and writes `gradient`, which may be the logits."""
    return _call(backend + "_forward_into", (gradient, *inputs, upstream), options)


def backward(
    backend: str, inputs: Inputs, options: Options, *, stats: Tensor, upstream: Tensor
) -> Tensor:
    """The gradient of the logits. `upstream` is 0-d, or shaped like the unreduced value."""
    if torch.compiler.is_compiling():  # Inductor may pad the rows of what has any
        stats, upstream = stats.flatten(), upstream.flatten() if upstream.dim() else upstream
        return _call(backend + "_backward", (*inputs, stats, upstream), options)
    return OPERATORS[backend + "_backward"](*inputs, stats, upstream, *options)


def backward_into(
    backend: str,
    inputs: Inputs,
    options: Options,
    *,
    stats: Tensor,
    upstream: Tensor,
    gradient: Tensor,
    expected_upstream: Tensor | None = None,
) -> None:
    """Writes `gradient`, which may be the logits, unless `upstream` is the one expected."""
    arguments = (gradient, *inputs, stats, upstream, expected_upstream)
    _call(backend + "_backward_into", arguments, options)


def pack(backend: str, *, stats: Tensor, target: Tensor, header: Sequence[int]) -> Tensor:
    """One rank's message, flat and in the dtype of `stats`, which may be empty.

    It is the words of HEADER and then the statistics. The last word is not given: it is the sum
    of `target[i] * (2 * i + 1) ** 2`, modulo 2 ** 64.
    """
    return OPERATORS[backend + "_pack"](stats, target, header)


def merge(
    backend: str, inputs: Inputs, options: Options, *, messages: Tensor, reduction: str = "none"
) -> Results:
    """Whole rows' cross-entropy from the ranks' messages, one in each row; reads no logits.

    Messages may be bare statistics. If they have headers, it fails, by an assertion on a GPU,
    unless no rank has an error, all agree on the last three words, and the shards tile the size.
    """
    tensors = (messages, inputs.target, inputs.weight, inputs.sample_weight, inputs.denominator)
    return Results(*_call(backend + "_merge", (*tensors, REDUCTIONS.index(reduction)), options))


def linear_chunks(
    chunking: Chunking,
    inputs: LinearInputs,
    options: Options,
    *,
    wanted: Sequence[bool],
    upstream: Tensor | None = None,
    shortcut: Tensor | None = None,
) -> LinearResults:
    """See _linear/chunks.py."""
    arguments = (*inputs, upstream, shortcut, list(wanted), *chunking)
    return LinearResults(*_call("linear_chunks", arguments, options))


def sharded_forward(
    backend: str, inputs: Inputs, options: Options, *, reduction: str, group: str
) -> Results:
    """See _parallel/exchange.py, as for the next."""
    arguments = (*inputs, REDUCTIONS.index(reduction), backend, group)
    return Results(*_call("sharded_forward", arguments, options))


def compare_ranks(
    backend: str, options: Options, *, target: Tensor, columns: int, terms: list[int], group: str
) -> Tensor:
    return _call("compare_ranks", (target, columns, terms, backend, group), options)


def _constant_if_usual(value: Any) -> Any:
    for usual in (0.0, 1.0) if isinstance(value, float) else (0, 1, 2, -100):
        if value == usual:
            return usual
    return value


def _call(name: str, arguments: tuple[Any, ...], options: Options) -> Any:
    if not torch.compiler.is_compiling():
        return OPERATORS[name](*arguments, *options)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    # Under dynamic=True even a default is a symbol. A guard makes it a constant again.
    options = Options(*[_constant_if_usual(value) for value in options])
    operator = getattr(torch.ops.fused_ce, name)
    if all(has_static_value(value) for value in options):
        return operator.default(*arguments, *options)
    # A float argument is compiled in, for one graph per value. A product with a tensor is not.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    reals = torch.stack([one * value for value in options[_INTEGERS:]])
    return operator.varying(*arguments, list(options[:_INTEGERS]), reals)


def _define(schema: str, fake: Callable[..., Any]) -> None:
    """Also the overload `varying`, for options that change between a compiled graph's runs."""
    name = schema.partition("(")[0]
    # With only the order fixed, Inductor need not copy logits whose rows it has padded.
    layout = Tag.needs_exact_strides if "!" in schema else Tag.needs_fixed_stride_order

    def declare(overload: str, schema: str, fake: Callable[..., Any], *tags: Tag) -> None:
        _library.define(schema, tags=(layout, Tag.pt2_compliant_tag, *tags))
        _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fused_ce::{overload}", fake, lib=_library)

    def run_varying(*arguments: Any) -> Any:
        *rest, integers, reals = arguments
        return OPERATORS[name](*rest, *integers, *reals.tolist())

    def fake_varying(*arguments: Any) -> Any:
        *rest, integers, _ = arguments
        return fake(*rest, *Options(*integers))

    declare(name, schema, fake)
    OPERATORS[name] = getattr(torch.ops.fused_ce, name).default
    if _OPTIONS in schema:
        varying = schema.replace("(", ".varying(", 1)
        varying = varying.replace(_OPTIONS, "SymInt[] integers, Tensor reals")
        # A CUDA graph would keep the values that it was captured with.
        declare(f"{name}.varying", varying, fake_varying, Tag.cudagraph_unsafe)
        _library.impl(f"{name}.varying", run_varying, "CompositeExplicitAutograd")


def _groups(arguments: tuple[Any, ...], *parts: Any) -> list[Any]:
    """Cuts flat arguments into the named tuples among `parts`, and single values for the rest."""
    flat = iter(arguments)
    return [
        part(*[next(flat) for _ in part._fields]) if hasattr(part, "_fields") else next(flat)
        for part in parts
    ]


class Kernels(Protocol):
    """A backend in Python. It fills in results that are allocated for it."""

    def forward(
        self, inputs: Inputs, options: Options, out: Results, upstream: Tensor | None
    ) -> None: ...

    def backward(
        self,
        inputs: Inputs,
        options: Options,
        stats: Tensor,
        upstream: Tensor,
        gradient: Tensor,
        expected_upstream: Tensor | None,
    ) -> None: ...

    def pack(self, stats: Tensor, target: Tensor, header: list[int], message: Tensor) -> None: ...

    def merge(self, inputs: Inputs, options: Options, out: Results) -> None:
        """`inputs.logits` holds the messages."""


class _PythonOperators:
    """The operators of a backend in Python. With no backend, their fakes, which only allocate."""

    def __init__(self, load: Callable[[], Kernels] | None) -> None:
        self.load = load

    def _forward(
        self,
        inputs: Inputs,
        options: Options,
        reduction: str,
        upstream: Tensor | None,
        gradient: Tensor | None,
    ) -> Results:
        logits = inputs.logits
        positions = math.prod(logits.shape[:-1])
        out = allocate_results(logits, positions, options.task, reduction, inputs.denominator)
        out = out._replace(gradient=gradient)
        if self.load:
            self.load().forward(inputs, options, out, upstream)
        return out

    def forward(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        inputs, reduction, upstream, options = _groups(arguments, Inputs, int, Tensor, Options)
        gradient = None if upstream is None else torch.empty_like(inputs.logits)
        return tuple(self._forward(inputs, options, REDUCTIONS[reduction], upstream, gradient))

    def forward_into(self, *arguments: Any) -> Tensor:
        gradient, inputs, upstream, options = _groups(arguments, Tensor, Inputs, Tensor, Options)
        return self._forward(inputs, options, "none", upstream, gradient).value

    def backward(self, *arguments: Any) -> Tensor:
        inputs, stats, upstream, options = _groups(arguments, Inputs, Tensor, Tensor, Options)
        gradient = torch.empty_like(inputs.logits)
        if self.load:
            self.load().backward(inputs, options, stats, upstream, gradient, None)
        return gradient

    def backward_into(self, *arguments: Any) -> None:
        parts = (Tensor, Inputs, Tensor, Tensor, Tensor, Options)
        gradient, inputs, stats, upstream, expected, options = _groups(arguments, *parts)
        if self.load:
            self.load().backward(inputs, options, stats, upstream, gradient, expected)

    def pack(self, stats: Tensor, target: Tensor, header: list[int]) -> Tensor:
        message = stats.new_empty(header_length(stats.dtype) + stats.numel())
        if self.load:
            self.load().pack(stats, target, header, message)
        return message

    def merge(
        self,
        messages: Tensor,
        target: Tensor,
        weight: Tensor | None,
        sample_weight: Tensor | None,
        denominator: Tensor | None,
        reduction: int,
        *numbers: Any,
    ) -> tuple[Tensor | None, ...]:
        options = Options(*numbers)
        inputs = Inputs(messages, target, None, weight, sample_weight, denominator)
        positions, how = target.numel(), REDUCTIONS[reduction]
        out = allocate_results(messages, positions, options.task, how, denominator)
        if self.load:
            self.load().merge(inputs, options, out)
        return out.value, out.stats, out.mean_divisor


def define_backend(backend: str, load: Callable[[], Kernels] | None = None) -> None:
    """`load` gives a backend in Python. A native library registers its own kernels."""
    BACKENDS.append(backend)
    for schema in _KERNEL_SCHEMAS:
        name = schema.partition("(")[0]
        _define(f"{backend}_{schema}", getattr(_PythonOperators(None), name))
        if load:
            kernel = getattr(_PythonOperators(load), name)
            _library.impl(f"{backend}_{name}", kernel, "CompositeExplicitAutograd")


def define_linear_chunks(function: Callable[..., LinearResults]) -> None:
    def named(arguments: tuple[Any, ...]) -> dict[str, Any]:
        names = ("inputs", "upstream", "shortcut", "wanted", "chunking", "options")
        parts = (LinearInputs, Tensor, Tensor, list, Chunking, Options)
        return dict(zip(names, _groups(arguments, *parts), strict=True))

    def fake(*arguments: Any) -> tuple[Tensor | None, ...]:
        call = named(arguments)
        dtype, task = call["chunking"].dtype, call["options"].task
        return tuple(allocate_linear_results(call["inputs"], call["wanted"], dtype, task))

    def run(*arguments: Any) -> tuple[Tensor | None, ...]:
        return tuple(function(**named(arguments)))

    _define(_LINEAR_SCHEMA, fake)
    _library.impl("linear_chunks", run, "CompositeExplicitAutograd")


def define_sharded_forward(function: Callable[..., Results]) -> None:
    def run(*arguments: Any, fake: bool = False) -> tuple[Tensor | None, ...]:
        inputs, how, backend, group, options = _groups(arguments, Inputs, int, str, str, Options)
        reduction, positions = REDUCTIONS[how], inputs.target.numel()
        out = (
            allocate_results(inputs.logits, positions, options.task, reduction, inputs.denominator)
            if fake
            else function(backend, inputs, options, reduction=reduction, group=group)
        )
        return out.value, out.stats, out.mean_divisor

    _define(_SHARDED_SCHEMA, lambda *arguments: run(*arguments, fake=True))
    _library.impl("sharded_forward", run, "CompositeExplicitAutograd")


def define_compare_ranks(function: Callable[..., Tensor]) -> None:
    def run(
        target: Tensor, columns: int, terms: list[int], backend: str, group: str, *numbers: Any
    ) -> Tensor:
        options = Options(*numbers)
        return function(backend, options, target=target, columns=columns, terms=terms, group=group)

    _define(_COMPARE_SCHEMA, lambda target, *rest: torch.empty_like(target))
    _library.impl("compare_ranks", run, "CompositeExplicitAutograd")


for _backend in ("cpu", "cuda"):
    define_backend(_backend)
