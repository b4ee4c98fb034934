"""The one loop of the linear losses: for each chunk of rows a GEMM, a loss, and two more GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._device import Policy, in_huge_pages, policy_for
from .._kernels.arguments import (
    CROSS_ENTROPY,
    Chunking,
    Inputs,
    LinearInputs,
    LinearResults,
    Options,
    allocate_linear_results,
)
from .._kernels.library import Operator
from .._parallel import exchange
from . import gemm
from .losses import Loss, loss_for, report

Rows = slice | Tensor


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """With zeros below, and in at most one copy."""
    if len(tensor) == rows:
        return tensor.to(dtype)
    padded = tensor.new_empty(rows, *tensor.shape[1:], dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded


def _logits_dtype(dtype: torch.dtype, how: Chunking) -> torch.dtype:
    return torch.float32 if how.float32_logits else dtype


class _Head:
    """Makes chunks of logits in one buffer. Rows and classes are padded to the GEMM's liking."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        how: Chunking,
        rows: int,
    ) -> None:
        self.alignment = policy_for(hidden.device).gemm_alignment
        self.hidden, self.classes = hidden, len(weight)
        width = _round_up(self.classes, self.alignment)
        self.weight = _padded(weight, width, dtype)
        self.bias = None if bias is None else _padded(bias, width, dtype)
        shape = (_round_up(rows, self.alignment), width)
        self.buffer = in_huge_pages(hidden.new_empty(shape, dtype=_logits_dtype(dtype, how)))

    def compute(self, at: Rows, kept: Tensor | None) -> Tensor:
        """The logits of these rows. With their padding they are `padded`, from `states`."""
        states = self.hidden[at]
        states = states if kept is None else torch.where(kept[at, None], states, 0)
        count = len(states)
        self.states = _padded(states, _round_up(count, self.alignment), self.weight.dtype)
        self.padded = self.buffer[: len(self.states)]
        if self.bias is None:
            gemm.multiply(self.states, self.weight.T, self.padded)
        elif self.padded.dtype == self.bias.dtype:
            torch.addmm(self.bias, self.states, self.weight.T, out=self.padded)
        else:
            gemm.multiply(self.states, self.weight.T, self.padded.copy_(self.bias), accumulate=True)
        if count < len(self.padded):
            self.padded[count:] = 0
        return self.padded[:count, : self.classes]


def _rows_in_a_chunk(
    inputs: LinearInputs, how: Chunking, options: Options, count: int, policy: Policy
) -> int:
    most = how.chunk_size
    if not most:
        classes = len(inputs.linear_weight)
        if how.group is not None:  # from an even share, so that every rank cuts the same chunks
            classes = -(-options.total_classes // exchange.world_size(how.group))
        # The logits, their gradient if it is narrower, and a teacher's logits.
        dtypes = [*{how.dtype, _logits_dtype(how.dtype, how)}]
        dtypes += [_logits_dtype(how.teacher_dtype, how)] if how.teacher_dtype else []
        most = max(1, policy.chunk_bytes // max(1, classes * sum(d.itemsize for d in dtypes)))
        most = most if most < 128 else most // 64 * 64
    # A GPU's GEMMs prefer round sizes, and a CPU's equal ones.
    return min(count, most) if policy.gemm_alignment > 1 else -(-count // -(-count // most))


def _lift(upstream: Tensor, weight: Tensor | None, loss: Loss, options: Options) -> Tensor:
    """A power of two that takes the logits' gradient to about 256, clear of float16's underflow."""
    # A row that is not finite stays so, and must not disturb the others.
    largest = upstream.abs().nan_to_num(0, 0).view(-1, upstream.shape[-1]).sum(0).max()
    steepness = loss.steepness if weight is None else loss.steepness - 1 + weight.abs().max()
    bound = largest * steepness * options.logit_scale
    return (8 - bound.log2().ceil()).clamp(-100, 100).exp2()


def _kept(inputs: LinearInputs, options: Options) -> Tensor | None:
    if inputs.target is None:
        return None
    kept = inputs.target != options.ignore_index
    return kept if kept.dim() == 1 else kept.any(1)


def _linear_chunks(
    inputs: LinearInputs,
    upstream: Tensor | None,
    shortcut: Tensor | None,
    wanted: list[bool],
    chunking: Chunking,
    options: Options,
) -> LinearResults:
    """Each row's results, and the `wanted` gradients: of the hidden states, weight and bias.

    With no `upstream`, they are those of the losses' sum; for token statistics, of logsumexp less
    its target columns. `shortcut` is the hidden gradient of token statistics, should the entropy
    turn out to need none.
    """
    policy, (classes, features) = policy_for(inputs.hidden.device), inputs.linear_weight.shape
    out = allocate_linear_results(
        inputs, [wanted[0], False, *wanted[2:]], chunking.dtype, options.task
    )
    wanted = wanted[:3]
    if wanted[1]:
        padded = _round_up(classes, policy.gemm_alignment)
        out = out._replace(weight_sum=in_huge_pages(out.factor.new_empty(padded, features)))
    out.factor.fill_(1)
    for tensor in (out.value, out.hidden_sum, out.bias_sum, out.stats, out.target_logits):
        if tensor is not None:
            tensor.zero_()
    if out.prediction is not None:
        out.prediction.fill_(-1)
    kept = _kept(inputs, options)
    loss = loss_for(chunking, options, upstream is not None)
    if any(wanted):
        upstream = torch.ones_like(out.value) if upstream is None else upstream
        upstream = (upstream if kept is None else torch.where(kept, upstream, 0)).contiguous()
        if shortcut is not None and not policy.is_capturing() and not upstream[-2].any():
            assert out.hidden_sum is not None
            out.hidden_sum.copy_(shortcut)
            return out
        if chunking.dtype == torch.float16 and upstream.numel():
            lift = _lift(upstream, inputs.weight, loss, options)
            upstream = upstream * lift
            out.factor.div_(lift)
    with torch.autocast(inputs.hidden.device.type, enabled=False):
        _run(loss, inputs, kept, upstream if any(wanted) else None, chunking, options, out)
    return out if out.weight_sum is None else out._replace(weight_sum=out.weight_sum[:classes])


def _run(
    loss: Loss,
    inputs: LinearInputs,
    kept: Tensor | None,
    upstream: Tensor | None,
    how: Chunking,
    options: Options,
    out: LinearResults,
) -> None:
    # Ignored rows are dropped, at one wait for their count. A CUDA graph cannot wait, so there
    # their states are zeroed.
    policy, count, order = policy_for(inputs.hidden.device), len(inputs.hidden), None
    if kept is not None and not policy.is_capturing():
        order, kept = kept.nonzero()[:, 0], None
        count, order = len(order), order if len(order) < count else None
    if count == 0:
        if out.weight_sum is not None:
            out.weight_sum.zero_()
        return

    rows = _rows_in_a_chunk(inputs, how, options, count, policy)
    head = _Head(inputs.hidden, inputs.linear_weight, inputs.bias, how.dtype, how, rows)
    teacher = None
    if inputs.teacher_hidden is not None and inputs.teacher_weight is not None:
        parts = (inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias)
        teacher = _Head(*parts, how.teacher_dtype or how.dtype, how, rows)

    for begin in range(0, count, rows):
        at: Rows = slice(begin, begin + rows) if order is None else order[begin : begin + rows]
        chunk = Inputs(
            head.compute(at, kept),
            target=None if inputs.target is None else inputs.target[at].contiguous(),
            soft_target=None if teacher is None else teacher.compute(at, kept),
            weight=inputs.weight,
        )
        share = None if upstream is None else upstream[..., at].contiguous()
        reports = options.task == CROSS_ENTROPY and out.prediction is not None
        found = report(how, chunk, options) if reports else {}
        for name, values in (found | loss.run(how, chunk, options, share)).items():
            whole = getattr(out, name)
            if kept is not None:
                values = torch.where(kept[at], values, whole[..., at])
            whole[..., at] = values.to(whole.dtype)
        if share is not None:
            _add_gradients(head, at, len(chunk.logits), out, first=begin == 0)


def _add_gradients(head: _Head, at: Rows, count: int, out: LinearResults, first: bool) -> None:
    gradient = head.padded.to(head.weight.dtype)
    if out.hidden_sum is not None:
        product = out.hidden_sum.new_empty(head.states.shape)
        gemm.multiply(gradient, head.weight, product)
        out.hidden_sum[at] = product[:count]
    if out.weight_sum is not None:  # the first chunk overwrites, which saves clearing the sum
        gemm.multiply(gradient.T, head.states, out.weight_sum, accumulate=not first)
    if out.bias_sum is not None:
        gemm.add_rows(head.padded[:count, : head.classes], out.bias_sum)


def _named(options: Options, arguments: tuple[Any, ...]) -> dict[str, Any]:
    tensors = len(LinearInputs._fields)
    upstream, shortcut, wanted, *how = arguments[tensors:]
    found = {"inputs": LinearInputs(*arguments[:tensors]), "chunking": Chunking(*how)}
    return {
        **found,
        "upstream": upstream,
        "shortcut": shortcut,
        "wanted": wanted,
        "options": options,
    }


def _fake(options: Options, *arguments: Any) -> tuple[Tensor | None, ...]:
    call = _named(options, arguments)
    dtype = call["chunking"].dtype
    return tuple(allocate_linear_results(call["inputs"], call["wanted"], dtype, options.task))


_LINEAR_CHUNKS = Operator(
    "linear_chunks(str options, Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor? target, "
    "Tensor? weight, Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias, "
    "Tensor? upstream, Tensor? shortcut, bool[] wanted, str backend, ScalarType dtype, "
    "ScalarType? teacher_dtype, bool float32_logits, SymInt chunk_size, str? group)"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=lambda options, *arguments: tuple(_linear_chunks(**_named(options, arguments))),
    fake=_fake,
)


def linear_chunks(
    chunking: Chunking,
    inputs: LinearInputs,
    options: Options,
    *,
    wanted: Sequence[bool],
    upstream: Tensor | None = None,
    shortcut: Tensor | None = None,
) -> LinearResults:
    found = _LINEAR_CHUNKS(options, *inputs, upstream, shortcut, list(wanted), *chunking)
    return LinearResults(*found)
