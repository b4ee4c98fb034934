"""The chunk loop as two operators, which hide it, its waits and its collectives from the compiler.

Their arguments are the fields of the named tuples in arguments.py, in order.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat import count_flops_with
from .._device import is_autocast
from .._kernels.arguments import Options
from .._kernels.library import Operator
from . import tiles as chunks
from .arguments import (
    BackwardCall,
    Chunking,
    ForwardCall,
    Gradients,
    Held,
    LinearInputs,
    Reports,
    RowResults,
    Saved,
    Upstream,
    Wanted,
    allocate_gradients,
    allocate_held,
    allocate_row_results,
)

_INPUTS, _ROW_RESULTS = len(LinearInputs._fields), len(RowResults._fields)
_Call = TypeVar("_Call", ForwardCall, BackwardCall)
_Result = TypeVar("_Result")


def _forward_call(options: Options, arguments: tuple[Any, ...]) -> ForwardCall:
    sample_weight, wanted, hold, reports, *chunking = arguments[_INPUTS:]
    inputs, how = LinearInputs(*arguments[:_INPUTS]), (Wanted(*wanted), hold, Chunking(*chunking))
    return ForwardCall(inputs, sample_weight, Reports(*reports), *how, options)


def _backward_call(options: Options, arguments: tuple[Any, ...]) -> BackwardCall:
    value, entropy, logsumexp, factor, *rest = arguments[_INPUTS:]
    stats, target_logits, held, bias_sum, wanted, hold, *chunking = rest
    inputs, how = LinearInputs(*arguments[:_INPUTS]), (Wanted(*wanted), hold, Chunking(*chunking))
    upstream, saved = (
        Upstream(value, entropy, logsumexp),
        Saved(stats, target_logits, held, bias_sum),
    )
    return BackwardCall(inputs, upstream, factor, saved, *how, options)


def _run(loop: Callable[[_Call], _Result], call: _Call) -> _Result:
    """Without autocast, and without autograd, which is on when a traced graph is replayed."""
    device = call.inputs.hidden.device
    plain = torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()
    with plain, torch.no_grad():
        return loop(call)


def _run_forward(options: Options, *arguments: Any) -> tuple[Tensor | None, ...]:
    results, held = _run(chunks.forward, _forward_call(options, arguments))
    return *results, *held


def _fake_forward(options: Options, *arguments: Any) -> tuple[Tensor | None, ...]:
    call = _forward_call(options, arguments)
    held = allocate_held(call.inputs, call.wanted, call.hold, call.chunking)
    return *allocate_row_results(call), *held


def _run_backward(options: Options, *arguments: Any) -> Gradients:
    return _run(chunks.backward, _backward_call(options, arguments))


def _fake_backward(options: Options, *arguments: Any) -> Gradients:
    call = _backward_call(options, arguments)
    return allocate_gradients(call.inputs, call.wanted, call.chunking)


_FORWARD = Operator(
    "linear_chunks(str options, Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor? target, "
    "Tensor? weight, Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias, "
    "Tensor? sample_weight, bool[] wanted, str hold, bool[] reports, "
    "str backend, ScalarType dtype, ScalarType? teacher_dtype, bool float32_logits, "
    "SymInt chunk_size, str? group, bool normalized) -> (Tensor?, Tensor?, Tensor?, Tensor?, "
    "Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, "
    "Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_run_forward,
    fake=_fake_forward,
)
_BACKWARD = Operator(
    "linear_gradients(str options, Tensor hidden, Tensor linear_weight, Tensor? bias, "
    "Tensor? target, Tensor? weight, Tensor? teacher_hidden, Tensor? teacher_weight, "
    "Tensor? teacher_bias, Tensor? upstream, Tensor? of_entropy, Tensor? of_logsumexp, "
    "Tensor? factor, Tensor? stats, Tensor? target_logits, Tensor? held, Tensor? bias_sum, "
    "bool[] wanted, str hold, "
    "str backend, ScalarType dtype, ScalarType? teacher_dtype, bool float32_logits, "
    "SymInt chunk_size, str? group, bool normalized) -> (Tensor?, Tensor?, Tensor?)",
    run=_run_backward,
    fake=_fake_backward,
)


def _flops(inputs: LinearInputs, makes_logits: bool, wanted: Wanted | None) -> int:
    """As torch counts them, from the shapes: ignored positions too."""
    features = (
        0 if wanted is None else inputs.hidden.shape[1] * (wanted.hidden + wanted.linear_weight)
    )
    if makes_logits:
        features += sum(x.shape[1] for x in (inputs.hidden, inputs.teacher_hidden) if x is not None)
    return 2 * inputs.hidden.shape[0] * inputs.linear_weight.shape[0] * features


def _forward_flops(options: str, *arguments: Any, **_: Any) -> int:
    call = _forward_call(Options(), arguments)
    return _flops(call.inputs, True, call.wanted if call.hold == "sums" else None)


def _backward_flops(options: str, *arguments: Any, **_: Any) -> int:
    call = _backward_call(Options(), arguments)
    if call.hold == "sums" and call.upstream.entropy is None:
        return 0
    return _flops(call.inputs, call.hold in ("nothing", "sums"), call.wanted)


def forward(call: ForwardCall) -> tuple[RowResults, Held]:
    """See `chunks.forward`."""
    if not torch.compiler.is_compiling():
        count_flops_with(_FORWARD.overloads, _forward_flops)
    how = (list(call.wanted), call.hold, list(call.reports), *call.chunking)
    found = _FORWARD(call.options, *call.inputs, call.sample_weight, *how)
    return RowResults(*found[:_ROW_RESULTS]), Held(*found[_ROW_RESULTS:])


def backward(call: BackwardCall) -> Gradients:
    """See `chunks.backward`."""
    if not torch.compiler.is_compiling():
        count_flops_with(_BACKWARD.overloads, _backward_flops)
    tensors = (*call.inputs, *call.upstream, call.factor, *call.saved)
    return Gradients(
        *_BACKWARD(call.options, *tensors, list(call.wanted), call.hold, *call.chunking)
    )
