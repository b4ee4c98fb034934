"""Keeps a float16 gradient of the logits clear of underflow, by a power of two for each row."""

import torch
from torch import Tensor

from .._device import policy_for
from .._kernels.arguments import DIVERGENCE, Options
from .call import Call, Upstream
from .rows import Rows

_LARGEST = 2.0**15  # of float16's powers of two
_EXPONENT_BITS = 0x7F800000  # of a float32. MPS has no frexp.
# Bounds on a logit's gradient, for an upstream gradient of 1.
_OF_ENTROPY, _OF_JENSEN_SHANNON = 8.0, 2.0
# Reverse KL's has no useful one: this allows the two sides to differ by thousands of nats.
_OF_REVERSE_KL = 4096.0


def _power_of_two_above(sizes: Tensor) -> Tensor:
    """A row that is not finite stays so, and must not disturb the others."""
    sizes = sizes.nan_to_num(0, 0).clamp_(2.0**-50, 2.0**50)
    return 2 * (sizes.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _gradient_bound(call: Call, options: Options, upstream: Upstream) -> Tensor:
    """For each row, before `logit_scale`."""
    dloss, dlog_prob, dentropy, dlogsumexp = upstream
    terms = [] if dlogsumexp is None else [dlogsumexp.abs()]
    terms += [] if dentropy is None else [dentropy.abs() * _OF_ENTROPY]
    if dlog_prob is not None and call.target is not None:
        ignored = call.target.view(dlog_prob.shape) == options.ignore_index
        terms += [dlog_prob.abs().masked_fill_(ignored, 0).sum(1)]
    if dloss is not None:
        terms += [dloss.abs() * _loss_bound(call, options)]
    return sum(terms[1:], terms[0])


def _loss_bound(call: Call, options: Options) -> Tensor | float:
    if options.task == DIVERGENCE:
        of_beta = {0.0: 1.0, 1.0: _OF_REVERSE_KL}.get(options.beta, _OF_JENSEN_SHANNON)
        mix = call.mix
        return of_beta if mix is None else mix[0] * of_beta + mix[1] * options.temperature
    mass: Tensor | float = 1.0
    if call.probabilities is not None:  # which need not sum to 1
        mass = torch.linalg.vector_norm(call.probabilities, 1, dim=1).float().clamp(min=1) * 1.01
    if call.class_weight is not None:
        weight = call.class_weight.abs()
        own = weight.max() if call.target is None else weight[call.target.clamp(0, len(weight) - 1)]
        mass = mass * (own + options.label_smoothing * weight.mean())
    return mass + 2 * options.z_loss * torch.finfo(torch.float16).max * options.logit_scale


def in_units(call: Call, options: Options, upstream: Upstream) -> tuple[Upstream, Tensor | None]:
    """The packed rows' upstream gradients as the kernels are to get them, and their units."""
    if call.dtype != torch.float16:
        return upstream, None
    bound = _gradient_bound(call, options, upstream) * (options.logit_scale / _LARGEST)
    unit = _power_of_two_above(bound)
    scaled = [x if x is None else x / (unit if x.dim() == 1 else unit[:, None]) for x in upstream]
    return Upstream(*scaled), unit[:, None]


def shares_of_states(call: Call, rows: Rows, unit: Tensor) -> tuple[Tensor, float | Tensor]:
    """The weight's gradient adds rows up, so there the units go into the states.

    Returns what multiplies each row's states, and what then multiplies the GEMM's product. In
    float16 the first takes the states to the top of their range.
    """
    is_capturing = policy_for(unit.device).is_capturing()
    if (
        not unit.numel()
        or not call.hidden.numel()
        or (is_capturing and call.dtype != torch.float16)
    ):
        return unit, 1.0
    if call.dtype != torch.float16:  # the kept rows share one unit, which then rounds no state
        common = unit.gather(0, unit.abs().argmax(0, keepdim=True)).item() or 1.0
        return unit / common, common
    states = rows.pack(torch.linalg.vector_norm(call.hidden, torch.inf, dim=1, keepdim=True))
    alpha = _power_of_two_above(unit.abs() * states).max() / _LARGEST
    # A GEMM applies a number for nothing, but a CUDA graph cannot wait for one.
    return unit / alpha, alpha if is_capturing else alpha.item()
