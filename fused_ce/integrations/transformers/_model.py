"""Puts a fusion on a model and takes it off, and runs the forward of a fused model."""

import copyreg
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import remove_forward_hooks
from . import _sharding
from ._foreign import is_foreign, name_in_transformers, package_of
from ._head import begin_step, find_heads, hook_heads
from ._labels import Labels, mark_labels, unmarked
from ._lazy_logits import compute_kept_logits
from ._loss import check_hook, fused_stock_loss
from ._output import METRICS, finish_output
from ._step import Fusion, HeadStep, Settings, Step, keep_for_replay, set_thread_state, thread_state
from ._tracing import expose_loss
from ._warnings import EVALUATING, NO_LABELS, OTHER_LOSS

# Where an instance may hold a forward. accelerate keeps the one that it wraps under the last two.
_FORWARDS = ("_old_forward", "_original_forward", "forward")


def refusal(function: str, model_class: type, cause: str, advice: str) -> NotImplementedError:
    name = f"{model_class.__name__} ({model_class.__module__}.{model_class.__qualname__})"
    return NotImplementedError(f"{function} cannot fuse {name}: {cause}. {advice}.")


def labels_position(model_class: type) -> float | None:
    """Where `labels` stands among the arguments: at infinity if only by name, None if nowhere."""
    by_position = True
    for kind in model_class.__mro__:
        if "forward" not in vars(kind):
            continue
        parameters = list(inspect.signature(vars(kind)["forward"]).parameters.values())[1:]
        kinds = {parameter.kind for parameter in parameters}
        for position, parameter in enumerate(parameters):
            if parameter.name == "labels":
                by_position = by_position and parameter.kind is not parameter.KEYWORD_ONLY
                return position if by_position else float("inf")
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            return None
        # It is taken to pass its arguments on to its base class.
        by_position = by_position and inspect.Parameter.VAR_POSITIONAL in kinds
    return None


def attach(model: Any, settings: Settings) -> None:
    """Replaces any earlier fusion."""
    heads = find_heads(model)[1] if settings.function == "fuse_lm_head" else []
    backbones = {model.base_model, model.get_decoder()} - {model, None}
    detach(model)
    expose_loss(model, {type(module) for module in model.modules()})  # any may compute the loss
    hook_heads(heads)
    _change_class(model, fused_class(model.__class__))
    for name in _FORWARDS:
        forward = vars(model).get(name)
        if forward is not None and getattr(forward, "__func__", None) is not type(model).forward:
            setattr(model, name, _FusedForward(model, forward))
    model._fused_ce = Fusion(settings, type(model).__name__)
    for backbone in backbones:
        backbone.register_forward_hook(model._fused_ce)


def detach(model: nn.Module) -> None:
    """Takes all that is ours off a module and those within it."""
    for module in model.modules():
        remove_forward_hooks(module, lambda hook: package_of(hook) == "fused_ce")
        vars(module).pop("_fused_ce", None)
        for name in _FORWARDS:
            if isinstance(forward := vars(module).get(name), _FusedForward):
                setattr(module, name, forward.stock)
        _sharding.cover_product(module)
        if hasattr(type(module), "_fused_ce"):
            _change_class(module, _stock_class(type(module)))
            expose_loss(module, set())


def _change_class(model: nn.Module, new: Any) -> None:
    """accelerate keeps the bound forward, and puts it on the model when its wrapper is removed."""
    old = type(model).forward
    model.__class__ = new
    for name in _FORWARDS:
        if getattr(vars(model).get(name), "__func__", None) is old:
            setattr(model, name, types.MethodType(new.forward, model))


def _stock_class(kind: Any) -> Any:
    """Without the fused class, from which another tool, such as FSDP, may have derived its own."""
    if "_fused_ce" in vars(kind):
        return kind.__base__
    if not hasattr(kind, "_fused_ce"):
        return kind
    bases = tuple(_stock_class(base) for base in kind.__bases__)
    return type(kind.__name__, bases, dict(vars(kind)))


def new_fused(base: Any) -> Any:
    """Pickles name this function."""
    model = object.__new__(fused_class(base))
    expose_loss(model, {base})
    return model


@functools.cache
def _metaclass(base: type) -> Any:
    """A fused class has the name of its base, so pickle has to be told how to find it."""
    meta = type("Fused", (base,), {})
    copyreg.pickle(
        meta, lambda x: (fused_class, x.__bases__) if "_fused_ce" in vars(x) else x.__name__
    )
    return meta


@functools.cache
def fused_class(base: Any) -> Any:
    """A subclass, not hooks: adapters call forward directly, and replicas copy instance state.

    It has the same name, which checkpoints record.
    """
    labels_at = labels_position(base)

    @functools.wraps(base.__init__)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is fused:  # as in `type(model).from_pretrained(...)`
            self.__class__ = base
        base.__init__(self, *args, **kwargs)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _run(self, functools.partial(base.forward, self), labels_at, args, kwargs)

    def extra_repr(self: Any) -> str:
        fusion = self._fused_ce
        lines = (base.extra_repr(self), "" if fusion is None else fusion.settings.describe())
        return "\n".join(line for line in lines if line)

    # Trainer chooses its dataset's columns by this signature.
    forward.__signature__ = inspect.signature(base.forward)  # type: ignore[attr-defined]
    members = {
        "__init__": init,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": lambda self, protocol: (new_fused, (base,), self.__getstate__()),
        "_fused_ce": None,
        "_fused_ce_labels_at": labels_at,
        "extra_repr": extra_repr,
        "forward": forward,
    }
    if isinstance(base.loss_function, property):  # a method of the model's own is left alone
        get_loss_function: Any = base.loss_function.fget  # torch 2.13 cannot trace this

        def loss_function(self: Any) -> Any:
            chosen = get_loss_function(self)
            if (name := name_in_transformers(chosen)) in ("ForCausalLMLoss", "ForMaskedLMLoss"):
                return functools.partial(fused_stock_loss, chosen, name == "ForCausalLMLoss")
            return chosen

        members["loss_function"] = property(loss_function, base.loss_function.fset)
    fused: Any = _metaclass(base.__class__)(base.__name__, (base,), members)
    return fused


class _FusedForward:
    """Goes around a forward that was set on the instance, and may never call that of the class."""

    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        self.model, self.stock = model, stock
        # accelerate unwraps a forward until it comes to the one that it has kept.
        self.__wrapped__ = vars(model).get("_original_forward", stock)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels_at = getattr(self.model, "_fused_ce_labels_at", None)
        return _run(self.model, self.stock, labels_at, args, kwargs)


def _run(model: Any, stock: Callable[..., Any], labels_at: Any, args: Any, kwargs: Any) -> Any:
    fusion = getattr(model, "_fused_ce", None)
    if fusion is None:
        return stock(*args, **kwargs)
    by_position = len(args) > labels_at
    labels = args[labels_at] if by_position else kwargs.get("labels")
    has_begun = isinstance(labels, Labels) and not labels.step.is_over()  # further out
    labels = unmarked(labels) if isinstance(labels, Tensor) else None
    is_inference = labels is None and not torch.is_grad_enabled() and thread_state()[0] is None
    if has_begun or is_inference or type(labels).__name__ == "FakeTensor":  # that has no result
        return stock(*args, **kwargs)

    step = None if labels is None else _new_step(model, fusion)
    if step is not None:
        marked, shifted = mark_labels(step, labels, unmarked(kwargs.get("shift_labels")))
        if by_position:
            args = (*args[:labels_at], marked, *args[labels_at + 1 :])
        ours = {"labels": marked, "shift_labels": shifted}
        kwargs = {name: ours.get(name, value) for name, value in kwargs.items()}
    outer = thread_state()
    set_thread_state(fusion, step)
    try:
        output = stock(*args, **kwargs)
    finally:
        set_thread_state(*outer)
        if step is not None:
            step.returned = True
        if isinstance(step, HeadStep):
            step.leave_mode()  # an interrupt skips the head's hook

    if step is None or labels is None:
        if model.training or not torch.compiler.is_compiling():
            fusion.reporter.watch(output, NO_LABELS if labels is None else EVALUATING)
        return output
    if not step.reached:
        _report_no_loss(model, step, labels)
    if isinstance(step, HeadStep):
        output = finish_output(step, output, labels)
        _finish_head_step(step, (args, kwargs), output)
    if step.reached:
        fusion.reporter.watch(output, OTHER_LOSS)
    return output


def _new_step(model: Any, fusion: Fusion) -> Step | None:
    settings = fusion.settings
    check_hook(model, settings.function)
    if settings.function == "fuse_lm_head" and (model.training or settings.evaluation):
        return begin_step(model)
    # The loss means the same in evaluation, where a fused head keeps the logits.
    if settings.function == "fuse_loss" or settings.loss_options():
        return Step(fusion, is_foreign(model))
    return None


def _report_no_loss(model: Any, step: Step, labels: Tensor) -> None:
    """The model has run its own code. That is right, unless an option was to change its loss."""
    settings, reporter = step.fusion.settings, step.fusion.reporter
    reporter.loss_trained = True  # there is no loss against the labels to go around
    if not step.compiled and not (labels >= 0).any():  # so it may skip its loss
        return
    cause = "it calls no cross-entropy whose targets can be traced to its labels"
    cause += ", or torch.compile hides the call (compile only its layers)" * step.compiled
    if options := " and ".join(settings.loss_options()):
        raise refusal(settings.function, type(model), cause, f"Leave out {options}")
    if not step.reached_other:
        reporter.no_effect(cause)


def _finish_head_step(step: HeadStep, inputs: Any, output: Any) -> None:
    if not step.deferred and step.reached:
        step.fall_back("its head is no product of plain matrices: it may be quantised")
    if torch.compiler.is_compiling():
        return
    compute_kept_logits(step)
    step.fusion.used_logits_after_loss = step.used_logits_after_loss
    if step.checkpointed:
        keep_for_replay(step, inputs, output)


def hook_wrapper(wrapper: nn.Module) -> None:
    remove_forward_hooks(wrapper, lambda hook: package_of(hook) == "fused_ce")
    wrapper.register_forward_hook(_after_wrapper, with_kwargs=True)


def _after_wrapper(wrapper: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """PEFT keeps a loss function to itself, and may put virtual tokens before the labels."""
    fusion = getattr(wrapper, "_fused_ce", None)  # PEFT looks it up in the model inside
    labels = kwargs.get("labels")
    if fusion is None or not isinstance(labels, Tensor):
        return
    check_hook(wrapper, fusion.settings.function)
    for name in METRICS if isinstance(output, dict) else ():
        if name in output and output[name].shape[-1] > labels.shape[-1]:
            output[name] = output[name][..., -labels.shape[-1] :]
