"""Keeps a float16 gradient of the logits clear of underflow, by a power of two for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.arguments import CROSS_ENTROPY, TOKEN_STATS, Options
from .arguments import LinearInputs, Upstream, kept_positions

_LARGEST = 2.0**15  # of float16's powers of two
_EXPONENT_BITS = 0x7F800000  # of a float32. MPS has no frexp.
# Bounds on a logit's gradient, for an upstream gradient of 1.
_OF_ENTROPY, _OF_JENSEN_SHANNON = 8.0, 2.0
# Reverse KL's has no useful one: this allows the two sides to differ by thousands of nats.
_OF_REVERSE_KL = 4096.0


class LossScale(NamedTuple):
    """The kernels are given each row's upstream gradient in its `unit`.

    The weight's gradient adds rows up, so there the units go into the states:
    unit = of_states * weight_unit, and `of_states` takes the states to the top of their range.
    """

    unit: Tensor  # (positions, 1), as the next is
    of_states: Tensor | None = None
    weight_unit: Tensor | None = None

    def apply(self, upstream: Upstream) -> Upstream:
        def in_units(x: Tensor) -> Tensor:
            return x / (self.unit if x.dim() == 2 else self.unit.view(-1))

        return Upstream(*[None if x is None else in_units(x) for x in upstream])


def _power_of_two_above(sizes: Tensor) -> Tensor:
    """A row that is not finite stays so, and must not disturb the others."""
    sizes = sizes.nan_to_num(0, 0).clamp_(2.0**-50, 2.0**50)
    return 2 * (sizes.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _gradient_bound(inputs: LinearInputs, upstream: Upstream, options: Options) -> Tensor:
    """For each position, before `logit_scale`."""
    if options.task == TOKEN_STATS:
        per_target, entropy, logsumexp = upstream
        terms = [] if logsumexp is None else [logsumexp.abs()]
        terms += [] if entropy is None else [entropy.abs() * _OF_ENTROPY]
        if per_target is not None and per_target.shape[1] == 1:
            terms += [per_target.abs().view(-1)]
        elif per_target is not None:
            assert inputs.target is not None
            sizes = per_target.abs().masked_fill_(inputs.target == options.ignore_index, 0)
            terms += [sizes.sum(1)]
        return sum(terms[1:], terms[0])
    assert upstream.value is not None
    if options.task != CROSS_ENTROPY:
        of_beta = {0.0: 1.0, 1.0: _OF_REVERSE_KL}.get(options.beta, _OF_JENSEN_SHANNON)
        return upstream.value.abs() * of_beta
    mass: Tensor | float = 1.0
    if inputs.weight is not None and inputs.target is not None:
        weight = inputs.weight.abs()
        own = weight[inputs.target.clamp(0, len(weight) - 1)]
        mass = own + options.label_smoothing * weight.mean()
    largest_logsumexp = torch.finfo(torch.float16).max * options.logit_scale
    return upstream.value.abs() * (mass + 2 * options.z_loss * largest_logsumexp)


def choose_loss_scale(
    inputs: LinearInputs, upstream: Upstream, options: Options, for_weight: bool
) -> LossScale:
    bound = _gradient_bound(inputs, upstream, options) * (options.logit_scale / _LARGEST)
    if inputs.target is not None:
        bound = torch.where(kept_positions(inputs.target, options), bound, 0)
    unit = _power_of_two_above(bound)[:, None]
    if not for_weight or not inputs.hidden.numel():
        return LossScale(unit)
    states = torch.linalg.vector_norm(inputs.hidden, torch.inf, dim=1, keepdim=True)
    weight_unit = _power_of_two_above(unit * states).max() / _LARGEST
    return LossScale(unit, unit / weight_unit, weight_unit)
