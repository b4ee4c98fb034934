"""Connects the linear loss's loop to autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._kernels import reference
from .._kernels.operators import Scalars
from .._linear.chunks import Head, sweep_chunks
from .._logits.autograd import differentiate, in_torch_operations, needs_torch_operations
from .._parallel import exchange as _shards


class LinearPlan(NamedTuple):
    backend: str
    scalars: Scalars
    reduction: str
    loss_dtype: torch.dtype
    gemm_dtype: torch.dtype
    max_rows: int
    wanted: tuple[bool, bool, bool]  # gradients of the hidden states, the weight and the bias
    shard: _shards.Shard | None = None


def _sweep(
    head: Head, upstream: Tensor | None, wanted: Sequence[bool], plan: LinearPlan
) -> list[Tensor]:
    settings = (upstream, list(wanted), plan.gemm_dtype, plan.max_rows, plan.backend)
    if plan.shard is None:
        return torch.ops.fused_ce.sweep_chunks(*head, *settings, *plan.scalars[1:6])
    with torch.autocast(head.hidden.device.type, enabled=False):
        return sweep_chunks(head, *settings, plan.scalars, plan.shard)


class LinearSweep(torch.autograd.Function):
    """A reduced loss finds its gradients in forward, up to one factor, and so costs three GEMMs.

    Per-row losses, and any backward after the first, compute the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        divisor: Tensor | None,
        plan: LinearPlan,
    ) -> Tensor:
        head = Head(hidden, weight, bias, target, class_weight)
        wanted = (False, False, False) if plan.reduction == "none" else plan.wanted
        losses, *found = _sweep(head, None, wanted, plan)
        ctx.plan = plan
        if torch.compiler.is_compiling():
            ctx.save_for_backward(*head, divisor, *(found if any(wanted) else []))
        else:
            ctx.save_for_backward(*head, divisor)
            # Not saved with the rest: the first backward scales them in place and gives them away.
            ctx.found = found if any(wanted) else []
        return reference.reduce(losses, plan.reduction, divisor).to(plan.loss_dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        saved, plan = ctx.saved_tensors, ctx.plan
        head, divisor, found = Head(*saved[:5]), saved[5], list(saved[6:])
        compiling = torch.compiler.is_compiling()
        if plan.shard is not None:
            _shards.refuse_higher_order()
        elif needs_torch_operations(upstream):
            gradients = differentiate(
                lambda *parts: _composed(Head._make(parts + head[3:]), divisor, plan),
                head[:3], plan.wanted, upstream,
            )  # fmt: skip
            return *gradients, None, None, None, None
        if not compiling:
            found, ctx.found = ctx.found, []

        upstream = upstream.to(torch.promote_types(plan.gemm_dtype, torch.float32))
        if plan.reduction == "none":
            _, factor, *sums = _sweep(head, upstream.contiguous(), plan.wanted, plan)
        else:
            factor, *sums = found or _sweep(head, None, plan.wanted, plan)[1:]
            factor = factor * upstream
        if divisor is not None:
            # With no row kept the sums are 0, and must stay so.
            any_kept = (head.target != plan.scalars.ignore_index).any()
            factor = torch.where(any_kept, factor / divisor, 0)

        gradients = []
        for i, tensor in enumerate(head[:3]):
            if tensor is None or not plan.wanted[i]:
                gradients.append(None)
                continue
            total = sums[sum(plan.wanted[:i])].to(factor.dtype)
            if i == 0 and plan.shard is not None:
                dist.all_reduce(total, group=plan.shard.group)
            gradients.append(_scaled(total, factor, tensor.dtype))
        return *gradients, None, None, None, None


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """May overwrite `total`."""
    if torch.compiler.is_compiling():
        return (total * factor).to(dtype)
    if total.is_cuda and total.dtype != dtype:  # one pass; the CPU would add a temporary
        return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))
    return total.mul_(factor).to(dtype)


def _composed(head: Head, divisor: Tensor | None, plan: LinearPlan) -> Tensor:
    hidden, weight, bias = (None if x is None else x.to(plan.gemm_dtype) for x in head[:3])
    assert hidden is not None and weight is not None
    kept = head.target[:, None] != plan.scalars.ignore_index
    logits = F.linear(torch.where(kept, hidden, 0), weight, bias)
    return in_torch_operations(
        logits, head.target, None, head.class_weight, divisor, plan.reduction, plan.scalars
    )
