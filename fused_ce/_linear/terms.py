"""What the chunk loop does with one chunk of logits: each loss, its gradient, and the reports."""

import torch
from torch import Tensor

from .._compat import replace
from .._device import policy_for
from .._kernels import operators
from .._kernels.arguments import (
    CROSS_ENTROPY,
    DIVERGENCE,
    TOKEN_STATS,
    Inputs,
    Options,
    gain_of,
    statistics_dtype,
)
from .._logits import targets as several_targets
from .._parallel import exchange
from .._parallel.token_stats import for_backward_of_a_shard, is_in_shard
from . import gemm
from .arguments import Chunking, Reports, RowResults, Upstream

_IGNORED = -100


def own_targets(target: Tensor, classes: int, options: Options) -> tuple[Tensor, Options]:
    """For token statistics of this rank's columns alone. Another rank's target is ignored."""
    own = Options(TOKEN_STATS, logit_scale=options.logit_scale, softcap=options.softcap)
    if not options.total_classes:
        return target, replace(own, ignore_index=options.ignore_index)
    here = is_in_shard(target, options, classes)
    return torch.where(here, target - options.class_offset, _IGNORED), replace(
        own, ignore_index=_IGNORED
    )


def dense_upstream(upstream: Upstream, target: Tensor) -> several_targets.Upstream:
    """With zeros for the token statistics that have no gradient."""
    if all(x is not None for x in upstream):
        return several_targets.Upstream(*upstream)  # type: ignore[arg-type]
    zero = next(x for x in upstream if x is not None).new_zeros(())
    shapes = (target.shape, target.shape[:1], target.shape[:1])
    pairs = zip(upstream, shapes, strict=True)
    return several_targets.Upstream(*[zero.expand(shape) if x is None else x for x, shape in pairs])


def _token_stats(chunk: Inputs, chunking: Chunking, options: Options) -> RowResults:
    logits, target = chunk.logits, chunk.target
    if options.task == DIVERGENCE or target is None:
        target = logits.new_full((len(logits),), options.ignore_index, dtype=torch.int64)
    target, own = own_targets(target.view(len(logits), -1), logits.shape[1], options)
    call = (chunking.backend, logits, target, own)
    log_prob, found = several_targets.statistics(*call, chunking.normalized)
    _, entropy, logsumexp = found.value.unbind()
    return RowResults(
        log_prob=log_prob,
        entropy=entropy,
        logsumexp=logsumexp,
        prediction=found.prediction,
        token_stats=found.stats.T,
    )


def _mean_logit(logits: Tensor, options: Options) -> Tensor:
    wide, means = statistics_dtype(logits.dtype), []
    step = policy_for(logits.device).block_elements // logits.shape[1]
    for span in gemm.spans(len(logits), step):  # in blocks, since they are widened
        u = several_targets.capped(logits[span].to(wide), options)
        means.append(u.mean(1))
    return torch.cat(means) * gain_of(options)


def _log_collision(logits: Tensor, prediction: Tensor, backend: str, options: Options) -> Tensor:
    """Doubling the logits turns a probability p into p² / Σp². The largest loses no digits."""

    def log_prob(factor: int) -> Tensor:
        scale, cap = factor * options.logit_scale, factor * options.softcap
        scaled = Options(CROSS_ENTROPY, logit_scale=scale, softcap=cap)
        return -operators.forward(backend, Inputs(logits, prediction), scaled).value

    return 2 * log_prob(1) - log_prob(2)


def read(chunk: Inputs, reports: Reports, chunking: Chunking, options: Options) -> RowResults:
    """The token statistics, if they are the task or are asked for, and the other reports."""
    logits = chunk.logits
    if not (options.task == TOKEN_STATS or reports.token_stats) or not logits.shape[1]:
        return RowResults()
    found = _token_stats(chunk, chunking, options)
    prediction = found.prediction
    assert prediction is not None
    if reports.token_stats:
        found = found._replace(top_logit=logits.gather(1, prediction[:, None]).view(-1))
    if reports.mean_logit:
        found = found._replace(mean_logit=_mean_logit(logits, options))
    if reports.log_collision:
        collision = _log_collision(logits, prediction, chunking.backend, options)
        found = found._replace(log_collision=collision)
    return found


def loss(
    chunk: Inputs, upstream: Upstream | None, chunking: Chunking, options: Options
) -> RowResults:
    """Cross-entropy or a divergence. Given `upstream`, the gradient is written over the logits."""
    call = (chunking.backend, chunk, options)
    if chunking.group is not None:
        messages = exchange.gather(chunking.group, exchange.local_statistics(*call).view(-1))
        found = operators.merge(*call, messages=messages)
    elif options.task == DIVERGENCE:
        found = operators.forward(*call)
    elif upstream is None:
        return RowResults(operators.forward(*call).value)
    else:
        assert upstream.value is not None
        value = operators.forward_into(*call, upstream=upstream.value, gradient=chunk.logits)
        return RowResults(value)
    if upstream is not None:
        write_gradient(chunk, found.stats, upstream, chunking, options)
    return RowResults(found.value, loss_stats=found.stats.T)


def write_gradient(
    chunk: Inputs, stats: Tensor | None, upstream: Upstream, chunking: Chunking, options: Options
) -> None:
    """Over the logits, from the statistics that forward saved, if it did."""
    logits = chunk.logits
    if not logits.shape[1]:
        return
    if stats is None:
        loss(chunk, upstream, chunking, options)
    elif options.task == TOKEN_STATS:
        assert chunk.target is not None
        target, own = own_targets(chunk.target, logits.shape[1], options)
        stats = stats if chunking.group is None else for_backward_of_a_shard(stats)
        call = (chunking.backend, logits, target, own, stats, dense_upstream(upstream, target))
        several_targets.gradient(*call, normalized=chunking.normalized, inplace=True)
    else:
        assert upstream.value is not None
        operators.backward_into(
            chunking.backend, chunk, options, stats=stats, upstream=upstream.value, gradient=logits
        )


def write_softmax_off_target(
    chunk: Inputs, found: RowResults, upstream: Upstream, chunking: Chunking, options: Options
) -> RowResults:
    """The gradient of logsumexp, less its target columns, whose logits it returns.

    Those columns wait for backward, since here they would be rounded before they cancel.
    """
    logits, target = chunk.logits, chunk.target
    if found.token_stats is None:  # an empty shard
        return RowResults()
    assert target is not None
    target, own = own_targets(target, logits.shape[1], options)
    columns = several_targets.columns_of(target, own)
    at_targets, first = logits.gather(1, columns), target[:, :1].contiguous()
    if target.shape[1] > 1:  # an ignored entry repeats a kept one, as it will in backward
        columns = torch.where(target != own.ignore_index, columns, columns.amax(1, keepdim=True))
    stats = found.token_stats.T
    stats = stats if chunking.group is None else for_backward_of_a_shard(stats)
    call = (chunking.backend, logits, first, own, stats)
    several_targets.gradient(*call, dense_upstream(upstream, first), inplace=True)
    several_targets.write_columns(logits, columns, logits.new_zeros(()))
    return RowResults(target_logits=at_targets)
