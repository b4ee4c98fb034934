"""From a call on logits to its plan, which `explain` reads too.

A plan follows from plain values that describe the call, so `look_up` works each one out only once.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_compiling

from .._autograd import PLAIN_TYPES, SUBCLASS_REASON, transform_in_progress
from .._compat import has_saved_tensor_hooks, surely
from .._device import policy_for
from .._kernels.arguments import REDUCTIONS, Options, dtype_code, statistics_dtype
from .._kernels.backends import BACKENDS
from .._kernels.choice import (
    FIRST_USE_IN_CAPTURE,
    choose_given,
    forced_backend,
    why_no_kernel_takes,
)
from .._kernels.library import encode
from .._kernels.schemas import Operators
from .._kernels.self_check import Capturing
from .._layout import folded_shape, without
from .._parallel.exchange import Shard

# Beyond these, the kernels gain more from flat positions than the view costs.
_MOST_SEQUENCES, _MOST_UNFLATTENED_LOGITS = 64, 1 << 16


class Spec(NamedTuple):
    """All that a plan may depend on in a tensor."""

    kind: type
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for a subclass, or a sparse tensor
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Mode(NamedTuple):
    """All that a plan may depend on in torch's state and ours."""

    compiling: bool
    grad_enabled: bool
    has_hooks: bool  # on saved tensors, as for checkpointing or offloading
    transform: str | None  # a feature that needs to see plain torch operations
    forced_backend: str | None


class Path(enum.Enum):
    OPERATORS = enum.auto()  # our autograd function, on any backend
    COMPOSED = enum.auto()  # differentiable torch operations
    STOCK = enum.auto()  # torch's own loss


class Plan(NamedTuple):
    """All of a call but its tensors."""

    path: Path
    backend: str
    reason: str
    options: Options
    reduction: str
    dtype: torch.dtype  # of the result
    axis: int = 0  # of the classes
    positions: tuple[int, ...] = ()
    folded_shape: tuple[int, ...] | None = None
    is_prepared: bool = False  # the tensors are as the operators take them
    by_targets: bool = False  # token statistics by targets.py, for K targets or a shard
    group: str | None = None  # over which the classes are split
    inplace: bool = False
    two_pass: bool = False
    copies_on_write: bool = False  # as the device's policy says
    # Where forward and backward are one operator each: those, with their constant arguments.
    direct: "tuple[Operators, str, int, int] | None" = None
    # These differ between the calls of one plan.
    aliases: int = 0  # for an in-place gradient: see _inplace.py
    sample: Tensor | None = None  # of such logits, by which a change to them shows
    guess: float | Tensor | None = None  # of the upstream gradient, in two-pass mode
    learns_guess: bool = False  # so backward writes the real one over it


def describe(value: Any) -> Any:
    """The fields of `Spec`, in a bare tuple since that is quicker; or the type of a non-tensor."""
    kind = type(value)
    if kind in PLAIN_TYPES and value.layout is strided:
        return kind, value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if isinstance(value, Tensor):
        return kind, value.shape, None, value.dtype, value.device, value.requires_grad
    return None if value is None else kind


def spec_of(described: Any) -> Spec | None:
    return Spec(*described) if isinstance(described, tuple) else None


@functools.lru_cache(maxsize=1024, typed=True)
def _known_plan(planner: Callable[..., Plan], mode: tuple[Any, ...], *described: Any) -> Plan:
    plan = planner(Mode(*mode), *described)
    if plan.reason == FIRST_USE_IN_CAPTURE:
        raise Capturing
    return plan


forget_plans = _known_plan.cache_clear  # after a change to a backend's record or a device's policy


def look_up(planner: Callable[..., Plan], *described: Any) -> Plan:
    """`planner(mode, *described)`, which must depend on nothing else."""
    compiling = is_compiling()
    has_hooks = not compiling and has_saved_tensor_hooks()
    mode = compiling, is_grad_enabled(), has_hooks, transform_in_progress(), forced_backend()
    if not compiling:
        try:
            return _known_plan(planner, mode, *described)
        except (TypeError, Capturing):  # no hash, a plan for one call, or the planner's own error
            pass
    return planner(Mode(*mode), *described)


def _fallback_reason(
    mode: Mode, logits: Spec, operands: list[Spec], constants: list[Spec]
) -> str | None:
    for each in (logits, *operands):
        # The torch backend's operators work in float64 for logits in float64.
        is_limited = each.dtype.is_floating_point and logits.dtype != torch.float64
        if is_limited and (reason := why_no_kernel_takes(each.dtype)):
            return reason
    if any(each.kind not in PLAIN_TYPES for each in (logits, *operands, *constants)):
        return SUBCLASS_REASON
    if not mode.transform and mode.grad_enabled and any(x.requires_grad for x in constants):
        return "the kernels give no gradient for the target, weight or denominator"
    return mode.transform


def _lacks_kernels(device: torch.device) -> bool:
    return all(b.probe(device) for b in BACKENDS.values() if device.type in b.preferred_on)


def _too_small_for_blocks(logits: Spec, axis: int) -> bool:
    """A CPU's softmax loses small terms from a long float32 sum, so those stay in blocks.

    Forcing a backend never changes the answer, so a checkpoint's replay saves the same tensors.
    """
    policy = policy_for(logits.device)
    if math.prod(logits.shape) > policy.few_elements:
        return False
    is_accurate = policy.asynchronous or logits.shape[axis] <= 16
    return logits.dtype == torch.float64 or (is_accurate and _lacks_kernels(logits.device))


def _is_contiguous(spec: Spec | None, dtype: torch.dtype) -> bool:
    if spec is None:
        return True
    strides = tuple(math.prod(spec.shape[i + 1 :]) for i in range(len(spec.shape)))
    return spec.strides == strides and spec.dtype == dtype and not spec.requires_grad


def _needs_no_view(logits: Spec, axis: int, folded: tuple[int, ...] | None, reduction: str) -> bool:
    """The operators also take (batch, time, classes). On a small one, flattening costs the most."""
    shape = logits.shape
    if len(shape) == 3 and axis == 2 and reduction != "none":
        is_contiguous = logits.strides == (shape[1] * shape[2], shape[2], 1)
        is_small = shape[0] <= _MOST_SEQUENCES and math.prod(shape) <= _MOST_UNFLATTENED_LOGITS
        return is_contiguous and is_small and min(shape) > 1
    return folded == shape and len(shape) == 2 and axis == 1


def route(
    mode: Mode,
    options: Options,
    logits: Spec,
    axis: int,
    reduction: str,
    dtype: torch.dtype,
    *,
    target: Spec | None = None,
    probabilities: Spec | None = None,
    teacher: Spec | None = None,
    weight: Spec | None = None,
    others: tuple[Spec | None, ...] = (),
    has_denominator: bool = False,
    by_targets: bool = False,
    group: str | None = None,
    inplace: bool = False,
    has_guess: bool = False,
) -> Plan:
    """For checked arguments. `others` get no gradient."""

    def given(*specs: Spec | None) -> list[Spec]:
        return [spec for spec in specs if spec is not None]

    def plan(path: Path, backend: str, reason: str, **fields: Any) -> Plan:
        positions = without(logits.shape, axis)
        return Plan(path, backend, reason, options, reduction, dtype, axis, positions, **fields)

    size = math.prod(logits.shape)
    is_empty = surely(size == 0)
    if is_empty and group is None:
        return plan(Path.COMPOSED, "torch", "the input is empty, so there is no kernel to run")
    if group is None:
        operands = given(probabilities, teacher, weight)
        constants = given(target, probabilities, weight, *others)
        if reason := _fallback_reason(mode, logits, operands, constants):
            return plan(Path.COMPOSED, *choose_given(mode.forced_backend, logits.device, reason))
    reason = why_no_kernel_takes(logits.dtype)
    name, reason = choose_given(mode.forced_backend, logits.device, reason)
    backend = BACKENDS[name]
    # The compiler fuses torch operations better than the torch backend can.
    may_compose = not backend.has_kernels and group is None
    if may_compose and (mode.compiling or _too_small_for_blocks(logits, axis)):
        return plan(Path.COMPOSED, name, reason)

    assert logits.strides is not None
    shape = None if is_empty else folded_shape(logits.shape, logits.strides, axis)
    fields: dict[str, Any] = {"folded_shape": shape, "by_targets": by_targets, "group": group}
    # The compiler plans its own buffers. Hooks are there to free memory, and hide who else uses it.
    if mode.compiling or mode.has_hooks:
        return plan(Path.OPERATORS, name, reason, **fields)
    inplace = inplace and (backend.has_kernels or group is not None)
    two_pass = (
        has_guess
        and mode.grad_enabled
        and logits.requires_grad
        and reduction != "none"
        and size * logits.dtype.itemsize >= backend.least_two_pass_bytes
    )
    is_direct = not (by_targets or group is not None or inplace or two_pass or teacher)
    is_prepared = (
        _needs_no_view(logits, axis, shape, reduction)
        and _is_contiguous(target, torch.int64)
        and _is_contiguous(weight, statistics_dtype(logits.dtype))
        and (probabilities is None or probabilities.strides == logits.strides)
        and not (teacher or given(*others) or has_denominator or inplace or two_pass)
    )
    direct = backend.operators, encode(*options), REDUCTIONS.index(reduction), dtype_code(dtype)
    fields |= {"is_prepared": is_prepared, "direct": direct if is_direct else None}
    fields |= {"copies_on_write": policy_for(logits.device).copies_on_write}
    return plan(Path.OPERATORS, name, reason, inplace=inplace, two_pass=two_pass, **fields)


def _plan_checked(mode: Mode, how: tuple[Any, ...], *described: Any) -> Plan:
    options, axis, reduction, dtype, group, by_targets, inplace = how
    logits, teacher, *others = cast(list[Spec], [spec_of(each) for each in described])
    rest = {"teacher": teacher, "group": group, "by_targets": by_targets, "inplace": inplace}
    return route(mode, options, logits, axis, reduction, dtype, others=(*others,), **rest)


def plan_checked(
    options: Options,
    input: Tensor,
    axis: int,
    reduction: str,
    dtype: torch.dtype,
    *constants: object,
    teacher: Tensor | None = None,
    shard: Shard | None = None,
    count: int = 0,
    inplace: bool = False,
) -> Plan:
    """For the losses that check their own arguments. Token statistics have `count` targets."""
    group, by_targets = None if shard is None else shard.group, count > (1 if shard is None else 0)
    described = [describe(each) for each in (input, teacher, *constants)]
    how = (options, axis, reduction, dtype, group, by_targets, inplace)
    return look_up(_plan_checked, how, *described)
