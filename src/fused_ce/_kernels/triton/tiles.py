"""Walks a block of rows in tiles of (positions, lanes, adjacent classes).

Each lane keeps statistics of its own, so no step of the loop communicates between threads.
"""

import triton
import triton.language as tl

from .algebra import (
    DIVERGENCE,
    LOWEST,
    TOKEN_STATS,
    Group,
    T,
    add_compensated,
    decay,
    fall,
    gradient_of,
    shift,
    tanh,
)


@triton.jit
def body_tile(
    step: T, length: T, LANES: tl.constexpr, V: tl.constexpr, WHOLE: tl.constexpr
) -> Group:
    """Columns, counted from the body's start, and their mask. WHOLE leaves out a partial vector."""
    first = (step * LANES + tl.arange(0, LANES))[None, :, None] * V
    columns = first + tl.arange(0, V)[None, None, :]
    # A mask that is the same along a vector lets the compiler use one wide access.
    last = first + (V - 1) if WHOLE else columns
    return columns, last < length[:, None, None]


@triton.jit
def edge_tile(head: T, length: T, LANES: tl.constexpr, V: tl.constexpr) -> Group:
    """The columns before the body, in lane 0, and its last partial vector, in lane 1."""
    lane, within = tl.arange(0, LANES)[None, :, None], tl.arange(0, V)[None, None, :]
    head, length = head[:, None, None], length[:, None, None]
    columns = within + tl.where(lane == 0, -head, length // V * V)
    return columns, (lane < 2) & (columns < tl.where(lane == 0, 0, length))


@triton.jit
def address(operand: Group, columns: T) -> T:
    start, class_stride = operand
    return start[:, None, None] + columns.to(tl.int64) * class_stride


@triton.jit
def read(
    sources: Group,
    columns: T,
    mask: T,
    numbers: Group,
    SOFT: tl.constexpr,
    DENSE: tl.constexpr,
    WEIGHTED: tl.constexpr,
    CAPPED: tl.constexpr,
) -> Group:
    """The raw logit, u, and the weighted probability or the teacher's logit."""
    logits, soft_targets, weights = sources
    _, tanh_scale, confidence, smoothing_per_class = numbers
    x = tl.load(address(logits, columns), mask, other=0.0).to(tl.float32)
    soft_target = tl.zeros_like(x)
    if SOFT:
        soft_target = tl.load(address(soft_targets, columns), mask, other=0.0).to(tl.float32)
    if DENSE:
        soft_target = confidence * soft_target + smoothing_per_class
        if WEIGHTED:
            soft_target *= tl.load(address(weights, columns), mask, other=0.0)
    return x, tanh(x * tanh_scale) if CAPPED else x, soft_target


@triton.jit
def no_state(POSITIONS: tl.constexpr, LANES: tl.constexpr) -> Group:
    """Both maxima, the sums, what the first two sums have lost, and the peak with its column."""
    zero = tl.zeros((POSITIONS, LANES), tl.float32)
    lowest = tl.full((POSITIONS, LANES), LOWEST, tl.float32)
    peak = tl.full((POSITIONS, LANES), float("-inf"), tl.float32)
    return lowest, lowest, (zero, zero, zero, zero), (zero, zero), peak, zero.to(tl.int32)


@triton.jit
def first_peak(peaks: T, columns: T, AXIS: tl.constexpr) -> Group:
    peak = tl.max(peaks, AXIS)
    return peak, tl.min(tl.where(peaks == tl.expand_dims(peak, AXIS), columns, 1 << 30), AXIS)


@triton.jit
def absorb(
    state: Group, tile: Group, columns: T, mask: T, gain: T, TASK: tl.constexpr, DENSE: tl.constexpr
) -> Group:
    before, teacher_before, sums, lost, peak, index = state
    x, u, soft_target = tile
    # A masked element is -inf, which adds nothing to any sum but a dense target's.
    hidden = tl.where(mask, u, float("-inf"))
    top = tl.maximum(before, tl.max(hidden, 2))
    d = hidden - top[:, :, None]
    one, zero = tl.full(x.shape, 1.0, tl.float32), tl.zeros_like(x)
    teacher_max, teacher_d, second = teacher_before, zero, zero
    if TASK == DIVERGENCE:
        soft_target = tl.where(mask, soft_target, float("-inf"))
        teacher_max = tl.maximum(teacher_before, tl.max(soft_target, 2))
        teacher_d, second = soft_target - teacher_max[:, :, None], one
    elif DENSE:
        d, second = tl.where(mask, d, 0.0), tl.where(mask, soft_target, 0.0)
        one = tl.where(mask, one, 0.0)
    terms = shift((one, second, zero, zero), d, teacher_d, gain, TASK, DENSE)

    drop, teacher_drop = fall(before, top), fall(teacher_before, teacher_max)
    total, second, third, fourth = shift(sums, drop, teacher_drop, gain, TASK, DENSE)
    lost_total, lost_second = lost
    total, lost_total = add_compensated(total, lost_total * decay(drop, gain), tl.sum(terms[0], 2))
    if TASK == DIVERGENCE:
        lost_second *= decay(teacher_drop, gain)
        fourth += tl.sum(terms[3], 2)
    if TASK == DIVERGENCE or DENSE:
        second, lost_second = add_compensated(second, lost_second, tl.sum(terms[1], 2))
        third += tl.sum(terms[2], 2)
    if TASK == TOKEN_STATS:
        second += tl.sum(terms[1], 2)
        # NaN counts as the largest, as in torch.argmax.
        key = tl.where(mask, tl.where(x == x, x, float("inf")), float("-inf"))
        best, column = first_peak(key, columns, 2)
        index = tl.where((best > peak) | ((best == peak) & (column < index)), column, index)
        peak = tl.maximum(peak, best)
    return top, teacher_max, (total, second, third, fourth), (lost_total, lost_second), peak, index


@triton.jit
def merge_lanes(state: Group, gain: T, TASK: tl.constexpr, DENSE: tl.constexpr) -> Group:
    tops, teacher_maxima, sums, _, peak, index = state
    top, teacher_max = tl.max(tops, 1), tl.max(teacher_maxima, 1)
    d, teacher_d = fall(tops, top[:, None]), fall(teacher_maxima, teacher_max[:, None])
    total, second, third, fourth = shift(sums, d, teacher_d, gain, TASK, DENSE)
    peak, index = first_peak(peak, index, 1)
    sums = tl.sum(total, 1), tl.sum(second, 1), tl.sum(third, 1), tl.sum(fourth, 1)
    return top, teacher_max, sums, peak, index


@triton.jit
def write_gradient(
    gradients: Group,
    tile: Group,
    columns: T,
    mask: T,
    target_column: T,
    saved: Group,
    coefficients: Group,
    gain: T,
    TASK: tl.constexpr,
    DENSE: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    is_target = columns == target_column[:, None, None]
    gradient = gradient_of(
        tile[1], tile[2], is_target, saved, coefficients, gain, TASK, DENSE, CAPPED
    )
    tl.store(address(gradients, columns), gradient, mask)
