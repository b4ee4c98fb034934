"""Connects the chunk loop to autograd."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._autograd import differentiate, is_higher_order
from .._compat import replace
from .._device import policy_for
from .._kernels import reference
from .._kernels.arguments import (
    TOKEN_STATS,
    Chunking,
    Inputs,
    LinearInputs,
    LinearResults,
    Options,
    statistics_dtype,
)
from .._logits import several_targets
from .._parallel import exchange
from . import chunks
from .head import whole_logits

_LEARNERS = ("hidden", "linear_weight", "bias")
_NONE_WANTED = (False, False, False)


class LinearPlan(NamedTuple):
    """All of a call but the three tensors that may get a gradient."""

    chunking: Chunking
    options: Options
    wanted: tuple[bool, bool, bool]
    reduction: str
    dtype: torch.dtype  # of the result
    sample_weight: Tensor | None = None  # 0 at ignored positions
    divisor: Tensor | None = None
    group: "dist.ProcessGroup | None" = None  # the one that `chunking` names
    return_stats: bool = False


def _run(inputs: LinearInputs, plan: LinearPlan, **keywords: Any) -> LinearResults:
    return chunks.linear_chunks(plan.chunking, inputs, plan.options, **keywords)


def _save(
    ctx: Any, inputs: LinearInputs, plan: LinearPlan, kept: tuple[Tensor | None, ...]
) -> None:
    ctx.save_for_backward(*inputs, plan.sample_weight, plan.divisor, *kept)
    ctx.plan = replace(plan, sample_weight=None, divisor=None)


def _restore(ctx: Any) -> tuple[LinearInputs, LinearPlan, list[Any]]:
    saved = list(ctx.saved_tensors)
    inputs = LinearInputs(*[saved.pop(0) for _ in LinearInputs._fields])
    sample_weight, divisor, *kept = saved
    return inputs, replace(ctx.plan, sample_weight=sample_weight, divisor=divisor), kept


def _sums(found: LinearResults) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return found.factor, found.hidden_sum, found.weight_sum, found.bias_sum


def _reduce(losses: Tensor, plan: LinearPlan) -> Tensor:
    losses = losses if plan.sample_weight is None else losses * plan.sample_weight
    return reference.reduce(losses, plan.reduction, plan.divisor)


class LinearLossFunction(torch.autograd.Function):
    """A reduced loss finds its gradients in forward, up to one factor, and so costs three GEMMs.

    Per-position losses, and any backward after the first, compute the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        constants: dict[str, Tensor | None],
        plan: LinearPlan,
    ) -> Any:
        inputs = LinearInputs(hidden, linear_weight, bias, **constants)
        wanted = _NONE_WANTED if plan.reduction == "none" else plan.wanted
        found = _run(inputs, plan, wanted=(*wanted, plan.return_stats), upstream=plan.sample_weight)
        sums = _sums(found) if any(wanted) else ()
        # In eager mode the first backward scales them in place and gives them away, so a second
        # must not find them among the saved tensors.
        compiling = torch.compiler.is_compiling()
        _save(ctx, inputs, plan, sums if compiling else ())
        ctx.sums = () if compiling else sums
        loss = _reduce(found.value, plan).to(plan.dtype, copy=True)
        if not plan.return_stats:
            return loss
        ctx.mark_non_differentiable(found.target_logits, found.stats)
        return loss, found.target_logits, found.prediction, found.stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *of_stats: Tensor) -> Any:
        inputs, plan, sums = _restore(ctx)
        if plan.chunking.group is not None:
            exchange.refuse_higher_order()
        elif is_higher_order(upstream):
            return *_higher_order(inputs, plan, upstream), None, None
        if not torch.compiler.is_compiling():  # though after a graph break, forward may be
            sums, ctx.sums = ctx.sums or [x if x is None else x.clone() for x in sums], ()
        upstream, factors = upstream.to(statistics_dtype(plan.chunking.dtype)), plan.sample_weight
        if plan.reduction == "none":
            upstream = upstream if factors is None else upstream * factors
            factor, *totals = _sums(_run(inputs, plan, wanted=plan.wanted, upstream=upstream))
            return *_gradients(inputs, plan, factor, totals), None, None
        factor, *totals = sums or _sums(_run(inputs, plan, wanted=plan.wanted, upstream=factors))
        factor = factor * upstream / (1 if plan.divisor is None else plan.divisor)
        if inputs.target is not None:  # with no row kept the sums are 0, and must stay so
            factor = torch.where((inputs.target != plan.options.ignore_index).any(), factor, 0)
        return *_gradients(inputs, plan, factor, totals), None, None


class LinearTokenStatsFunction(torch.autograd.Function):
    """Backward computes the logits again, unless the head is frozen and the entropy is unused.

    For that case forward keeps `softmax @ weight`, to which backward adds the targets' rows.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        plan: LinearPlan,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = LinearInputs(hidden, linear_weight, bias, target)
        frozen = plan.wanted == (True, False, False) and hidden.numel() > 0
        found = _run(inputs, plan, wanted=plan.wanted if frozen else _NONE_WANTED)
        kept = (found.factor, found.hidden_sum, found.stats, found.target_logits)
        _save(ctx, inputs, plan, kept if frozen else ())
        return found.value, found.prediction

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, of_prediction: Tensor) -> Any:
        inputs, plan, kept = _restore(ctx)
        if is_higher_order(upstream):
            return *_higher_order(inputs, plan, upstream), None, None
        shortcut = _without_entropy(inputs, plan, upstream, *kept) if kept else None
        found = _run(inputs, plan, wanted=plan.wanted, upstream=upstream, shortcut=shortcut)
        factor, *totals = _sums(found)
        return *_gradients(inputs, plan, factor, totals), None, None


def _without_entropy(
    inputs: LinearInputs,
    plan: LinearPlan,
    upstream: Tensor,
    factor: Tensor,
    off_target: Tensor,
    stats: Tensor,
    target_logits: Tensor,
) -> Tensor:
    """The target columns are left out of `off_target`, where they would cancel after rounding."""
    target, options, weight = inputs.target, plan.options, inputs.linear_weight
    assert target is not None
    is_kept = target != options.ignore_index
    upstream = torch.where(is_kept.any(1), upstream, 0)
    of_logsumexp = several_targets.split_upstream(upstream, target, options)[1][-1]
    exact = several_targets.target_gradient(
        plan.chunking.backend, target_logits.T, target, options, stats, upstream
    )
    exact = exact / several_targets.sum_over_repeats(torch.ones_like(exact), target, options)
    # Scaled to at most 1, which a float16 weight's dtype can hold.
    scale = exact.abs().amax(1, keepdim=True).clamp(min=1e-30) * exact.shape[1]
    shares, columns = (exact / scale).to(weight.dtype), torch.where(is_kept, target, 0)
    on_target = F.embedding_bag(columns, weight, mode="sum", per_sample_weights=shares)
    return off_target * (factor * of_logsumexp[:, None]) + on_target * scale


def _gradients(
    inputs: LinearInputs, plan: LinearPlan, factor: Tensor, totals: list[Tensor | None]
) -> list[Tensor | None]:
    """May overwrite the totals."""
    gradients: list[Tensor | None] = []
    for name, total in zip(_LEARNERS, totals, strict=True):
        if total is None:
            gradients.append(None)
            continue
        total, dtype = total.to(factor.dtype), getattr(inputs, name).dtype
        if name == "hidden" and plan.chunking.group is not None:
            dist.all_reduce(total, group=plan.group)
        if torch.compiler.is_compiling():
            gradients.append((total * factor).to(dtype))
        elif policy_for(total.device).asynchronous and total.dtype != dtype:
            # One pass on a GPU. The CPU would add a temporary.
            gradients.append(torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype)))
        else:
            gradients.append(total.mul_(factor).to(dtype))
    return gradients


def composed(inputs: LinearInputs, plan: LinearPlan) -> tuple[Tensor, Tensor]:
    """The same value from torch operations, and the whole logits behind it."""
    how, options, target, kept = plan.chunking, plan.options, inputs.target, None
    if target is not None:
        kept = target != options.ignore_index
        kept = kept if kept.dim() == 1 else kept.any(1)

    def logits_of(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        logits_dtype = torch.float32 if how.float32_logits else dtype
        return whole_logits(hidden, weight, bias, dtype, logits_dtype, kept)

    logits, teacher = logits_of(inputs.hidden, inputs.linear_weight, inputs.bias, how.dtype), None
    if inputs.teacher_hidden is not None and inputs.teacher_weight is not None:
        parts = (inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias)
        teacher = logits_of(*parts, how.teacher_dtype or how.dtype)
    value = reference.forward(Inputs(logits, target, teacher, inputs.weight), options, "none")
    if options.task == TOKEN_STATS and kept is not None:
        return torch.where(kept, value, 0), logits
    return _reduce(value, plan), logits


def _higher_order(inputs: LinearInputs, plan: LinearPlan, upstream: Tensor) -> list[Tensor | None]:
    pairs = zip(_LEARNERS, plan.wanted, strict=True)
    learners = {name: getattr(inputs, name) for name, wanted in pairs if wanted}
    found = differentiate(
        lambda **new: composed(replace(inputs, **new), plan)[0], learners, upstream
    )
    return [found.get(name) for name in _LEARNERS]
