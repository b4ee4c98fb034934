"""The one route through whole logits, for the calls that tiles cannot serve or would only slow."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import needs_gradient, needs_plain_torch
from .._compat import has_saved_tensor_hooks, replace
from .._device import is_autocast, policy_for
from .._kernels.arguments import DIVERGENCE, TOKEN_STATS, Options
from .._kernels.checks import check_targets
from .._logits.cross_entropy import cross_entropy
from .._logits.divergence import divergence
from .._logits.token_stats import token_stats
from . import gemm
from .call import Call, Reduction, Results, has_stats, kept_positions, logits_dtype
from .ranking import TopK


def is_needed(call: Call, *others: object) -> bool:
    """`others` are operands that the call does not hold."""
    hidden, weight, soft = call.hidden, call.weight, call.probabilities
    is_irregular = weight.dim() > 2 or weight.shape[0] == 0 or hidden.layout != torch.strided
    dtypes = (call.teacher_dtype, None if soft is None else soft.dtype)
    return (
        is_irregular
        or (torch.float64 in dtypes and call.dtype != torch.float64)
        or needs_gradient(soft, call.class_weight, *others)
        or needs_plain_torch(*call, *others) is not None
    )


def is_quicker(call: Call) -> bool:
    """Whether the loops would cost more than the GEMMs do. float16 needs their scaling."""
    is_bounded = call.chunk_size or call.low_memory
    if torch.compiler.is_compiling() or is_bounded or call.dtype == torch.float16:
        return False
    # Under hooks, F.linear would not notice a change to its operands.
    if not gemm.is_native(call.hidden.device, call.dtype) or has_saved_tensor_hooks():
        return False
    size = math.prod(call.hidden.shape[:-1]) * sum(call.weight.shape)  # the logits and the states
    return size <= policy_for(call.hidden.device).few_elements


def _logits(
    call: Call, options: Options, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any
) -> Tensor:
    if options.total_classes:
        real = slice(options.total_classes)
        weight, bias = weight[real], None if bias is None else bias[real]
    operands: Any = [hidden, weight.flatten(0, -2), None if bias is None else bias.flatten()]
    if (wide := logits_dtype(call, dtype)) != dtype or dtype != weight.dtype:
        operands = [x if x is None else x.to(dtype).to(wide) for x in operands]
    if wide != dtype and is_autocast(hidden.device):
        with torch.autocast(hidden.device.type, enabled=False):
            logits = F.linear(*operands)
    else:
        logits = F.linear(*operands)
    return logits if weight.dim() == 2 else logits.unflatten(-1, weight.shape[:-1])


def _kept(call: Call, options: Options) -> Tensor | None:
    return None if call.target is None else kept_positions(call.target, options)


def logits_of(call: Call, options: Options) -> Tensor:
    """The head's. An ignored position may hold anything."""
    hidden, is_regular = call.hidden, call.weight.dim() == 2 and call.weight.shape[0] > 0
    if call.target is not None and is_regular and hidden.layout == torch.strided:
        hidden = hidden.where(kept_positions(call.target, options)[..., None], 0)
    bias, apart = (None, call.bias) if call.float32_bias else (call.bias, None)
    logits = _logits(call, options, hidden, call.weight, bias, call.dtype)
    logits = logits if apart is None else logits + apart
    if call.exclude is None:
        return logits
    return logits.masked_fill(_excluded(call.exclude, logits.shape[-1]), -math.inf)


def _excluded(exclude: Tensor, classes: int) -> Tensor:
    if not needs_plain_torch(exclude):  # or else scatter reports it, in its own words
        check_targets(exclude, -100, classes, "Class to exclude")
    nothing = exclude.new_zeros((*exclude.shape[:-1], classes + 1), dtype=torch.bool)
    return nothing.scatter(-1, exclude.where(exclude != -100, classes), True)[..., :classes]


def _numbers(options: Options, temperature: float = 1.0) -> dict[str, Any]:
    scale, cap = options.logit_scale * temperature, options.softcap * temperature
    return {"ignore_index": options.ignore_index, "logit_scale": scale, "softcap": cap or None}


def _cross_entropy(call: Call, options: Options, reduction: Reduction, logits: Tensor) -> Tensor:
    target: Any = call.probabilities if call.target is None else call.target
    weight = call.class_weight
    if weight is not None and call.target is not None and weight.dtype != logits.dtype:
        dtype = torch.promote_types(weight.dtype, logits.dtype)
        logits, weight = logits.to(dtype), weight.to(dtype)
    return cross_entropy(
        logits,
        target,
        weight,
        reduction=reduction.kind,
        label_smoothing=options.label_smoothing,
        dim=call.hidden.dim() - 1,
        out_dtype=reduction.dtype,
        denominator=reduction.denominator,
        z_loss=options.z_loss,
        sample_weight=reduction.sample_weight,
        **_numbers(options, options.temperature),
    )


def results(call: Call, options: Options, reduction: Reduction, trains_stats: bool) -> Results:
    """The tensors of `call` may have any number of leading dimensions."""
    logits, axis = logits_of(call, options), call.hidden.dim() - 1
    loss = None
    if options.task == DIVERGENCE:
        assert call.teacher_hidden is not None and call.teacher_weight is not None
        head = (call.teacher_hidden, call.teacher_weight, call.teacher_bias, call.teacher_dtype)
        how = (reduction.kind, _kept(call, options), reduction.denominator)
        unplaced = replace(options, total_classes=0)
        loss = divergence(logits, _logits(call, options, *head), axis, unplaced, *how)
        if call.mix is not None:
            hard = _cross_entropy(call, options, reduction, logits)
            loss = call.mix[0] * loss + call.mix[1] * hard
    elif options.task != TOKEN_STATS:
        loss = _cross_entropy(call, options, reduction, logits)
    if not has_stats(call, options):
        return Results(loss)

    assert call.target is not None
    is_trained = trains_stats or options.task == TOKEN_STATS
    logits = logits if is_trained else logits.detach()
    stats = token_stats(logits, call.target, dim=axis, **_numbers(options))
    kept = kept_positions(call.target, options)
    entropy, logsumexp = [torch.where(kept, x, 0) for x in (stats.entropy, stats.logsumexp)]
    return Results(loss, stats.log_prob, entropy, logsumexp, stats.prediction.where(kept, -1))


def top_k(call: Call, options: Options, k: int) -> TopK:
    logits = logits_of(call, options).detach()
    order, rank = logits.argsort(descending=True, stable=True), None
    if call.exclude is not None:  # those go last, and become padding
        is_gone = _excluded(call.exclude, order.shape[-1]).gather(-1, order)
        is_gone, places = is_gone.sort(stable=True)
        order = order.gather(-1, places).masked_fill(is_gone, -100)
    if call.target is not None:
        if not needs_plain_torch(call.target):
            check_targets(call.target, options.ignore_index, order.shape[-1])
        kept = kept_positions(call.target, options)
        order = order.where(kept[..., None], -100)
        rank = (order == call.target).byte().argmax(-1).where(kept, -1)
    classes = order[..., :k].clone()
    stats = token_stats(logits, classes, **{**_numbers(options), "ignore_index": -100})
    return TopK(classes, stats.log_prob, rank)
