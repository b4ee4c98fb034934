"""What `torch.jit.script` compiles in place of the loss, so a saved script needs only torch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import _reduction

from .._kernels import reference


def promoted_dtype(input: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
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
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    transformed = logit_scale != 1.0 or softcap is not None or z_loss != 0.0
    if not transformed and dim is None and out_dtype is None and denominator is None:
        return F.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    if logit_scale <= 0 or (softcap is not None and softcap <= 0) or z_loss < 0:
        raise ValueError("logit_scale and softcap must be positive, and z_loss at least 0")
    if _reduction.get_enum(reduction) != 1 and denominator is not None:
        raise ValueError("denominator needs reduction='mean'")
    loss = reference.cross_entropy(
        input, target, weight, ignore_index, reduction, label_smoothing,
        dim, _as_tensor(denominator), logit_scale, softcap, z_loss,
    )  # fmt: skip
    return loss.to(promoted_dtype(input, target, weight) if out_dtype is None else out_dtype)
