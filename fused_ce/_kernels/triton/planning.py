"""On the host: describes a call to the kernels, and fits tiles and accesses to its tensors."""

import torch
from torch import Tensor

from ..arguments import CROSS_ENTROPY, DIVERGENCE, TOKEN_STATS, Inputs, Options, gain_of
from .problem import (
    ALIGNED,
    FORWARD_KL,
    JENSEN_SHANNON,
    LARGE_CAP,
    NO_CAP,
    PLAIN,
    REVERSE_KL,
    SHIFTED,
    SMALL_CAP,
    Access,
    Kind,
    Operand,
    Problem,
    Tiling,
)

_MAX_SLICES = 32
_LEAST_SHARE = 1e-37  # a normal float32
_NARROW = Access(PLAIN.value, PLAIN.value, PLAIN.value, margin=0, edges=False)


# Triton's own take microseconds on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _operand(tensor: Tensor) -> Operand:
    *leading, class_stride = tensor.stride()
    # The stride of a single row must not spoil its alignment.
    strides = [stride * (size > 1) for stride, size in zip(leading, tensor.shape, strict=False)]
    outer_stride, inner_stride = strides if len(strides) == 2 else (0, *strides)
    skew = tensor.data_ptr() % 16 // tensor.element_size()
    return Operand(tensor, outer_stride, inner_stride, class_stride, skew)


def describe(inputs: Inputs, options: Options, gradient: Tensor | None = None) -> Problem:
    logits, soft_target = inputs.logits, inputs.soft_target
    for name, tensor in (("soft_target", soft_target), ("gradient", gradient)):
        if tensor is not None and tensor.shape != logits.shape:
            raise RuntimeError(f"fused_ce: {name} must have the logits' shape")
    *_, inner, classes = logits.shape
    if not 0 < classes <= 2**30:
        raise RuntimeError("fused_ce: the number of classes must be from 1 to 2^30")
    total_classes = options.total_classes or classes
    gain, teacher_gain = gain_of(options), options.teacher_softcap or options.teacher_scale
    return Problem(
        logits=_operand(logits),
        soft_target=None if soft_target is None else _operand(soft_target),  # type: ignore[arg-type]
        gradient=None if gradient is None else _operand(gradient),  # type: ignore[arg-type]
        target=inputs.target,
        weight=inputs.weight,
        sample_weight=inputs.sample_weight,
        denominator=inputs.denominator,
        positions=logits.numel() // classes,
        inner=inner,
        classes=classes,
        slice_classes=cdiv(classes, 16) * 16,
        ignore_index=options.ignore_index,
        class_offset=options.class_offset,
        total_classes=total_classes,
        scale=options.logit_scale,
        gain=gain,
        tanh_scale=options.logit_scale / gain,
        confidence=1 - options.label_smoothing,
        smoothing_per_class=options.label_smoothing / total_classes,
        z_loss=options.z_loss,
        teacher_gain=teacher_gain,
        teacher_tanh_scale=options.teacher_scale / teacher_gain,
        gain_ratio=teacher_gain / gain,
        student_share=max(options.one_minus_beta, _LEAST_SHARE),
        teacher_share=max(options.beta, _LEAST_SHARE),
    )


def _cap(softcap: float) -> int:
    return (LARGE_CAP if softcap > 50 else SMALL_CAP if softcap else NO_CAP).value


def kind_of(inputs: Inputs, options: Options) -> Kind:
    loss, divergence = options.task, options.task == DIVERGENCE
    dense = loss == CROSS_ENTROPY and (
        inputs.soft_target is not None or options.label_smoothing > 0
    )
    sums = 3 if dense else 2 if loss == TOKEN_STATS else 1
    if divergence:
        which = JENSEN_SHANNON if options.one_minus_beta else REVERSE_KL
        which = which if options.beta else FORWARD_KL
        loss, sums = which.value, 2 if which is JENSEN_SHANNON else 4
    teacher_cap = _cap(options.teacher_softcap if divergence else 0)
    return Kind(loss, divergence, dense, _cap(options.softcap), teacher_cap, sums)


def _operands(p: Problem) -> list[Operand]:
    return [operand for operand in (p.logits, p.soft_target, p.gradient) if operand is not None]


def _planes_are_aligned(p: Problem) -> bool:
    """As Triton sees it, which knows of each argument only whether 16 divides it."""
    return p.inner % 16 == 0 and all(
        each.skew == each.outer_stride % 16 == each.class_stride % 16 == 0 for each in _operands(p)
    )


def _tile_planes(p: Problem, per_thread: int, classes: int) -> Tiling:
    """Lanes share out the classes if a plane has too few positions for the threads."""
    tile = 128 * per_thread
    lanes = min(tile // min(tile, _power_of_2(p.inner)), _power_of_2(cdiv(p.classes, classes)))
    return Tiling(tile // lanes, lanes, classes, warps=4)


def _overhangs(p: Problem, tiling: Tiling) -> bool:
    """Whether most of each tile would be empty, if it kept to one outer index."""
    return 2 * p.inner <= min(tiling.positions, p.positions)


def choose_tiling(p: Problem, kind: Kind) -> Tiling:
    tiling = _tile(p, kind)
    return tiling._replace(flat=_overhangs(p, tiling))


def _tile(p: Problem, kind: Kind) -> Tiling:
    """Every thread owns whole lanes, so the loops need no barrier."""
    vector = 16 // p.logits.data.element_size()
    # Four loads per thread are in flight, or two where more statistics need the registers.
    in_flight = 4 if kind.sums == 1 else 2
    if any(each.class_stride != 1 for each in _operands(p)):
        tiling = _tile_planes(p, vector, in_flight)
        if _planes_are_aligned(p) and not _overhangs(p, tiling):
            return tiling
        # Each element needs an address of its own, so a thread takes fewer.
        tiling = _tile_planes(p, 2, 2 * in_flight)
        return _tile_planes(p, 4, 1) if _overhangs(p, tiling) else tiling
    if p.classes < 8 * vector:
        width, writes = _power_of_2(p.classes), p.gradient is not None
        # Stores must coalesce. Loads meet in the L1 cache, so few lanes can share a row's work.
        lanes = width if writes else cdiv(width, 16)
        return Tiling((1024 if writes else 256) // lanes, lanes, 1, warps=4)
    vectors = _power_of_2(cdiv(p.classes, vector))
    warps = 8 if vectors >= 2048 else 4
    tile = 32 * warps * in_flight
    tiling = Tiling(1, 1, vector, warps, wide=True)
    # Each class at a row's edges needs a lane.
    accesses = [choose_access(p, tiling, writing) for writing in {False, p.gradient is not None}]
    edge_lanes = max(2 * (vector + each.margin) * each.edges for each in accesses)
    lanes = min(max(vectors, edge_lanes), tile)
    return tiling._replace(positions=tile // lanes, lanes=lanes)


def choose_access(p: Problem, tiling: Tiling, writing: bool) -> Access:
    """Vectors are aligned with the gradient when writing, since only loads can be shifted."""
    if not tiling.wide:
        return _NARROW
    anchor, vector = p.gradient if writing else p.logits, tiling.vector

    def phases(operand: Operand) -> tuple[int, int, int]:
        return operand.skew, operand.outer_stride, operand.inner_stride

    def how(operand: Operand | None) -> int:
        if operand is None:
            return PLAIN.value
        own_vector = 16 // operand.data.element_size()
        pairs = zip(phases(operand), phases(anchor), strict=True)
        if all((own - anchors) % min(vector, own_vector) == 0 for own, anchors in pairs):
            return ALIGNED.value
        return (SHIFTED if own_vector == vector else PLAIN).value

    logits, soft_target = how(p.logits), how(p.soft_target)
    margin = vector if SHIFTED.value in (logits, soft_target) else 0
    edges = margin > 0 or any(n % vector for n in (p.classes, *phases(anchor)))
    return Access(logits, soft_target, ALIGNED.value, margin, edges)


def count_blocks(p: Problem, tiling: Tiling) -> int:
    if tiling.flat:
        return cdiv(p.positions, tiling.positions)
    return p.positions // p.inner * cdiv(p.inner, tiling.positions)


def _multiprocessors(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1


def slice_up(p: Problem, tiling: Tiling) -> tuple[Problem, int]:
    """Splits the classes when the positions alone give too few programs to fill the GPU."""
    wanted = 4 * _multiprocessors(p.logits.data.device) // count_blocks(p, tiling)
    worthwhile = p.classes // max(64, tiling.lanes * tiling.vector)
    slices = min(wanted, worthwhile, _MAX_SLICES)
    if slices <= 1:
        return p, 1
    slice_classes = cdiv(cdiv(p.classes, slices), 16) * 16
    return p._replace(slice_classes=slice_classes), cdiv(p.classes, slice_classes)


def tile_slices(slices: int) -> Tiling:
    """A lane for each slice, and room for the positions of all the programs that fill a GPU."""
    lanes = _power_of_2(slices)
    return Tiling(1024 // lanes, lanes, vector=1, warps=8, flat=True)


def launch_options(kind: Kind, tiling: Tiling, two_pass: bool = False) -> dict[str, int]:
    # Left alone, ptxas saves registers by issuing one load at a time, or even by spilling.
    fits = tiling.positions == 1 if tiling.wide else tiling.lanes * tiling.vector == 1
    if kind.sums == 1 and fits and not (kind.cap and two_pass) and not torch.version.hip:
        return {"num_warps": tiling.warps, "maxnreg": 64}
    return {"num_warps": tiling.warps}
