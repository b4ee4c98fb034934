"""What a kernel is told: one call's pointers and numbers, and the constants that specialise it."""

from typing import NamedTuple, TypeAlias

import triton.language as tl

from .. import arguments

# Annotations other than tl.constexpr tell Triton nothing, so it infers each type at the launch.
T: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor  # a torch tensor on the host
Tuple: TypeAlias = tl.tuple  # Triton evaluates annotations, and does not know the built-in tuple


class Operand(NamedTuple):
    """An (outer, inner, classes) tensor. Strides count elements."""

    data: Pointer
    outer_stride: int
    inner_stride: int
    class_stride: int
    skew: int  # elements by which `data` lies past a 16-byte boundary


class Problem(NamedTuple):
    """As in csrc/problem.h. What is None is compiled out."""

    logits: Operand
    soft_target: Operand
    gradient: Operand
    target: Pointer
    weight: Pointer
    sample_weight: Pointer
    denominator: Pointer

    positions: int
    inner: int
    classes: int
    slice_classes: int  # the classes that one program reads
    ignore_index: int
    class_offset: int
    total_classes: int

    # Kernels work on u = x, or u = tanh(tanh_scale * x) under a soft cap. The logit is gain * u.
    scale: float
    gain: float
    tanh_scale: float
    confidence: float  # 1 - smoothing
    smoothing_per_class: float
    z_loss: float
    teacher_gain: float
    teacher_tanh_scale: float
    gain_ratio: float  # the teacher's over the student's
    student_share: float  # of the mixture: 1 - beta
    teacher_share: float  # beta

    stats: Pointer = None
    teacher_stats: Pointer = None
    value: Pointer = None  # a field named `values` would be hidden by that of Triton's tuples
    prediction: Pointer = None
    totals: Pointer = None  # a loss and a share of the mean's divisor for each block of positions
    slices: Pointer = None  # (fields, positions, slices): if given, the statistics stop here
    total: Pointer = None  # the reduced loss, if a single program can write it
    mean_divisor: Pointer = None  # goes with it
    divisor_parts: Pointer = None  # whose sum stands for the denominator
    upstream: Pointer = None
    host_upstream: float = 0.0  # stands for an upstream gradient that is None
    upstream_stride: int = 0
    saved_guess: Pointer = None  # if given, the upstream gradient is rounded to it, and copied
    expected_upstream: Pointer = None
    seen_upstream: Pointer = None


CROSS_ENTROPY = tl.constexpr(arguments.CROSS_ENTROPY)
TOKEN_STATS = tl.constexpr(arguments.TOKEN_STATS)
FORWARD_KL = tl.constexpr(arguments.DIVERGENCE)
REVERSE_KL = tl.constexpr(3)  # a gradient only: its value is forward KL with the roles swapped
JENSEN_SHANNON = tl.constexpr(4)  # needs the maxima and sums that forward KL has saved
DIVISOR_PARTS = tl.constexpr(32)
NO_CAP, SMALL_CAP, LARGE_CAP = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Kind(NamedTuple):
    """What the loops compute."""

    loss: int
    divergence: bool
    dense: bool  # every class has a share of a cross-entropy's target
    cap: int
    teacher_cap: int
    sums: int  # how many: see statistics.py


class Tiling(NamedTuple):
    """A tile is (positions, lanes, vector), where a vector is some adjacent classes."""

    positions: int
    lanes: int
    vector: int
    warps: int
    wide: bool = False  # vectors are 16 bytes of logits, and start at aligned addresses
    flat: bool = False  # its positions run on from one outer index to the next


# How an operand's vectors are reached.
PLAIN = tl.constexpr(0)  # as widely as Triton can prove safe
ALIGNED = tl.constexpr(1)
SHIFTED = tl.constexpr(2)  # cut out of two aligned vectors


class Access(NamedTuple):
    """How one pass over the rows reaches each operand."""

    logits: int
    soft_target: int
    gradient: int
    margin: int  # classes that the body leaves at each end, so that shifted loads stay in the row
    edges: bool  # some rows have classes outside the body
