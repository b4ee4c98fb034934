"""The statistics of a set of classes, how they combine, and the loss and gradient they give.

docs/mathematics.md derives these, and csrc/statistics.h names the four sums of each task.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .. import arguments

T: TypeAlias = tl.tensor
Group: TypeAlias = tl.tuple  # Triton evaluates annotations, and does not know the built-in tuple
Sums: TypeAlias = tl.tuple
CROSS_ENTROPY = tl.constexpr(arguments.CROSS_ENTROPY)
TOKEN_STATS = tl.constexpr(arguments.TOKEN_STATS)
DIVERGENCE = tl.constexpr(arguments.DIVERGENCE)
# Maxima start here, not at -inf, so that `u - max` is never inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def decay(d: T, gain: T) -> T:
    return tl.exp2(d * (gain * LOG2E))


@triton.jit
def log_of_sum(total: T) -> T:
    """A row of only -inf has a sum of 0, and no distribution."""
    return tl.where(total > 0, tl.log(total), float("nan"))


@triton.jit
def tanh(x: T) -> T:
    """Triton's own is in libdevice, which differs by vendor and is missing in the interpreter."""
    x2 = x * x
    small = x + x * x2 * (-0.33332598 + x2 * (0.13313116 + x2 * (-0.052211806 + x2 * 0.015612634)))
    large = 1 - 2 / (tl.exp2(tl.abs(x) * (2 * LOG2E)) + 1)
    return tl.where(x2 < 0.36, small, tl.where(x < 0, -large, large))


@triton.jit
def expm1_small(x: T) -> T:
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    return x + x * x * (0.5 + x * (1 / 6 + x * tail))


@triton.jit
def log1p_small(x: T) -> T:
    w = x / (2 + x)
    w2 = w * w
    return w * (2 + w2 * (2 / 3 + w2 * (2 / 5 + w2 * (2 / 7 + w2 * (2 / 9)))))


@triton.jit
def shift(sums: Sums, d: T, teacher_d: T, gain: T, TASK: tl.constexpr, DENSE: tl.constexpr) -> Sums:
    """The same sums against maxima that are higher by -d and -other_d."""
    total, second, third, fourth = sums
    e = decay(d, gain)
    if TASK == DIVERGENCE:
        teacher_e = decay(teacher_d, gain)
        delta = teacher_d - d
        teacher_sum = teacher_e * second
        third = tl.where(teacher_sum > 0, teacher_e * (third + second * delta), 0.0)
        near = teacher_e * (fourth + total * expm1_small(-gain * delta))
        fourth = tl.where(tl.abs(gain * delta) < 0.25, near, e * total - teacher_sum)
        second = teacher_sum
    elif TASK == TOKEN_STATS:
        second = tl.where(e > 0, e * (second - total * d), 0.0)
    elif DENSE:
        third = third - second * d
    return e * total, second, third, fourth


@triton.jit
def fall(top: T, higher: T) -> T:
    """An overflow to -inf here would turn a mass of 0 into NaN."""
    return tl.maximum(top - higher, LOWEST)


@triton.jit
def add_compensated(total: T, lost: T, more: T) -> Group:
    """Behind a confident prediction, terms too small to change the sum are the whole loss."""
    term = more + lost
    after = total + term
    return after, term - (after - total)


@triton.jit
def finalize(
    top: T,
    teacher_max: T,
    sums: Sums,
    target_mass: T,
    target_gap: T,
    gain: T,
    z_loss: T,
    TASK: tl.constexpr,
) -> Group:
    """The four saved statistics, then the three values. `hit` is the index target's share."""
    total, second, third, fourth = sums
    if TASK == DIVERGENCE:
        excess = fourth / second
        log_ratio = tl.where(tl.abs(excess) < 0.25, log1p_small(excess), log_of_sum(total / second))
        value = gain * third / second + log_ratio
        value = tl.where(value < 0, 0.0, value)
        result = (top, total, teacher_max, second), (value, value, value)
    else:
        log_sum = log_of_sum(total)
        logsumexp = gain * top + log_sum
        if TASK == TOKEN_STATS:
            value = -(target_mass * log_sum + gain * target_gap)
            entropy = log_sum + gain * second / total
            result = (top, total, second, tl.zeros_like(top)), (value, entropy, logsumexp)
        else:
            mass, gap = target_mass + second, target_gap + third
            value = mass * log_sum + gain * gap
            value += tl.where(z_loss != 0, z_loss * logsumexp * logsumexp, 0.0)
            result = (top, total, mass, gap), (value, value, value)
    return result


@triton.jit
def make_coefficients(
    saved: Group, upstream: Group, kept: T, target_mass: T, gain: T, z_loss: T, TASK: tl.constexpr
) -> Group:
    """Whether the gradient can be non-zero, and its factors for e, the target, and the rest.

    `upstream` already includes the logit scale and the denominator.
    """
    top, total, third, fourth = saved
    g, of_entropy, of_logsumexp = upstream
    if TASK == DIVERGENCE:
        coefficients = kept, g / total, tl.zeros_like(g), g / fourth
    elif TASK == TOKEN_STATS:
        of_target = tl.where(kept, -g * target_mass, 0.0)
        of_exp_d = -gain * of_entropy / total
        active = kept | (of_entropy != 0) | (of_logsumexp != 0)
        coefficients = (
            active,
            (of_target + of_logsumexp + of_exp_d * third) / total,
            of_target,
            of_exp_d,
        )
    else:
        mass = third + tl.where(z_loss != 0, 2 * z_loss * (gain * top + log_of_sum(total)), 0.0)
        coefficients = kept, g * mass / total, g * target_mass, g
    return coefficients


@triton.jit
def gradient_of(
    u: T,
    soft_target: T,
    is_target: T,
    saved: Group,
    coefficients: Group,
    gain: T,
    TASK: tl.constexpr,
    DENSE: tl.constexpr,
    CAPPED: tl.constexpr,
) -> T:
    active, soft, target_mass, rest = coefficients
    d = u - saved[0][:, None, None]
    e = decay(d, gain)
    gradient = e * soft[:, None, None]
    if TASK == DIVERGENCE:
        gradient -= rest[:, None, None] * decay(soft_target - saved[2][:, None, None], gain)
    else:
        if TASK == TOKEN_STATS:
            gradient += rest[:, None, None] * tl.where(e > 0, e * d, 0.0)
        elif DENSE:
            gradient -= rest[:, None, None] * soft_target
        gradient = tl.where(is_target, gradient - target_mass[:, None, None], gradient)
    if CAPPED:
        gradient *= 1 - u * u
    return tl.where(active[:, None, None], gradient, 0.0)
