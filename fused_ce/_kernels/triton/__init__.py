"""The operators in Triton, as sequences of launches. docs/triton.md says how they work."""

import contextlib

import torch
import triton
from torch import Tensor

from ..arguments import DIVERGENCE, Inputs, Options, Results, Upstream, with_roles_swapped
from ..blocks import merge as merge  # these two touch a few numbers for each position
from ..blocks import pack as pack
from ..checks import check_targets
from . import kernels
from .planning import (
    choose_access,
    choose_tiling,
    count_blocks,
    describe,
    kind_of,
    launch_options,
    slice_up,
    tile_slices,
)
from .problem import DIVISOR_PARTS, Kind, Problem, Tiling

INTERPRETED = not isinstance(kernels.statistics, triton.JITFunction)
_SERIAL_BLOCK, _SERIAL_WARPS = 4096, 16  # of a program that loops over all positions


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: object, **options: object
) -> None:
    # The debug flag would otherwise add an overflow check to every integer operation.
    kernel[grid](*arguments, sanitize_overflow=False, enable_fp_fusion=True, **options)


def _sum_totals(p: Problem, out: Results | None) -> None:
    if p.totals is not None and out is not None:
        arguments = (p.totals, len(p.totals), out.value, p.denominator, out.mean_divisor)
        _launch(kernels.sum_totals, (1,), *arguments, _SERIAL_BLOCK, num_warps=_SERIAL_WARPS)


def _with_outputs(p: Problem, out: Results | None, blocks: int) -> Problem:
    if out is None:
        return p
    if out.value.dim():
        return p._replace(value=out.value, prediction=out.prediction)
    return p._replace(totals=out.stats.new_empty(blocks, 2))


def _with_upstream(p: Problem, upstream: Upstream) -> Problem:
    given, saved_guess, expected, seen = upstream
    p = p._replace(saved_guess=saved_guess, expected_upstream=expected, seen_upstream=seen)
    if isinstance(given, Tensor):
        return p._replace(upstream=given, upstream_stride=min(1, given.dim()))
    return p._replace(host_upstream=given)


def _with_stats(p: Problem, stats: Tensor, kind: Kind) -> Problem:
    student, teacher = stats.chunk(2) if kind.divergence else (stats, None)
    return p._replace(stats=student, teacher_stats=teacher)


def _write_gradient(p: Problem, kind: Kind, tiling: Tiling, slices: int) -> None:
    grid, writing = (count_blocks(p, tiling), slices), choose_access(p, tiling, writing=True)
    _launch(kernels.gradient, grid, p, kind, tiling, writing, **launch_options(kind, tiling))


def _merge_slices(p: Problem, kind: Kind, out: Results | None, slices: int) -> None:
    """Rows are sliced only when few, so one program usually holds all, and writes the total too."""
    tiling = tile_slices(slices)
    blocks = count_blocks(p, tiling)
    if blocks == 1 and out is not None and out.value.dim() == 0:
        p = p._replace(total=out.value, mean_divisor=out.mean_divisor)
    else:
        p = _with_outputs(p, out, blocks)
    _launch(kernels.merge_slices, (blocks,), p, slices, kind, tiling, num_warps=tiling.warps)
    _sum_totals(p, out)


def _gather(p: Problem, kind: Kind, out: Results | None) -> None:
    """Fills in the statistics, the gradient if there is one, and `out`."""
    tiling = choose_tiling(p, kind)
    p, slices = slice_up(p, tiling)
    blocks, options = count_blocks(p, tiling), launch_options(kind, tiling)
    reading = choose_access(p, tiling, writing=False)
    divisor = None if out is None else out.mean_divisor
    if slices > 1:
        fields = kernels.FIELDS_BESIDE_SUMS + kind.sums
        sliced = p._replace(slices=p.stats.new_empty(fields, p.positions, slices))
        _launch(kernels.statistics, (blocks, slices), sliced, kind, tiling, reading, **options)
        _merge_slices(sliced, kind, out, slices)
        if p.gradient is not None:
            counted = p if divisor is None else p._replace(denominator=divisor)
            _write_gradient(counted, kind, tiling, slices)
        return
    p = _with_outputs(p, out, blocks)
    if p.gradient is None:
        _launch(kernels.statistics, (blocks, 1), p, kind, tiling, reading, **options)
    else:
        if divisor is not None:
            p = p._replace(divisor_parts=divisor.new_empty(DIVISOR_PARTS.value))
            grid = (DIVISOR_PARTS.value,)
            _launch(kernels.count_divisor, grid, p, kind, _SERIAL_BLOCK, num_warps=_SERIAL_WARPS)
        writing = choose_access(p, tiling, writing=True)
        options = launch_options(kind, tiling, two_pass=True)
        _launch(kernels.two_pass, (blocks, 1), p, kind, tiling, reading, writing, **options)
    _sum_totals(p, out)


def forward(inputs: Inputs, options: Options, out: Results, upstream: Upstream | None) -> None:
    divergence, target = options.task == DIVERGENCE, inputs.target
    if target is not None and target.is_cpu and not divergence:  # the interpreter asserts nothing
        check_targets(
            target, options.ignore_index, options.total_classes or inputs.logits.shape[-1]
        )
    reverse = divergence and options.one_minus_beta == 0
    if reverse:
        assert inputs.soft_target is not None
        inputs = inputs._replace(logits=inputs.soft_target, soft_target=inputs.logits)
        options = with_roles_swapped(options)
    kind = kind_of(inputs, options)
    p = _with_stats(describe(inputs, options, out.gradient), out.stats, kind)
    if reverse:
        p = p._replace(stats=p.teacher_stats, teacher_stats=p.stats)
    if upstream is not None:
        p = _with_upstream(p, upstream)
    with _on_device_of(out.stats):
        if divergence and options.beta:
            _gather(p, kind_of(inputs, options._replace(beta=0.0)), out=None)
        _gather(p, kind, out)


def backward(
    inputs: Inputs, options: Options, stats: Tensor, upstream: Upstream, gradient: Tensor
) -> None:
    kind = kind_of(inputs, options)
    p = _with_upstream(_with_stats(describe(inputs, options, gradient), stats, kind), upstream)
    tiling = choose_tiling(p, kind)
    p, slices = slice_up(p, tiling)
    with _on_device_of(stats):
        _write_gradient(p, kind, tiling, slices)
