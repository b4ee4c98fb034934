"""What `torch.jit.script` compiles in place of the loss, so a saved script needs only torch."""

import torch
from torch import Tensor

from .._compat import stock_cross_entropy
from .._kernels import reference
from .._kernels.arguments import Options


def current_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """What torch's deprecated forms stand for."""
    if reduce is not None and not reduce:
        return "none"
    if size_average is not None and not size_average:
        return "sum"
    older = size_average is not None or reduce is not None or reduction == "elementwise_mean"
    return "mean" if older else reduction


def _promoted_dtype(input: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
    """The loss's dtype by torch's rule."""
    if not target.is_floating_point():
        return input.dtype
    dtype = torch.promote_types(input.dtype, target.dtype)
    return dtype if weight is None else torch.promote_types(dtype, weight.dtype)


def _as_tensor(number: float | int | Tensor | None) -> Tensor | None:
    if number is None:
        return None
    if isinstance(number, float):
        return torch.tensor(number, dtype=torch.float64)
    if isinstance(number, int):
        return torch.tensor(number)
    return number.reshape(())


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    denominator: float | int | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    expected_grad: float | int | Tensor | None = None,
    sample_weight: Tensor | None = None,
) -> Tensor:
    reduction = current_reduction(size_average, reduce, reduction)
    transformed = logit_scale != 1.0 or softcap is not None or z_loss != 0.0
    reweighted = denominator is not None or sample_weight is not None
    if not transformed and not reweighted and dim is None and out_dtype is None:
        return stock_cross_entropy(
            input,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    if logit_scale <= 0 or (softcap is not None and softcap <= 0) or z_loss < 0:
        raise ValueError("logit_scale and softcap must be positive, and z_loss at least 0")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if reduction != "mean" and denominator is not None:
        raise ValueError("denominator needs reduction='mean'")
    if sample_weight is not None and sample_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("sample_weight gets no gradient. Pass sample_weight.detach()")
    options = Options(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=0.0 if softcap is None else softcap,
        z_loss=z_loss,
    )
    loss = reference.cross_entropy(
        input, target, options, dim, reduction, weight, sample_weight, _as_tensor(denominator)
    )
    return loss.to(_promoted_dtype(input, target, weight) if out_dtype is None else out_dtype)
