"""Walks a block of rows in tiles of (positions, lanes, adjacent classes).

Each lane keeps statistics of its own, so no step of a loop communicates between threads. A row is
a body of whole vectors, and a few classes at its edges, of which each lane takes one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .maths import tanh
from .position import Block, Coefficients, Label, gradient_of
from .problem import PLAIN, SHIFTED, TOKEN_STATS, Operand, Problem, T, Tuple
from .statistics import Elements, Normalisers, Stats, absorb, merge_lanes, no_stats, omit


class Cursor(NamedTuple):
    """Where the body of each row starts in one operand: `shift` elements past `start`."""

    start: T
    shift: T
    class_stride: T


class Walk(NamedTuple):
    logits: Cursor
    soft_target: Cursor
    body: T  # its first column
    head: T  # the classes before the body
    length: T  # of the body
    width: T  # the classes of this program
    steps: T


@triton.jit
def _cursor(
    operand: Operand, block: Block, body: T, HOW: tl.constexpr, TILE: tl.constexpr
) -> Cursor:
    data = operand.data
    offset = block.outer * operand.outer_stride + block.inner * operand.inner_stride
    offset += body.to(tl.int64) * operand.class_stride
    shift = tl.full(body.shape, 0, tl.int32)
    if HOW != PLAIN:
        UNIT: tl.constexpr = min(TILE.vector, 128 // data.dtype.element_ty.primitive_bitwidth)
        data, offset = tl.multiple_of(data - operand.skew, 16), offset + operand.skew
        if HOW == SHIFTED:
            shift = (offset & (UNIT - 1)).to(tl.int32)
        # This changes no aligned offset, but shows the compiler that wide accesses are safe.
        offset = (offset.to(tl.uint64) // UNIT * UNIT).to(tl.int64)
    return Cursor(data + offset, shift, operand.class_stride)


@triton.jit
def _plan_walk(
    p: Problem, anchor: Operand, block: Block, TILE: tl.constexpr, ACCESS: tl.constexpr
) -> Walk:
    """The body starts where `anchor` is aligned."""
    begin = tl.program_id(1) * p.slice_classes
    width = tl.minimum(p.slice_classes, p.classes - begin)
    head = tl.full((TILE.positions,), 0, tl.int32)
    length = head + width
    if ACCESS.edges:
        row = anchor.skew + block.outer * anchor.outer_stride + block.inner * anchor.inner_stride
        head = (-row & (TILE.vector - 1)).to(tl.int32) + ACCESS.margin
        length = tl.maximum(width - head - ACCESS.margin, 0) & -TILE.vector
    body = begin + head
    logits = _cursor(p.logits, block, body, ACCESS.logits, TILE)
    soft_target = logits
    if p.soft_target is not None:
        soft_target = _cursor(p.soft_target, block, body, ACCESS.soft_target, TILE)
    steps = (width - 1) // (TILE.lanes * TILE.vector) + 1
    return Walk(logits, soft_target, body, head, length, width, steps)


@triton.jit
def _body_tile(walk: Walk, step: T, TILE: tl.constexpr) -> Tuple:
    """Each vector's first column, counted from the body's start; all columns; and their mask."""
    first = (step * TILE.lanes + tl.arange(0, TILE.lanes))[None, :] * TILE.vector
    columns = first[:, :, None] + tl.arange(0, TILE.vector)[None, None, :]
    # A mask that is the same along a vector lets the compiler use one wide access.
    tested = first[:, :, None] if TILE.wide else columns
    return first, columns, tested < walk.length[:, None, None]


@triton.jit
def _target_step(walk: Walk, column: T, TILE: tl.constexpr) -> T:
    """Wide tiles take this step outside their loop, so that no other looks for the target.

    Those of several positions have only one step.
    """
    step = tl.max(column - walk.body) // (TILE.lanes * TILE.vector)
    return tl.minimum(tl.maximum(step, 0), walk.steps - 1)


@triton.jit
def _edge_tile(walk: Walk, TILE: tl.constexpr) -> Tuple:
    """The same for the classes before the body, and then those after it."""
    head = walk.head[:, None]
    first = tl.arange(0, TILE.lanes)[None, :] - head
    first = tl.where(first < 0, first, first + walk.length[:, None])
    return first, first[:, :, None], (head + first < walk.width)[:, :, None]


@triton.jit
def _address(cursor: Cursor, columns: T) -> T:
    return cursor.start[:, None, None] + columns.to(tl.int64) * cursor.class_stride


@triton.jit
def _load_shifted(cursor: Cursor, first: T, mask: T) -> T:
    """Loads the two aligned vectors that each vector straddles, and shifts them in registers."""
    BITS: tl.constexpr = cursor.start.dtype.element_ty.primitive_bitwidth
    at = cursor.start.to(tl.pointer_type(tl.uint64))[:, None, None]
    at += (first // (128 // BITS) * 2)[:, :, None] + tl.arange(0, 2)[None, None, :]
    a, b = tl.split(tl.load(at, mask))
    c, d = tl.split(tl.load(at + 2, mask))
    bits = (cursor.shift * BITS)[:, None]
    a, b, c = tl.where(bits < 64, a, b), tl.where(bits < 64, b, c), tl.where(bits < 64, c, d)
    right = (bits & 63).to(tl.uint64)
    # A shift by all 64 bits would be undefined.
    left = 63 - right
    parts = tl.join((a >> right) | (b << 1 << left), (b >> right) | (c << 1 << left))
    parts = tl.interleave(parts.to(tl.uint32), (parts >> 32).to(tl.uint32))
    if BITS == 16:
        parts = tl.interleave(parts.to(tl.uint16), (parts >> 16).to(tl.uint16))
    return parts.to(cursor.start.dtype.element_ty, bitcast=True)


@triton.jit
def _load(
    cursor: Cursor, first: T, columns: T, mask: T, HOW: tl.constexpr, FILL: tl.constexpr
) -> T:
    """Outside the mask it gives FILL, or anything if that is None."""
    if HOW != SHIFTED:
        x = tl.load(_address(cursor, columns), mask, other=FILL)
    elif columns.shape[2] == 1:  # the edges
        x = tl.load(_address(cursor, columns + cursor.shift[:, None, None]), mask, other=FILL)
    else:
        x = _load_shifted(cursor, first, mask)
        if FILL is not None:
            x = tl.where(mask, x.to(tl.float32), FILL)
    return x.to(tl.float32)


@triton.jit
def _read(
    p: Problem,
    walk: Walk,
    first: T,
    columns: T,
    mask: T,
    KIND: tl.constexpr,
    ACCESS: tl.constexpr,
    SUMMING: tl.constexpr,
) -> Elements:
    NOTHING: tl.constexpr = float("-inf") if SUMMING else None
    x = _load(walk.logits, first, columns, mask, ACCESS.logits, NOTHING)
    u = x
    if KIND.cap:
        u = tanh(x, p.tanh_scale, KIND.cap)
        u = tl.where(mask, u, NOTHING) if SUMMING else u
    soft = tl.full(x.shape, 0.0, tl.float32)
    if KIND.divergence:
        soft = _load(walk.soft_target, first, columns, mask, ACCESS.soft_target, NOTHING)
        if KIND.teacher_cap:
            soft = tanh(soft, p.teacher_tanh_scale, KIND.teacher_cap)
            soft = tl.where(mask, soft, NOTHING) if SUMMING else soft
    elif KIND.dense:
        if p.soft_target is not None:
            soft = p.confidence * _load(
                walk.soft_target, first, columns, mask, ACCESS.soft_target, None
            )
        soft += p.smoothing_per_class
        if p.weight is not None:
            soft *= tl.load(p.weight + p.class_offset + walk.body[:, None, None] + columns, mask)
        if SUMMING:  # x is -inf outside the mask: naming it only gives these sums its layout
            soft = tl.where(mask | (x > 0), soft, 0.0)
    return Elements(x, u, soft, mask, walk.body[:, None] + first)


@triton.jit
def gather_stats(
    p: Problem,
    block: Block,
    label: Label,
    known: Normalisers,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> Stats:
    """Of this program's classes."""
    walk = _plan_walk(p, p.logits, block, TILE, ACCESS)
    # Skipping ignored rows is left to wide rows: elsewhere it would split wide accesses.
    live = label.kept if TILE.wide and KIND.loss != TOKEN_STATS else block.exists
    steps = walk.steps * tl.max(live.to(tl.int32)) if TILE.positions == 1 else walk.steps
    live = live[:, None, None]
    stats = no_stats(KIND, TILE)
    lost = stats.sums
    OMITS: tl.constexpr = not (KIND.divergence or KIND.dense)
    APART: tl.constexpr = OMITS and TILE.wide
    target_step = _target_step(walk, label.column, TILE) if APART else steps
    # Each lane takes one vector of the body at each step.
    step = 0
    while step < (steps - 1 if APART else steps):
        first, columns, mask = _body_tile(
            walk, step + (step >= target_step) if APART else step, TILE
        )
        tile = _read(p, walk, first, columns, mask & live, KIND, ACCESS, True)
        tile = omit(tile, label.column) if OMITS and not APART else tile
        stats, lost = absorb(p, stats, lost, tile, known, KIND, TILE)
        step += 1
    if APART:
        last, last_columns, in_last = _body_tile(walk, target_step, TILE)
        own = _read(p, walk, last, last_columns, in_last & live, KIND, ACCESS, True)
        stats, lost = absorb(p, stats, lost, omit(own, label.column), known, KIND, TILE)
    # Then it takes one class of the edges.
    if ACCESS.edges:
        edge, edge_columns, on_edge = _edge_tile(walk, TILE)
        edges = _read(p, walk, edge, edge_columns, on_edge & live, KIND, ACCESS, True)
        edges = omit(edges, label.column) if OMITS else edges
        stats, lost = absorb(p, stats, lost, edges, known, KIND, TILE)
    # Only now do the threads meet.
    return merge_lanes(p, stats, KIND)


@triton.jit
def write_gradient(
    p: Problem,
    block: Block,
    c: Coefficients,
    known: Normalisers,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    """Each store depends on no logit but the one that it may overwrite."""
    walk = _plan_walk(p, p.gradient, block, TILE, ACCESS)
    out = _cursor(p.gradient, block, walk.body, ACCESS.gradient, TILE)
    exists = block.exists[:, None, None]
    live = c.active[:, None, None] & exists if TILE.wide else exists
    HAS_TARGET: tl.constexpr = not KIND.divergence and p.target is not None
    APART: tl.constexpr = HAS_TARGET and TILE.wide
    # The edges and the target's step come first, so that they hold no registers through the loop.
    if ACCESS.edges:
        edge, edge_columns, on_edge = _edge_tile(walk, TILE)
        edges = _read(p, walk, edge, edge_columns, on_edge & live, KIND, ACCESS, False)
        gradient = gradient_of(p, edges, c, known, KIND, HAS_TARGET)
        tl.store(_address(out, edge_columns), gradient, on_edge & exists)
    if APART:
        # Any step will do for a target with no share. Saying so stops the compiler from holding
        # the first pass's addresses for this one, which would spill.
        share, _ = c.of_target
        target_step = _target_step(walk, tl.where(share != 0, c.column, -1), TILE)
        own, own_columns, in_own = _body_tile(walk, target_step, TILE)
        own_tile = _read(p, walk, own, own_columns, in_own & live, KIND, ACCESS, False)
        own_gradient = gradient_of(p, own_tile, c, known, KIND, True)
        tl.store(_address(out, own_columns), own_gradient, in_own & exists)
    # Backwards, because the end of the row is the likeliest to be still in the L2 cache.
    step = walk.steps - (2 if APART else 1)
    while step >= 0:
        first, columns, mask = _body_tile(
            walk, step + (step >= target_step) if APART else step, TILE
        )
        tile = _read(p, walk, first, columns, mask & live, KIND, ACCESS, False)
        values = gradient_of(p, tile, c, known, KIND, HAS_TARGET and not APART)
        tl.store(_address(out, columns), values, mask & exists)
        step -= 1
