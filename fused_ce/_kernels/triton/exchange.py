"""The kernels on either side of a sharded loss's one collective."""

import triton
import triton.language as tl

from ..arguments import HEADER
from .position import EXCESS, GAP, MASS, read_label, this_block, write_cross_entropy
from .problem import Pointer, Problem, T
from .statistics import LOWEST, shift

WORDS, HEADER_FLOATS = tl.constexpr(len(HEADER)), tl.constexpr(2 * len(HEADER))
ERROR, START, COLUMNS, SIZE, OPTIONS, TARGETS = map(tl.constexpr, range(len(HEADER)))


# Triton's launcher has an argument of its own named `options`.
@triton.jit(do_not_specialize=["count", "targets", "error", "start", "columns", "size", "settings"])
def pack(
    message: Pointer,
    stats: Pointer,
    count: tl.int64,
    target: Pointer,
    targets: tl.int64,
    error: tl.int64,
    start: tl.int64,
    columns: tl.int64,
    size: tl.int64,
    settings: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """The first program writes the header, and the others copy the statistics."""
    lane = tl.arange(0, BLOCK).to(tl.int64)
    if tl.program_id(0) == 0:
        hashes, first = tl.zeros((BLOCK,), tl.int64), tl.zeros((), tl.int64)
        while first < targets:
            odd = 2 * (first + lane) + 1
            hashes += tl.load(target + first + lane, first + lane < targets, other=0) * odd * odd
            first += BLOCK
        header = message.to(tl.pointer_type(tl.int64))
        words, zero = (error, start, columns, size, settings, tl.sum(hashes)), first * 0
        for i in tl.static_range(WORDS):
            tl.store(header + i, zero + words[i])
    else:
        at = (tl.program_id(0) - 1).to(tl.int64) * BLOCK + lane
        tl.store(message + HEADER_FLOATS + at, tl.load(stats + at, at < count), at < count)


@triton.jit
def _assert_ranks_agree(headers: Pointer, stride: T, RANKS: tl.constexpr) -> None:
    """The rules of checks.agreement."""
    rank = tl.arange(0, triton.next_power_of_2(RANKS))
    at, exists = headers + rank.to(tl.int64) * stride, rank < RANKS
    holds = tl.load(at + ERROR, exists, other=0) == 0
    for word in tl.static_range(SIZE, WORDS):
        holds &= ~exists | (tl.load(at + word, exists) == tl.load(headers + word))
    start, columns = tl.load(at + START, exists, other=0), tl.load(at + COLUMNS, exists, other=0)
    before = tl.sum(tl.where(start[None, :] < start[:, None], columns[None, :], 0), 1)
    twins = tl.sum(((start[None, :] == start[:, None]) & (columns[None, :] > 0)).to(tl.int32), 1)
    holds &= (columns == 0) | ((before == start) & (twins == 1))
    holds &= tl.sum(columns) == tl.load(headers + SIZE)
    tl.device_assert(holds, "a rank failed, or the ranks' shards, options or targets differ")


@triton.jit(debug=True)
def merge(
    p: Problem,
    HAS_HEADERS: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`p.logits` holds one message in each row.

    A thread takes one position through the ranks in turn, so no layout can change the bits.
    """
    block, zero = this_block(p, TILE), tl.full((), 0, tl.int64)
    at, exists = p.logits.data + block.position, block.exists
    row, stride = zero + p.positions, zero + p.logits.inner_stride
    if HAS_HEADERS:
        at += HEADER_FLOATS
        if tl.program_id(0) == 0:
            _assert_ranks_agree(p.logits.data.to(tl.pointer_type(tl.int64)), stride // 2, RANKS)
    top = tl.full(at.shape, LOWEST, tl.float32)
    leader = tl.full(at.shape, 0, tl.int32)
    for rank in tl.static_range(RANKS):
        own_top = tl.load(at + rank * stride, exists)
        top, leader = tl.maximum(top, own_top), tl.where(own_top > top, rank, leader)
    excess = tl.full(at.shape, 0.0, tl.float32)
    mass, gap = excess, excess
    for rank in tl.static_range(RANKS):
        d = tl.load(at, exists) - top
        sums = (
            # The whole row's excess leaves out only the term of the leader's maximum.
            tl.load(at + EXCESS * row, exists) + tl.where(leader == rank, 0.0, 1.0),
            tl.load(at + MASS * row, exists),
            tl.load(at + GAP * row, exists),
        )
        more_sum, more_mass, more_gap = shift(p, sums, d, d, KIND)
        excess, mass, gap = excess + more_sum, mass + more_mass, gap + more_gap
        at += stride
    write_cross_entropy(p, block, read_label(p, block, KIND), top, (excess, mass, gap))
