"""What a call holds until backward, and how large its chunks and temporaries may be.

The rule is never to need more than the whole logits and the gradients do, which is the peak of
`F.linear` followed by a loss that works in place.
"""

import torch

from .._device import policy_for
from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype
from .._parallel import exchange
from .arguments import Chunking, Hold, LinearInputs, Wanted, hidden_sum_dtype, logits_dtype_of

# A temporary may take this part of that peak. At most three are alive at once.
_SCRATCH_SHARE = 32
# What the temporaries of several targets take, for each.
_BYTES_PER_TARGET = 64
# What a frozen head's token statistics take for each feature, when backward adds the targets' rows.
_BYTES_PER_FEATURE = 16
# With more targets, adding their rows of the weight costs more than the GEMM that it saves.
_MOST_TARGETS_BY_ROWS = 256


def _has_few_rows(inputs: LinearInputs, wanted: Wanted, chunking: Chunking) -> bool:
    """Whether the whole logits are no larger than the sums that chunks would be added to."""
    (positions, features), classes = inputs.hidden.shape, inputs.linear_weight.shape[0]
    sums = 0
    if wanted.hidden:
        sums += positions * features * hidden_sum_dtype(inputs.hidden, chunking).itemsize
    if wanted.linear_weight:
        sums += classes * features * statistics_dtype(chunking.dtype).itemsize
    return positions * classes * chunking.dtype.itemsize <= sums


def _is_limited(inputs: LinearInputs, chunking: Chunking) -> bool:
    return chunking.chunk_size > 0 and chunking.chunk_size < inputs.hidden.shape[0]


def multiplies_whole(inputs: LinearInputs, wanted: Wanted, chunking: Chunking) -> bool:
    """Whether the gradients come from the whole logits' gradient, and not from sums over chunks.

    `chunk_size` forbids that, unless the sum would be a second, larger copy of a 16-bit gradient.
    """
    sum_is_a_copy = wanted.linear_weight and inputs.linear_weight.dtype.itemsize == 2
    allowed = sum_is_a_copy or not _is_limited(inputs, chunking)
    return allowed and _has_few_rows(inputs, wanted, chunking)


def choose_hold(
    inputs: LinearInputs,
    wanted: Wanted,
    chunking: Chunking,
    options: Options,
    reduced: bool,
    is_only_call: bool,
) -> Hold:
    """A reduced loss's gradients are known in forward, up to one factor.

    So are a frozen head's, up to a factor for each position. The only call before a backward may
    keep logits that fit one chunk, since backward would need that chunk anyway.
    """
    if not (wanted.hidden or wanted.linear_weight or wanted.bias):
        return "nothing"
    if reduced:
        if not _has_few_rows(inputs, wanted, chunking):
            return "sums"
        return "gradient" if multiplies_whole(inputs, wanted, chunking) else "nothing"
    frozen = not (wanted.linear_weight or wanted.bias)
    if frozen and _hidden_sum_pays(inputs, wanted, chunking, options):
        return "sums"

    # Backward overwrites held logits, which a compiled graph would do to a copy.
    if torch.compiler.is_compiling() or _is_limited(inputs, chunking):
        return "nothing"
    if (
        inputs.teacher_hidden is not None
        or logits_dtype_of(chunking.dtype, chunking) != chunking.dtype
    ):
        return "nothing"
    (positions, _), classes = inputs.hidden.shape, len(inputs.linear_weight)
    fits = (
        positions * classes * chunking.dtype.itemsize
        <= policy_for(inputs.hidden.device).chunk_bytes
    )
    keeps = _has_few_rows(inputs, wanted, chunking) or (is_only_call and fits)
    return "logits" if keeps else "nothing"


def _hidden_sum_pays(
    inputs: LinearInputs, wanted: Wanted, chunking: Chunking, options: Options
) -> bool:
    """For a frozen head's results by position."""
    if options.task != TOKEN_STATS or inputs.target is None:
        return not _has_few_rows(inputs, wanted, chunking)
    classes, features = inputs.linear_weight.shape
    is_smaller = features * _BYTES_PER_FEATURE < classes * chunking.dtype.itemsize
    return is_smaller and inputs.target.shape[1] <= _MOST_TARGETS_BY_ROWS


def scratch_bytes(inputs: LinearInputs, chunking: Chunking, wanted: Wanted | None = None) -> int:
    """The most that one temporary may take, beside the logits and the `wanted` gradients."""
    (positions, features), classes = inputs.hidden.shape, len(inputs.linear_weight)
    elements = positions * classes
    if wanted is not None:
        elements += features * (positions * wanted.hidden + classes * wanted.linear_weight)
    least = policy_for(inputs.hidden.device).least_scratch_bytes
    return max(least, elements * chunking.dtype.itemsize // _SCRATCH_SHARE)


def rows_in_a_chunk(inputs: LinearInputs, chunking: Chunking, options: Options, count: int) -> int:
    """For `count` kept rows.

    It does not depend on which gradients are wanted, so that every pass computes the same logits
    to the bit, and every rank cuts the same chunks.
    """
    policy, (positions, features) = policy_for(inputs.hidden.device), inputs.hidden.shape
    classes, dtype = len(inputs.linear_weight), chunking.dtype
    if chunking.group is not None:
        classes = -(-options.total_classes // exchange.world_size(chunking.group))
    # The logits, their gradient if it is narrower, and a teacher's logits.
    dtypes = [*{dtype, logits_dtype_of(dtype, chunking)}]
    dtypes += [logits_dtype_of(chunking.teacher_dtype, chunking)] if chunking.teacher_dtype else []
    row_bytes = classes * sum(each.itemsize for each in dtypes)
    if inputs.target is not None and inputs.target.dim() == 2:
        row_bytes += inputs.target.shape[1] * _BYTES_PER_TARGET
    whole = positions * row_bytes

    # Where float32 sums stand in for 16-bit gradients, the chunk makes room for the difference.
    logits, wide = positions * classes * dtype.itemsize, statistics_dtype(dtype).itemsize
    sums = [(classes, wide), (positions, hidden_sum_dtype(inputs.hidden, chunking).itemsize)]
    excess = sum(
        rows * features * (size - dtype.itemsize)
        for rows, size in sums
        if rows * features * size < logits
    )
    room = (
        whole - min(excess, whole // 2) + max(policy.least_scratch_bytes, whole // _SCRATCH_SHARE)
    )
    if count < positions:  # the kept states are copied
        row_bytes += features * inputs.hidden.dtype.itemsize
    most = chunking.chunk_size or max(1, policy.chunk_bytes // max(1, row_bytes))
    most = min(most, max(1, room // max(1, row_bytes)))

    # Equal chunks, at a round size if one fits.
    rows = -(-count // -(-count // most))
    rounded = -(-rows // 64) * 64
    return min(count, rounded) if rounded <= most else rows
