"""What a call keeps for backward, and how its logits are cut into tiles.

The rule is to need no more than the whole logits and the gradients do, which is the peak of
`F.linear` followed by a loss that works in place.
"""

import math
from typing import NamedTuple

import torch

from .. import _compat
from .._device import policy_for
from .._kernels.arguments import (
    CROSS_ENTROPY,
    DIVERGENCE,
    TOKEN_STATS,
    Options,
    real_classes,
    statistics_dtype,
)
from .._parallel import exchange
from . import gemm
from .call import Call, Keep, hidden_sum_dtype, is_fused, logits_dtype, needs_gradients

# A temporary may take this part of that peak. At most three are alive at once.
_SCRATCH_SHARE = 32
# What the temporaries of several targets take, for each.
_BYTES_PER_TARGET = 64
# What a frozen head's token statistics take for each feature, when backward adds the targets' rows.
_BYTES_PER_FEATURE = 16
# With more targets, adding their rows of the weight costs more than the GEMM that it saves.
_MOST_TARGETS_BY_ROWS = 256


class Grid(NamedTuple):
    """Each block of rows meets each span of classes in one tile."""

    rows: list[slice]
    classes: list[slice]
    scratch: int  # the most bytes that one temporary may take


def classes_of_a_rank(call: Call, options: Options) -> int:
    """The same on every rank, so that all cut the same blocks of rows."""
    if call.group is None:
        return real_classes(options, len(call.weight))
    return -(-options.total_classes // exchange.world_size(call.group))


def rows_under_dweight(call: Call, options: Options) -> int:
    """How many rows of logits fit where the weight's gradient will be, if that is of any use."""
    (positions, features), size = call.hidden.shape, logits_dtype(call).itemsize
    room, rest = divmod(features * call.weight.itemsize, size)
    # Tiles sum the hidden states' gradient in float32, which must not take what this saves.
    cost = max(policy_for(call.hidden.device).least_scratch_bytes, 4 * positions * features)
    pays = room * size * classes_of_a_rank(call, options) > cost
    return room if pays and not rest and positions * size <= 4 * features else 0


def choose_keep(call: Call, options: Options, trains_stats: bool, is_only_call: bool) -> Keep:
    """With few rows the logits are smaller than float32 sums of the gradients, so they are kept.

    With many, a reduced loss's gradients are known in forward, up to one factor. So are a frozen
    head's, up to a factor for each position. The only call before a backward may hold early what
    that backward would need anyway.
    """
    if not needs_gradients(call) or trains_stats:
        return "nothing"
    # Any answer is right, so a compiled graph need not guard on these.
    positions, features, classes = map(_compat.size_hint, (*call.hidden.shape, len(call.weight)))
    size, is_loss = call.dtype.itemsize, options.task != TOKEN_STATS
    sums = call.needs_dhidden * positions * hidden_sum_dtype(call).itemsize
    sums += call.needs_dweight * classes * statistics_dtype(call.dtype).itemsize
    logits = positions * classes * size
    is_few = logits <= sums * features

    # Backward overwrites kept logits, unseen by a compiler. A hook may move what it is given.
    may_overwrite = options.task != DIVERGENCE and not torch.compiler.is_compiling()
    is_unseen = may_overwrite and not _compat.has_dispatch_mode()
    room = 0
    if is_unseen and call.needs_dweight and not _compat.has_saved_tensor_hooks():
        room = rows_under_dweight(call, options)
    if is_only_call and 0 < positions <= room:
        return "overlay"
    if call.low_memory:
        return "nothing"

    if call.is_reduced and not is_few:
        # A checkpoint would throw the first sums away.
        return "nothing" if options.task == CROSS_ENTROPY and _compat.in_checkpoint() else "sums"
    if not (call.is_reduced or call.needs_dweight or call.needs_dbias):
        targets = 1 if call.target is None or is_loss else _compat.size_hint(call.target.shape[1])
        pays = features * _BYTES_PER_FEATURE < classes * size and targets <= _MOST_TARGETS_BY_ROWS
        if not is_few if is_loss else pays:
            return "sums"

    # Whole rows, as a divergence takes them, would add a 16-bit weight's gradient up in float32.
    is_limited = 0 < _compat.size_hint(call.chunk_size) < positions
    if is_limited and not (options.task == DIVERGENCE and call.weight.itemsize == 2):
        return "nothing"
    fits_a_chunk = logits <= policy_for(call.hidden.device).chunk_bytes
    if may_overwrite and logits_dtype(call) == call.dtype:
        if is_few or (is_only_call and fits_a_chunk):
            return "overlay" if 0 < room <= positions else "logits"
        return "nothing"
    return "dlogits" if is_few and call.is_reduced else "nothing"


def scratch_bytes(call: Call) -> int:
    (positions, features), classes = call.hidden.shape, len(call.weight)
    gradients = features * (positions * call.needs_dhidden + classes * call.needs_dweight)
    least = policy_for(call.hidden.device).least_scratch_bytes
    return max(least, (positions * classes + gradients) * call.dtype.itemsize // _SCRATCH_SHARE)


def _rows_in_a_chunk(call: Call, options: Options, count: int) -> int:
    """The most whole rows to hold at once, of `count` kept ones.

    At 8192×1024×32000 in bfloat16 the logits are 500 MiB. A float32 sum of the weight's gradient
    is 62 MiB larger than that gradient, so a chunk has room for 438 MiB and a temporary.
    """
    policy, (positions, features) = policy_for(call.hidden.device), call.hidden.shape
    classes, dtype = classes_of_a_rank(call, options), call.dtype
    # The logits, their gradient if it is narrower, a teacher's logits, and a second gradient.
    dtypes = [*{dtype, logits_dtype(call)}]
    dtypes += [logits_dtype(call, call.teacher_dtype)] if call.teacher_dtype else []
    whole = positions * classes * sum(each.itemsize for each in dtypes)
    dtypes += [logits_dtype(call)] if call.mix is not None else []
    row_bytes = classes * sum(each.itemsize for each in dtypes)
    if options.task == TOKEN_STATS and call.target is not None:
        row_bytes += call.target.shape[1] * _BYTES_PER_TARGET
        whole = positions * row_bytes
    if count < positions:  # the kept states are copied
        row_bytes += features * call.hidden.itemsize

    sums = [(classes, statistics_dtype(dtype)), (positions, hidden_sum_dtype(call))]
    excess = sum(
        rows * features * (wide.itemsize - dtype.itemsize)
        for rows, wide in sums
        if rows * features * wide.itemsize < positions * classes * dtype.itemsize
    )
    temporary = max(policy.least_scratch_bytes, whole // _SCRATCH_SHARE)
    room = whole - min(excess, whole // 2) + temporary
    most = call.chunk_size or policy.chunk_bytes // max(1, row_bytes)
    return max(1, min(most, room // max(1, row_bytes)))


def equal_spans(begin: int, end: int, most: int) -> list[slice]:
    """At a round size, if one fits."""
    if begin >= end:
        return []
    size = -(-(end - begin) // -(-(end - begin) // most))
    size = rounded if (rounded := -(-size // 64) * 64) <= most else size
    return [slice(start, min(end, start + size)) for start in range(begin, end, size)]


def grid_for(call: Call, options: Options, count: int) -> Grid:
    """For `count` kept rows.

    Tiles do not depend on which gradients are wanted, so every pass computes the same logits and
    statistics to the bit.
    """
    policy, (positions, features) = policy_for(call.hidden.device), call.hidden.shape
    classes, most = real_classes(options, len(call.weight)), _rows_in_a_chunk(call, options, count)
    if options.task == DIVERGENCE or is_fused(call, options):  # these take whole rows
        return Grid(equal_spans(0, count, most), [slice(0, classes)], scratch_bytes(call))

    size, budget, least = logits_dtype(call).itemsize, policy.tile_bytes, policy.least_scratch_bytes
    row_bytes = max(1, classes_of_a_rank(call, options)) * size
    if call.low_memory:  # it never holds whole rows, so chunk_size counts as their bytes
        most, budget = positions, min(budget, call.chunk_size * row_bytes or budget)
    # Nearly square, unless the head is narrow. A copy of the block's states must fit too.
    most = min(most, max(math.isqrt(budget // size // 2), budget // row_bytes))
    most = min(most, max(64, budget // 2 // max(1, features * call.hidden.itemsize)))
    seam = min(count, rows_under_dweight(call, options))
    rows = equal_spans(0, seam, most) + equal_spans(seam, count, most)

    # A class has its logits, and may have a rounded row of the weight and a float32 sum of its own.
    per_class = max([1] + [at.stop - at.start for at in rows]) * size
    per_class += per_class // 2 if size > call.dtype.itemsize else 0
    per_class += features * call.dtype.itemsize if gemm.is_rounded(call.weight, call.dtype) else 0
    per_class += features * 4 if len(rows) > 1 else 0
    if call.dtype.itemsize == 2 and per_class > positions * size:  # a lone tile would save nothing
        budget = min(budget, max(least, max(positions, features) * row_bytes // 4))
    spans = gemm.class_tiles(classes, budget // per_class, call.hidden.device, call.dtype)
    # The logits' GEMM cuts its own temporaries by this, so it too must be the same in every pass.
    return Grid(rows, spans, min(max(least, positions * row_bytes // _SCRATCH_SHARE), budget // 2))


def grid_for_kept_logits(call: Call, grid: Grid) -> Grid:
    """Nothing is computed again, so a GEMM takes all the rows, and all the classes if it can."""
    is_in_tiles = call.keeps == "overlay" or gemm.is_rounded(call.weight, call.dtype)
    classes = grid.classes if is_in_tiles else [slice(0, grid.classes[-1].stop)]
    return Grid([slice(0, at.stop) for at in grid.rows[-1:]], classes, scratch_bytes(call))
