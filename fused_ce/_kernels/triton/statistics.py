"""The statistics of a set of classes, and how they combine. docs/mathematics.md derives them.

With d = u - max and e = exp(gain * d), and a the target's weighted probabilities, the sums are:

    cross-entropy     exp_sum of e; if dense, also mass of a, and gap of -a * d
    token statistics  exp_sum, and entropy_sum of -e * d
    forward KL        exp_sum, teacher_sum of e', log_ratio_sum of e' * (d' - d), and
                      sum_difference of e - e', which is kept apart because it cancels
    Jensen-Shannon    the student's and the teacher's divergence from the mixture

The loops leave an index target out, unless the target is dense. Beside its term, those of a
confident row's other classes would be rounded away, and they are the whole loss.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .maths import LOG2E, decay, expm1_small, log1p_parts
from .problem import FORWARD_KL, JENSEN_SHANNON, TOKEN_STATS, Problem, T, Tuple

# Maxima start here, not at -inf, so that `u - max` is never inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# In a mixture, no probability counts as less than exp(-60) of the other side's.
LOG_RATIO_LIMIT = tl.constexpr(60.0)
LEAST_RATIO = tl.constexpr(8.75651076269652e-27)
UNBOUNDED_SUM = tl.constexpr(2)  # the place of gap and of log_ratio_sum, which may be infinite
NO_COLUMN = tl.constexpr(1 << 30)


class Elements(NamedTuple):
    """A tile. For the statistics, logits outside the mask are -inf and their a is 0."""

    x: T
    u: T
    soft_target: T  # a without the index target's share, or the teacher's u
    mask: T
    first_column: T  # of each vector


class Stats(NamedTuple):
    max: T
    teacher_max: T
    peak: T  # the largest raw logit, since a soft cap can round two to one value
    peak_column: T  # the first that holds it
    sums: Tuple


class Normalisers(NamedTuple):
    """What turns both sides of a divergence into probabilities."""

    max: T
    inverse_sum: T
    teacher_max: T
    teacher_inverse_sum: T
    log_sum_ratio: T  # of the student's sum to the teacher's


@triton.jit
def is_column(column: T, first_column: T, VECTOR: tl.constexpr) -> T:
    """Where in a tile each position's `column` is."""
    # One bit for each class of a vector. Compared directly, each column would hold a register.
    place = (column[:, None] - first_column).to(tl.uint32)
    bits, within = 1 << tl.minimum(place, 31), tl.arange(0, VECTOR)[None, None, :]
    return bits[:, :, None] & (1 << within).to(tl.uint32) != 0


@triton.jit
def omit(tile: Elements, column: T) -> Elements:
    """Leaves each position's `column` out of the maximum and the sums."""
    x, u, soft_target, mask, first_column = tile
    u = tl.where(is_column(column, first_column, x.shape[2]), float("-inf"), u)
    return Elements(x, u, soft_target, mask, first_column)


@triton.jit
def _sum_across_threads(terms: T, AXIS: tl.constexpr) -> T:
    """Adding 0 rounds a product first. Otherwise each thread would fuse its own product into the
    sum, and the threads, which all store the result, would disagree in the last bit.
    """
    return tl.sum(terms + 0.0, AXIS)


@triton.jit
def no_stats(KIND: tl.constexpr, TILE: tl.constexpr) -> Stats:
    zero = tl.full((TILE.positions, TILE.lanes), 0.0, tl.float32)
    sums: Tuple = (zero,)
    for _ in tl.static_range(1, tl.constexpr(KIND.sums)):
        sums += (zero,)
    lowest = zero + LOWEST
    return Stats(lowest, lowest, zero - float("inf"), zero.to(tl.int32), sums)


@triton.jit
def shift(p: Problem, sums: Tuple, d: T, teacher_d: T, KIND: tl.constexpr) -> Tuple:
    """The same sums against maxima that are higher by -d and -teacher_d."""
    # An overflow to -inf here would turn a sum of 0 into NaN.
    d = tl.maximum(d, LOWEST)
    e = decay(d, p.gain)
    if KIND.loss == FORWARD_KL:
        exp_sum, teacher_sum, log_ratio_sum, difference = sums
        teacher_e, delta = decay(teacher_d, p.teacher_gain), p.gain_ratio * teacher_d - d
        log_ratio_sum = tl.where(
            teacher_e > 0, teacher_e * (log_ratio_sum + teacher_sum * delta), 0.0
        )
        near = teacher_e * (difference + exp_sum * expm1_small(-p.gain * delta))
        exp_sum, teacher_sum = e * exp_sum, teacher_e * teacher_sum
        difference = tl.where(tl.abs(p.gain * delta) < 0.25, near, exp_sum - teacher_sum)
        sums = exp_sum, teacher_sum, log_ratio_sum, difference
    elif KIND.loss == TOKEN_STATS:
        exp_sum, entropy_sum = sums
        sums = e * exp_sum, tl.where(e > 0, e * (entropy_sum - exp_sum * d), 0.0)
    elif KIND.dense:
        exp_sum, mass, gap = sums
        sums = e * exp_sum, mass, gap - mass * d
    elif KIND.loss != JENSEN_SHANNON:
        (exp_sum,) = sums
        sums = (e * exp_sum,)
    return sums


@triton.jit
def _terms(p: Problem, tile: Elements, d: T, teacher_d: T, KIND: tl.constexpr) -> Tuple:
    """What each element adds to the sums."""
    e = decay(d, p.gain)
    terms: Tuple = (e,)
    if KIND.loss == FORWARD_KL:
        # With a ratio of 1, equal logits give exactly 0 even if this becomes an fma.
        teacher_e, delta = decay(teacher_d, p.teacher_gain), p.gain_ratio * teacher_d - d
        near = teacher_e * expm1_small(-p.gain * delta)
        difference = tl.where(tl.abs(p.gain * delta) < 0.25, near, e - teacher_e)
        terms = e, teacher_e, teacher_e * tl.where(teacher_e > 0, delta, 0.0), difference
    elif KIND.loss == TOKEN_STATS:
        terms = e, e * -tl.maximum(d, LOWEST)
    elif KIND.dense:
        terms = e, tile.soft_target, tile.soft_target * -tl.where(tile.mask, d, 0.0)
    return terms


@triton.jit
def probabilities(p: Problem, tile: Elements, known: Normalisers) -> Tuple:
    """The student's, the teacher's, and the logarithm of the teacher's over the student's."""
    d, teacher_d = tile.u - known.max, tile.soft_target - known.teacher_max
    return (
        decay(d, p.gain) * known.inverse_sum,
        decay(teacher_d, p.teacher_gain) * known.teacher_inverse_sum,
        p.gain * (p.gain_ratio * teacher_d - d) + known.log_sum_ratio,
    )


@triton.jit
def limited_ratio(log_ratio: T) -> Tuple:
    """The ratio, its inverse, and the ratio less 1. Two classes at -inf have some finite ratio."""
    log_ratio = tl.where(log_ratio > -LOG_RATIO_LIMIT, log_ratio, -LOG_RATIO_LIMIT)
    log_ratio = tl.minimum(log_ratio, LOG_RATIO_LIMIT)
    ratio, inverse = tl.exp2(log_ratio * LOG2E), tl.exp2(-(log_ratio * LOG2E))
    return ratio, inverse, tl.where(tl.abs(log_ratio) < 0.25, expm1_small(log_ratio), ratio - 1)


@triton.jit
def _from_mixture(own: T, rival: T, ratio: T, growth: T, own_share: T, rival_share: T) -> T:
    """A term of KL(own ‖ mixture), plus mixture - own, which sums to 0 and makes it positive."""
    w = rival_share * growth
    coarse, deficit = log1p_parts(w, own_share + rival_share * ratio)
    return tl.maximum(own, rival * LEAST_RATIO) * (w - coarse + deficit)


@triton.jit
def _mixture_terms(p: Problem, tile: Elements, known: Normalisers) -> Tuple:
    student, teacher, log_ratio = probabilities(p, tile, known)
    ratio, inverse, growth = limited_ratio(log_ratio)
    return (
        _from_mixture(student, teacher, ratio, growth, p.student_share, p.teacher_share),
        _from_mixture(
            teacher, student, inverse, -growth * inverse, p.teacher_share, p.student_share
        ),
    )


@triton.jit
def merge_peak(stats: Stats, peak: T, column: T) -> Tuple:
    better = (peak > stats.peak) | ((peak == stats.peak) & (column < stats.peak_column))
    return tl.maximum(stats.peak, peak), tl.where(better, column, stats.peak_column)


@triton.jit
def _track_peak(stats: Stats, tile: Elements, exp_sum: T) -> Tuple:
    """NaN counts as the largest, as in torch.argmax. It shows in the vector's sum or maximum."""
    best = tl.max(tile.x, 2)
    best = tl.where((exp_sum == exp_sum) & (best == best), best, float("inf"))
    within = tl.arange(0, tile.x.shape[2])[None, None, :]
    column = tile.first_column + tl.min(tl.where(tile.x < best[:, :, None], NO_COLUMN, within), 2)
    return merge_peak(stats, best, column)


@triton.jit
def absorb(
    p: Problem,
    stats: Stats,
    lost: Tuple,
    tile: Elements,
    known: Normalisers,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> Tuple:
    """Adds each vector to its lane. The sums are compensated (Kahan), and `lost` is their error.

    Behind a likely class, thousands of terms are each too small to change a sum, yet they count.
    """
    top, teacher_top, peak, peak_column, sums = stats
    if KIND.loss == JENSEN_SHANNON:
        terms = _mixture_terms(p, tile, known)
    else:
        top = tl.maximum(top, tl.max(tile.u, 2))
        if KIND.divergence:
            teacher_top = tl.maximum(teacher_top, tl.max(tile.soft_target, 2))
        d, teacher_d = tile.u - top[:, :, None], tile.soft_target - teacher_top[:, :, None]
        terms = _terms(p, tile, d, teacher_d, KIND)
        d, teacher_d = stats.max - top, stats.teacher_max - teacher_top
        sums, lost = shift(p, sums, d, teacher_d, KIND), shift(p, lost, d, teacher_d, KIND)

    IN_ONE_THREAD: tl.constexpr = TILE.wide or TILE.vector == 1  # is each vector
    added: Tuple = ()
    errors: Tuple = ()
    for i in tl.static_range(tl.constexpr(KIND.sums)):
        more = tl.sum(terms[i], 2) if IN_ONE_THREAD else _sum_across_threads(terms[i], 2)
        if KIND.loss == TOKEN_STATS and i == 0:
            peak, peak_column = _track_peak(stats, tile, more)
        more += lost[i]
        after = sums[i] + more
        error = more - (after - sums[i])
        if i == UNBOUNDED_SUM:
            error = tl.where(tl.abs(after) < float("inf"), error, 0.0)
        added += (after,)
        errors += (error,)
    return Stats(top, teacher_top, peak, peak_column, added), errors


@triton.jit
def merge_lanes(p: Problem, lanes: Stats, KIND: tl.constexpr) -> Stats:
    top = tl.max(lanes.max, 1)
    teacher_top, peak, peak_column = top, top, top.to(tl.int32)  # these only fill their places
    if KIND.loss == FORWARD_KL:
        teacher_top = tl.max(lanes.teacher_max, 1)
    if KIND.loss == TOKEN_STATS:
        peak = tl.max(lanes.peak, 1)
        peak_column = tl.min(tl.where(lanes.peak == peak[:, None], lanes.peak_column, NO_COLUMN), 1)
    d, teacher_d = lanes.max - top[:, None], lanes.teacher_max - teacher_top[:, None]
    shifted = shift(p, lanes.sums, d, teacher_d, KIND)
    sums: Tuple = ()
    for i in tl.static_range(tl.constexpr(KIND.sums)):
        sums += (_sum_across_threads(shifted[i], 1),)
    return Stats(top, teacher_top, peak, peak_column, sums)
