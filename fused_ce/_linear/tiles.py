"""The loop of the linear losses: for each chunk of rows a GEMM, a loss, and two more GEMMs."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._device import in_huge_pages, policy_for
from .._kernels.arguments import TOKEN_STATS, Inputs, Options, statistics_dtype
from . import gemm
from . import plan as memory
from . import terms as losses
from .arguments import (
    BackwardCall,
    Chunking,
    ForwardCall,
    Gradients,
    Held,
    LinearInputs,
    RowResults,
    Upstream,
    Wanted,
    allocate_gradients,
    allocate_held,
    allocate_logits,
    allocate_row_results,
    gradient_dtypes,
    logits_dtype_of,
)
from .gradients import Products, from_sums, frozen_token_gradient, host_number
from .loss_scale import LossScale, choose_loss_scale
from .rows import Rows


def _as_operand(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded as autocast rounds it. A narrower weight is left for the GEMM to widen in tiles."""
    keeps = weight.dtype == dtype or (weight.dtype.itemsize == 2 and dtype == torch.float32)
    return weight if keeps else in_huge_pages(torch.empty_like(weight, dtype=dtype)).copy_(weight)


class _Head:
    """Computes chunks of logits: in `whole` if that has their dtype, or else in one buffer."""

    def __init__(
        self,
        tensors: tuple[Tensor, Tensor, Tensor | None],
        dtype: torch.dtype,
        logits_dtype: torch.dtype,
        size: int,
        whole: Tensor | None = None,
    ) -> None:
        self.hidden, weight, bias = tensors
        self.dtype, self.weight = dtype, _as_operand(weight, dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.classes = gemm.class_spans(len(weight), weight.device, dtype)
        if whole is None or whole.dtype != logits_dtype:
            whole = in_huge_pages(allocate_logits(size, weight, dtype, logits_dtype))
        self.buffer = whole[:, : len(weight)]

    def compute(self, rows: Rows, span: slice, scratch: int) -> Tensor:
        states = rows.take(self.hidden, span).to(self.dtype)
        logits = self.buffer[span] if len(self.buffer) >= rows.count else self.buffer[: len(states)]
        for at in self.classes:
            bias = None if self.bias is None else self.bias[at]
            gemm.multiply(states, self.weight[at].T, logits[:, at], scratch, start=bias)
        return logits


class _Pass:
    """One pass over the kept rows."""

    def __init__(
        self, inputs: LinearInputs, wanted: Wanted, chunking: Chunking, options: Options
    ) -> None:
        self.inputs, self.wanted, self.chunking, self.options = inputs, wanted, chunking, options
        self.rows, self.classes = Rows(inputs, options), len(inputs.linear_weight)
        self.scale: LossScale | None = None
        self.head: _Head | None = None  # while the chunks are made

    def scaled(self, upstream: Upstream) -> Upstream:
        """As the kernels are to get it."""
        if self.chunking.dtype != torch.float16:
            return upstream
        self.scale = choose_loss_scale(
            self.inputs, upstream, self.options, self.wanted.linear_weight
        )
        return self.scale.apply(upstream)

    def share(self, upstream: Upstream, span: slice) -> Upstream:
        return Upstream(*[x if x is None else self.rows.take(x, span) for x in upstream])

    def chunks(
        self, whole: Tensor | None = None, has_logits: bool = False
    ) -> Iterator[tuple[slice, Inputs]]:
        """What is written over a chunk's logits ends up in `whole`."""
        inputs, chunking, rows = self.inputs, self.chunking, self.rows
        size = memory.rows_in_a_chunk(inputs, chunking, self.options, rows.count)
        scratch, teacher = memory.scratch_bytes(inputs, chunking), None
        logits_dtype = logits_dtype_of(chunking.dtype, chunking)
        if not has_logits:
            tensors = (inputs.hidden, inputs.linear_weight, inputs.bias)
            self.head = _Head(tensors, chunking.dtype, logits_dtype, size, whole)
        if inputs.teacher_hidden is not None and inputs.teacher_weight is not None:
            tensors = (inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias)
            dtype = chunking.teacher_dtype or chunking.dtype
            teacher = _Head(tensors, dtype, logits_dtype_of(dtype, chunking), size)

        for begin in range(0, rows.count, size):
            span = slice(begin, min(rows.count, begin + size))
            if self.head is not None:
                logits = self.head.compute(rows, span, scratch)
            else:
                assert whole is not None
                logits = whole[span, : self.classes]
            target = None if inputs.target is None else rows.take(inputs.target, span).contiguous()
            soft_target = None if teacher is None else teacher.compute(rows, span, scratch)
            yield span, Inputs(logits, target, soft_target, inputs.weight)
            if whole is not None and whole.dtype != logits_dtype:
                whole[span, : self.classes] = logits
        self.head = None

    @functools.cached_property
    def products(self) -> Products:
        """Once the scale is chosen."""
        scratch = memory.scratch_bytes(self.inputs, self.chunking, self.wanted)
        return Products(self.inputs, self.rows, self.chunking.dtype, self.scale, scratch)

    def start(self, held: Held) -> Held:
        """Clears whatever of `held` is read before it is written."""
        for tensor in (held.whole, held.weight_sum):
            if tensor is not None:
                in_huge_pages(tensor)
        if held.hidden_sum is not None and self.skips:
            held.hidden_sum.zero_()
        if held.bias_sum is not None:
            held.bias_sum.zero_()
        if held.weight_sum is not None and not self.rows.count:
            held.weight_sum.zero_()
        if held.weight_unit is not None:
            unit = None if self.scale is None else self.scale.weight_unit
            held.weight_unit.fill_(1) if unit is None else held.weight_unit.copy_(unit)
        return held

    @property
    def skips(self) -> bool:
        return self.rows.order is not None

    def add_to_sums(self, gradient: Tensor, span: slice, sums: Held) -> None:
        """To whichever of them there are."""
        if sums.bias_sum is not None:
            self.products.bias(gradient, span, sums.bias_sum)
        if sums.hidden_sum is None and sums.weight_sum is None:
            return
        assert self.head is not None
        products, dtype, weight = self.products, self.chunking.dtype, self.head.weight
        if gradient.dtype != dtype and gemm.is_native(gradient.device, dtype):
            narrow = allocate_logits(len(gradient), weight, dtype, dtype)
            gradient = narrow[:, : self.classes].copy_(gradient)
        if sums.hidden_sum is not None:
            products.hidden(gradient, span, weight, sums.hidden_sum)
        if sums.weight_sum is not None:
            products.weight(gradient, span, sums.weight_sum)

    def multiply_whole(self, held: Held, factor: Tensor | None) -> Gradients:
        """Each gradient is written once, in its own dtype."""
        inputs, wanted, products = self.inputs, self.wanted, self.products
        assert held.whole is not None
        span, weight = slice(0, self.rows.count), inputs.linear_weight
        gradient = held.whole[span, : self.classes]
        hidden_dtype, weight_dtype, bias_dtype = gradient_dtypes(inputs, self.chunking)
        number = 1.0 if factor is None else host_number(factor)
        of_weight = number
        if self.scale is not None and self.scale.weight_unit is not None:
            of_weight = host_number(self.scale.weight_unit) * number
        for_hidden = for_weight = for_bias = None
        if wanted.hidden:  # first, so that a rounded copy of the weight is gone before its gradient
            allocate = inputs.hidden.new_zeros if self.skips else inputs.hidden.new_empty
            for_hidden = allocate(inputs.hidden.shape, dtype=hidden_dtype)
            dtype = self.chunking.dtype
            products.hidden(gradient, span, _as_operand(weight, dtype), for_hidden, number)
        if wanted.linear_weight:
            for_weight = in_huge_pages(weight.new_empty(weight.shape, dtype=weight_dtype))
            products.weight(gradient, span, for_weight, of_weight)
        if wanted.bias:
            if (total := held.bias_sum) is None:
                total = weight.new_zeros(self.classes, dtype=statistics_dtype(self.chunking.dtype))
                products.bias(gradient, span, total)
            for_bias = (total * number).to(bias_dtype)
        return Gradients(for_hidden, for_weight, for_bias)


def forward(call: ForwardCall) -> tuple[RowResults, Held]:
    """Each row's results. A gradient that is held is that of the weighted losses' sum."""
    inputs, sample_weight, reports, wanted, hold, chunking, options = call
    run, token = _Pass(inputs, wanted, chunking, options), options.task == TOKEN_STATS
    out = allocate_row_results(call)
    if run.skips or not run.classes:
        for tensor in out:
            if tensor is not None:
                tensor.fill_(-1 if tensor is out.prediction else 0)
    upstream = None
    if hold in ("gradient", "sums") and run.rows.count:
        each = _weights_or_ones(sample_weight, inputs, chunking)
        upstream = run.scaled(Upstream(logsumexp=each) if token else Upstream(each))
    held = run.start(allocate_held(inputs, wanted, hold, chunking))
    if held.whole is not None and run.skips and policy_for(held.whole.device).asynchronous:
        held.whole[run.rows.count :].zero_()  # a CUDA graph of backward would read them
    if not run.rows.count:
        return out, held

    for span, chunk in run.chunks(held.whole):
        share = None if upstream is None else run.share(upstream, span)
        found = [losses.read(chunk, reports, chunking, options)]
        if not token:
            found += [losses.loss(chunk, share, chunking, options)]
        elif share is not None:
            found += [losses.write_softmax_off_target(chunk, found[0], share, chunking, options)]
        for results in found:
            for tensor, values in zip(out, results, strict=True):
                if tensor is not None and values is not None:
                    run.rows.put(tensor, span, values)
        run.add_to_sums(chunk.logits, span, held)
    return out, held


def _weights_or_ones(weights: Tensor | None, inputs: LinearInputs, chunking: Chunking) -> Tensor:
    if weights is not None:
        return weights
    return inputs.hidden.new_ones(len(inputs.hidden), dtype=statistics_dtype(chunking.dtype))


def backward(call: BackwardCall) -> Gradients:
    """The wanted gradients, for `factor` times `upstream`. It overwrites logits that are held.

    A loss's sums need no GEMM, and do not come here.
    """
    inputs, upstream, factor, saved, wanted, hold, chunking, options = call
    stats, held = saved.stats, saved.held
    dtypes = gradient_dtypes(inputs, chunking)
    if hold == "sums" and _is_zero(upstream.entropy):
        gradient = frozen_token_gradient(inputs, saved, upstream, chunking, options)
        return from_sums(Held(hidden_sum=gradient), None, dtypes)
    run = _Pass(inputs, wanted, chunking, options)
    if not run.rows.count:
        empty = allocate_gradients(inputs, wanted, chunking)
        return Gradients(*[x if x is None else x.zero_() for x in empty])
    if options.task != TOKEN_STATS and (hold != "gradient" or chunking.dtype == torch.float16):
        upstream = Upstream(_weights_or_ones(upstream.value, inputs, chunking))
    upstream = run.scaled(upstream)
    if hold == "gradient":
        return run.multiply_whole(Held(held, bias_sum=saved.bias_sum), factor)

    if hold == "logits":
        out = Held(held)
    else:
        whole = memory.multiplies_whole(inputs, wanted, chunking)
        out = run.start(allocate_held(inputs, wanted, "gradient" if whole else "sums", chunking))
    for span, chunk in run.chunks(out.whole, has_logits=hold == "logits"):
        saved_stats = None if stats is None else run.rows.take(stats, span).T.contiguous()
        losses.write_gradient(chunk, saved_stats, run.share(upstream, span), chunking, options)
        run.add_to_sums(chunk.logits, span, out)
    del chunk  # its buffers make room for the gradients
    return from_sums(out, factor, dtypes) if out.whole is None else run.multiply_whole(out, factor)


def _is_zero(upstream: Tensor | None) -> bool:
    """A compiled graph passes zeros for a result that it does not use."""
    if upstream is None:
        return True
    return not policy_for(upstream.device).is_capturing() and not upstream.any()
