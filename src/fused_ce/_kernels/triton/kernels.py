"""The Triton kernels. One serves every pass: its flags choose the stages that it runs."""

from typing import TypeAlias

import triton
import triton.language as tl

from .algebra import LOWEST, TOKEN_STATS, Group, T, finalize, make_coefficients, tanh
from .tiles import absorb, body_tile, edge_tile, merge_lanes, no_state, read, write_gradient

# Annotations other than tl.constexpr tell Triton nothing, so it infers each type at the launch.
Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor
SLICE_FIELDS = 8


@triton.jit
def _read_labels(
    target: Pointer,
    weight: Pointer,
    position: T,
    exists: T,
    ignore_index: Number,
    total_classes: Number,
) -> Group:
    """Whether each position is kept, its class, and its weight: NaN if the class is no class."""
    kept, label, share = exists, tl.full(position.shape, -1, tl.int64), exists.to(tl.float32)
    if target is not None:
        label = tl.load(target + position, exists, other=0)
        kept = exists & (label != ignore_index)
        valid = (label >= 0) & (label < total_classes)
        tl.device_assert(valid | (~kept), "target out of bounds")
        if weight is not None:
            share = tl.load(weight + label, kept & valid, other=0.0)
        share = tl.where(kept, tl.where(valid, share, float("nan")), 0.0)
        label = tl.where(kept & valid, label, -1)
    return kept, label, share


@triton.jit
def _row_start(
    pointer: Pointer, strides: Group, outer: T, inner: T, column: T, ALIGNED: tl.constexpr
) -> Group:
    offset = outer * strides[0] + inner * strides[1] + column.to(tl.int64) * strides[2]
    # This changes no offset, but shows the compiler that wide accesses are safe.
    return pointer + offset // ALIGNED * ALIGNED, strides[2]


@triton.jit
def _store_slice(slices: Pointer, at: T, field: T, stats: Group, exists: T) -> None:
    top, teacher_max, sums, peak, index = stats
    for i in tl.static_range(4):
        tl.store(slices + i * field + at, sums[i], exists)
    tl.store(slices + 4 * field + at, top, exists)
    tl.store(slices + 5 * field + at, teacher_max, exists)
    tl.store(slices + 6 * field + at, peak, exists)
    tl.store(slices + 7 * field + at, index.to(tl.float32, bitcast=True), exists)


@triton.jit
def _load_slices(slices: Pointer, at: T, field: T, mask: T) -> Group:
    sums = (
        tl.load(slices + at, mask, other=0.0),
        tl.load(slices + field + at, mask, other=0.0),
        tl.load(slices + 2 * field + at, mask, other=0.0),
        tl.load(slices + 3 * field + at, mask, other=0.0),
    )
    top = tl.load(slices + 4 * field + at, mask, other=LOWEST)
    teacher_max = tl.load(slices + 5 * field + at, mask, other=LOWEST)
    peak = tl.load(slices + 6 * field + at, mask, other=float("-inf"))
    index = tl.load(slices + 7 * field + at, mask, other=0.0).to(tl.int32, bitcast=True)
    return top, teacher_max, sums, (top, top), peak, index


# The debug flag keeps the assertion on targets.
@triton.jit(debug=True, do_not_specialize=["ignore_index", "total_classes", "slice_count"])
def loss_kernel(
    logits: Pointer,
    soft_target: Pointer,
    gradient: Pointer,
    target: Pointer,
    weight: Pointer,
    denominator: Pointer,
    upstream: Pointer,
    expected_upstream: Pointer,
    stats: Pointer,
    values: Pointer,
    prediction: Pointer,
    totals: Pointer,
    slices: Pointer,
    logits_strides: Group,
    soft_target_strides: Group,
    gradient_strides: Group,
    positions: Number,
    inner_size: Number,
    classes: Number,
    slice_classes: Number,
    slice_count: Number,
    upstream_stride: Number,
    ignore_index: Number,
    class_offset: Number,
    total_classes: Number,
    scale: Number,
    gain: Number,
    tanh_scale: Number,
    confidence: Number,
    smoothing_per_class: Number,
    z_loss: Number,
    TASK: tl.constexpr,
    DENSE: tl.constexpr,  # every class has a share of the target
    CAPPED: tl.constexpr,
    MEASURE: tl.constexpr,  # find the statistics from the logits; else from `slices`, or `stats`
    POSITIONS: tl.constexpr,
    LANES: tl.constexpr,
    V: tl.constexpr,
    WHOLE: tl.constexpr,  # the body is whole vectors that start at aligned logits
    EDGES: tl.constexpr,  # some rows have columns outside that body
    SOFT_TARGET_ALIGNED: tl.constexpr,  # V if aligned wherever the logits are, else 1
    GRADIENT_ALIGNED: tl.constexpr,
) -> None:
    if expected_upstream is not None:  # noqa: SIM102  (the outer test is made when compiling)
        if tl.load(expected_upstream) == tl.load(upstream):
            return
    SOFT: tl.constexpr = soft_target is not None
    WEIGHTED: tl.constexpr = weight is not None
    block, blocks = tl.program_id(0).to(tl.int64), (inner_size - 1) // POSITIONS + 1
    outer, inner = block // blocks, block % blocks * POSITIONS + tl.arange(0, POSITIONS)
    exists, position = inner < inner_size, outer * inner_size + inner
    plane = tl.zeros((), tl.int64) + positions
    kept, label, share = _read_labels(target, weight, position, exists, ignore_index, total_classes)
    here = (label >= class_offset) & (label < class_offset + classes)
    column = tl.where(here, label - class_offset, -1).to(tl.int32)
    target_mass = tl.where(here | (share != share), confidence * share, 0.0)

    begin = tl.program_id(1) * slice_classes
    width = tl.minimum(slice_classes, classes - begin)
    row = outer * logits_strides[0] + inner * logits_strides[1]
    head = tl.zeros((POSITIONS,), tl.int32)
    if EDGES:
        head = tl.minimum(((V - row % V) % V).to(tl.int32), width)
    body, length = begin + head, width - head
    start = _row_start(logits, logits_strides, outer, inner, body, V if WHOLE else 1)
    soft_targets, weights = start, start
    if SOFT:
        soft_targets = _row_start(
            soft_target, soft_target_strides, outer, inner, body, SOFT_TARGET_ALIGNED
        )
    if WEIGHTED:
        weights = weight + class_offset + body, 1
    sources, numbers = (
        (start, soft_targets, weights),
        (gain, tanh_scale, confidence, smoothing_per_class),
    )
    steps = (width - 1) // (LANES * V) + 1

    if MEASURE or slices is not None:
        if MEASURE:
            # Skipping ignored rows is left to wide rows: elsewhere it would split wide accesses.
            live = (kept if WHOLE and TASK != TOKEN_STATS else exists)[:, None, None]
            state = no_state(POSITIONS, LANES)
            step = 0
            while step < steps:
                columns, mask = body_tile(step, length, LANES, V, WHOLE)
                tile = read(sources, columns, mask & live, numbers, SOFT, DENSE, WEIGHTED, CAPPED)
                state = absorb(state, tile, body[:, None, None] + columns, mask, gain, TASK, DENSE)
                step += 1
            if EDGES:
                edge, on_edge = edge_tile(head, length, LANES, V)
                tile = read(sources, edge, on_edge & live, numbers, SOFT, DENSE, WEIGHTED, CAPPED)
                state = absorb(state, tile, body[:, None, None] + edge, on_edge, gain, TASK, DENSE)
        else:
            part = tl.arange(0, LANES)[None, :]
            present = exists[:, None] & (part < slice_count)
            at = position[:, None] * slice_count + part
            state = _load_slices(slices, at, plane * slice_count, present)
        merged = merge_lanes(state, gain, TASK, DENSE)

        if MEASURE and slices is not None:
            at = position * slice_count + tl.program_id(1)
            _store_slice(slices, at, plane * slice_count, merged, exists)
        else:
            top, teacher_max, sums, _, index = merged
            picked = logits + row + column.to(tl.int64) * logits_strides[2]
            picked = tl.load(picked, here, other=0.0).to(tl.float32)
            target_gap = tl.where(
                here, target_mass * (top - (tanh(picked * tanh_scale) if CAPPED else picked)), 0.0
            )
            saved, found = finalize(
                top, teacher_max, sums, target_mass, target_gap, gain, z_loss, TASK
            )
            loss = tl.where(kept, found[0], 0.0)
            for i in tl.static_range(4):
                entry = saved[i] if TASK == TOKEN_STATS else tl.where(kept, saved[i], 0.0)
                tl.store(stats + i * plane + position, entry, exists)
            if values is not None:
                tl.store(values + position, loss, exists)
            if TASK == TOKEN_STATS:
                tl.store(values + plane + position, found[1], exists)
                tl.store(values + 2 * plane + position, found[2], exists)
                tl.store(prediction + position, index, exists)
            if totals is not None:
                tl.store(totals + 2 * block, tl.sum(loss))
                tl.store(totals + 2 * block + 1, tl.sum(share))
    else:
        saved = (
            tl.load(stats + position, exists, other=0.0),
            tl.load(stats + plane + position, exists, other=0.0),
            tl.load(stats + 2 * plane + position, exists, other=0.0),
            tl.load(stats + 3 * plane + position, exists, other=0.0),
        )

    if gradient is not None:
        factor = scale
        if denominator is not None:
            factor = scale / tl.load(denominator)
        first = upstream + position * upstream_stride
        g = tl.load(first, exists, other=0.0) * factor
        of_entropy, of_logsumexp = g, g
        if TASK == TOKEN_STATS:
            of_entropy = tl.load(first + plane, exists, other=0.0) * factor
            of_logsumexp = tl.load(first + 2 * plane, exists, other=0.0) * factor
        coefficients = make_coefficients(
            saved, (g, of_entropy, of_logsumexp), kept, target_mass, gain, z_loss, TASK
        )
        out = _row_start(gradient, gradient_strides, outer, inner, body, GRADIENT_ALIGNED)
        live = (coefficients[0] if WHOLE else exists)[:, None, None]
        inside, target_column = exists[:, None, None], tl.where(here, column - body, 1 << 30)
        if MEASURE:
            # The gradient may overwrite logits that another thread has yet to read.
            tl.debug_barrier()
        # Backwards, because the end of the row is the likeliest to be still in the L2 cache.
        step = steps - 1
        while step >= 0:
            columns, mask = body_tile(step, length, LANES, V, WHOLE)
            tile = read(sources, columns, mask & live, numbers, SOFT, DENSE, WEIGHTED, CAPPED)
            write_gradient(
                out,
                tile,
                columns,
                mask & inside,
                target_column,
                saved,
                coefficients,
                gain,
                TASK,
                DENSE,
                CAPPED,
            )
            step -= 1
        if EDGES:
            edge, on_edge = edge_tile(head, length, 2, V)
            tile = read(sources, edge, on_edge & live, numbers, SOFT, DENSE, WEIGHTED, CAPPED)
            write_gradient(
                out,
                tile,
                edge,
                on_edge & inside,
                target_column,
                saved,
                coefficients,
                gain,
                TASK,
                DENSE,
                CAPPED,
            )


@triton.jit(do_not_specialize=["count"])
def sum_totals(
    totals: Pointer,
    count: Number,
    denominator: Pointer,
    mean_divisor: Pointer,
    value: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """One program, so that the order is fixed."""
    losses, weights = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    first = tl.zeros((), tl.int64)
    while first < count:
        at = first + tl.arange(0, BLOCK)
        losses += tl.load(totals + 2 * at, at < count, other=0.0).to(tl.float64)
        weights += tl.load(totals + 2 * at + 1, at < count, other=0.0).to(tl.float64)
        first += BLOCK
    loss = tl.sum(losses)
    if mean_divisor is not None:
        tl.store(mean_divisor, tl.sum(weights))
        loss /= tl.sum(weights)
    elif denominator is not None:
        loss /= tl.load(denominator).to(tl.float64)
    tl.store(value, loss)
