"""Checks a linear head, and decides how its logits are to be made."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._device import is_autocast
from .._kernels.choice import choose, choose_for
from .._options import check_integer, check_logits
from .._parallel.dtensor import is_dtensor
from .arguments import Chunking, Wanted

STUDENT = ("input", "linear_weight", "linear_bias")
TEACHER = ("target_input", "target_weight", "target_bias")


def check_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str] = STUDENT
) -> torch.dtype:
    """Returns the dtype that `F.linear` would compute in. The exception types are torch's."""
    input_name, weight_name, bias_name = names
    tensors = {input_name: input, weight_name: weight} | ({} if bias is None else {bias_name: bias})
    dtypes, autocast = [], isinstance(input, Tensor) and is_autocast(input.device)
    for name, tensor in tensors.items():
        check_logits(name, tensor)
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor. Under FSDP2, compute the loss in the forward of the module "
                "that owns the weight, or pass full_tensor(). For a head that is split by "
                "vocabulary, give to_local() to a loss of fused_ce.distributed"
            )
        if tensor.device != input.device:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but {input_name} is on {input.device}"
            )
        casts = autocast and tensor.dtype != torch.float64
        dtypes.append(torch.get_autocast_dtype(input.device.type) if casts else tensor.dtype)
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(
            f"expected {input_name}, {weight_name} and {bias_name} of one dtype, got {dtypes}"
        )
    if input.dim() < 1 or weight.dim() < 2:
        raise RuntimeError(
            f"expected {input_name} with dimensionality at least 1 and {weight_name} with "
            f"dimensionality at least 2, got {input.dim()} and {weight.dim()}"
        )
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"expected equal {input_name} and {weight_name} last dimensions (in_features), "
            f"got {input.shape[-1]} and {weight.shape[-1]}, respectively"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        expected = tuple(weight.shape[:-1])
        raise RuntimeError(f"expected {bias_name} shape {expected}, got {tuple(bias.shape)}")
    return dtypes[0]


def check_matrix(name: str, weight: Tensor, least_classes: int = 1) -> None:
    if weight.dim() != 2:
        raise ValueError(f"{name} must have 2 dimensions, not {weight.dim()}")
    if weight.shape[0] < least_classes:
        raise ValueError(f"{name} has no classes")


def check_chunking(chunk_size: object, logits_dtype: object) -> None:
    if chunk_size is not None:
        check_integer("chunk_size", chunk_size, 1)
    if logits_dtype is not None and not isinstance(logits_dtype, torch.dtype):
        raise TypeError(f"logits_dtype must be a torch.dtype, not {type(logits_dtype).__name__}")


def checked_logits_dtype(dtype: torch.dtype, logits_dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of the logits of a head that computes in `dtype`."""
    widens = logits_dtype == torch.float32 and dtype != torch.float64
    if logits_dtype is not None and logits_dtype != dtype and not widens:
        raise ValueError(
            f"logits_dtype must be the head's {dtype}, or torch.float32 for a 16-bit head, "
            f"not {logits_dtype}"
        )
    return dtype if logits_dtype is None else logits_dtype


def plan_chunks(
    input: Tensor,
    dtype: torch.dtype,
    logits_dtype: torch.dtype | None,
    chunk_size: int | None,
    fallback_reason: str | None = None,
) -> Chunking:
    """`fallback_reason` says why the call has to run on torch operations, if it does."""
    device = input.device
    backend, _ = choose(device, fallback_reason) if fallback_reason else choose_for(device, dtype)
    rows = 0 if chunk_size is None else int(chunk_size)
    return Chunking(backend, dtype, float32_logits=logits_dtype == torch.float32, chunk_size=rows)


def wanted_gradients(input: Tensor, weight: Tensor, bias: Tensor | None) -> Wanted:
    tracks, of_bias = torch.is_grad_enabled(), bias is not None and bias.requires_grad
    return Wanted(
        tracks and input.requires_grad, tracks and weight.requires_grad, tracks and of_bias
    )


def flatten_positions(input: Tensor) -> Tensor:
    if input.dim() == 2:
        return input
    return input.reshape(math.prod(input.shape[:-1]), input.shape[-1])


def whole_logits(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    logits_dtype: torch.dtype,
    kept: Tensor | None = None,
) -> Tensor:
    """For the calls that cannot be chunked. A position that is not `kept` may hold anything."""
    input = input if kept is None else torch.where(kept[..., None], input, 0)
    input, weight = input.to(dtype).to(logits_dtype), weight.to(dtype).to(logits_dtype)
    bias = None if bias is None else bias.to(dtype).to(logits_dtype)
    if logits_dtype == dtype or not is_autocast(input.device):
        return F.linear(input, weight, bias)
    with torch.autocast(input.device.type, enabled=False):
        return F.linear(input, weight, bias)
