"""The fused losses for Hugging Face models."""

import warnings
from typing import Literal, TypeVar

import torch
from torch import nn

from ..._linear.head import check_chunking
from ..._options import check_flag, check_number, make_options
from . import _model, _released
from ._loss import causal_lm_loss, check_hook
from ._step import Settings

__all__ = ["causal_lm_loss", "fuse_lm_head", "fuse_loss", "unfuse"]

_Model = TypeVar("_Model", bound=nn.Module)
_released.register_old_names()


def fuse_loss(model: _Model, *, label_smoothing: float = 0.0, z_loss: float = 0.0) -> _Model:
    """Fuses the cross-entropy that `model` computes against its `labels`, and keeps the logits.

    Changes `model`, which may be a PEFT model, and returns it. A step in which no such
    cross-entropy is found warns, or raises `NotImplementedError` if an option would be lost.

    Args:
        label_smoothing: As in `torch.nn.CrossEntropyLoss`.
        z_loss: Adds `z_loss * logsumexp(logits)**2` at each kept position.
    """
    return _fuse(model, Settings("fuse_loss", label_smoothing, z_loss))


def fuse_lm_head(
    model: _Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    evaluation: bool = False,
    metrics: bool | Literal["differentiable"] = False,
    chunk_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    low_memory: bool = False,
) -> _Model:
    """Makes training with labels build no logits, so that the output's `logits` is None.

    Where the model needs its logits for more than a cross-entropy, they are computed, the loss is
    still fused, and one warning says why. Generation and checkpoints stay as they were.

    It takes the model and the first two options as `fuse_loss` does.

    Args:
        evaluation: Evaluation with labels builds no logits either, and gives the metrics instead.
        metrics: Training gives them too. They are the output's `prediction`, `log_prob` and
            `entropy`, each shaped like `labels`: -1, 0 and 0 where a label is not predicted. With
            "differentiable", the last two carry gradients, for a loss of your own.
        chunk_size: The most rows of logits to hold at once.
        logits_dtype: `torch.float32` keeps a 16-bit head's logits unrounded.
        low_memory: The head holds only its gradients and one tile, at up to one more GEMM.
    """
    options = (label_smoothing, z_loss, evaluation, metrics, chunk_size, logits_dtype, low_memory)
    return _fuse(model, Settings("fuse_lm_head", *options))


def unfuse(model: _Model) -> _Model:
    """Undoes `fuse_loss` or `fuse_lm_head`, for quantisers, exporters and pickles.

    Changes `model`, which gets its own classes back and keeps nothing of fused_ce, and returns it.
    A model that is not fused is returned as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unfuse needs a transformers model, not {type(model).__name__}")
    _model.detach(model)
    return model


def _fuse(model: _Model, settings: Settings) -> _Model:
    found = _transformers_models(model) if isinstance(model, nn.Module) else []
    if len(found) != 1:
        raise TypeError(
            f"{settings.function} needs a transformers model, or a wrapper around one, not "
            f"{type(model).__name__}"
        )
    inner = found[0]
    _check_settings(settings)
    if _model.labels_position(type(inner)) is None:
        advice = "Compute the loss yourself, with fused_ce.cross_entropy"
        raise _model.refusal(settings.function, type(inner), "its forward takes no labels", advice)
    for module in (model, inner):
        check_hook(module, settings.function)
    if type(getattr(model, "active_peft_config", None)).__name__ == "CPTConfig":
        cause = "its adapter computes a loss of its own from the logits"
        if settings.loss_options():
            raise _model.refusal(settings.function, type(inner), cause, "Leave it unfused")
        warnings.warn(f"{settings.function} has no effect on this model: {cause}.", stacklevel=3)
        return unfuse(model)
    _model.attach(inner, settings)
    if model is not inner:
        _model.hook_wrapper(model)
    return model


def _transformers_models(module: nn.Module) -> list[nn.Module]:
    """The outermost ones."""
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        return [module]
    return list({found for child in module.children() for found in _transformers_models(child)})


def _check_settings(settings: Settings) -> None:
    make_options(z_loss=settings.z_loss)
    if check_number("label_smoothing", settings.label_smoothing, zero_allowed=True) > 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {settings.label_smoothing}")
    check_flag("evaluation", settings.evaluation)
    check_flag("metrics", settings.metrics == "differentiable" or settings.metrics)
    check_chunking(settings.chunk_size, settings.logits_dtype, settings.low_memory)
