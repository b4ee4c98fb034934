"""From the logits' gradient to those of the hidden states, the weight and the bias."""

import torch
from torch import Tensor

from .._device import in_huge_pages, policy_for
from .._kernels.arguments import Options, statistics_dtype
from .._logits import targets as several_targets
from .._parallel.token_stats import for_backward_of_a_shard
from . import gemm
from .arguments import Chunking, Gradients, Held, LinearInputs, Saved, Upstream, kept_positions
from .loss_scale import LossScale
from .rows import Rows
from .terms import dense_upstream, own_targets


def host_number(factor: Tensor) -> float | Tensor:
    """A GEMM applies a number for nothing, and rounds once. A CUDA graph cannot wait for one.

    0 stays a tensor too: for that number torch leaves oneDNN, and takes its slowest loop.
    """
    return factor if policy_for(factor.device).is_capturing() else factor.item() or factor


class Products:
    """Each method takes the logits' gradient in a span of the rows, and multiplies by `factor`."""

    def __init__(
        self,
        inputs: LinearInputs,
        rows: Rows,
        dtype: torch.dtype,
        scale: LossScale | None,
        scratch: int,
    ) -> None:
        self.states, self.rows, self.dtype = inputs.hidden, rows, dtype
        self.scale, self.scratch = scale, scratch
        self.classes = gemm.class_spans(len(inputs.linear_weight), inputs.hidden.device, dtype)

    def _features(self, rows: int, bytes_each: int) -> list[slice]:
        """As many features at a time as a temporary of these rows may hold."""
        return gemm.spans(self.states.shape[1], self.scratch // max(1, rows * bytes_each))

    def hidden(
        self, gradient: Tensor, span: slice, weight: Tensor, out: Tensor, factor: float | Tensor = 1
    ) -> None:
        def multiply(weight: Tensor, product: Tensor) -> None:
            start = None
            for at in self.classes:
                operands = (gradient[:, at], weight[at], product, self.scratch)
                gemm.multiply(*operands, start=start, alpha=factor, may_round=True)
                start = product

        if self.rows.order is None and self.scale is None:
            return multiply(weight, out[span])
        unit = None if self.scale is None else self.rows.take(self.scale.unit, span)
        dtype = out.dtype if unit is None else torch.float32
        bytes_each = dtype.itemsize + (out.dtype.itemsize if dtype != out.dtype else 0)
        for at in self._features(len(gradient), bytes_each):
            product = out.new_empty((len(gradient), at.stop - at.start), dtype=dtype)
            multiply(weight[:, at], product)
            self.rows.put(out[:, at], span, product if unit is None else product.mul_(unit))
            del product  # before the next one is made

    def weight(
        self, gradient: Tensor, span: slice, out: Tensor, factor: float | Tensor = 1
    ) -> None:
        """The first span overwrites `out`, which saves clearing it. A scale's unit is left out."""
        of_states = None
        if self.scale is not None and self.scale.of_states is not None:
            of_states = self.rows.take(self.scale.of_states, span)
        elif isinstance(factor, Tensor):  # in the small operand, it costs no pass over `out`
            of_states, factor = factor.view(1, 1), 1
        bytes_each = 0 if self.rows.order is None else self.states.dtype.itemsize
        if of_states is not None or self.states.dtype != self.dtype:
            bytes_each += 4 + self.dtype.itemsize
        for at in self._features(len(gradient), bytes_each):
            states = self.rows.take(self.states[:, at], span)
            states = (states if of_states is None else states * of_states).to(self.dtype)
            for classes in self.classes:
                part = out[classes, at]
                operands = (gradient[:, classes].T, states, part, self.scratch)
                start = part if span.start else None
                gemm.multiply(*operands, start=start, alpha=factor, may_round=True)
            del states

    def bias(self, gradient: Tensor, span: slice, out: Tensor) -> None:
        """Adds to `out`. In blocks where the gradient is widened before it is summed."""
        unit = None if self.scale is None else self.rows.take(self.scale.unit, span)
        on_cpu = not policy_for(out.device).asynchronous
        widens = unit is not None or (on_cpu and gradient.dtype != out.dtype)
        step = self.scratch // (8 * len(gradient)) if widens else len(out)
        for at in gemm.spans(len(out), step):
            block = gradient[:, at] if unit is None else gradient[:, at] * unit
            out[at] += block.sum(0, dtype=out.dtype)


def from_sums(held: Held, factor: Tensor | None, dtypes: tuple[torch.dtype, ...]) -> Gradients:
    """The three gradients. It may overwrite the sums.

    `factor` is one number or, if only the hidden states have a sum, a column of them.
    """
    of_weight = factor
    if held.weight_unit is not None:
        of_weight = held.weight_unit if factor is None else held.weight_unit * factor
    hidden, weight, bias = dtypes
    return Gradients(
        _scaled(held.hidden_sum, factor, hidden),
        _scaled(held.weight_sum, of_weight, weight),
        _scaled(held.bias_sum, factor, bias),
    )


def _scaled(total: Tensor | None, factor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if total is None:
        return None
    if torch.compiler.is_compiling():
        return (total if factor is None else total.to(factor.dtype) * factor).to(dtype)
    out = total if total.dtype == dtype else in_huge_pages(torch.empty_like(total, dtype=dtype))
    if factor is None:
        return out if out is total else out.copy_(total)
    if policy_for(total.device).asynchronous:
        # In one pass. A 0-d factor would be rounded to the sum's dtype.
        return torch.mul(total, factor if factor.dim() else factor.view(1), out=out)
    # A CPU makes a copy of each operand whose dtype is not the product's.
    if not factor.dim():
        total.mul_(factor)
    else:
        step = policy_for(total.device).least_scratch_bytes // (8 * max(1, total.shape[1]))
        for at in gemm.spans(len(total), step):
            total[at].mul_(factor[at])
    return out if out is total else out.copy_(total)


def frozen_token_gradient(
    inputs: LinearInputs,
    saved: Saved,
    upstream: Upstream,
    chunking: Chunking,
    options: Options,
) -> Tensor:
    """The hidden gradient of log_prob and logsumexp, from `softmax @ weight` off the targets."""
    target, weight, wide = inputs.target, inputs.linear_weight, statistics_dtype(chunking.dtype)
    stats, target_logits, off_target, _ = saved
    assert target is not None and off_target is not None
    assert stats is not None and target_logits is not None
    if not weight.numel() or not off_target.numel():
        return torch.zeros_like(off_target, dtype=wide)
    of_logsumexp = upstream.logsumexp
    if of_logsumexp is not None:
        of_logsumexp = torch.where(kept_positions(target, options), of_logsumexp, 0)
    target, own = own_targets(target, len(weight), options)
    dense = dense_upstream(Upstream(upstream.value, logsumexp=of_logsumexp), target)
    stats = stats.T.contiguous() if chunking.group is None else for_backward_of_a_shard(stats.T)
    call = (chunking.backend, target_logits, target, len(weight), own, stats, dense)
    columns, values = several_targets.target_gradient(*call, chunking.normalized)

    of_softmax = dense.logsumexp
    if chunking.normalized:
        of_softmax = of_softmax - torch.where(target != own.ignore_index, dense.targets, 0).sum(1)
    gradient = off_target * of_softmax[:, None]
    if target.shape[1] == 1:
        return gradient.addcmul_(weight.index_select(0, columns.view(-1)), values)
    values = values / several_targets.sum_over_repeats(
        torch.ones_like(values), columns, len(weight)
    )
    # Scaled to at most 1, which a float16 weight's dtype can hold.
    size = values.abs().sum(1, keepdim=True).clamp(min=torch.finfo(wide).tiny)
    shares = (values / size).to(weight.dtype)
    rows = torch.nn.functional.embedding_bag(columns, weight, mode="sum", per_sample_weights=shares)
    return gradient.addcmul_(rows, size)
