"""A linear layer and its cross-entropy, without holding the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernels import reference
from .._kernels.choice import choose, needs_plain_torch, obstacle_in
from .._kernels.operators import Scalars
from .._linear.autograd import LinearPlan, LinearSweep
from .._linear.chunks import default_rows
from .._logits.cross_entropy import cross_entropy
from .._options import (
    check_index_options,
    check_index_target,
    check_integer,
    check_logits,
    check_options,
    is_autocast,
    loss_dtype,
    make_scalars,
    on_device,
)
from .._parallel.dtensor import is_dtensor
from .._parallel.exchange import Shard


def check_head(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Returns the dtype that `F.linear` would compute in. The exception types are torch's."""
    tensors = {"input": input, "linear_weight": weight, "linear_bias": bias}
    dtypes, autocast = [], isinstance(input, Tensor) and is_autocast(input.device)
    for name, tensor in tensors.items():
        if tensor is None and name == "linear_bias":
            continue
        check_logits(name, tensor)
        assert tensor is not None
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor. Under FSDP2, compute the loss in the forward of the module "
                "that owns the weight, or pass full_tensor(). For a head that is split by "
                "vocabulary, give to_local() to vocab_parallel_linear_cross_entropy"
            )
        if tensor.device != input.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")
        casts = autocast and tensor.dtype != torch.float64
        dtypes.append(torch.get_autocast_dtype(input.device.type) if casts else tensor.dtype)
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(
            f"expected input, linear_weight and linear_bias of one dtype, got {dtypes}"
        )
    if input.dim() < 1 or weight.dim() < 2:
        raise RuntimeError(
            "expected input with dimensionality at least 1 and linear_weight with dimensionality "
            f"at least 2, got {input.dim()} and {weight.dim()}"
        )
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            "expected equal input and linear_weight last dimensions (in_features), "
            f"got {input.shape[-1]} and {weight.shape[-1]}, respectively"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        expected = tuple(weight.shape[:-1])
        raise RuntimeError(f"expected linear_bias shape {expected}, got {tuple(bias.shape)}")
    return dtypes[0]


def backend_for(input: Tensor, gemm_dtype: torch.dtype) -> str:
    return choose(input.device, obstacle_in(input.new_empty(0, dtype=gemm_dtype)))[0]


def wanted_gradients(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[bool, bool, bool]:
    enabled = torch.is_grad_enabled()
    of_bias = enabled and bias is not None and bias.requires_grad
    return enabled and input.requires_grad, enabled and weight.requires_grad, of_bias


def run_chunked(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    denominator: float | Tensor | None,
    out_dtype: torch.dtype | None,
    reduction: str,
    scalars: Scalars,
    gemm_dtype: torch.dtype,
    max_rows: int,
    backend: str,
    shard: Shard | None = None,
) -> Tensor:
    """The loss, from checked arguments."""
    indices = target.long().contiguous().view(-1)
    if weight is not None:
        weight = weight.to(torch.promote_types(gemm_dtype, torch.float32)).contiguous()
    if reduction == "mean" and denominator is None:
        denominator = reference.kept_weight(indices, weight, scalars.ignore_index)
    divisor = None if denominator is None else on_device(denominator, input)
    dtype = loss_dtype(gemm_dtype, is_autocast(input.device), out_dtype)
    wanted = wanted_gradients(input, linear_weight, linear_bias)
    plan = LinearPlan(backend, scalars, reduction, dtype, gemm_dtype, max_rows, wanted, shard)
    hidden = input.reshape(indices.shape[0], input.shape[-1])
    loss = LinearSweep.apply(hidden, linear_weight, linear_bias, indices, weight, divisor, plan)
    return loss.view(target.shape) if reduction == "none" else loss


def _unfused(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor, **options: Any
) -> Tensor:
    logits = F.linear(input, linear_weight.flatten(0, -2), None if bias is None else bias.flatten())
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    return cross_entropy(logits, target, dim=input.dim() - 1, **options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`, in chunks.

    `input` is (..., H) and `target` is (...). `chunk_size` limits the rows of logits held at
    once. `options` is torch's chunking policy, accepted and unused. The other keywords are those
    of `cross_entropy`.
    """
    gemm_dtype = check_head(input, linear_weight, linear_bias)
    check_options(reduction, out_dtype, denominator, logit_scale, softcap, z_loss)
    if chunk_size is not None:
        check_integer("chunk_size", chunk_size, 1)
    logits_shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    soft = isinstance(target, Tensor) and tuple(target.shape) == logits_shape
    if soft and ignore_index is not None:
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index

    classes = linear_weight.shape[0]
    if (
        soft
        or linear_weight.dim() > 2
        or classes == 0
        or needs_plain_torch(input, linear_weight, linear_bias, target, weight)
        or (getattr(denominator, "requires_grad", False) and torch.is_grad_enabled())
    ):
        return _unfused(
            input, linear_weight, linear_bias, target, weight=weight, ignore_index=ignore_index,
            reduction=reduction, label_smoothing=label_smoothing, out_dtype=out_dtype,
            denominator=denominator, logit_scale=logit_scale, softcap=softcap, z_loss=z_loss,
        )  # fmt: skip

    check_index_target(target, input.shape[:-1], input.device)
    check_index_options(weight, classes, input.device, ignore_index, reduction, label_smoothing)
    scalars = make_scalars(ignore_index, label_smoothing, logit_scale, softcap, z_loss)
    backend = backend_for(input, gemm_dtype)
    rows = int(chunk_size or 0) or default_rows(classes, gemm_dtype, input.device, backend)
    return run_chunked(
        input, linear_weight, linear_bias, target, weight, denominator, out_dtype,
        reduction, scalars, gemm_dtype, rows, backend,
    )  # fmt: skip
