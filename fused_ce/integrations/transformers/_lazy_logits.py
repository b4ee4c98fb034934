"""Stands in for a model's logits up to its loss, and computes them if anything else needs them.

A stand-in knows its logits in two ways: the linear loss takes its form, and its tape computes them.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch

from ..._compat import (
    VIEW_BASE,
    is_called_by_compiler,
    keeping_version,
    replace,
    root_of,
    tensor_without_data,
)
from . import _sharding
from ._arguments import LOSSES, bind_loss, instances, name_of, replaced
from ._form import CASTS, IN_PLACE, VIEWS, Form, evaluate, follow, linear_loss, shape_of
from ._labels import Labels, origins_of, unmarked
from ._step import HeadStep
from ._tape import Slot, Tape, count_changes

PLAIN_TYPES = (Tensor, nn.Parameter, nn.Buffer)  # the last is a type only to the compiler
# What the logits' shape, dtype and device can answer.
_METADATA = (
    "__len__", "device", "dim", "dtype", "element_size", "is_complex", "is_cpu", "is_cuda",
    "is_floating_point", "is_meta", "is_nested", "is_quantized", "is_sparse", "layout", "ndim",
    "ndimension", "numel", "shape", "size",
)  # fmt: skip


class LazyLogits(Tensor):
    """A tensor to all who ask, with no data of its own. Every call from Python comes here."""

    slot: Slot
    tape: Tape

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        found = instances(LazyLogits, (args, kwargs))
        first = found[0]
        if is_called_by_compiler():  # its guards read the tensor as it really is
            with _as_plain_tensor(first):
                return function(*args, **kwargs)
        if name in _METADATA:
            slot = first.slot
            return function(slot.blank if slot.value is None else slot.value, *args[1:], **kwargs)
        if name in LOSSES:
            logits, target, options = bind_loss(*args, **kwargs)
            if logits is first and len(found) == 1:
                loss = skipping_loss(name, logits, target, min(1, logits.dim() - 1), options)
                return function(*_values(args), **_values(kwargs)) if loss is None else loss
        elif all(each.slot.form is not None for each in found):
            result = _without_logits(name, function, found, args, kwargs)
            if result is not NotImplemented:
                return result
        return _with_logits(name, function, found, args, kwargs)


class _EagerLogits(LazyLogits):
    """Also serves TorchScript, vmap and C++, which call no Python. The compiler cannot trace it."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def data(logits: LazyLogits) -> Tensor:  # autograd has already taken its link
            with enable_reentrant_dispatch():
                value = compute(logits, "it passes them to TorchScript, vmap or C++ code")
            return value.detach().contiguous()

        kwargs = kwargs or {}
        in_place = function.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls)
        if in_place or isinstance(kwargs.get("out"), cls):
            raise RuntimeError(
                "fuse_lm_head cannot follow TorchScript or C++ code that changes the logits in "
                "place. Give that code logits.clone()"
            )
        return function(*replaced(cls, data, args), **replaced(cls, data, kwargs))


def defer(step: HeadStep, form: Form) -> LazyLogits:
    """Stands in for the head's product."""
    logits = _stand_in(Tape(step, form.weight), form)
    logits.tape.record(torch.ops.aten.linear, form[:3], {}, logits.slot)
    return logits


def _stand_in(tape: Tape, form: Form | None, value: Tensor | None = None) -> LazyLogits:
    like: Any = value if form is None else form
    blank = torch.full((), math.nan, dtype=like.dtype, device=like.device)
    blank = blank.expand(like.shape if form is None else shape_of(form))
    logits: Any
    if torch.compiler.is_compiling():
        logits = blank.as_subclass(LazyLogits)
    else:
        logits = tensor_without_data(_EagerLogits, blank)
        tape.step.stand_ins.append(weakref.ref(logits))
    logits.slot, logits.tape = Slot(form, blank, value), tape
    _link(logits)
    return logits


class _Link(torch.autograd.Function):
    """Gives a stand-in the place of its logits in autograd's graph.

    This serves autograd functions and C++ code, which take their inputs' nodes without asking.
    """

    @staticmethod
    def forward(ctx: Any, logits: Any, form: Form | None, *sources: Any) -> Tensor:
        ctx.form, ctx.tape = form, logits.tape
        ctx.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.form is None:
            return None, None, gradient
        ctx.tape.root().check_unwatched()
        names, wanted = ("hidden", "weight", "bias"), ctx.needs_input_grad[2:]
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that a tied weight gets nothing by way of the hidden states.
            pairs = zip(names, wanted, strict=True)
            aliases = {name: getattr(ctx.form, name)[...] for name, needed in pairs if needed}
            logits = evaluate(replace(ctx.form, **aliases))
            found = torch.autograd.grad(logits, [*aliases.values()], gradient, create_graph=again)
        gradients = dict(zip(aliases, found, strict=True))
        return None, None, *(gradients.get(name) for name in names)


def _link(logits: LazyLogits) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    form, value = logits.slot.form, logits.slot.value
    sources = (value,) if form is None else (form.hidden, form.weight, form.bias)
    version = 0 if value is None else count_changes(value)
    unchanged, logits.slot.version = version == logits.slot.version, version
    with (
        _as_plain_tensor(logits),
        keeping_version(logits) if unchanged else contextlib.nullcontext(),
    ):
        _Link.apply(logits, form, *sources)


@contextlib.contextmanager
def _as_plain_tensor(logits: Tensor) -> Iterator[None]:
    kind, logits.__class__ = type(logits), Tensor
    try:
        yield
    finally:
        logits.__class__ = kind


def _fallback_reason(logits: LazyLogits) -> str | None:
    tape = logits.tape.root()
    if torch.is_grad_enabled() != tape.step.grad_enabled:
        return "it uses them in an autograd function, or with gradients switched on or off"
    if tape.enters_checkpoint():
        return "it passes them into a checkpointed function"
    return tape.step.compiler_cause if torch.compiler.is_compiling() else None


def _without_logits(name: str, function: Any, found: list[Any], args: Any, kwargs: Any) -> Any:
    """An operation's result, or NotImplemented if that takes the logits."""
    logits = found[0]
    slot, tape, form = logits.slot, logits.tape.root(), logits.slot.form
    if name == VIEW_BASE:
        return None
    if name == "requires_grad":
        operands = instances(Tensor, (form.hidden, form.weight, form.bias))
        return tape.step.grad_enabled and any(tensor.requires_grad for tensor in operands)
    if name == "is_contiguous" and len(args) == 1 and not kwargs and form.same_layout:
        return form.hidden.is_contiguous()
    if name == "register_hook" and tape.step.in_fsdp_unit and _sharding.is_fsdp_hook(args[1]):
        # FSDP hooks a unit's output to learn that backward has come. It comes by the operands.
        operands = instances(Tensor, (form, [entry.args for entry in tape.entries]))
        return [each.register_hook(args[1]) for each in operands if each.requires_grad]
    if name == "detach" and tape.step.in_zero_3 and _sharding.is_zero_3_hook():
        return _record(tape, Tensor.view_as, (logits, logits), {}, form)

    if name in ("add", "mul") and len(args) == 2 and args[0] is not logits:
        operands = list(args[:1])
    elif args and args[0] is logits and not instances(LazyLogits, kwargs):
        operands = list(args[1:])
    else:
        return NotImplemented
    operands, tensors = unmarked(operands), instances(Tensor, unmarked((args, kwargs)))
    if (
        any(type(tensor) not in (*PLAIN_TYPES, LazyLogits, _EagerLogits) for tensor in tensors)
        or any(_fallback_reason(each) for each in found)
        or (name in IN_PLACE and slot.has_views)
    ):
        return NotImplemented
    for each in found:
        each.tape.root().check_weights()
    forms = [item.slot.form if isinstance(item, LazyLogits) else item for item in operands]
    if instances(LazyLogits, forms):  # within an index
        return NotImplemented
    result = follow(name, function, form, forms, unmarked(kwargs))
    if result is None:
        return NotImplemented
    if name in CASTS and (result.dtype, result.device) == (form.dtype, form.device):
        copies = any(value is True for value in args[2:])  # `copy`, or `non_blocking` before it
        return NotImplemented if copies else logits

    for each in found:
        tape.absorb(each.tape.root())
    if name in IN_PLACE:
        slot.form = replace(result, dtype=form.dtype)
        tape.record(function, _snapshot(args), {}, slot)
        _link(logits)
        return None if name == "__setitem__" else logits
    view = _record(tape, function, args, kwargs, result)
    if name in VIEWS:
        slot.has_views = view.slot.has_views = True
    return view


def _record(tape: Tape, function: Any, args: Any, kwargs: Any, form: Form) -> LazyLogits:
    result = _stand_in(tape, form)
    tape.record(function, _snapshot(args), _snapshot(kwargs), result.slot)
    return result


def _snapshot(arguments: Any) -> Any:
    """For the tape: a bias or an index may have changed by the time it is replayed."""
    return replaced(
        Tensor,
        lambda tensor: tensor.slot if isinstance(tensor, LazyLogits) else tensor.clone(),
        unmarked(arguments),
    )


def skipping_loss(
    name: str, logits: LazyLogits, target: Any, dim: int, options: dict[str, Any]
) -> Tensor | None:
    """The cross-entropy from the hidden states. If that cannot be, None: use `value_of`."""
    form, tape = logits.slot.form, logits.tape.root()
    step, indices = tape.step, unmarked(target)
    tape.has_loss = True
    step.reached_other = step.reached_other or not isinstance(target, Labels)
    if form is None:
        return None
    positions = shape_of(form)
    classes = positions.pop(form.class_dim)
    fits = (
        type(indices) is Tensor
        and indices.dtype == torch.int64
        and list(indices.shape) == positions
        and (dim - form.class_dim) % form.hidden.dim() == 0
        and form.normalized == (name == "nll_loss")
        and classes > 0
    )
    cause = _fallback_reason(logits)
    if cause or not fits:
        step.fall_back(cause or f"its {name} does not take one index of a class at each position")
        tape.replay()
        return None
    tape.skipped = True
    if step.expects_use_after_loss and not form.normalized:  # which would repeat the product
        step.fell_back = True  # the step before has said why
        tape.replay()
        return None

    tape.check_weights()
    step.gather()
    tape.differentiated = step.grad_enabled
    settings = step.fusion.settings
    options = {**options, **settings.head_options(), "is_only_call": step.take_first_loss()}
    if not isinstance(target, Labels):
        return linear_loss(form, indices, **options).to(form.device)
    options.update(return_stats=step.wants_metrics, trains_stats=step.trains_metrics)
    found = linear_loss(form, indices, **step.merge(options))
    loss, stats = found if step.wants_metrics else (found, None)
    step.note_loss(loss, stats, indices, origins_of(target))
    return loss.to(form.device)


def value_of(logits: LazyLogits) -> Any:
    if logits.slot.value is None:
        logits.tape.root().replay()
    return logits.slot.value


def compute(logits: LazyLogits, cause: str) -> Any:
    """The logits themselves, for a use other than a cross-entropy."""
    tape = logits.tape.root()
    if tape.skipped:
        tape.step.used_logits_after_loss = True
    if tape.skipped or logits.slot.value is None:
        tape.step.fall_back(cause)
    return value_of(logits)


def compute_kept_logits(step: HeadStep) -> None:
    """Stand-ins that outlive the step must not wait until the weight has changed."""
    for logits in step.living_stand_ins():
        compute(logits, "it keeps them beyond its forward")


def _values(arguments: Any) -> Any:
    return replaced(LazyLogits, value_of, arguments)


def _with_logits(name: str, function: Any, found: list[Any], args: Any, kwargs: Any) -> Any:
    for logits in found:
        is_small = logits.slot.form is not None and logits.slot.form.is_small
        cause = f"it applies {name} to them" + ", which are smaller than its head" * is_small
        compute(logits, _fallback_reason(logits) or cause)
    tape = found[0].tape.root()
    watches = name in ("register_hook", "retain_grad") or function is torch.autograd.grad
    if watches:
        tape.watched = True
        if tape.differentiated:
            tape.check_unwatched()
    result = function(*_values(args), **_values(kwargs))
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or name == VIEW_BASE:
        return result
    # A change in place moves the logits in autograd's graph, and every stand-in must move along.
    # So their views are stand-ins too, or else we would not see it.
    for logits in tape.step.living_stand_ins():
        slot = logits.slot
        if slot.value is not None and (watches or slot.version != count_changes(slot.value)):
            with contextlib.suppress(RuntimeError):  # a view that autograd now refuses to all
                _link(logits)
    return replaced(Tensor, lambda tensor: _keep_in_sight(tensor, found), result)


def _keep_in_sight(tensor: Tensor, operands: list[LazyLogits]) -> Tensor:
    for logits in operands:
        value: Any = logits.slot.value
        if tensor is value:
            return logits
        if type(tensor) is Tensor and tensor.requires_grad and root_of(tensor) is root_of(value):
            return _stand_in(logits.tape, None, tensor)
    return tensor
