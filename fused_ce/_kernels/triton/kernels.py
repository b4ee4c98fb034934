"""The kernels of forward and backward. Their grid is (blocks of positions, slices of classes)."""

import triton
import triton.language as tl

from .position import (
    Block,
    cross_entropy_coefficients,
    finalize,
    finalize_cross_entropy,
    load_coefficients,
    load_normalisers,
    read_label,
    this_block,
    write_total,
)
from .problem import DIVISOR_PARTS, JENSEN_SHANNON, Pointer, Problem, T, Tuple
from .statistics import LOWEST, Stats, merge_lanes
from .tiles import gather_stats, write_gradient

FIELDS_BESIDE_SUMS = len(Stats._fields) - 1


@triton.jit
def _store_slice(p: Problem, block: Block, stats: Stats) -> None:
    field = tl.num_programs(1).to(tl.int64) * p.positions
    at = p.slices + block.position * tl.num_programs(1) + tl.program_id(1)
    column = stats.peak_column.to(tl.float32, bitcast=True)
    fields: Tuple = (stats.max, stats.teacher_max, stats.peak, column)
    fields += stats.sums
    for i in tl.static_range(len(fields)):
        tl.store(at + i * field, fields[i], block.exists)


@triton.jit
def _load_slices(
    p: Problem, block: Block, count: T, KIND: tl.constexpr, TILE: tl.constexpr
) -> Stats:
    """One in each lane."""
    lane, field = tl.arange(0, TILE.lanes)[None, :], count.to(tl.int64) * p.positions
    at, mask = (
        p.slices + block.position[:, None] * count + lane,
        block.exists[:, None] & (lane < count),
    )
    top, teacher_top = tl.load(at, mask, other=LOWEST), tl.load(at + field, mask, other=LOWEST)
    peak = tl.load(at + 2 * field, mask, other=float("-inf"))
    column = tl.load(at + 3 * field, mask, other=0.0).to(tl.int32, bitcast=True)
    sums: Tuple = ()
    for i in tl.static_range(tl.constexpr(KIND.sums)):
        sums += (tl.load(at + (4 + i) * field, mask, other=0.0),)
    return Stats(top, teacher_top, peak, column, sums)


@triton.jit(debug=True)  # which keeps the assertion on targets
def statistics(p: Problem, KIND: tl.constexpr, TILE: tl.constexpr, READING: tl.constexpr) -> None:
    block = this_block(p, TILE)
    label = read_label(p, block, KIND)
    known = load_normalisers(p, block) if KIND.loss == JENSEN_SHANNON else None
    stats = gather_stats(p, block, label, known, KIND, TILE, READING)
    # A slice of a row stops at its statistics, and merge_slices goes on.
    if p.slices is None:
        finalize(p, block, label, stats, KIND)
    else:
        _store_slice(p, block, stats)


@triton.jit(do_not_specialize=["count"])
def merge_slices(p: Problem, count: T, KIND: tl.constexpr, TILE: tl.constexpr) -> None:
    block = this_block(p, TILE)
    stats = merge_lanes(p, _load_slices(p, block, count, KIND, TILE), KIND)
    finalize(p, block, read_label(p, block, KIND), stats, KIND)


@triton.jit
def gradient(p: Problem, KIND: tl.constexpr, TILE: tl.constexpr, WRITING: tl.constexpr) -> None:
    if p.seen_upstream is not None:
        is_first = (tl.program_id(0) == 0) & (tl.program_id(1) == 0)
        tl.store(p.seen_upstream, tl.load(p.upstream).to(tl.float32), is_first)
    # Two-pass mode has left nothing to do, if the upstream gradient is the one expected.
    if p.expected_upstream is not None:  # noqa: SIM102  (the outer test is made when compiling)
        if tl.load(p.expected_upstream).to(tl.float32) == tl.load(p.upstream).to(tl.float32):
            return
    block = this_block(p, TILE)
    coefficients = load_coefficients(p, block, read_label(p, block, KIND), KIND)
    known = load_normalisers(p, block) if KIND.divergence else None
    write_gradient(p, block, coefficients, known, KIND, TILE, WRITING)


@triton.jit
def count_divisor(p: Problem, KIND: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """A program for each part of the mean's divisor. `two_pass` adds them, which saves a launch."""
    shares = tl.zeros((BLOCK,), tl.float32)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < p.positions:
        position = first + tl.arange(0, BLOCK)
        block = Block(position, position, position, position < p.positions)
        shares += read_label(p, block, KIND).share
        first += DIVISOR_PARTS * BLOCK
    tl.store(p.divisor_parts + tl.program_id(0), tl.sum(shares))


@triton.jit(debug=True)
def two_pass(
    p: Problem, KIND: tl.constexpr, TILE: tl.constexpr, READING: tl.constexpr, WRITING: tl.constexpr
) -> None:
    """Cross-entropy and its gradient, while the row is in cache."""
    block = this_block(p, TILE)
    label = read_label(p, block, KIND)
    # The first pass gives the loss, and the gradient's coefficients.
    stats = gather_stats(p, block, label, None, KIND, TILE, READING)
    top, excess, mass = finalize_cross_entropy(p, block, label, stats, KIND)
    coefficients = cross_entropy_coefficients(p, block, label, top, excess, mass)
    # The second may overwrite logits that another thread has yet to read.
    tl.debug_barrier()
    write_gradient(p, block, coefficients, None, KIND, TILE, WRITING)


@triton.jit(do_not_specialize=["count"])
def sum_totals(
    totals: Pointer,
    count: T,
    value: Pointer,
    denominator: Pointer,
    mean_divisor: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """One program, so that the order is fixed."""
    losses, shares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    first = tl.zeros((), tl.int64)
    while first < count:
        at = first + tl.arange(0, BLOCK)
        losses += tl.load(totals + 2 * at, at < count, other=0.0).to(tl.float64)
        shares += tl.load(totals + 2 * at + 1, at < count, other=0.0).to(tl.float64)
        first += BLOCK
    write_total(value, mean_divisor, denominator, tl.sum(losses), tl.sum(shares))
