"""The fused loss under the signature of a model's `loss_function`."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._logits.cross_entropy import cross_entropy
from ..._options import on_device
from ._arguments import bind_loss
from ._labels import Labels, origins_of
from ._lazy_logits import LazyLogits, skipping_loss, value_of
from ._step import LOSS_OPTIONS

# Keywords of fused_ce's other losses. Among a model's own, they would be lost without a word.
_NOT_TAKEN = (
    "chunk_size", "denominator", "dim", "inplace_backward", "logit_scale", "logits_dtype",
    "out_dtype", "reduction", "return_stats", "sample_weight", "softcap", "weight",
)  # fmt: skip
_STOCK_ARGUMENTS = ("vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")


def causal_lm_loss(
    logits: Tensor,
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
    forward passes on, but another keyword of `fused_ce.cross_entropy` raises `TypeError`.
    """
    if logits is None:
        raise TypeError(
            "the logits are None, as fuse_lm_head leaves them in a step with labels. Use the "
            'output\'s loss, or its log_prob with metrics="differentiable"; or fuse_loss instead'
        )
    for name in _NOT_TAKEN:
        if kwargs.get(name) is not None:
            raise TypeError(
                f"causal_lm_loss does not take {name}. Write a loss function that calls "
                "fused_ce.cross_entropy, or fused_ce.linear_cross_entropy"
            )
    if vocab_size is not None and logits.shape[-1] != vocab_size:
        raise ValueError(f"the logits have {logits.shape[-1]} classes, not vocab_size={vocab_size}")
    if shift_labels is None:
        # torch 2.11 cannot trace F.pad of a subclass.
        shift_labels = torch.constant_pad_nd(labels[..., 1:], (0, 1), int(ignore_index))
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    # As a tensor, 0 gives NaN as it does in transformers, not an error.
    count = None if num_items_in_batch is None else on_device(num_items_in_batch, target)
    *_, options = bind_loss(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    options.update(z_loss=z_loss, denominator=count, out_dtype=torch.float32)
    if isinstance(logits, LazyLogits):
        loss = skipping_loss("cross_entropy", logits, target, -1, options)
        if loss is not None:
            return loss
        logits = value_of(logits)
    options.update(dim=-1, expected_grad=expected_grad)
    if isinstance(target, Labels):
        return target.step.cross_entropy(logits, target.plain, origins_of(target), **options)
    return cross_entropy(logits, target, **options)


def fused_stock_loss(
    stock: Any, shifts: bool, logits: Tensor, labels: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """transformers' causal or masked loss. Against the labels, it makes no float32 logits."""
    given: Any = {"ignore_index": -100, **dict(zip(_STOCK_ARGUMENTS, args, strict=False)), **kwargs}
    classes, count, ignored, shifted = [given.get(name) for name in _STOCK_ARGUMENTS]
    target = shifted if shifts else labels
    if logits is not None and not isinstance(labels if target is None else target, Labels):
        return stock(logits, labels, *args, **kwargs)
    logits = logits if logits is None or logits.shape[-1] == classes else logits.view(-1, classes)
    return causal_lm_loss(logits, labels, None, count, ignored, target)


def options_on_hook(module: Any) -> dict[str, float]:
    """What a model, or a wrapper around it, has bound to `causal_lm_loss` of our loss options."""
    hook = vars(module).get("_loss_function", vars(module).get("loss_function"))
    if not isinstance(hook, functools.partial) or hook.func is not causal_lm_loss:
        return {}
    return {name: hook.keywords[name] for name in LOSS_OPTIONS if hook.keywords.get(name)}


def check_hook(module: Any, function: str) -> None:
    if options := options_on_hook(module):
        given = ", ".join(f"{name}={value}" for name, value in options.items())
        raise ValueError(
            f"a fused model takes no options on its loss_function. Take {given} off "
            f"causal_lm_loss, and call {function}(model, {given})"
        )
