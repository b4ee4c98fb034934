"""The losses as modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import _compat
from ._linear.cross_entropy import linear_cross_entropy
from ._linear.head import check_chunking
from ._logits.cross_entropy import LastUpstream, cross_entropy
from ._logits.token_stats import TokenStats
from ._options import check_expected_grad, check_flag, check_integer, check_reduction, make_options

# To torch.fx, each loss is one call, as torch's own are.
torch.fx.wrap("cross_entropy")
torch.fx.wrap("linear_cross_entropy")

_DEFAULTS = {**(cross_entropy.__kwdefaults__ or {}), "logits_dtype": None, "low_memory": False}
# Attributes of the module that are keywords of its function.
_OF_THE_LINEAR_LOSS = (
    *("reduction", "ignore_index", "label_smoothing", "chunk_size", "out_dtype", "denominator"),
    *("logit_scale", "softcap", "z_loss", "options", "logits_dtype", "low_memory"),
)


def _changed(module: nn.Module) -> list[str]:
    values = {name: getattr(module, name, default) for name, default in _DEFAULTS.items()}
    return [
        f"{name}={value}"
        for name, value in values.items()
        if isinstance(value, Tensor) or value != _DEFAULTS[name]
    ]


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """A drop-in for `torch.nn.CrossEntropyLoss` that runs in one fused kernel.

    The keyword-only arguments are those of `fused_ce.cross_entropy`. They are plain attributes, so
    you can set them between calls, and exchange state dicts with torch's module.
    With `expected_grad="auto"`, it expects the upstream gradient that its last backward received.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dim: int | None = None,
        out_dtype: torch.dtype | None = None,
        denominator: float | Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
        expected_grad: float | Tensor | str | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        make_options(logit_scale=logit_scale, softcap=softcap, z_loss=z_loss)
        # As in torch, a reduction that does not exist is left for the call to report.
        check_reduction("mean" if denominator is None else self.reduction, denominator, out_dtype)
        check_flag("inplace_backward", inplace_backward)
        if not (isinstance(expected_grad, str) and expected_grad == "auto"):
            check_expected_grad(expected_grad)
        if dim is not None:
            check_integer("dim", dim)
        self.dim = dim
        self.out_dtype = out_dtype
        self.denominator = denominator
        self.logit_scale = float(logit_scale)
        self.softcap = None if softcap is None else float(softcap)
        self.z_loss = float(z_loss)
        self.inplace_backward = inplace_backward
        self.expected_grad = expected_grad
        # By device. Not a buffer, which casts would round and DDP would broadcast.
        self._last_upstream: dict[torch.device, Tensor] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_last_upstream": {}, **state})  # older pickles lack it

    def forward(self, input: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """The loss of logits. `sample_weight` has a factor for each position."""
        return cross_entropy(
            input,
            target,
            self.weight if torch.jit.is_scripting() else _compat.buffer_of(self, "weight"),
            None,
            self.ignore_index,
            None,
            self.reduction,
            self.label_smoothing,
            dim=self.dim,
            out_dtype=self.out_dtype,
            denominator=self.denominator,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            inplace_backward=self.inplace_backward,
            expected_grad=(
                self._auto(input) if isinstance(self.expected_grad, str) else self.expected_grad
            ),
            sample_weight=sample_weight,
        )

    def _auto(self, input: Tensor) -> float:
        if not torch.jit.is_scripting():
            if self.expected_grad != "auto":
                raise TypeError(f'expected_grad may be "auto", but not "{self.expected_grad}"')
            if isinstance(input, Tensor) and not torch.compiler.is_compiling():  # nor torch.fx
                return LastUpstream(self._last_upstream)  # type: ignore[return-value]
        return 1.0

    def extra_repr(self) -> str:
        return ", ".join(_changed(self))


class LinearCrossEntropyLoss(_compat.WeightedLoss):
    """Owns a linear layer, `.linear`, and applies `linear_cross_entropy` with it.

    The arguments and state-dict keys are those of `torch.nn.LinearCrossEntropyLoss`.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        chunk_size: int | None = None,
        out_dtype: torch.dtype | None = None,
        denominator: float | Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        options: object = None,
        logits_dtype: torch.dtype | None = None,
        low_memory: bool = False,
    ) -> None:
        arguments = dict(locals())
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(
                f"expected weight shape to be {(num_classes,)}, got {tuple(weight.shape)}"
            )
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(
                f"expected label_smoothing to be in range [0, 1], got {label_smoothing}"
            )
        make_options(logit_scale=logit_scale, softcap=softcap, z_loss=z_loss)
        check_reduction(reduction, denominator, out_dtype)
        check_chunking(chunk_size, logits_dtype, low_memory)
        super().__init__(weight, reduction=reduction)
        outputs = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, outputs, bias, device, dtype)
        self.num_classes = num_classes
        self.out_features = tuple(out_features)
        for name in _OF_THE_LINEAR_LOSS:
            setattr(self, name, arguments[name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"logits_dtype": None, "low_memory": False, **state})  # older pickles

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        sample_weight: Tensor | None = None,
        return_stats: bool = False,
        exclude: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, TokenStats]:
        """The loss of hidden states. With `return_stats`, each position's statistics too."""
        weight: Tensor = self.linear.weight
        bias: Tensor | None = self.linear.bias
        if self.out_features:
            shape = (self.num_classes, *self.out_features)
            weight, bias = weight.unflatten(0, shape), None if bias is None else bias.view(shape)
        keywords = {name: getattr(self, name) for name in ("weight", *_OF_THE_LINEAR_LOSS)}
        keywords.update(sample_weight=sample_weight, return_stats=return_stats, exclude=exclude)
        return linear_cross_entropy(input, weight, target, linear_bias=bias, **keywords)

    def extra_repr(self) -> str:
        names = ("num_classes", "reduction", "ignore_index", "label_smoothing", "chunk_size")
        return ", ".join([*(f"{name}={getattr(self, name)}" for name in names), *_changed(self)])
