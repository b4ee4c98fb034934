"""Token statistics for K targets at each position, from the kernels for one.

The gradient is that of the entropy and logsumexp, except in the K target columns.
"""

import torch
from torch import Tensor

from .._compat import replace
from .._kernels import operators
from .._kernels.arguments import Inputs, Options, Results, gain_of
from .._kernels.blocks import log_of_sum
from .._kernels.checks import check_targets
from .._options import target_from_mask


def _columns(target: Tensor, options: Options) -> Tensor:
    """An ignored entry stands for column 0, with no upstream gradient."""
    return torch.where(target != options.ignore_index, target, 0)


def _for_kernels(logits: Tensor, target: Tensor, options: Options) -> tuple[Inputs, Options]:
    kept = (target != options.ignore_index).any(1)
    return Inputs(logits, target_from_mask(kept)), replace(options, ignore_index=-100)


def _index(logits: Tensor, target: Tensor, options: Options) -> tuple[Tensor, ...]:
    rows, inner = torch.arange(len(target), device=target.device)[:, None], logits.shape[-2]
    places = (rows,) if logits.dim() == 2 else (rows // inner, rows % inner)
    return *places, _columns(target, options)


def target_logits(logits: Tensor, target: Tensor, options: Options) -> Tensor:
    """(positions, K), as the target is."""
    return logits[_index(logits, target, options)]


def write_targets(logits: Tensor, target: Tensor, options: Options, values: Tensor) -> None:
    logits.index_put_(_index(logits, target, options), values.to(logits.dtype))


def _capped(backend: str, x: Tensor, options: Options) -> Tensor:
    """By the backend's own tanh, so that a target at the maximum cancels it exactly."""
    alone = Inputs(x.reshape(-1, 1), x.new_zeros(x.numel(), dtype=torch.int64))
    found = operators.forward(backend, alone, replace(options, ignore_index=-100))
    return found.stats[0].view_as(x)


def forward(backend: str, inputs: Inputs, options: Options) -> Results:
    """The value has K rows of log_prob, then entropy and logsumexp."""
    logits, target = inputs.logits, inputs.target
    assert target is not None
    check_targets(target, options.ignore_index, logits.shape[-1])
    found = operators.forward(backend, *_for_kernels(logits, target, options))
    top, excess = found.stats[0, :, None], found.stats[1, :, None]
    u = target_logits(logits, target, options).to(top.dtype).contiguous()
    u = _capped(backend, u, options) if options.softcap > 0 else u
    log_prob = gain_of(options) * (u - top) - log_of_sum(excess)
    log_prob = torch.where(target != options.ignore_index, log_prob, 0)
    return replace(found, value=torch.cat([log_prob.T, found.value[1:]]))


def sum_over_repeats(values: Tensor, target: Tensor, options: Options) -> Tensor:
    """Gives each entry the sum of `values` over the entries that name its column."""
    columns = _columns(target, options)
    slot = torch.searchsorted(columns.sort().values, columns)
    # A GPU adds in no fixed order, which float64 hides.
    wide = values.double() if values.is_cuda else values
    return torch.zeros_like(wide).scatter_add(1, slot, wide).gather(1, slot).to(values.dtype)


def split_upstream(upstream: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """log_prob is z[target] - logsumexp: the upstream gradients of z[target], and of the kernel."""
    of_targets = torch.where(target != options.ignore_index, upstream[:-2].T, 0)
    of_logsumexp = upstream[-1] - of_targets.sum(1)
    return of_targets, torch.stack([torch.zeros_like(of_logsumexp), upstream[-2], of_logsumexp])


def target_gradient(
    backend: str, x: Tensor, target: Tensor, options: Options, stats: Tensor, upstream: Tensor
) -> Tensor:
    """The whole gradient in the target columns, whose logits are `x`, before any rounding."""
    x = x.to(stats.dtype).contiguous()
    of_targets, of_kernel = split_upstream(upstream, target, options)
    shared = operators.backward(
        backend, *_for_kernels(x, target, options), stats=stats, upstream=of_kernel
    )
    own = sum_over_repeats(of_targets, target, options) * options.logit_scale
    if options.softcap > 0:
        own = torch.where(own != 0, own * (1 - _capped(backend, x, options).square()), 0)
    return shared + own


def backward(
    backend: str,
    inputs: Inputs,
    options: Options,
    *,
    stats: Tensor,
    upstream: Tensor,
    inplace: bool = False,
) -> Tensor:
    logits, target = inputs.logits, inputs.target
    assert target is not None
    x = target_logits(logits, target, options)
    exact = target_gradient(backend, x, target, options, stats, upstream)
    call = (backend, *_for_kernels(logits, target, options))
    of_kernel = split_upstream(upstream, target, options)[1]
    if inplace:
        gradient = logits
        operators.backward_into(*call, stats=stats, upstream=of_kernel, gradient=gradient)
    else:
        gradient = operators.backward(*call, stats=stats, upstream=of_kernel)
    write_targets(gradient, target, options, exact)
    return gradient
