"""The operators in Triton, as sequences of launches. docs/triton.md says how they work."""

import contextlib

import torch
import triton
from torch import Tensor

from ..arguments import DIVERGENCE, Inputs, Options, Results
from ..checks import assert_ranks_agree, check_targets
from . import exchange, kernels
from .planning import (
    MAX_SLICES,
    cdiv,
    choose_access,
    choose_tiling,
    count_blocks,
    describe,
    kind_of,
    launch_options,
    slice_up,
)
from .problem import Kind, Problem, Tiling

INTERPRETED = not isinstance(kernels.statistics, triton.JITFunction)
_SERIAL_BLOCK, _SERIAL_WARPS = 4096, 16  # of a program that loops over all positions
_SLICES_TILING = Tiling(positions=4, lanes=MAX_SLICES, vector=1, warps=4)
_RANKS_TILING = Tiling(positions=128, lanes=1, vector=1, warps=4)


def why_not(device: torch.device) -> str | None:
    if device.type == "cpu":
        cure = "it takes CPU tensors only if TRITON_INTERPRET=1 is set before its first use."
        return None if INTERPRETED else cure
    try:
        # Triton builds its launcher at run time, which needs a C compiler and a recent GPU.
        totals = torch.zeros(1, 2, device=device)
        if type(totals) is Tensor:  # a fake tensor has no memory to launch on
            with _on_device_of(totals):
                _sum_totals(totals, totals.new_empty(()))
    except torch.OutOfMemoryError:
        raise  # it may pass, and an answer is kept for good
    except Exception as error:
        return f"Triton cannot run a kernel here ({error}). Check its requirements."
    return None


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: object, **options: object
) -> None:
    # The debug flag would otherwise add an overflow check to every integer operation.
    kernel[grid](*arguments, sanitize_overflow=False, **options)


def _sum_totals(
    totals: Tensor,
    value: Tensor,
    denominator: Tensor | None = None,
    mean_divisor: Tensor | None = None,
) -> None:
    arguments = (totals, len(totals), value, denominator, mean_divisor, _SERIAL_BLOCK)
    _launch(kernels.sum_totals, (1,), *arguments, num_warps=_SERIAL_WARPS)


def _with_outputs(p: Problem, out: Results, blocks: int) -> Problem:
    if out.value.dim():
        return p._replace(value=out.value, prediction=out.prediction)
    return p._replace(totals=out.stats.new_empty(blocks, 2))


def _with_stats(p: Problem, stats: Tensor, kind: Kind) -> Problem:
    student, teacher = stats.chunk(2) if kind.divergence else (stats, None)
    return p._replace(stats=student, teacher_stats=teacher)


def _write_gradient(p: Problem, kind: Kind, tiling: Tiling, slices: int) -> None:
    grid, writing = (count_blocks(p, tiling), slices), choose_access(p, tiling, writing=True)
    _launch(kernels.gradient, grid, p, kind, tiling, writing, **launch_options(kind, tiling))


def _gather(p: Problem, kind: Kind, out: Results | None) -> Tensor | None:
    """Fills in the statistics, the gradient if there is one, and `out`. Returns any totals."""
    tiling = choose_tiling(p, kind)
    p, slices = slice_up(p, tiling)
    grid, options = (count_blocks(p, tiling), slices), launch_options(kind, tiling)
    reading = choose_access(p, tiling, writing=False)
    blocks = count_blocks(p, tiling if slices == 1 else _SLICES_TILING)
    last = p if out is None else _with_outputs(p, out, blocks)
    if slices > 1:
        partial = p.stats.new_empty(kernels.FIELDS_BESIDE_SUMS + kind.sums, p.positions, slices)
        first, last = p._replace(slices=partial), last._replace(slices=partial)
        _launch(kernels.statistics, grid, first, kind, tiling, reading, **options)
        _launch(kernels.merge_slices, (blocks,), last, slices, kind, _SLICES_TILING)
        if p.gradient is not None:
            _write_gradient(p, kind, tiling, slices)
    elif p.gradient is not None:
        writing = choose_access(p, tiling, writing=True)
        _launch(kernels.two_pass, grid, last, kind, tiling, reading, writing, **options)
    else:
        _launch(kernels.statistics, grid, last, kind, tiling, reading, **options)
    return last.totals


def _swap_roles(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    assert inputs.soft_target is not None
    return inputs._replace(logits=inputs.soft_target, soft_target=inputs.logits), options._replace(
        beta=1 - options.beta,
        logit_scale=options.teacher_scale,
        softcap=options.teacher_softcap,
        teacher_scale=options.logit_scale,
        teacher_softcap=options.softcap,
    )


def forward(inputs: Inputs, options: Options, out: Results, upstream: Tensor | None) -> None:
    divergence, target = options.task == DIVERGENCE, inputs.target
    if target is not None and target.is_cpu and not divergence:  # the interpreter asserts nothing
        check_targets(
            target, options.ignore_index, options.total_classes or inputs.logits.shape[-1]
        )
    reverse = divergence and options.beta == 1
    if reverse:
        inputs, options = _swap_roles(inputs, options)
    kind = kind_of(inputs, options)
    p = _with_stats(describe(inputs, options, out.gradient), out.stats, kind)
    if reverse:
        p = p._replace(stats=p.teacher_stats, teacher_stats=p.stats)
    if upstream is not None:
        p = p._replace(upstream=upstream, upstream_stride=min(1, upstream.dim()))
    with _on_device_of(out.stats):
        if divergence and options.beta:
            _gather(p, kind_of(inputs, options._replace(beta=0.0)), out=None)
        if (totals := _gather(p, kind, out)) is not None:
            _sum_totals(totals, out.value, inputs.denominator, out.mean_divisor)


def backward(
    inputs: Inputs,
    options: Options,
    stats: Tensor,
    upstream: Tensor,
    gradient: Tensor,
    expected_upstream: Tensor | None,
) -> None:
    kind = kind_of(inputs, options)
    p = _with_stats(describe(inputs, options, gradient), stats, kind)._replace(
        upstream=upstream,
        upstream_stride=min(1, upstream.dim()),
        expected_upstream=expected_upstream,
    )
    tiling = choose_tiling(p, kind)
    p, slices = slice_up(p, tiling)
    with _on_device_of(stats):
        _write_gradient(p, kind, tiling, slices)


def pack(stats: Tensor, target: Tensor, header: list[int], message: Tensor) -> None:
    grid = (1 + cdiv(stats.numel(), _SERIAL_BLOCK),)
    arguments = (message, stats, stats.numel(), target, target.numel(), *header, _SERIAL_BLOCK)
    with _on_device_of(message):
        _launch(exchange.pack, grid, *arguments, num_warps=_SERIAL_WARPS)


def merge(inputs: Inputs, options: Options, out: Results) -> None:
    messages = inputs.logits
    (ranks, length), positions = messages.shape, out.stats.shape[1]
    has_headers = length > out.stats.numel()
    if has_headers and messages.is_cpu:  # the interpreter asserts nothing
        assert_ranks_agree(messages)
    # No column is here, so that a label gives only its share of the mean's divisor.
    p = describe(inputs, options)._replace(positions=positions, inner=positions, classes=0)
    if not options.total_classes:
        p = p._replace(total_classes=2**62 if inputs.weight is None else len(inputs.weight))
    blocks = count_blocks(p, _RANKS_TILING)
    p = _with_outputs(p._replace(stats=out.stats), out, blocks)
    kind = kind_of(inputs, Options(label_smoothing=1.0))  # messages hold a dense target's sums
    with _on_device_of(messages):
        _launch(exchange.merge, (blocks,), p, has_headers, ranks, kind, _RANKS_TILING)
        if p.totals is not None:
            _sum_totals(p.totals, out.value, inputs.denominator, out.mean_divisor)
