"""The likeliest classes and a target's rank, a tile at a time. Of equal logits the lower class
comes first, which `torch.topk` does not promise."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._device import policy_for
from .._kernels.arguments import Options, statistics_dtype
from .._kernels.checks import check_targets
from .._logits import targets
from .call import Call, logits_dtype
from .plan import equal_spans
from .terms import Tile
from .tiles import Pass, length

# Stands for a logit of -inf, so that -inf can mark what is no class: excluded, or padding.
_LOWEST = torch.finfo(torch.float32).min
_IN_ORDER = (math.inf, math.inf, _LOWEST)  # for NaN, inf and -inf. NaN comes first, as in torch.
# Tiles with fewer classes for each one wanted would spend their time in selecting.
_CLASSES_PER_WANTED = 128
# The targets' logits are the diagonals of products of this size.
_TARGETS_AT_ONCE = 256


class TopK(NamedTuple):
    """`classes` and `log_prob` have k entries at each position, the likeliest first."""

    classes: Tensor
    log_prob: Tensor
    rank: Tensor | None


class Wanted(NamedTuple):
    k: int


def allocate(call: Call, options: Options, wanted: Wanted) -> list[TopK]:
    """With the results of a skipped position."""
    shape = (call.hidden.shape[0], wanted.k)
    classes = call.hidden.new_full(shape, -100, dtype=torch.int64)
    log_prob = call.hidden.new_zeros(shape, dtype=statistics_dtype(call.dtype))
    rank = None if call.target is None else classes.new_full(shape[:1], -1)
    return [TopK(classes, log_prob, rank)]


def run_top_k(call: Call, options: Options, wanted: Wanted) -> list[TopK]:
    most_rows = policy_for(call.hidden.device).tile_bytes // (4 * _CLASSES_PER_WANTED * wanted.k)
    # The tiles are cut for float32, in which they are compared.
    run = Pass(call._replace(float32_logits=True, chunk_size=max(64, most_rows)), options)
    if call.target is not None:
        check_targets(call.target, options.ignore_index, run.options.total_classes)
    (results,) = allocate(call, options, wanted)
    buffer = run.buffer(run.grid.rows, run.grid.classes, logits_dtype(call))
    for span in run.grid.rows:
        for tensor, values in zip(results, _of_a_block(run, span, buffer, wanted.k), strict=True):
            if tensor is not None and values is not None:
                run.rows.put(tensor, span, values)
    return [results]


def _of_a_block(run: Pass, span: slice, buffer: Tensor, k: int) -> TopK:
    call, scratch = run.call, run.grid.scratch
    options = run.options._replace(ignore_index=-100)
    hidden = run.rows.take(call.hidden, span).to(call.dtype)
    best = hidden.new_empty((len(hidden), 0), dtype=torch.float32)
    classes, pieces = best.long(), []
    rank: Any = None
    if call.target is not None:
        target = call.target[span].clamp(0, options.total_classes - 1)
        own = _target_logits(run, hidden, target[:, 0], buffer.dtype).nan_to_num_(*_IN_ORDER)
        rank = torch.zeros_like(target[:, 0])

    for at in run.grid.classes:
        logits = run.head.tile(at).logits(hidden, buffer[: len(hidden), : length(at)], scratch)
        logits = logits.float().nan_to_num_(*_IN_ORDER)
        run.exclude(Tile(at, logits), span)
        if rank is not None:  # so that the rank and the classes agree to the bit
            targets.write_columns(logits, target - at.start, own)
        runs = _in_runs(logits, k)
        values, columns = _candidates(runs, k)
        classes = torch.cat([classes, columns + at.start], 1)
        best, classes = _largest(torch.cat([best, values], 1), classes, k)
        # As the kernel's target, the likeliest so far keeps its digits in a confident row.
        placed, leader = options._replace(class_offset=at.start), classes[:, :1].contiguous()
        pieces.append(targets.read(call.backend, logits, leader, placed, best[:, :1])[0])
        if rank is not None:
            rank += _count_before(runs, own, target - at.start)

    classes = classes.masked_fill(best == -math.inf, -100)
    best = best.masked_fill(best == _LOWEST, -math.inf)
    value = targets.finish(targets.merge(pieces, options), best, classes, options, None).value
    return TopK(classes, value[:-2].T, rank)


def _target_logits(run: Pass, hidden: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    """(rows, 1). By a GEMM, which rounds as the tiles' do, so that equal classes stay equal."""
    parts = []
    for at in equal_spans(0, len(target), _TARGETS_AT_ONCE):
        # A narrower product would take another kernel.
        head = run.head.tile(F.pad(target[at], (0, -length(at) % 64)))
        square = hidden.new_empty((length(at), len(head.weight)), dtype=dtype)
        logits = head.logits(hidden[at], square, run.grid.scratch)
        parts.append(logits.diagonal().to(torch.float32, copy=True))
    return torch.cat(parts)[:, None]


def _largest(logits: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """In order. An entry's key is its logit's place among all floats, and then its class."""
    bits = (logits + 0.0).view(torch.int32)  # with no -0.0
    keys = bits.bitwise_xor_((bits >> 31).bitwise_and_(2**31 - 1)).long().mul_(2**32).sub_(classes)
    places = keys.topk(min(k, keys.shape[1])).indices
    return logits.gather(1, places), classes.expand_as(logits).gather(1, places)


def _in_runs(logits: Tensor, k: int) -> Tensor:
    """(rows, runs, size), with about as many runs as k of them have classes."""
    size = min(64, 1 << (logits.shape[1] // k).bit_length() // 2)
    if padding := -logits.shape[1] % size:
        logits = F.pad(logits, (0, padding), value=-math.inf)
    return logits.unflatten(1, (-1, size))


def _gather_runs(runs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of some runs in each row, and their columns."""
    size = runs.shape[2]
    columns = (numbers[..., None] * size + torch.arange(size, device=runs.device)).flatten(1)
    return runs.flatten(1).gather(1, columns), columns


def _candidates(runs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest logits lie in the k runs with the largest tops."""
    numbers = torch.arange(runs.shape[1], device=runs.device)
    return _gather_runs(runs, _largest(runs.amax(2), numbers, k)[1])


def _count_before(runs: Tensor, own: Tensor, column: Tensor) -> Tensor:
    """How many of a tile's classes come before the one with this logit and column.

    In the runs before its own, equal logits do too. It overwrites the tile.
    """
    place = (column // runs.shape[2]).clamp(0, runs.shape[1] - 1)
    nearby, columns = _gather_runs(runs, place)
    ties = ((nearby == own) & (columns < column)).sum(1)
    # A processor may be set to take a denormal number for 0.
    below = own.nextafter(own.new_full((), -math.inf)).minimum(own - torch.finfo(own.dtype).tiny)
    bounds = torch.where(torch.arange(runs.shape[1], device=runs.device) < place, below, own)
    return ties + runs.gt_(bounds[..., None]).sum(2).sum(1, dtype=torch.int64)
