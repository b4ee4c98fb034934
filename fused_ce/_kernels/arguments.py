"""What the operators take and return. csrc/binder.h checks the same for the native backends."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import replace

CROSS_ENTROPY, TOKEN_STATS, DIVERGENCE = range(3)
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
REDUCTIONS = ("mean", "sum", "none")
# What ranks compare, as int64 words at the start of a message.
HEADER = ("error", "start", "columns", "size", "options", "targets")


class Inputs(NamedTuple):
    """All but the first and `soft_target` are contiguous, and int64 or in the statistics' dtype."""

    # (positions, classes) or (outer, inner, classes), with unit stride along classes or inner.
    logits: Tensor
    # A class for each position. A divergence reads only whether the position is ignored.
    target: Tensor | None = None
    # Probabilities, or a teacher's logits, with the shape and innermost dimension of the logits.
    soft_target: Tensor | None = None
    weight: Tensor | None = None  # by class, over the whole vocabulary
    # Multiplies a kept position's loss, gradient and share of the mean's divisor; not its stats.
    sample_weight: Tensor | None = None
    denominator: Tensor | None = None  # divides the reduced loss and the gradient


class Options(NamedTuple):
    task: int = CROSS_ENTROPY
    ignore_index: int = -100
    class_offset: int = 0
    total_classes: int = 0  # 0 when the logits hold the whole vocabulary
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    z_loss: float = 0.0
    beta: float = 0.0  # this and the rest are for divergences
    one_minus_beta: float = 1.0  # kept apart, since taking it from 1 again would lose a tiny beta
    teacher_scale: float = 1.0
    teacher_softcap: float = 0.0
    temperature: float = 1.0  # has divided the scales and caps, so no kernel reads it


class Results(NamedTuple):
    """The statistics are of u, where the logit is gain * u: see docs/mathematics.md.

    Their rows are, for cross-entropy: max, excess, mass, gap. For token statistics: max, excess,
    entropy sum, 0. For a divergence: max, sum and divergence from the mixture M, first the
    student's and then the teacher's, so that swapping the halves swaps the roles.
    The excess is the sum less 1.
    """

    # 0-d if reduced, else (positions). Token statistics: log_prob, entropy and logsumexp in rows.
    value: Tensor
    stats: Tensor  # (rows, positions): all that backward needs besides the inputs
    mean_divisor: Tensor | None = None  # of a mean that was given no denominator
    prediction: Tensor | None = None
    gradient: Tensor | None = None


class Upstream(NamedTuple):
    """The gradient from above, for a backend in Python."""

    given: Tensor | float  # 0-d, or shaped like the unreduced value, in any of the kernels' dtypes
    saved_guess: Tensor | None = None  # `given` is a guess: round it to this, and copy it here
    expected: Tensor | None = None  # if equal to `given`, the gradient is written already
    seen: Tensor | None = None  # receives `given`, as the next step's guess


def with_roles_swapped(options: Options) -> Options:
    """A divergence has the same value with its two sides exchanged, and 1 - beta."""
    return replace(
        options,
        beta=options.one_minus_beta,
        one_minus_beta=options.beta,
        logit_scale=options.teacher_scale,
        softcap=options.teacher_softcap,
        teacher_scale=options.logit_scale,
        teacher_softcap=options.softcap,
    )


def gain_of(options: Options) -> float:
    return options.softcap if options.softcap > 0 else options.logit_scale


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_code(dtype: torch.dtype | None) -> int:
    """For the operators. 0 means the statistics' dtype, which serves for all but 16-bit ones."""
    return KERNEL_DTYPES.index(dtype) if dtype in KERNEL_DTYPES else 0


def header_length(dtype: torch.dtype) -> int:
    return len(HEADER) * 8 // dtype.itemsize


def statistics_rows(task: int) -> int:
    return 6 if task == DIVERGENCE else 4


def real_classes(options: Options, width: int) -> int:
    """How many of this many columns, from the class offset on, are not padding."""
    if not options.total_classes:
        return width
    return max(0, min(width, options.total_classes - options.class_offset))
