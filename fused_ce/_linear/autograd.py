"""Connects the chunk loop to autograd, for every loss from hidden states."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._autograd import differentiate, is_higher_order
from .._compat import replace
from .._kernels import reference
from .._kernels.arguments import TOKEN_STATS, Inputs, Options, statistics_dtype
from .._logits import targets as several_targets
from .._parallel import exchange
from .._saved import guarded, restore, save, saveable
from . import operators
from .arguments import (
    BackwardCall,
    Chunking,
    ForwardCall,
    Gradients,
    Held,
    Hold,
    LinearInputs,
    Reports,
    RowResults,
    Saved,
    Upstream,
    Wanted,
    gradient_dtypes,
    kept_positions,
    logits_dtype_of,
)
from .gradients import from_sums
from .head import wanted_gradients, whole_logits
from .plan import choose_hold
from .terms import dense_upstream

_TOKEN_STATS = ("log_prob", "entropy", "logsumexp")
_INPUTS = len(LinearInputs._fields)


class LinearPlan(NamedTuple):
    """All of a call but its `LinearInputs`."""

    chunking: Chunking
    options: Options
    reduction: str
    dtype: torch.dtype  # of the result
    sample_weight: Tensor | None = None  # 0 at ignored positions
    divisor: Tensor | None = None
    reports: Reports = Reports()
    group: "dist.ProcessGroup | None" = None  # the one that `chunking` names
    is_only_call: bool = False  # before its backward, as far as the caller knows
    # Entered while backward reads the head, for a weight that is gathered only when it is needed.
    around_backward: Callable[[], AbstractContextManager[Any]] | None = None


def run(inputs: LinearInputs, plan: LinearPlan) -> RowResults:
    """The reduced loss, or the token statistics, and what `plan.reports` asks for."""
    wanted = wanted_gradients(inputs.hidden, inputs.linear_weight, inputs.bias)
    reduced = plan.reduction != "none"
    hold = choose_hold(inputs, wanted, plan.chunking, plan.options, reduced, plan.is_only_call)
    tensors = {name: getattr(inputs, name) for name in LinearInputs._fields}
    for name in LinearInputs._fields:
        # A teacher's weight is large to copy, and a backward that has something held needs none.
        is_read = name != "teacher_weight" or hold == "nothing"
        if tensors[name] is not None and is_read and any(wanted):
            tensors[name] = saveable(tensors[name])
    hidden, weight, bias = [tensors.pop(name) for name in Wanted._fields]
    found = _LinearFunction.apply(hidden, weight, bias, tensors, plan, wanted, hold)
    found = [guarded(x, *inputs, plan.sample_weight, plan.divisor) for x in found]
    return RowResults(**dict(zip(_output_names(plan), found, strict=True)))


def _differentiable_names(plan: LinearPlan) -> tuple[str, ...]:
    return _TOKEN_STATS if plan.options.task == TOKEN_STATS else ("loss",)


def _output_names(plan: LinearPlan) -> tuple[str, ...]:
    names: tuple[str, ...] = () if plan.options.task == TOKEN_STATS else ("loss",)
    if plan.options.task == TOKEN_STATS or plan.reports.token_stats:
        names += (*_TOKEN_STATS, "prediction")
    names += ("top_logit", "token_stats") if plan.reports.token_stats else ()
    names += ("mean_logit",) if plan.reports.mean_logit else ()
    return names + (("log_collision",) if plan.reports.log_collision else ())


def _save(ctx: Any, inputs: LinearInputs, plan: LinearPlan, found: RowResults, held: Held) -> None:
    ctx.plan, ctx.unversioned = replace(plan, sample_weight=None, divisor=None), None
    teacher = inputs.teacher_weight
    if teacher is not None and not torch.compiler.is_compiling() and teacher.is_inference():
        ctx.unversioned, inputs = teacher, replace(inputs, teacher_weight=None)
    stats = found.token_stats if plan.options.task == TOKEN_STATS else found.loss_stats
    save(ctx, *inputs, plan.sample_weight, plan.divisor, stats, found.target_logits, *held)


def _restore(ctx: Any) -> tuple[LinearInputs, LinearPlan, Saved, Held]:
    tensors = restore(ctx)
    sample_weight, divisor, stats, target_logits, *held = tensors[_INPUTS:]
    inputs = LinearInputs(*tensors[:_INPUTS])
    if ctx.unversioned is not None:
        inputs = replace(inputs, teacher_weight=ctx.unversioned)
    plan = replace(ctx.plan, sample_weight=sample_weight, divisor=divisor)
    return inputs, plan, Saved(stats, target_logits), Held(*held)


def _check_teacher(inputs: LinearInputs, plan: LinearPlan, saved: Saved) -> None:
    """A weight from inference mode has no version, but a change to it shows in the statistics."""
    wanted = Wanted(False, False, False)
    call = ForwardCall(inputs, None, Reports(), wanted, "nothing", plan.chunking, plan.options)
    stats = operators.forward(call)[0].loss_stats
    assert stats is not None and saved.stats is not None
    if not torch.allclose(stats, saved.stats, atol=1e-5, equal_nan=True):
        raise RuntimeError(
            "target_weight has been modified by an inplace operation since the loss was computed, "
            "and this backward reads it again. Make that change after the last backward"
        )


def _reduce(losses: Tensor, plan: LinearPlan) -> Tensor:
    losses = losses if plan.sample_weight is None else losses * plan.sample_weight
    return reference.reduce(losses, plan.reduction, plan.divisor)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        constants: dict[str, Tensor | None],
        plan: LinearPlan,
        wanted: Wanted,
        hold: Hold,
    ) -> tuple[Tensor, ...]:
        inputs = LinearInputs(hidden, linear_weight, bias, **constants)
        how = (wanted, hold, plan.chunking, plan.options)
        found, held = operators.forward(ForwardCall(inputs, plan.sample_weight, plan.reports, *how))
        _save(ctx, inputs, plan, found, held)
        ctx.wanted, ctx.hold = wanted, hold
        if found.loss is not None:
            found = replace(found, loss=_reduce(found.loss, plan).to(plan.dtype, copy=True))
        outputs = tuple([getattr(found, name) for name in _output_names(plan)])
        ctx.mark_non_differentiable(*outputs[len(_differentiable_names(plan)) :])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> Any:
        upstream = Upstream(*upstreams[: len(_differentiable_names(ctx.plan))])
        if ctx.plan.around_backward is not None:
            with ctx.plan.around_backward():
                gradients = _backward(ctx, upstream)
        else:
            gradients = _backward(ctx, upstream)
        return *gradients, None, None, None, None


def _backward(ctx: Any, upstream: Upstream) -> Gradients:
    inputs, plan, saved, held = _restore(ctx)
    given = [x for x in upstream if x is not None]
    if not given:
        return Gradients()
    hold, token = ctx.hold, plan.options.task == TOKEN_STATS
    higher_order = any([is_higher_order(x) for x in given])
    if ctx.unversioned is not None and (higher_order or hold == "nothing"):
        _check_teacher(inputs, plan, saved)
    if plan.chunking.group is not None:
        exchange.refuse_higher_order()
    elif higher_order:
        return _higher_order(inputs, plan, ctx.wanted, upstream)

    if hold == "logits" and torch.compiler.is_compiling():
        hold = "nothing"  # compiled autograd could not record that they are overwritten
    is_spent = hold == "logits" or (hold == "sums" and not token)
    if is_spent and not torch.compiler.is_compiling():
        # This backward overwrites what is held, unseen by autograd. Any later one computes again.
        held, ctx.hold = Held(*[x if x is None else x.data for x in held]), "nothing"
    if token:
        factor = None
        upstream = Upstream(*[x if x is None else x.contiguous() for x in upstream])
    else:
        upstream, factor = _split_upstream(given[0], inputs, plan, hold)

    if hold == "sums" and not token:
        gradients = from_sums(held, factor, gradient_dtypes(inputs, plan.chunking))
    else:
        if hold != "nothing":
            largest = held.hidden_sum if hold == "sums" else held.whole
            saved = replace(saved, held=largest, bias_sum=held.bias_sum)
        if hold == "gradient":  # so that a compiled graph does not keep the teacher
            inputs = replace(inputs, teacher_hidden=None, teacher_weight=None, teacher_bias=None)
        how = (ctx.wanted, hold, plan.chunking, plan.options)
        gradients = operators.backward(BackwardCall(inputs, upstream, factor, saved, *how))
    if plan.chunking.group is None or gradients.hidden is None:
        return gradients
    dist.all_reduce(gradients.hidden, group=plan.group)
    return replace(gradients, hidden=gradients.hidden.to(inputs.hidden.dtype))


def _split_upstream(
    upstream: Tensor, inputs: LinearInputs, plan: LinearPlan, hold: Hold
) -> tuple[Upstream, Tensor | None]:
    """A loss's upstream gradient: the part that the kernels get, and the factor that follows."""
    upstream, weights = upstream.to(statistics_dtype(plan.chunking.dtype)), plan.sample_weight
    if plan.reduction == "none" and hold != "sums":
        return Upstream((upstream if weights is None else upstream * weights).contiguous()), None
    factor = upstream if plan.divisor is None else upstream / plan.divisor
    # Where no position counts the sums are 0, and must stay so.
    counts = None if inputs.target is None else kept_positions(inputs.target, plan.options)
    counts = counts if weights is None else weights != 0
    if plan.reduction == "none":
        factor = factor if counts is None else torch.where(counts, factor, 0)
        return Upstream(weights), factor[:, None]
    return Upstream(weights), factor if counts is None else torch.where(counts.any(), factor, 0)


def composed(inputs: LinearInputs, plan: LinearPlan) -> tuple[Tensor, Tensor]:
    """The same value from torch operations, and the whole logits behind it.

    Token statistics come as K rows of log_prob, then entropy and logsumexp.
    """
    chunking, options, target = plan.chunking, plan.options, inputs.target
    kept = None if target is None else kept_positions(target, options)

    def logits_of(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return whole_logits(hidden, weight, bias, dtype, logits_dtype_of(dtype, chunking), kept)

    logits = logits_of(inputs.hidden, inputs.linear_weight, inputs.bias, chunking.dtype)
    teacher = None
    if inputs.teacher_hidden is not None and inputs.teacher_weight is not None:
        parts = (inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias)
        teacher = logits_of(*parts, chunking.teacher_dtype or chunking.dtype)
    value = reference.forward(Inputs(logits, target, teacher, inputs.weight), options, "none")
    if options.task != TOKEN_STATS or target is None or kept is None:
        return _reduce(value, plan), logits
    if not chunking.normalized:
        log_prob, entropy, logsumexp = several_targets.split_rows(value)
        at_targets = torch.where(target != options.ignore_index, log_prob + logsumexp[:, None], 0)
        value = several_targets.join_rows(at_targets, entropy, logsumexp)
    return torch.where(kept, value, 0), logits


def _higher_order(
    inputs: LinearInputs, plan: LinearPlan, wanted: Wanted, upstream: Upstream
) -> Gradients:
    if plan.options.task == TOKEN_STATS and inputs.target is not None:
        upstream = Upstream(several_targets.join_rows(*dense_upstream(upstream, inputs.target)))
    assert upstream.value is not None
    tensors = {name: getattr(inputs, name) for name in Wanted._fields if getattr(wanted, name)}
    found = differentiate(
        lambda **new: composed(replace(inputs, **new), plan)[0], tensors, upstream.value
    )
    return Gradients(**found)
