"""The three GEMMs, on a tile of n rows and c classes.

logits  (n, c)  = hidden @ weight.T + bias
dhidden (n, H) += dlogits @ weight
dweight (c, H) += dlogits.T @ hidden
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._device import in_huge_pages, policy_for
from .._kernels.arguments import statistics_dtype
from . import gemm
from .call import Call, Gradients
from .loss_scale import shares_of_states
from .plan import Grid
from .rows import Rows


def empty_logits(rows: int, classes: int, call: Call, dtype: torch.dtype) -> Tensor:
    """With padding for the GEMMs, which is never read."""
    width = gemm.padded_width(classes, call.weight.device, call.dtype)
    return call.weight.new_empty((rows, width), dtype=dtype)


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    float32_bias: bool = False

    def tile(self, classes: slice | Tensor) -> "Head":
        """Rounded as autocast rounds it."""
        weight, bias = self.weight[classes], self.bias
        if gemm.is_rounded(weight, self.dtype):
            weight = in_huge_pages(torch.empty_like(weight, dtype=self.dtype)).copy_(weight)
        dtype = torch.float32 if self.float32_bias else self.dtype
        return self._replace(weight=weight, bias=bias if bias is None else bias[classes].to(dtype))

    def logits(self, hidden: Tensor, out: Tensor, scratch: int) -> Tensor:
        hidden = hidden.to(self.dtype)
        for at in gemm.class_spans(len(self.weight), out.device, self.dtype):
            bias = None if self.bias is None else self.bias[at]
            gemm.multiply(hidden, self.weight[at].T, out[:, at], scratch, start=bias)
        return out


class Sums:
    """Adds each tile's part to the gradients in `out`. A span of classes is done before the next.

    `unit` (rows, 1), if given, is what each row of dlogits still has to be multiplied by.
    """

    def __init__(
        self, call: Call, rows: Rows, grid: Grid, unit: Tensor | None, out: Gradients
    ) -> None:
        self.call, self.rows, self.grid, self.unit, self.out = call, rows, grid, unit, out
        self.wide = statistics_dtype(call.dtype)
        self.of_states: Tensor | None = None
        self.alpha: float | Tensor = 1.0
        if unit is not None and out.dweight is not None:
            self.of_states, self.alpha = shares_of_states(call, rows, unit)
        if out.dbias is not None:
            out.dbias.zero_()

    def add(self, dlogits: Tensor, span: slice, classes: slice, weight: Tensor) -> None:
        call, (dhidden, dweight, dbias) = self.call, self.out
        if dbias is not None:
            self._add_dbias(dlogits, span, dbias[classes])
        if dlogits.dtype != call.dtype and gemm.is_native(dlogits.device, call.dtype):
            narrow = empty_logits(len(dlogits), dlogits.shape[1], call, call.dtype)
            dlogits = narrow[:, : dlogits.shape[1]].copy_(dlogits)
        aligned = gemm.class_spans(dlogits.shape[1], dlogits.device, call.dtype)

        if dhidden is not None:
            out = dhidden[span]
            # A float32 sum has the range to wait for its unit.
            alpha = 1.0 if self.unit is None or out.dtype == self.wide else self.unit[span]
            for number, at in enumerate(aligned):
                start = out if classes.start or number else None
                self._multiply(dlogits[:, at], weight[at], out, start, alpha)

        if dweight is not None:
            is_apart = len(self.grid.rows) > 1 and dweight.dtype != self.wide  # a float32 sum
            if span.start == 0:
                own = dweight[classes]
                self.total = torch.empty_like(own, dtype=self.wide) if is_apart else own
            for features in self._features(len(dlogits)):
                states = self._states(span, features)
                for at in aligned:
                    out = self.total[at, features]
                    start = out if span.start else None
                    self._multiply(dlogits[:, at].T, states, out, start, self.alpha)
                del states  # before the next are made
            if is_apart and span.stop == self.rows.count:
                dweight[classes] = self.total
                del self.total

    def _multiply(
        self, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None, alpha: float | Tensor
    ) -> None:
        gemm.multiply(a, b, out, self.grid.scratch, start=start, alpha=alpha, may_round=True)

    def _features(self, rows: int) -> list[slice]:
        """As many at a time as a copy of these rows' states may hold."""
        hidden, dtype = self.call.hidden, self.call.dtype
        bytes_each = hidden.itemsize * (self.rows.order is not None or self.rows.may_hold_nan)
        if self.of_states is not None or hidden.dtype != dtype:
            bytes_each += 4 + dtype.itemsize
        return gemm.spans(hidden.shape[1], self.grid.scratch // max(1, rows * bytes_each))

    def _states(self, span: slice, features: slice) -> Tensor:
        states = self.rows.take(self.call.hidden[:, features], span)
        if self.rows.idle is not None and self.rows.may_hold_nan:
            states = states.masked_fill(self.rows.idle[span, None], 0)
        states = states if self.of_states is None else states * self.of_states[span]
        return states.to(self.call.dtype)

    def _add_dbias(self, dlogits: Tensor, span: slice, out: Tensor) -> None:
        """In blocks where the gradient is widened before it is summed."""
        on_cpu = not policy_for(out.device).asynchronous
        widens = self.unit is not None or (on_cpu and dlogits.dtype != out.dtype)
        step = self.grid.scratch // (8 * len(dlogits)) if widens else len(out)
        for at in gemm.spans(len(out), step):
            block = dlogits[:, at] if self.unit is None else dlogits[:, at] * self.unit[span]
            out[at] += block.sum(0, dtype=out.dtype)

    def finish(self) -> None:
        """Padding and skipped positions get zeros."""
        dhidden, dweight, _ = self.out
        if dhidden is not None and self.unit is not None and dhidden.dtype == self.wide:
            dhidden[: self.rows.count].mul_(self.unit)
        if dhidden is not None:
            self.rows.unpack(dhidden, self.grid.scratch)
        written = self.grid.classes[-1].stop if self.rows.count else 0
        if dweight is not None and written < len(dweight):
            dweight[written:].zero_()


def scaled(total: Tensor | None, factor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A sum as a gradient, in place if it has that dtype. `factor` is a number, or a column."""
    if total is None:
        return None
    if torch.compiler.is_compiling():
        return (total if factor is None else total.to(factor.dtype) * factor).to(dtype)
    out = total if total.dtype == dtype else in_huge_pages(torch.empty_like(total, dtype=dtype))
    policy = policy_for(total.device)
    if factor is not None and policy.asynchronous:
        # In one pass. A 0-d factor would be rounded to the sum's dtype.
        return torch.mul(total, factor if factor.dim() else factor.view(1), out=out)
    if factor is not None and factor.dim():  # a CPU copies each operand that has another dtype
        step = policy.least_scratch_bytes // (8 * max(1, total.shape[1]))
        for at in gemm.spans(len(total), step):
            total[at].mul_(factor[at])
    elif factor is not None:
        total.mul_(factor)
    return out if out is total else out.copy_(total)
