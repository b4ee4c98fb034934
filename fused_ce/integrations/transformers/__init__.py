"""The fused losses for Hugging Face models."""

import functools
import inspect
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._logits.cross_entropy import cross_entropy
from . import _deferred, _released
from ._bypass import EVALUATING, NO_LABELS, BypassWatch
from ._labels import Labels, mark
from ._lazy_logits import LazyLogits, without_logits
from ._step import KEEP_LOGITS, LEAVE_UNFUSED, Step, refusal
from ._subclass import change_class, is_wrapped, subclass
from ._tracing import expose_loss

__all__ = ["causal_lm_loss", "fuse_lm_head", "fuse_loss"]

_released.register_old_modules()


def fuse_loss(model: Any, *, label_smoothing: float = 0.0, z_loss: float = 0.0) -> Any:
    """Fuses the cross-entropy that `model` computes against its `labels`, and keeps the logits.

    A model that computes none raises `NotImplementedError`, here or at its first call with labels.
    Changes `model`, which may be a PEFT model, and returns it.
    """
    return _fuse(model, _Settings("fuse_loss", label_smoothing, z_loss))


def fuse_lm_head(
    model: Any, *, label_smoothing: float = 0.0, z_loss: float = 0.0, evaluation: bool = False
) -> Any:
    """Makes training with labels build no logits, so that the output's `logits` is None.

    With `evaluation`, so does evaluation with labels. Generation and checkpoints stay as they
    were. A model whose loss is not a cross-entropy on a linear head raises `NotImplementedError`,
    here or at its first step. Changes `model`, which may be a PEFT model, and returns it.
    """
    return _fuse(model, _Settings("fuse_lm_head", label_smoothing, z_loss, evaluation))


def causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    expected_grad: float | Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The low-level hook for `model.loss_function`. Returns float32 with no float32 copy.

    It always shifts `labels`, and cannot tell whether the model calls it: prefer `fuse_loss`. Give
    the keyword-only options through `functools.partial`. `kwargs` takes whatever else the model's
    forward passes on.
    """
    if vocab_size is not None and logits.shape[-1] != vocab_size:
        raise ValueError(f"the logits have {logits.shape[-1]} classes, not vocab_size={vocab_size}")
    loss: Any = cross_entropy
    target = labels if shift_labels is None else shift_labels
    if isinstance(target, Labels):
        loss, target = target.step.cross_entropy, target.plain
    if shift_labels is None:
        target = F.pad(target[..., 1:], (0, 1), value=ignore_index)
    target = target.to(logits.device).reshape(logits.shape[:-1])
    if num_items_in_batch is not None and not isinstance(num_items_in_batch, Tensor):
        # As a tensor, 0 gives NaN as it does in transformers, not an error.
        num_items_in_batch = torch.full((), num_items_in_batch, device=logits.device)
    options: dict[str, Any] = {
        "dim": -1,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "denominator": num_items_in_batch,
        "out_dtype": torch.float32,
    }
    if isinstance(logits, LazyLogits):
        return logits.cross_entropy(target, **options)
    return loss(logits, target, expected_grad=expected_grad, **options)


class _Settings(NamedTuple):
    function: str
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    evaluation: bool = False


def _fuse(model: Any, settings: _Settings) -> Any:
    from transformers import PreTrainedModel

    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(
            f"{settings.function} needs a transformers model, not {type(inner).__name__}"
        )
    _check_options(settings)
    heads = _deferred.find_heads(inner)[1] if settings.function == "fuse_lm_head" else None
    _check_model(inner, settings.function, heads)

    for head in heads or []:
        _deferred.make_deferring(head)
    for kind in {type(module) for module in inner.modules()}:  # any of them may compute the loss
        expose_loss(kind)
    if not hasattr(type(inner), "_fused_ce_settings"):
        change_class(inner, _fused_class(inner.__class__))
    inner._fused_ce_settings = settings
    if inner._fused_ce_watch is None:
        inner._fused_ce_watch = BypassWatch(settings.function, type(inner).__name__)
        if inner.base_model is not inner:
            inner.base_model.register_forward_hook(inner._fused_ce_watch)
    inner._fused_ce_watch.function = settings.function
    if model is not inner:
        _hand_down_hook(model)
        model.register_forward_pre_hook(_hand_down_hook)
    return model


def _check_options(settings: _Settings) -> None:
    for name, limit in (("label_smoothing", 1.0), ("z_loss", torch.finfo().max)):
        value = getattr(settings, name)
        if not isinstance(value, Real) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        if not 0.0 <= float(value) <= limit:
            raise ValueError(f"{name} must be from 0 to {limit:g}, not {value}")
    if not isinstance(settings.evaluation, bool):
        raise TypeError(f"evaluation must be a bool, not {type(settings.evaluation).__name__}")


def _check_model(model: Any, function: str, heads: list[Any] | None) -> None:
    kind = type(model)
    if "labels" not in inspect.signature(kind.forward).parameters:
        advice = "Compute the loss yourself, with fused_ce.cross_entropy"
        raise refusal(function, kind, "its forward takes no labels", advice)
    if not hasattr(kind, "_fused_ce_settings") and is_wrapped(model):
        advice = "Fuse it first, before accelerator.prepare or a trainer wraps it"
        raise refusal(function, kind, "its forward is already wrapped", advice)
    if heads is not None and not heads:
        raise refusal(
            function, kind, "it has no linear head as wide as its vocabulary", KEEP_LOGITS
        )
    if any(not _deferred.is_deferring(h) and is_wrapped(h) for h in heads or []):
        raise refusal(function, kind, "its head's forward is wrapped", KEEP_LOGITS)


def _hook_options(loss_function: Any) -> dict[str, Any] | None:
    """The keywords given to `causal_lm_loss`, or None for any other function."""
    if isinstance(loss_function, functools.partial) and loss_function.func is causal_lm_loss:
        return loss_function.keywords
    return {} if loss_function is causal_lm_loss else None


def _hand_down_hook(wrapper: Any, args: Any = None) -> None:
    """A PEFT model keeps an attribute that is set on it, where the model inside never sees it."""
    hook = wrapper.__dict__.get("loss_function")
    if _hook_options(hook) is not None:
        wrapper.get_base_model().loss_function = hook


def _stock_loss(
    step: Step,
    shifts: bool,
    logits: Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' causal and masked losses, without their float32 copy of the logits."""
    labels, shift_labels = mark(labels, step), mark(shift_labels if shifts else labels, step)
    if logits.shape[-1] != vocab_size:
        logits = logits.view(-1, vocab_size)
    return causal_lm_loss(logits, labels, None, num_items_in_batch, ignore_index, shift_labels)


def _new_step(model: Any) -> Step | None:
    settings = model._fused_ce_settings
    options = {"label_smoothing": float(settings.label_smoothing), "z_loss": float(settings.z_loss)}
    step = Step(settings.function, type(model), options)
    hook = _hook_options(getattr(model, "_loss_function", None))
    if hook is not None:
        if getattr(model, "loss_type", None) == "ForMaskedLM":
            cause = "its loss_function is causal_lm_loss, which would shift its labels"
            step.refuse(cause, f"Remove that, and give its options to {settings.function}")
        # Its options apply even if this model never calls its loss_function.
        step.options = step.merge({name: hook.get(name, 0.0) for name in options})
    if settings.function == "fuse_loss":
        return step
    if model.training or settings.evaluation:
        return _deferred.HeadStep(model, step.options)
    # The loss means the same in evaluation, where it keeps the logits.
    return step if any(step.options.values()) else None


def _check_reached(step: Step, output: Any) -> None:
    if step.reached:
        return
    if isinstance(output, dict) and output.get("loss") is None:
        step.refuse("it computes no loss from its labels", LEAVE_UNFUSED)
    if isinstance(step, _deferred.HeadStep):
        step.refuse("its loss does not come from a plain linear head", KEEP_LOGITS)
    cause = "it calls no cross-entropy with its labels, or torch.compile hides the call"
    step.refuse(cause, f"{LEAVE_UNFUSED}, or compile only its layers")


def _new_fused(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_fused_class(base))


@functools.cache
def _fused_class(base: Any) -> Any:
    """A subclass, not hooks: adapters call forward directly, and replicas copy instance state."""
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    expose_loss(base)
    labels_at = list(inspect.signature(base.forward).parameters).index("labels") - 1
    get_loss_function = base.loss_function.fget  # torch 2.13 cannot trace this lookup

    def run_keeping_logits(self: Any, step: Step, args: Any, kwargs: Any) -> Any:
        args = [mark(value, step) if i == labels_at else value for i, value in enumerate(args)]
        marked = {k: mark(v, step) for k, v in kwargs.items() if k in ("labels", "shift_labels")}
        self._fused_ce_step = step
        try:
            return base.forward(self, *args, **{**kwargs, **marked})
        finally:
            self._fused_ce_step = None

    def run_without_logits(self: Any, step: _deferred.HeadStep, args: Any, kwargs: Any) -> Any:
        for head in step.heads:
            _deferred.make_deferring(head)  # it may be new: resized, or given an adapter
            head.fused_step = step
        try:
            return without_logits(base.forward(self, *args, **kwargs))
        finally:
            for head in step.heads:
                head.fused_step = None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        step = None if labels is None else _new_step(self)
        if labels is None and not self.training:
            return base.forward(self, *args, **kwargs)
        if self._fused_ce_watch is None:  # from an older pickle
            self._fused_ce_watch = BypassWatch("fuse_lm_head", base.__name__)
        watch = self._fused_ce_watch
        watch.in_forward = True
        try:
            if step is None:
                output = base.forward(self, *args, **kwargs)
            elif isinstance(step, _deferred.HeadStep):
                output = run_without_logits(self, step, args, kwargs)
            else:
                output = run_keeping_logits(self, step, args, kwargs)
        finally:
            watch.in_forward = False
        if step is None:
            watch.watch(output, NO_LABELS if labels is None else EVALUATING)
        else:
            _check_reached(step, output)
            if torch.is_grad_enabled():
                watch.note_loss()
        return output

    def loss_function(self: Any) -> Any:
        chosen, step = get_loss_function(self), self._fused_ce_step
        if step is not None and (chosen is ForCausalLMLoss or chosen is ForMaskedLMLoss):
            return functools.partial(_stock_loss, step, chosen is ForCausalLMLoss)
        return chosen

    # Trainer chooses its dataset's columns by this signature.
    forward.__signature__ = inspect.signature(base.forward)  # type: ignore[attr-defined]
    return subclass(
        base,
        _new_fused,
        forward=forward,
        loss_function=property(loss_function, base.loss_function.fset),
        _fused_ce_settings=_Settings("fuse_lm_head"),
        _fused_ce_step=None,
        _fused_ce_watch=None,
    )
