"""From a position's statistics to its loss and its gradient. docs/mathematics.md derives both."""

from typing import NamedTuple

import triton
import triton.language as tl

from .maths import decay, log1p_parts, log_of_ratio, log_of_sum, tanh
from .problem import (
    DIVISOR_PARTS,
    FORWARD_KL,
    JENSEN_SHANNON,
    REVERSE_KL,
    TOKEN_STATS,
    Pointer,
    Problem,
    T,
    Tuple,
)
from .statistics import (
    LOWEST,
    Elements,
    Normalisers,
    Stats,
    is_column,
    limited_ratio,
    merge_peak,
    probabilities,
    shift,
)

# The rows of Problem.stats, and of Problem.teacher_stats.
MAX = tl.constexpr(0)
EXP_SUM = EXCESS = tl.constexpr(1)  # a divergence saves its sum, and the others the sum less 1
MASS = tl.constexpr(2)  # with the index target's share, as is the gap that follows it
ENTROPY_SUM = FROM_MIXTURE = tl.constexpr(2)
# The rows of the values and of the upstream gradient, for token statistics.
LOG_PROB, ENTROPY, LOGSUMEXP = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LOSS = tl.constexpr(0)  # the only row of the others


class Block(NamedTuple):
    """The positions of one program."""

    outer: T
    inner: T
    position: T
    exists: T


class Label(NamedTuple):
    kept: T
    column: T  # of the index target; -1 if it is not among these columns
    mass: T  # the index target's share of a
    sample_weight: T
    share: T  # of the mean's divisor


class Coefficients(NamedTuple):
    """What the gradient of each class at a position needs."""

    active: T  # false where the gradient is zero whatever the logits hold
    column: T
    max: T
    of_softmax: T  # multiplies e, or in a divergence the student's probability
    of_target: Tuple  # two parts, which are subtracted in `column` in turn
    of_rest: T  # multiplies a, e * d, or a divergence's other term


@triton.jit
def this_block(p: Problem, TILE: tl.constexpr) -> Block:
    index, within = tl.program_id(0), tl.arange(0, TILE.positions)
    if TILE.flat:
        position = index.to(tl.int64) * TILE.positions + within
        block = Block(position // p.inner, position % p.inner, position, position < p.positions)
    else:
        blocks = (p.inner - 1) // TILE.positions + 1
        outer = (index // blocks).to(tl.int64)
        inner = (index % blocks).to(tl.int64) * TILE.positions + within
        block = Block(outer, inner, outer * p.inner + inner, inner < p.inner)
    return block


@triton.jit
def _at(p: Problem, rows: Pointer, ROW: tl.constexpr, block: Block) -> T:
    return rows + (tl.full((), ROW, tl.int64) * p.positions + block.position)


@triton.jit
def _load(p: Problem, rows: Pointer, ROW: tl.constexpr, block: Block) -> T:
    return tl.load(_at(p, rows, ROW, block), block.exists, other=0.0)


@triton.jit
def _store(
    p: Problem, rows: Pointer, FIRST: tl.constexpr, block: Block, kept: T, entries: Tuple
) -> None:
    """Writes consecutive rows, with 0 at the positions that are not kept."""
    at = _at(p, rows, FIRST, block)
    for i in tl.static_range(len(entries)):
        tl.store(at, tl.where(kept, entries[i], 0.0), block.exists)
        at += p.positions


@triton.jit
def read_label(p: Problem, block: Block, KIND: tl.constexpr) -> Label:
    """A target out of range reads nothing, and gives NaN where assertions are compiled out."""
    kept, one = block.exists, tl.full(block.position.shape, 1.0, tl.float32)
    column, mass, weight, sample_weight = tl.full(one.shape, -1, tl.int32), one * 0, one, one
    if p.target is not None:
        target = tl.load(p.target + block.position, kept, other=0)
        kept &= target != p.ignore_index
        if not KIND.divergence:
            valid = (target >= 0) & (target < p.total_classes)
            tl.device_assert(valid | ~kept, "target out of bounds")
            if p.weight is not None:
                weight = tl.load(p.weight + target, kept & valid, other=0.0)
            weight = tl.where(valid, weight, float("nan"))
            target -= p.class_offset
            here = kept & valid & (target >= 0) & (target < p.classes)
            column = tl.where(here, target, -1).to(tl.int32)
            mass = tl.where(here | (kept & ~valid), p.confidence * weight, 0.0)
    if p.sample_weight is not None:
        sample_weight = tl.load(p.sample_weight + block.position, kept, other=0.0)
    return Label(kept, column, mass, sample_weight, tl.where(kept, weight * sample_weight, 0.0))


@triton.jit
def load_normalisers(p: Problem, block: Block) -> Normalisers:
    """Shaped to broadcast over a tile."""
    total = _load(p, p.stats, EXP_SUM, block)[:, None, None]
    teacher_total = _load(p, p.teacher_stats, EXP_SUM, block)[:, None, None]
    return Normalisers(
        _load(p, p.stats, MAX, block)[:, None, None],
        1 / total,
        _load(p, p.teacher_stats, MAX, block)[:, None, None],
        1 / teacher_total,
        log_of_ratio(total, teacher_total, total - teacher_total),
    )


@triton.jit
def write_total(
    total: Pointer, mean_divisor: Pointer, denominator: Pointer, loss: T, shares: T
) -> None:
    if mean_divisor is not None:
        tl.store(mean_divisor, shares)
        loss /= shares
    elif denominator is not None:
        loss /= tl.load(denominator).to(loss.dtype)
    tl.store(total, loss.to(tl.float32))


@triton.jit
def _write_loss(p: Problem, block: Block, label: Label, loss: T) -> None:
    loss = tl.where(label.kept, loss * label.sample_weight, 0.0)
    if p.value is not None:
        tl.store(p.value + block.position, loss, block.exists)
    if p.totals is not None:
        at = p.totals + 2 * tl.program_id(0).to(tl.int64)
        tl.store(at, tl.sum(loss))
        tl.store(at + 1, tl.sum(label.share))
    if p.total is not None:
        write_total(p.total, p.mean_divisor, p.denominator, tl.sum(loss), tl.sum(label.share))


@triton.jit
def _join_target(p: Problem, block: Block, label: Label, stats: Stats, KIND: tl.constexpr) -> Tuple:
    """The whole row's statistics, with the excess as their first sum; and the target's gap.

    At the maximum the target's term is exactly 1, so the excess is just the other classes' sum.
    """
    at = p.logits.data + block.outer * p.logits.outer_stride + block.inner * p.logits.inner_stride
    here = label.column >= 0
    x = tl.load(at + label.column.to(tl.int64) * p.logits.class_stride, here, other=0.0)
    x = x.to(tl.float32)
    u = tl.where(here, tanh(x, p.tanh_scale, KIND.cap) if KIND.cap else x, float("-inf"))
    top, teacher_top, peak, peak_column, sums = stats
    if KIND.dense:  # the loops left nothing out
        exp_sum, mass, gap = sums
        sums = exp_sum - 1, mass, gap
    else:
        top = tl.maximum(top, u)
        sums = shift(p, sums, stats.max - top, teacher_top, KIND)
        e = decay(u - top, p.gain)
        if KIND.loss == TOKEN_STATS:
            exp_sum, entropy_sum = sums
            sums = exp_sum + (e - 1), entropy_sum - e * tl.maximum(u - top, LOWEST)
            # The loops find a NaN by its term.
            is_nan = x != x
            key = tl.where(is_nan, float("inf"), float("-inf"))
            peak, peak_column = merge_peak(stats, key, tl.where(is_nan, label.column, peak_column))
        else:
            (exp_sum,) = sums
            sums = (exp_sum + (e - 1),)
    target_gap = tl.where(here, label.mass * (top - u), 0.0)
    return Stats(top, teacher_top, peak, peak_column, sums), target_gap


@triton.jit
def finalize_cross_entropy(
    p: Problem, block: Block, label: Label, stats: Stats, KIND: tl.constexpr
) -> Tuple:
    """Returns what the gradient needs: the maximum, the excess and the mass."""
    stats, gap = _join_target(p, block, label, stats, KIND)
    mass = label.mass
    if KIND.dense:
        excess, dense_mass, dense_gap = stats.sums
        mass, gap = mass + dense_mass, gap + dense_gap
    else:
        (excess,) = stats.sums
    log_sum = log_of_sum(excess)
    logsumexp = p.gain * stats.max + log_sum
    loss = mass * log_sum + p.gain * gap
    loss += tl.where(p.z_loss != 0, p.z_loss * logsumexp * logsumexp, 0.0)
    _store(p, p.stats, MAX, block, label.kept, (stats.max, excess, mass, gap))
    _write_loss(p, block, label, loss)
    return stats.max, excess, mass


@triton.jit
def finalize(p: Problem, block: Block, label: Label, stats: Stats, KIND: tl.constexpr) -> None:
    """Writes the results of whole rows."""
    zero = tl.full(stats.max.shape, 0.0, tl.float32)
    if KIND.loss == TOKEN_STATS:
        stats, gap = _join_target(p, block, label, stats, KIND)
        excess, entropy_sum = stats.sums
        log_sum = log_of_sum(excess)
        log_prob = tl.where(label.kept, -(label.mass * log_sum + p.gain * gap), 0.0)
        entropy = log_sum + p.gain * entropy_sum / (1 + excess)
        logsumexp = p.gain * stats.max + log_sum
        _store(p, p.stats, MAX, block, block.exists, (stats.max, excess, entropy_sum, zero))
        _store(p, p.value, LOG_PROB, block, block.exists, (log_prob, entropy, logsumexp))
        tl.store(p.prediction + block.position, stats.peak_column, block.exists)
    elif KIND.loss == FORWARD_KL:
        exp_sum, teacher_sum, log_ratio_sum, difference = stats.sums
        loss = p.gain * log_ratio_sum / teacher_sum + log_of_ratio(exp_sum, teacher_sum, difference)
        loss = tl.where(loss < 0, 0.0, loss)
        # Equal distributions get equal sums, however the compiler fused each side's operations.
        exp_sum = tl.where(difference == 0, teacher_sum, exp_sum)
        _store(p, p.stats, MAX, block, label.kept, (stats.max, exp_sum, zero))
        _store(p, p.teacher_stats, MAX, block, label.kept, (stats.teacher_max, teacher_sum, loss))
        _write_loss(p, block, label, loss)
    elif KIND.loss == JENSEN_SHANNON:
        student, teacher = stats.sums
        # The terms may drop a NaN, which either side's saved sum still shows.
        sound = _load(p, p.stats, EXP_SUM, block) * _load(p, p.teacher_stats, EXP_SUM, block) > 0
        student, teacher = (
            tl.where(sound, student, float("nan")),
            tl.where(sound, teacher, float("nan")),
        )
        _store(p, p.stats, FROM_MIXTURE, block, label.kept, (student,))
        _store(p, p.teacher_stats, FROM_MIXTURE, block, label.kept, (teacher,))
        _write_loss(p, block, label, p.student_share * student + p.teacher_share * teacher)
    else:
        finalize_cross_entropy(p, block, label, stats, KIND)


@triton.jit
def _upstream(p: Problem, ROW: tl.constexpr, block: Block) -> T:
    """With the logit scale and the denominator."""
    if p.upstream is None:
        upstream = tl.full(block.position.shape, 0.0, tl.float32) + p.host_upstream
    else:
        at = tl.full((), ROW, tl.int64) * p.positions + block.position * p.upstream_stride
        upstream = tl.load(p.upstream + at, block.exists, other=0.0).to(tl.float32)
    if p.saved_guess is not None:
        guess = upstream.to(p.saved_guess.dtype.element_ty)
        is_first = block.exists & (block.position + tl.program_id(1) == 0)
        tl.store(p.saved_guess + block.position, guess, is_first)
        upstream = guess.to(tl.float32)
    factor = p.scale
    if p.divisor_parts is not None:
        factor = p.scale / tl.sum(tl.load(p.divisor_parts + tl.arange(0, DIVISOR_PARTS)))
    elif p.denominator is not None:
        factor = p.scale / tl.load(p.denominator)
    return upstream * factor


@triton.jit
def _weighted_upstream(p: Problem, block: Block, label: Label) -> T:
    """If every sample weight is 0, so is the mean's divisor, and the factor is infinite."""
    g = _upstream(p, LOSS, block) * label.sample_weight
    return tl.where(label.sample_weight != 0, g, 0.0)


@triton.jit
def _softmax_and_target(of_target: T, others: T, excess: T) -> Tuple:
    """Two coefficients, for a softmax whose factor is `of_target + others`.

    A confident target's gradient is their difference, and they nearly cancel. So where they are
    close, the second is split: into the first, which cancels exactly, and the difference.
    """
    of_softmax = (of_target + others) / (1 + excess)
    low = (of_target * excess - others) / (1 + excess)
    close = tl.abs(low) < 0.5 * tl.abs(of_target)
    return of_softmax, (tl.where(close, of_softmax, of_target), tl.where(close, low, 0.0))


@triton.jit
def cross_entropy_coefficients(
    p: Problem, block: Block, label: Label, top: T, excess: T, mass: T
) -> Coefficients:
    g = _weighted_upstream(p, block, label)
    z_term = tl.where(p.z_loss != 0, 2 * p.z_loss * (p.gain * top + log_of_sum(excess)), 0.0)
    others = g * (mass - label.mass + z_term)
    of_softmax, of_target = _softmax_and_target(g * label.mass, others, excess)
    return Coefficients(label.kept, label.column, top, of_softmax, of_target, -g)


@triton.jit
def load_coefficients(p: Problem, block: Block, label: Label, KIND: tl.constexpr) -> Coefficients:
    top = _load(p, p.stats, MAX, block)
    if KIND.divergence:
        g = _weighted_upstream(p, block, label)
        if KIND.loss == JENSEN_SHANNON:
            g *= p.student_share
        of_softmax = g if KIND.loss == FORWARD_KL else -g * _load(p, p.stats, FROM_MIXTURE, block)
        found = Coefficients(label.kept, label.column, top, of_softmax, (g, g), -g)
    elif KIND.loss == TOKEN_STATS:
        excess = _load(p, p.stats, EXCESS, block)
        own = tl.where(label.kept, -_upstream(p, LOG_PROB, block) * label.mass, 0.0)
        of_entropy, of_logsumexp = _upstream(p, ENTROPY, block), _upstream(p, LOGSUMEXP, block)
        active = label.kept | (of_entropy != 0) | (of_logsumexp != 0)
        of_rest = -p.gain * of_entropy / (1 + excess)
        others = of_logsumexp + of_rest * _load(p, p.stats, ENTROPY_SUM, block)
        of_softmax, of_target = _softmax_and_target(own, others, excess)
        found = Coefficients(active, label.column, top, of_softmax, of_target, of_rest)
    else:
        excess, mass = _load(p, p.stats, EXCESS, block), _load(p, p.stats, MASS, block)
        found = cross_entropy_coefficients(p, block, label, top, excess, mass)
    return found


@triton.jit
def gradient_of(
    p: Problem,
    tile: Elements,
    c: Coefficients,
    known: Normalisers,
    KIND: tl.constexpr,
    MAY_HOLD_TARGET: tl.constexpr,
) -> T:
    """By the raw logit."""
    of_softmax, of_rest = c.of_softmax[:, None, None], c.of_rest[:, None, None]
    if KIND.divergence:
        student, teacher, log_ratio = probabilities(p, tile, known)
        if KIND.loss == FORWARD_KL:
            gradient = of_softmax * (student - teacher)
        elif KIND.loss == REVERSE_KL:
            gradient = student * (of_softmax + of_rest * tl.where(student > 0, log_ratio, 0.0))
            # A certain class's log-ratio is the divergence: only their rounding is left.
            gradient = tl.where(student > 0.9999998, 0.0 * gradient, gradient)
        else:
            ratio, _, growth = limited_ratio(log_ratio)
            mixed = p.student_share + p.teacher_share * ratio
            coarse, deficit = log1p_parts(p.teacher_share * growth, mixed)
            gradient = student * (of_softmax + of_rest * (coarse - deficit))
    else:
        d = tile.u - c.max[:, None, None]
        e = decay(d, p.gain)
        gradient = e * of_softmax
        if KIND.loss == TOKEN_STATS:
            gradient += of_rest * (e * tl.maximum(d, LOWEST))
        elif KIND.dense:
            gradient += of_rest * tile.soft_target
    if MAY_HOLD_TARGET:
        high, low = c.of_target
        at_target = gradient - high[:, None, None] - low[:, None, None]
        gradient = tl.where(is_column(c.column, tile.first_column, d.shape[2]), at_target, gradient)
    if KIND.cap:
        gradient *= 1 - tile.u * tile.u
    return tl.where(c.active[:, None, None], gradient, 0.0)
