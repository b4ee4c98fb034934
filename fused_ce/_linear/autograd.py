"""Runs a checked call of any loss from hidden states, and connects the loops to autograd."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._autograd import differentiate, is_higher_order
from .._compat import replace
from .._kernels import reference
from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype
from .._kernels.choice import use_backend
from .._options import flat, flat_if_given, on_device
from .._parallel import exchange
from .._saved import (
    check_sample,
    guarded,
    restore,
    save,
    saveable,
    shared,
    without_autograds_check,
    without_version,
)
from . import operators, whole
from .call import (
    Call,
    Gradients,
    Kept,
    Reduction,
    Results,
    Upstream,
    gradient_dtypes,
    kept_positions,
    needs_gradients,
    sampled,
)
from .plan import choose_keep
from .products import scaled

# Entered while backward reads the head, for a weight that is gathered only when it is needed.
Gathering = Callable[[], contextlib.AbstractContextManager[Any]]
_TRAINED = ("hidden", "weight", "bias")
_BY_POSITION = ("hidden", "teacher_hidden", "probabilities", "exclude")


def run(
    call: Call,
    options: Options,
    reduction: Reduction | None = None,
    *,
    trains_stats: bool = False,
    is_only_call: bool | None = None,
    around_backward: Gathering | None = None,
) -> Results:
    """The tensors of `call`, and the results, have the positions' own shape.

    Args:
        trains_stats: The statistics that are reported beside a loss carry gradients too.
        is_only_call: Whether no other comes before its backward. Only a model's step knows that,
            and beside such a step the loops' fixed cost is nothing.
    """
    reduction = reduction or Reduction("none", statistics_dtype(call.dtype))
    is_local, is_bare = call.group is None and around_backward is None, is_only_call is None
    if is_local and (whole.is_needed(call, *reduction) or (is_bare and whole.is_quicker(call))):
        return whole.results(call, options, reduction, trains_stats)
    if trains_stats and not options.label_smoothing:
        return _from_token_stats(call, options, reduction, is_only_call)
    positions, tracks = call.hidden.shape[:-1], torch.is_grad_enabled()
    call = replace(
        flattened(call, options),
        class_weight=flat_if_given(call.class_weight, call.dtype),
        is_reduced=reduction.kind != "none",
        needs_dhidden=tracks and call.hidden.requires_grad,
        needs_dweight=tracks and call.weight.requires_grad,
        needs_dbias=tracks and call.bias is not None and call.bias.requires_grad,
    )
    reduction = _with_divisor(reduction, call, options)
    if needs_gradients(call):
        keeps = choose_keep(call, options, trains_stats, bool(is_only_call))
        weights = None if options.task == TOKEN_STATS else _row_weight(call, options, reduction)
        call = replace(call, keeps=keeps, row_weight=weights)
        call = replace(call, **{name: _for_saving(name, x) for name, x in _tensors(call).items()})

    others = replace(call, **dict.fromkeys(_TRAINED))
    how = (options, reduction, trains_stats, around_backward)
    with without_autograds_check():
        outputs = list(_LinearLoss.apply(call.hidden, call.weight, call.bias, others, *how))
    unread, found = _unread(call, options), []
    watched = [x for name, x in _tensors(call).items() if name not in unread]
    for name, exists in zip(Results._fields, _existing(call, options), strict=True):
        field = guarded(outputs.pop(0), *watched) if exists else None
        if field is not None and field.dim():
            has_targets = name == "log_prob" and options.task == TOKEN_STATS
            field = field.view((*positions, field.shape[1]) if has_targets else positions)
        found.append(field)
    return Results(*found)


def _from_token_stats(
    call: Call, options: Options, reduction: Reduction, is_only_call: bool | None
) -> Results:
    """Their plans need fewer GEMMs than one that trains both a loss and its statistics."""
    target: Any = call.target
    ids = replace(call, target=target[..., None], class_weight=None)
    found: Any = run(ids, replace(options, task=TOKEN_STATS, z_loss=0.0), is_only_call=is_only_call)
    log_prob, weight = found.log_prob[..., 0], call.class_weight
    factors = (
        1 if weight is None else reference.target_weights(target, weight, options.ignore_index)
    )
    losses = options.z_loss * found.logsumexp.square() - factors * log_prob
    divisor: Any = _with_divisor(reduction, call, options).denominator
    loss = reference.reduce(losses, reduction.kind, divisor).to(reduction.dtype)
    return replace(found, loss=loss, log_prob=log_prob)


def flattened(call: Call, options: Options) -> Call:
    count = math.prod(call.hidden.shape[:-1])
    given = {name: x for name, x in _tensors(call).items() if name in _BY_POSITION and x.dim() != 2}
    changed = {name: x.reshape(count, x.shape[-1]) for name, x in given.items()}
    if (target := call.target) is not None:
        shape = (count, target.shape[-1]) if options.task == TOKEN_STATS else (count,)
        changed["target"] = flat(target, torch.int64).view(shape)
    return replace(call, **changed)


def _tensors(record: Any) -> dict[str, Tensor]:
    pairs = zip(record._fields, record, strict=True)
    return {name: x for name, x in pairs if isinstance(x, Tensor)}


def _for_saving(name: str, tensor: Tensor) -> Tensor:
    """Stock torch needs neither a teacher nor, for a frozen head, the hidden states in backward.

    It does read the weight, which FSDP frees and gathers again in the meantime.
    """
    if name == "weight":
        return saveable(tensor)
    return shared(without_version(tensor) if name == "teacher_weight" else tensor)


def _unread(call: Call, options: Options) -> list[str]:
    """The operands of which the first backward needs only the shape."""
    unread = ["bias", "teacher_hidden", "teacher_weight", "teacher_bias"]
    if call.keeps == "sums" and options.task != TOKEN_STATS:
        return [*unread, "hidden", "weight", "target", "probabilities", "class_weight", "exclude"]
    if call.keeps in ("nothing", "sums"):
        return []
    return unread + ["hidden"] * (not call.needs_dweight) + ["weight"] * (not call.needs_dhidden)


def _blank(tensor: Tensor) -> Tensor:
    return tensor.new_empty(()).expand(tensor.shape)


def _existing(call: Call, options: Options) -> list[bool]:
    """Which of the results there are."""
    is_token = options.task == TOKEN_STATS
    stats = [is_token or call.reports_stats] * 4
    return [not is_token, *stats, call.reports_mean_logit, call.reports_log_collision]


def _with_divisor(reduction: Reduction, call: Call, options: Options) -> Reduction:
    """With flat sample weights that are 0 at ignored positions, and a tensor to divide by."""
    factors, divisor = flat_if_given(reduction.sample_weight, call.dtype), reduction.denominator
    if factors is not None and call.target is not None:
        factors = torch.where(kept_positions(call.target, options), factors, 0)
    if reduction.kind == "mean" and divisor is None:
        if call.target is not None:
            divisor = reference.mean_divisor(
                call.target, call.class_weight, factors, options.ignore_index
            )
        else:
            divisor = call.hidden.shape[0] if factors is None else factors.sum()
    divisor = None if divisor is None else on_device(divisor, call.hidden)
    return Reduction(reduction.kind, reduction.dtype, factors, divisor)


def _row_weight(call: Call, options: Options, reduction: Reduction) -> Tensor:
    """0 where a position does not count, even if none does and the divisor is 0."""
    weights, wide = reduction.sample_weight, statistics_dtype(call.dtype)
    if weights is None and call.target is not None:
        weights = kept_positions(call.target, options).to(wide)
    elif weights is None:
        weights = call.hidden.new_ones(call.hidden.shape[0], dtype=wide)
    divisor = reduction.denominator
    return weights if divisor is None else torch.where(weights != 0, weights / divisor, 0)


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        others: Call,
        options: Options,
        reduction: Reduction,
        trains_stats: bool,
        around_backward: Gathering | None,
    ) -> tuple[Tensor, ...]:
        call = replace(others, hidden=hidden, weight=weight, bias=bias)
        results, kept = operators.forward(call, options)
        tensors = _tensors(call)
        save(ctx, *tensors.values(), *kept, reads_all=False)
        ctx.call, ctx.names = replace(call, **dict.fromkeys(tensors)), list(tensors)
        ctx.options, ctx.around_backward, ctx.is_spent = options, around_backward, False

        if (losses := results.loss) is not None:
            divisor: Any = reduction.denominator
            losses = losses if reduction.sample_weight is None else losses * reduction.sample_weight
            loss = reference.reduce(losses, reduction.kind, divisor)
            results = replace(results, loss=loss.to(reduction.dtype, copy=True))
        outputs = [x for x in results if x is not None]
        ctx.trained = 3 if losses is None else 4 if trains_stats else 1
        ctx.mark_non_differentiable(*outputs[ctx.trained :])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        upstream = Upstream(*[None] * (ctx.options.task == TOKEN_STATS), *given[: ctx.trained])
        with (ctx.around_backward or contextlib.nullcontext)():
            return *_backward(ctx, upstream), *[None] * 5


def _backward(ctx: Any, upstream: Upstream) -> Gradients:
    given = [x for x in upstream if x is not None]
    if not given:
        return Gradients()
    options, count, is_eager = ctx.options, len(ctx.names), not torch.compiler.is_compiling()
    has_logits, is_higher = (
        ctx.call.keeps in ("logits", "overlay"),
        any([is_higher_order(x) for x in given]),
    )
    # An eager backward overwrites what is kept, unseen by autograd. Any later one computes again.
    starts_again = ctx.is_spent or is_higher or (has_logits and not is_eager)
    unread = [] if starts_again else _unread(ctx.call, options)
    saved = restore(ctx, [place for place, name in enumerate(ctx.names) if name in unread])
    call = replace(ctx.call, **dict(zip(ctx.names, saved[:count], strict=True)))
    kept, is_loss = Kept(*saved[count:]), options.task != TOKEN_STATS
    if upstream.dloss is not None:  # where no position counts the gradient is 0, and must stay so
        dloss = torch.where(call.row_weight != 0, upstream.dloss, 0).to(call.row_weight.dtype)
        upstream = replace(upstream, dloss=dloss)
    if call.group is not None:
        exchange.refuse_higher_order()
    elif is_higher:
        assert kept.sample is not None
        check_sample(kept.sample, *sampled(call))
        return _higher_order(call, options, upstream)

    if starts_again:
        kept = Kept(kept.stats, kept.sample)
    elif is_eager and (has_logits or (call.keeps == "sums" and is_loss)):
        kept, ctx.is_spent = Kept(*[x if x is None else x.data for x in kept]), True

    if call.keeps == "sums" and is_loss and any([x is not None for x in kept[3:]]):
        factor = dloss[:, None]
        if call.is_reduced:
            factor = given[0].to(dloss.dtype).where(call.row_weight.any(), 0)
        pairs = zip(kept[3:], gradient_dtypes(call), strict=True)
        found = Gradients(*[scaled(total, factor, dtype) for total, dtype in pairs])
    else:
        call = replace(call, **{k: _blank(x) for k, x in _tensors(call).items() if k in unread})
        (found,) = operators.backward(call, options, kept, upstream)
        found = found if kept.dweight is None else replace(found, dweight=kept.dweight)
    if call.group is None or found.dhidden is None:
        return found
    exchange.sum_over_ranks(options, found.dhidden, call.group)
    return replace(found, dhidden=found.dhidden.to(call.hidden.dtype))


def _higher_order(call: Call, options: Options, upstream: Upstream) -> Gradients:
    if upstream.dloss is not None and call.row_weight is not None:
        upstream = replace(upstream, dloss=upstream.dloss * call.row_weight)
    reduction = Reduction("none", statistics_dtype(call.dtype))

    def joined(fields: Any) -> Tensor:
        pairs = zip(fields, upstream, strict=False)
        return torch.cat([x.reshape(-1) for x, gradient in pairs if gradient is not None])

    def value(**operands: Tensor) -> Tensor:
        return joined(whole.results(replace(call, **operands), options, reduction, True))

    needs = (call.needs_dhidden, call.needs_dweight, call.needs_dbias)
    operands = {
        name: getattr(call, name) for name, need in zip(_TRAINED, needs, strict=True) if need
    }
    with use_backend("torch"):
        found = differentiate(value, operands, joined(upstream))
    return Gradients(*[found.get(name) for name in _TRAINED])
