"""The two operators in Triton: fits tiles to the problem, and launches the kernels."""

import contextlib
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .. import blocks as torch_backend
from ..arguments import CROSS_ENTROPY, Inputs, Options, Results, gain_of
from ..checks import check_targets
from . import kernels

INTERPRETED = not isinstance(kernels.loss_kernel, triton.JITFunction)
_MAX_SLICES = 32
_SUM_BLOCK = 4096


def why_not(device: torch.device) -> str | None:
    if device.type == "cpu":
        cure = "it takes CPU tensors only if TRITON_INTERPRET=1 is set before its first use."
        return None if INTERPRETED else cure
    try:
        # Triton builds its launcher at run time, which needs a C compiler and a recent GPU.
        parts, total = torch.zeros(2, device=device), torch.empty((), device=device)
        with torch.cuda.device(device):
            _sum_totals(parts, 1, None, None, total)
    except Exception as error:
        return f"Triton cannot run a kernel here ({error}). Check its requirements."
    return None


class Tiling(NamedTuple):
    positions: int
    lanes: int
    vector: int
    warps: int
    whole: bool = False  # lanes read aligned 16-byte vectors


def choose_tiling(logits: Tensor, simple: bool, writes: bool) -> Tiling:
    """Every thread owns whole lanes, so the loops need no barrier."""
    classes, vector = logits.shape[-1], 16 // logits.element_size()
    if logits.stride(-1) != 1:
        positions = min(128 * vector, triton.next_power_of_2(logits.shape[-2]))
        return Tiling(positions, 128 * vector // positions, 4 if simple else 2, 4)
    if classes < 8 * vector:
        width = triton.next_power_of_2(classes)
        # Stores must coalesce. Loads meet in the L1 cache, so few lanes can share a row's work.
        lanes = width if writes else triton.cdiv(width, 16)
        return Tiling((1024 if writes else 256) // lanes, lanes, 1, 4)
    # Four vectors per thread are in flight, or two where more statistics need the registers.
    per_thread, vectors = 4 if simple else 2, triton.next_power_of_2(triton.cdiv(classes, vector))
    warps = 8 if vectors >= 2048 else 4
    tile = 32 * warps * per_thread
    lanes = min(vectors, tile)
    return Tiling(tile // lanes, lanes, vector, warps, whole=True)


def count_slices(blocks: int, classes: int, tiling: Tiling, device: torch.device) -> int:
    """Splits the classes when the positions alone give too few programs to fill the GPU."""
    units = (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 1
    )
    worthwhile = classes // max(64, tiling.lanes * tiling.vector)
    return max(1, min(4 * units // blocks, worthwhile, _MAX_SLICES))


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return (0, 0, 0)
    return tensor.stride() if tensor.dim() == 3 else (0, *tensor.stride())


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    # The debug flag would otherwise add an overflow check to every integer operation.
    kernel[grid](*arguments, sanitize_overflow=False, **options)


def _sum_totals(*arguments: Any) -> None:
    _launch(kernels.sum_totals, (1,), *arguments, _SUM_BLOCK, num_warps=16)


class _Problem:
    def __init__(self, inputs: Inputs, gradient: Tensor | None, s: Options) -> None:
        logits, target, soft_target, weight, _, denominator = inputs
        for name, tensor in (("soft_target", soft_target), ("gradient", gradient)):
            if tensor is not None and tensor.shape != logits.shape:
                raise RuntimeError(f"fused_ce: {name} must have the logits' shape")
        self.logits, self.classes = logits, logits.shape[-1]
        self.positions = logits.numel() // self.classes
        dense = s.task == CROSS_ENTROPY and (soft_target is not None or s.label_smoothing > 0)
        self.simple = s.task == CROSS_ENTROPY and not (dense or s.softcap)
        self.tiling = t = choose_tiling(logits, self.simple, gradient is not None)
        self.blocks = self.count_blocks(t)
        slices = count_slices(self.blocks, self.classes, t, logits.device)
        slice_classes = triton.cdiv(triton.cdiv(self.classes, slices), 16) * 16
        self.slices = triton.cdiv(self.classes, slice_classes)

        def alignment(tensor: Tensor | None) -> int:
            pairs = zip(_strides(tensor), _strides(logits), strict=True)
            return t.vector if t.whole and all((a - b) % t.vector == 0 for a, b in pairs) else 1

        total_classes = s.total_classes or self.classes
        self.arguments = dict.fromkeys(kernels.loss_kernel.arg_names) | {
            "logits": logits,
            "soft_target": soft_target,
            "target": target,
            "weight": weight,
            "denominator": denominator,
            "logits_strides": _strides(logits),
            "soft_target_strides": _strides(soft_target),
            "gradient_strides": _strides(gradient),
            "positions": self.positions,
            "inner_size": logits.shape[-2],
            "classes": self.classes,
            "slice_classes": slice_classes,
            "slice_count": self.slices,
            "ignore_index": s.ignore_index,
            "class_offset": s.class_offset,
            "total_classes": total_classes,
            "scale": s.logit_scale,
            "gain": gain_of(s),
            "tanh_scale": s.logit_scale / gain_of(s),
            "confidence": 1 - s.label_smoothing,
            "smoothing_per_class": s.label_smoothing / total_classes,
            "z_loss": s.z_loss,
            "TASK": s.task,
            "DENSE": dense,
            "CAPPED": s.softcap > 0,
            "EDGES": t.whole and any(n % t.vector for n in (self.classes, *_strides(logits)[:2])),
            "SOFT_TARGET_ALIGNED": alignment(soft_target),
            "GRADIENT_ALIGNED": alignment(gradient),
        }

    def count_blocks(self, tiling: Tiling) -> int:
        inner = self.logits.shape[-2]
        return self.positions // inner * triton.cdiv(inner, tiling.positions)

    def loss_kernel(self, tiling: Tiling, slices_across: int, **given: Any) -> None:
        shape = {"POSITIONS": tiling.positions, "LANES": tiling.lanes, "V": tiling.vector}
        arguments = self.arguments | shape | {"WHOLE": tiling.whole} | given
        # Left alone, ptxas saves registers by issuing one load at a time. Two passes need more.
        one_pass = not (given["MEASURE"] and "gradient" in given)
        if (
            self.simple
            and one_pass
            and tiling.whole
            and tiling.positions == 1
            and not torch.version.hip
        ):
            arguments["maxnreg"] = 64
        grid = (self.count_blocks(tiling), slices_across)
        _launch(kernels.loss_kernel, grid, num_warps=tiling.warps, **arguments)


def _on_device_of(tensor: Tensor) -> Any:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _gradient_arguments(upstream: Tensor | None, gradient: Tensor | None) -> dict[str, Any]:
    if upstream is None or gradient is None:
        return {}
    return {"gradient": gradient, "upstream": upstream, "upstream_stride": min(1, upstream.dim())}


def forward(inputs: Inputs, s: Options, out: Results, upstream: Tensor | None) -> None:
    value, stats, mean_divisor, prediction, gradient = out
    p, target, denominator = _Problem(inputs, gradient, s), inputs.target, inputs.denominator
    if target is not None and target.is_cpu:
        check_targets(target, s.ignore_index, s.total_classes or p.classes)
    last = p.tiling if p.slices == 1 else Tiling(4, _MAX_SLICES, 1, 4)
    blocks = p.count_blocks(last)
    totals = stats.new_empty(blocks, 2) if value.dim() == 0 else None
    values = value if totals is None else None
    outputs = {"stats": stats, "values": values, "prediction": prediction, "totals": totals}
    writing = _gradient_arguments(upstream, gradient)
    with _on_device_of(stats):
        if p.slices == 1:
            p.loss_kernel(last, 1, MEASURE=True, **outputs, **writing)
        else:
            slices = stats.new_empty(kernels.SLICE_FIELDS, p.positions, p.slices)
            p.loss_kernel(p.tiling, p.slices, MEASURE=True, slices=slices)
            p.loss_kernel(last, 1, MEASURE=False, EDGES=False, slices=slices, **outputs)
            if writing:
                p.loss_kernel(p.tiling, p.slices, MEASURE=False, stats=stats, **writing)
        if totals is not None:
            _sum_totals(totals, blocks, denominator, mean_divisor, value)


def backward(
    inputs: Inputs,
    options: Options,
    stats: Tensor,
    upstream: Tensor,
    gradient: Tensor,
    expected_upstream: Tensor | None,
) -> None:
    p = _Problem(inputs, gradient, options)
    writing = _gradient_arguments(upstream, gradient)
    with _on_device_of(stats):
        p.loss_kernel(
            p.tiling,
            p.slices,
            MEASURE=False,
            stats=stats,
            expected_upstream=expected_upstream,
            **writing,
        )


pack, merge = torch_backend.pack, torch_backend.merge
