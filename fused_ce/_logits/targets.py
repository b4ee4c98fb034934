"""Token statistics for K targets at each position, whether or not a row's classes come in pieces.

A piece is a tile or a rank's shard, and starts at `options.class_offset`. `target` is
(positions, K). The kernel sums over the classes, and the targets' own columns are computed here.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import group_named, surely
from .._kernels import operators
from .._kernels.arguments import Inputs, Options, Results, gain_of, statistics_dtype
from .._kernels.blocks import log_of_sum, merge_excesses
from .._kernels.checks import check_targets
from .._kernels.library import Operator
from .._parallel import exchange

# Up to this many classes for each target, a table of all classes is faster than a sort.
_CLASSES_PER_TARGET_IN_A_TABLE = 16
_NO_CLASS = 2**53  # after every class, and exact in float64


class Piece(NamedTuple):
    """What some of a row's classes add up to."""

    stats: Tensor  # (4, positions): the kernel's max, excess and entropy sum, and the top raw logit
    prediction: Tensor  # counted in the whole vocabulary


class Gradient(NamedTuple):
    """The logits' gradient, ready to be written into any piece."""

    stats: Tensor
    upstream: Tensor  # (3, positions), for a kernel that is given no target
    at_targets: Tensor  # (positions, K): the whole gradient in each target's column


def capped(x: Tensor, options: Options) -> Tensor:
    """u, where the logit is gain * u."""
    return (x * (options.logit_scale / options.softcap)).tanh_() if options.softcap > 0 else x


def columns_of(target: Tensor, options: Options) -> Tensor:
    """Counted from the piece's first class. An ignored target is in no piece."""
    columns = target - options.class_offset if options.class_offset else target
    is_a_class = options.ignore_index >= 0
    return columns.where(target != options.ignore_index, -1) if is_a_class else columns


def _gather(logits: Tensor, columns: Tensor) -> Tensor:
    """Folded logits may have three dimensions."""
    return logits.gather(-1, columns.view(*logits.shape[:-1], columns.shape[1])).view(columns.shape)


def write_columns(logits: Tensor, columns: Tensor, values: Tensor) -> None:
    """Those that these logits have, with no wait for the host. Repeats must agree."""
    inside = columns.clamp(0, logits.shape[-1] - 1)
    here = inside == columns
    values = torch.where(here, values.to(logits.dtype), _gather(logits, inside))
    if (count := columns.shape[1]) > 1:  # the others repeat an entry that is here, if any is
        first = here.max(1, keepdim=True).indices
        entries = torch.where(here, torch.arange(count, device=here.device), first)
        inside, values = inside.gather(1, entries), values.gather(1, entries)
    if logits.itemsize == 2:  # or a CPU would make a float32 copy of them
        logits, values = logits.view(torch.int16), values.view(torch.int16)
    shape = (*logits.shape[:-1], count)
    logits.scatter_(-1, inside.view(shape), values.view(shape))


def _likeliest(target: Tensor, x: Tensor, candidates: Tensor) -> Tensor:
    """(positions, 1): the candidate with the largest logit, even if that is -inf."""
    if target.shape[1] == 1:
        return target
    keys = x.clamp(min=torch.finfo(x.dtype).min).masked_fill_(~candidates, -torch.inf)
    return target.gather(1, keys.max(1, keepdim=True).indices)


def no_logits(logits: Tensor, target: Tensor, options: Options, classes: int) -> Tensor:
    """Where `read` collects the targets' logits. It checks those that no kernel will."""
    if target.shape[1] > 1:
        check_targets(target, options.ignore_index, options.total_classes or classes)
    return logits.new_zeros(target.shape, dtype=statistics_dtype(logits.dtype))


def read(
    backend: str, logits: Tensor, target: Tensor, options: Options, target_logits: Tensor
) -> tuple[Piece, Tensor]:
    """The piece, and `target_logits` with those that lie in it."""
    if surely(logits.numel() == 0):
        stats = exchange.no_statistics(logits, len(target))
        stats[3] = -torch.inf
        return Piece(stats, target.new_full((len(target),), _NO_CLASS)), target_logits
    columns = columns_of(target, options)
    inside = columns.clamp(0, logits.shape[-1] - 1)
    x, here = _gather(logits, inside), inside == columns
    # Only the likeliest target can be confident, and the kernel keeps it out of its sum.
    leader = _likeliest(target, x, here).view(-1)
    found = operators.forward(backend, Inputs(logits, leader), options)
    column: Any = found.prediction
    stats = torch.cat([found.stats[:3], _gather(logits, column[:, None]).T])
    return Piece(stats, column + options.class_offset), torch.where(here, x, target_logits)


def _merge(stats: Tensor, predictions: Tensor, options: Options) -> Piece:
    tops, excesses, entropy_sums, top_logits = stats.unbind(1)
    top, d, factors, excess = merge_excesses(tops, excesses, options)
    entropy_sum = (factors * entropy_sums - factors * d * (1 + excesses)).sum(0)
    # NaN counts as the largest, as in torch.argmax.
    top_logits = top_logits.nan_to_num(torch.inf, torch.inf, -torch.inf)
    top_logit = top_logits.amax(0)
    prediction = predictions.masked_fill(top_logits < top_logit, _NO_CLASS).amin(0)
    return Piece(torch.stack([top, excess, entropy_sum, top_logit]), prediction)


def merge(pieces: list[Piece], options: Options) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    stats, predictions = [torch.stack(field) for field in zip(*pieces, strict=True)]
    return _merge(stats, predictions, options)


def _merge_ranks(
    options: Options, stats: Tensor, prediction: Tensor, target_logits: Tensor, group: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Every rank does the same sums, in float64. One holds each target, so that sum is exact."""
    message = torch.cat([stats.double(), prediction[None].double()])
    messages = exchange.gather(group, message.view(-1)).unflatten(1, message.shape)
    whole, target_logits = _merge(messages[:, :4], messages[:, 4], options), target_logits.clone()
    dist.all_reduce(target_logits, group=group_named(group))
    return whole.stats.to(stats.dtype), whole.prediction.long(), target_logits


_MERGE_RANKS = Operator(
    "merge_token_stats(str options, Tensor stats, Tensor prediction, Tensor target_logits, "
    "str group) -> (Tensor, Tensor, Tensor)",
    run=_merge_ranks,
    fake=lambda options, *arguments: tuple(torch.empty_like(x) for x in arguments[:3]),
)


def with_saved(value: Tensor, stats: Tensor, prediction: Tensor | None) -> Results:
    """Backward needs three of the kernel's rows, and then the entropy and log_prob."""
    return Results(value, torch.cat([stats[:3], value[-2:-1], value[:-2]]), prediction=prediction)


def finish(
    piece: Piece, target_logits: Tensor, target: Tensor, options: Options, group: str | None
) -> Results:
    """The value has K rows of log_prob, then the entropy and logsumexp."""
    stats, prediction = piece
    if group is not None and len(target):
        stats, prediction, target_logits = _MERGE_RANKS(options, *piece, target_logits, group)
    top, excess, entropy_sum, top_logit = stats.split(1)
    gain, log_sum, x = gain_of(options), log_of_sum(excess), target_logits.T
    # Both terms are at most 0, so nothing cancels.
    distance = (capped(x, options) - capped(top_logit, options)).masked_fill_(x == top_logit, 0)
    log_prob = (gain * distance - log_sum).masked_fill_(target.T.eq(options.ignore_index), 0)
    entropy = log_sum + gain * entropy_sum / (1 + excess)
    return with_saved(torch.cat([log_prob, entropy, gain * top + log_sum]), stats, prediction)


def sum_over_repeats(values: Tensor, target: Tensor, classes: int) -> Tensor:
    """Gives each entry the sum of `values` over the entries that name its class."""
    count, slots = target.shape[1], target.clamp(0, classes - 1)
    if classes > _CLASSES_PER_TARGET_IN_A_TABLE * count:
        slots, classes = torch.searchsorted(target.sort().values, target), count
    # A GPU adds in no fixed order, which float64 hides.
    wide = values.double() if values.is_cuda else values
    sums = wide.new_zeros(len(target), classes).scatter_add_(1, slots, wide)
    return sums.gather(1, slots).to(values.dtype)


def gradient(
    saved: Tensor, upstream: Tensor, target: Tensor, options: Options, classes: int
) -> Gradient:
    """`saved` is from `finish`, `upstream` is shaped like its value, and `classes` counts all."""
    top, excess, _, entropy, log_prob = saved.T.split([1, 1, 1, 1, target.shape[1]], 1)
    kept = target != options.ignore_index
    dlog_prob, dentropy, dlogsumexp = upstream.T.split([target.shape[1], 1, 1], 1)
    own = dlog_prob = torch.where(kept, dlog_prob, 0)
    total, of_softmax = dlog_prob.sum(1, keepdim=True), dlogsumexp
    if target.shape[1] > 1:
        own = sum_over_repeats(own, target, classes)
        is_likeliest = target == _likeliest(target, log_prob, kept)
        # For the likeliest, `total - own` would leave a rounding error beside a tiny gradient.
        rest = dlog_prob.masked_fill(is_likeliest, 0).sum(1, keepdim=True)
        of_softmax = dlogsumexp - torch.where(is_likeliest, rest, total - own)
    of_softmax = of_softmax - dentropy * (log_prob.clamp(min=-1000) + entropy)
    at_targets = (log_prob.exp() * of_softmax - own * log_prob.expm1()) * options.logit_scale
    if options.softcap > 0:
        u = top + (log_prob + excess.log1p()) / options.softcap
        at_targets = at_targets * (1 - u.square())
    for_kernel = torch.cat([torch.zeros_like(total.T), dentropy.T, (dlogsumexp - total).T])
    return Gradient(saved[:4], for_kernel, at_targets)


def write_gradient(
    backend: str,
    logits: Tensor,
    target: Tensor,
    options: Options,
    found: Gradient,
    out: Tensor | None,
) -> Tensor:
    """Of one piece. `out` may be its logits."""
    inputs = Inputs(logits, target.new_full((len(target),), options.ignore_index))
    out = operators.backward(backend, inputs, options, found.stats, found.upstream, out)
    write_columns(out, columns_of(target, options), found.at_targets)
    return out
