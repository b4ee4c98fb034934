"""The fused losses for Hugging Face causal language models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._linear.cross_entropy import linear_cross_entropy
from .._logits.cross_entropy import cross_entropy
from ._deferred import DeferredLogits, DeferringLinear, refusal

__all__ = ["causal_lm_loss", "fuse_lm_head"]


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
    """Set as `model.loss_function`. Returns float32 with no float32 copy of the logits.

    Give the keyword-only options through `functools.partial`. `kwargs` takes whatever else the
    model's forward passes on.
    """
    if vocab_size is not None and logits.shape[-1] != vocab_size:
        raise ValueError(f"the logits have {logits.shape[-1]} classes, not vocab_size={vocab_size}")
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    if num_items_in_batch is not None and not isinstance(num_items_in_batch, Tensor):
        # As a tensor, 0 gives NaN as it does in transformers, not an error.
        num_items_in_batch = torch.full((), num_items_in_batch, device=logits.device)
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "denominator": num_items_in_batch,
        "out_dtype": torch.float32,
    }
    if not isinstance(logits, DeferredLogits):
        return cross_entropy(logits, target, dim=-1, expected_grad=expected_grad, **options)
    head = logits.head
    return linear_cross_entropy(
        logits.hidden, head.weight, target, linear_bias=head.bias, **logits.transform(), **options
    )


def _fused_equivalent(model_name: str, loss_function: Any) -> Callable[..., Tensor]:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if loss_function is ForCausalLMLoss:
        return _as_stock
    partial = isinstance(loss_function, functools.partial)
    if (loss_function.func if partial else loss_function) is causal_lm_loss:
        return loss_function
    raise refusal(model_name, "its loss function is not the causal language-model loss")


def _as_stock(*args: Any, **kwargs: Any) -> Tensor:
    """The stock loss drops these keywords, should a caller pass them through the model."""
    return causal_lm_loss(*args, **{**kwargs, "label_smoothing": 0.0, "z_loss": 0.0})


def _check_head(model: Any) -> Any:
    head, name = model.get_output_embeddings(), type(model).__name__
    if type(head) not in (nn.Linear, DeferringLinear):
        raise refusal(name, f"its output layer is {type(head).__name__}, not a plain nn.Linear")
    if "forward" in vars(head):
        raise refusal(name, "its output layer's forward is wrapped, as by a device map")
    return head


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, DeferredLogits) else item for item in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)})


def _new_fused(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_fused_class(base))


@functools.cache
def _fused_class(base: Any) -> Any:
    """A subclass, not hooks: adapters call forward directly, and replicas copy instance state."""
    labels_at = list(inspect.signature(base.forward).parameters).index("labels") - 1
    get_loss_function = base.loss_function.fget  # torch 2.13 cannot trace this lookup

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        if labels is None or not self.training:
            return base.forward(self, *args, **kwargs)
        head = _check_head(self)
        if type(head) is nn.Linear:  # a new head, as after resize_token_embeddings
            head.__class__ = DeferringLinear
        head.defer_for = base.__name__
        try:
            return _without_logits(base.forward(self, *args, **kwargs))
        finally:
            head.defer_for = None

    def loss_function(self: Any) -> Any:
        chosen = get_loss_function(self)
        deferring = getattr(self.get_output_embeddings(), "defer_for", None) is not None
        return _fused_equivalent(base.__name__, chosen) if deferring else chosen

    # Trainer chooses its dataset's columns by this signature.
    forward.__signature__ = inspect.signature(base.forward)  # type: ignore[attr-defined]
    members = {
        "forward": forward,
        "loss_function": property(loss_function, base.loss_function.fset),
        "__reduce_ex__": lambda self, protocol: (_new_fused, (base,), self.__getstate__()),
        "__module__": base.__module__,
        "_fused_ce_head": True,
    }
    # Under the same name, which checkpoints record.
    return type(base)(base.__name__, (base,), members)


def fuse_lm_head(model: Any) -> Any:
    """Makes training with labels build no logits, so that the output's `logits` is None.

    Generation, evaluation and checkpoints stay as they were. Scaling and soft-capping after the
    head are followed. A model that does anything else with its logits raises
    `NotImplementedError`, here or at its first training step. Changes `model` and returns it.
    """
    from transformers import PreTrainedModel

    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    name = type(inner).__name__
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(f"fuse_lm_head needs a transformers model, not {name}")
    if inner.config.is_encoder_decoder:
        raise refusal(name, "it is an encoder-decoder model")
    if "labels" not in inspect.signature(type(inner).forward).parameters:
        raise refusal(name, "its forward takes no labels")
    if "forward" in vars(inner):
        raise refusal(name, "its forward is already wrapped; fuse the head before preparing it")
    head = _check_head(inner)
    _fused_equivalent(name, inner.loss_function)
    head.__class__ = DeferringLinear
    if not hasattr(inner, "_fused_ce_head"):
        inner.__class__ = _fused_class(inner.__class__)
    return model
