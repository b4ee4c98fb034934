"""Token statistics for K targets at each position, from the kernels for one.

The kernel is given the likeliest target, the only one that can be confident. The others' log_prob
follows from their distance to it, and their columns of the gradient are computed apart.

`target` is (positions, K). Without `normalized`, a target's value is its logit, after any scale
and cap, in place of its log-probability.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import replace
from .._device import policy_for
from .._kernels import operators
from .._kernels.arguments import Inputs, Options, Results, gain_of, statistics_dtype
from .._kernels.checks import check_targets

# Up to this many classes for each target, a table of all classes is faster than a sort.
_CLASSES_PER_TARGET_IN_A_TABLE = 16


class Upstream(NamedTuple):
    """The gradients of the three fields."""

    targets: Tensor  # (positions, K)
    entropy: Tensor
    logsumexp: Tensor


def split_rows(rows: Tensor) -> Upstream:
    """From K rows for the targets, then one for the entropy and one for logsumexp."""
    targets, entropy, logsumexp = rows.split([rows.shape[0] - 2, 1, 1])
    return Upstream(targets.T, entropy.squeeze(0), logsumexp.squeeze(0))


def join_rows(targets: Tensor, entropy: Tensor, logsumexp: Tensor) -> Tensor:
    return torch.cat([targets.T, entropy[None], logsumexp[None]])


def columns_of(target: Tensor, options: Options) -> Tensor:
    """An ignored entry stands for column 0."""
    if options.ignore_index < 0:  # in one launch
        return target.clamp(min=0)
    return torch.where(target == options.ignore_index, 0, target)


def _logits_at(logits: Tensor, columns: Tensor) -> Tensor:
    """(positions, K), in the statistics' dtype. Folded logits may have three dimensions."""
    found = logits.gather(-1, columns.view(*logits.shape[:-1], -1))
    return found.view(-1, columns.shape[-1]).to(statistics_dtype(logits.dtype))


def write_columns(logits: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Not by scatter_, which on the CPU makes a float32 copy of 16-bit logits."""
    rows, inner = torch.arange(columns.shape[0], device=columns.device)[:, None], logits.shape[-2]
    places = (rows,) if logits.dim() == 2 else (rows // inner, rows % inner)
    return logits.index_put_((*places, columns), values.to(logits.dtype))


def _likeliest(x: Tensor, kept: Tensor) -> Tensor:
    """(positions, 1): which of the K entries it is. A kept one wins, even at -inf."""
    keys = x.clamp(min=torch.finfo(x.dtype).min).masked_fill_(~kept, -torch.inf)
    return keys.max(1, keepdim=True).indices


def capped(x: Tensor, options: Options) -> Tensor:
    """u, where the logit is gain * u."""
    return (x * (options.logit_scale / options.softcap)).tanh_() if options.softcap > 0 else x


def statistics(
    backend: str, logits: Tensor, target: Tensor, options: Options, normalized: bool = True
) -> tuple[Tensor, Results]:
    """Each target's value, and the kernel's results."""
    if target.shape[1] == 1 and normalized:
        found = operators.forward(backend, Inputs(logits, target.view(-1)), options)
        return split_rows(found.value).targets, found
    check_targets(target, options.ignore_index, logits.shape[-1])
    x, kept = _logits_at(logits, columns_of(target, options)), target != options.ignore_index
    best = _likeliest(x, kept)
    found = operators.forward(backend, Inputs(logits, target.gather(1, best).view(-1)), options)
    values = capped(x, options)
    if normalized:  # both terms are at most 0, so nothing cancels
        distance = (values - values.gather(1, best)).masked_fill_(x == x.gather(1, best), 0)
        values = torch.add(split_rows(found.value).targets, distance, alpha=gain_of(options))
    else:
        values = values * gain_of(options)
    return values.masked_fill_(~kept, 0), found


def sum_over_repeats(values: Tensor, columns: Tensor, classes: int) -> Tensor:
    """Gives each entry the sum of `values` over the entries that name its column."""
    count = columns.shape[1]
    if classes > _CLASSES_PER_TARGET_IN_A_TABLE * count:
        columns, classes = torch.searchsorted(columns.sort().values, columns), count
    # A GPU adds in no fixed order, which float64 hides.
    wide = values.double() if values.is_cuda else values
    sums = wide.new_zeros(columns.shape[0], classes).scatter_add_(1, columns, wide)
    return sums.gather(1, columns).to(values.dtype)


class _Parts(NamedTuple):
    """The gradient in two parts: the kernel's, and what each entry adds in its own column."""

    best: Tensor  # (positions, 1): the likeliest entry
    likeliest: Tensor  # its class, which is the kernel's target
    is_likeliest: Tensor  # true of its repeats, and of the ignored entries
    kernel_upstream: Tensor
    added: Tensor


def _parts(
    x: Tensor, target: Tensor, options: Options, upstream: Upstream, normalized: bool
) -> _Parts:
    kept = target != options.ignore_index
    best = _likeliest(x, kept)
    likeliest = target.gather(1, best)
    is_likeliest = (target == likeliest).logical_or_(~kept)
    # The kernel takes the likeliest target's upstream gradient, and the others' part in logsumexp.
    others = torch.where(kept, upstream.targets, 0)
    own, of_logsumexp = torch.zeros_like(upstream.logsumexp), upstream.logsumexp
    if normalized:
        own = torch.where(is_likeliest, others, 0).sum(1)
        of_logsumexp = of_logsumexp - others.masked_fill_(is_likeliest, 0).sum(1)
    if options.softcap > 0:  # an ignored position may hold NaN
        others = torch.where(others != 0, others * (1 - capped(x, options).square()), 0)
    rows = join_rows(own[:, None], upstream.entropy, of_logsumexp)
    return _Parts(best, likeliest, is_likeliest, rows, others.mul_(options.logit_scale))


def _in_target_columns(
    backend: str,
    x: Tensor,
    target: Tensor,
    classes: int,
    options: Options,
    stats: Tensor,
    parts: _Parts,
) -> tuple[Tensor, Tensor]:
    entry = torch.where(parts.likeliest != options.ignore_index, parts.best, -100).view(-1)
    call = (backend, Inputs(x, entry), replace(options, ignore_index=-100))
    values = operators.backward(*call, stats=stats, upstream=parts.kernel_upstream)
    columns = torch.where(parts.is_likeliest, columns_of(parts.likeliest, options), target)
    values = values.add_(sum_over_repeats(parts.added, columns, classes))
    return columns, torch.where(parts.is_likeliest, values.gather(1, parts.best), values)


def target_gradient(
    backend: str,
    x: Tensor,
    target: Tensor,
    classes: int,
    options: Options,
    stats: Tensor,
    upstream: Upstream,
    normalized: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each entry's column, and that column's whole gradient, from the targets' logits `x`.

    An ignored entry repeats the likeliest.
    """
    if target.shape[1] > 1 or not normalized:
        parts = _parts(x, target, options, upstream, normalized)
        return _in_target_columns(backend, x, target, classes, options, stats, parts)
    entry = torch.where(target != options.ignore_index, 0, -100).view(-1)
    call = (backend, Inputs(x, entry), replace(options, ignore_index=-100))
    values = operators.backward(*call, stats=stats, upstream=join_rows(*upstream))
    return columns_of(target, options), values


def gradient(
    backend: str,
    logits: Tensor,
    target: Tensor,
    options: Options,
    stats: Tensor,
    upstream: Upstream,
    normalized: bool = True,
    inplace: bool = False,
) -> Tensor:
    """The gradient of the logits, which `inplace` writes over them."""

    def from_kernel(one_target: Tensor, rows: Tensor) -> Tensor:
        call = (backend, Inputs(logits, one_target.view(-1)), options)
        if not inplace:
            return operators.backward(*call, stats=stats, upstream=rows)
        operators.backward_into(*call, stats=stats, upstream=rows, gradient=logits)
        return logits

    if target.shape[1] == 1 and normalized:
        return from_kernel(target, join_rows(*upstream))
    columns = columns_of(target, options).view(*logits.shape[:-1], -1)
    x = _logits_at(logits, columns)
    parts = _parts(x, target, options, upstream, normalized)
    found = from_kernel(parts.likeliest, parts.kernel_upstream)
    if found.dtype == x.dtype and not policy_for(found.device).asynchronous:
        return found.scatter_add_(-1, columns, parts.added.reshape(columns.shape))
    # A 16-bit gradient is rounded before the two parts cancel, and a GPU adds in no fixed order.
    exact = _in_target_columns(backend, x, target, logits.shape[-1], options, stats, parts)
    return write_columns(found, *exact)


def forward(backend: str, inputs: Inputs, options: Options) -> Results:
    """As the forward operator, with K rows of log_prob."""
    assert inputs.target is not None
    log_prob, found = statistics(backend, inputs.logits, inputs.target, options)
    _, entropy, logsumexp = found.value.unbind()
    return replace(found, value=join_rows(log_prob, entropy, logsumexp))


def backward(
    backend: str, inputs: Inputs, options: Options, *, stats: Tensor, upstream: Tensor
) -> Tensor:
    """As the backward operator, with K rows of log_prob."""
    assert inputs.target is not None
    return gradient(backend, inputs.logits, inputs.target, options, stats, split_rows(upstream))
