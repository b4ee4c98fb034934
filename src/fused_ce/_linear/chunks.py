"""The linear loss in chunks of rows: for each, one GEMM, the fused kernel, and two more GEMMs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.operators import OPERATORS, Scalars, library
from .._options import statistics_dtype
from .._parallel import exchange as _shards

# Every chunk reads the weight and its gradient again, so chunks have to be large. A GPU has more
# arithmetic per byte of bandwidth, so it needs them larger.
CHUNK_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30}
# cuBLAS keeps its fastest kernels for aligned rows.
ROW_ALIGNMENT = {"cuda": 64}
_BLOCK_ELEMENTS = 1 << 21


class Head(NamedTuple):
    """The linear loss's tensors, with the rows flattened."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None


def default_rows(classes: int, dtype: torch.dtype, device: torch.device, backend: str) -> int:
    budget = CHUNK_BYTES.get(device.type, CHUNK_BYTES["cpu"])
    # The torch backend has some five temporaries of the chunk's size, in at least float32.
    row_bytes = classes * (6 * max(4, dtype.itemsize) if backend == "torch" else dtype.itemsize)
    rows = max(1, budget // max(1, row_bytes))
    return rows if rows < 128 else rows // 64 * 64


def _headroom(upstream: Tensor, class_weight: Tensor | None, s: Scalars) -> Tensor:
    """A power of two that lifts the logits' gradient to about 256, clear of float16's underflow."""
    heaviest = 1.0 if class_weight is None else class_weight.abs().max()
    bound = upstream.abs().max() * (heaviest + 100 * s.z_loss) * s.scale
    return (8 - bound.log2().ceil()).clamp(-100, 100).exp2()


def _add_weight_gradients(
    gradient: Tensor,
    hidden: Tensor,
    weight_sum: Tensor | None,
    bias_sum: Tensor | None,
    first: bool,
) -> None:
    """Adds in at least float32. The first chunk overwrites, which saves clearing the sums."""
    beta, wide = 0 if first else 1, statistics_dtype(gradient)
    if gradient.dtype != wide and not _has_mixed_gemm(gradient):
        hidden, step = hidden.to(wide), max(1, _BLOCK_ELEMENTS // len(gradient))
        for begin in range(0, gradient.shape[1], step):
            block = slice(begin, begin + step)
            sums = [None if total is None else total[block] for total in (weight_sum, bias_sum)]
            _add_weight_gradients(gradient[:, block].to(wide), hidden, sums[0], sums[1], first)
        return
    if weight_sum is not None and gradient.dtype == wide:
        weight_sum.addmm_(gradient.T, hidden, beta=beta)
    elif weight_sum is not None:
        torch.addmm(weight_sum, gradient.T, hidden, out_dtype=wide, beta=beta, out=weight_sum)
    if bias_sum is not None:
        bias_sum.add_(gradient.sum(0, dtype=wide))


def _has_mixed_gemm(tensor: Tensor) -> bool:
    return tensor.is_cuda and (
        tensor.dtype == torch.float16 or torch.cuda.get_device_capability(tensor.device) >= (8, 0)
    )


def _loss_and_gradient(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    backend: str,
    s: Scalars,
    shard: _shards.Shard | None,
) -> Tensor:
    """Returns each row's loss. Given `upstream`, writes the gradient over the logits."""
    forward, backward = OPERATORS[backend]
    if shard is None:
        stats = logits.new_empty(4, len(target), dtype=statistics_dtype(logits))
        losses, out = torch.empty_like(stats[0]), None if upstream is None else logits
        forward(logits, target, None, weight, None, upstream, out, stats, losses, None, None, *s)
        return losses
    local = _shards.local_statistics(backend, logits, target, weight, s)
    everyone = _shards.gather(shard.group, local.view(-1)).unflatten(1, local.shape)
    stats, losses = _shards.merge(everyone, target, s)
    if upstream is not None and shard.columns:
        backward(logits, target, None, weight, None, upstream, logits, stats, None, *s)
    return losses


def sweep_chunks(
    head: Head,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    max_rows: int,
    backend: str,
    s: Scalars,
    shard: _shards.Shard | None = None,
) -> list[Tensor]:
    """Returns each row's loss, a factor, and the wanted gradients divided by that factor.

    The gradients are those of the losses' sum, weighted by `upstream` if given, for the hidden
    states, the weight and the bias. The last two are in at least float32. GEMMs run in `dtype`.
    """
    hidden, weight, bias, target, class_weight = head
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    wide, classes = statistics_dtype(weight), len(weight)
    losses = hidden.new_zeros(len(target), dtype=wide)
    factor = losses.new_ones(())
    if upstream is None and any(wanted):
        upstream = torch.ones_like(losses)
    if upstream is not None and dtype == torch.float16 and len(target):
        lift = _headroom(upstream, class_weight, s)
        upstream, factor = upstream * lift, factor / lift

    # Finding the kept rows would make a GPU's host wait, so there the others are zeroed instead.
    kept = target != s.ignore_index
    compact = hidden.is_cpu and backend in ("cpu", "torch")
    order = kept.nonzero()[:, 0] if compact and not kept.all() else None
    count = len(target if order is None else order)
    hidden_sum = hidden.new_zeros(hidden.shape, dtype=dtype) if wanted[0] else None
    allocate = torch.empty if count else torch.zeros
    weight_sum = allocate(weight.shape, dtype=wide, device=weight.device) if wanted[1] else None
    bias_sum = losses.new_zeros(classes) if wanted[2] else None

    # A GPU's GEMMs prefer round sizes, and a CPU's equal ones.
    chunks = -(-count // max_rows)
    rows = -(-count // chunks) if chunks and hidden.is_cpu else min(max(1, count), max_rows)
    align = ROW_ALIGNMENT.get(hidden.device.type, 1)
    buffer = weight.new_empty(rows, -(-classes // align) * align)[:, :classes]
    for begin in range(0, count, rows):
        end = min(begin + rows, count)
        at: Any = slice(begin, end) if order is None else order[begin:end]
        states, logits = hidden[at].to(dtype), buffer[: end - begin]
        if not compact:
            states = torch.where(kept[at, None], states, 0)
        if bias is None:
            torch.mm(states, weight.T, out=logits)
        else:
            torch.addmm(bias, states, weight.T, out=logits)
        share = None if upstream is None else upstream[at]
        losses[at] = _loss_and_gradient(logits, target[at], class_weight, share, backend, s, shard)
        if hidden_sum is not None:
            hidden_sum[at] = logits @ weight
        if wanted[1] or wanted[2]:
            _add_weight_gradients(logits, states, weight_sum, bias_sum, first=begin == 0)
    sums = (hidden_sum, weight_sum, bias_sum)
    return [losses, factor, *[total for total in sums if total is not None]]


# The loop as one operator, so that torch.compile neither unrolls it nor sees its data-dependent
# sizes.
library.define(
    "sweep_chunks(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? upstream, bool[] wanted, ScalarType dtype, SymInt max_rows, str backend, "
    "int ignore_index, float smoothing, float scale, float softcap, float z_loss) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _run(*arguments: Any) -> list[Tensor]:
    head, scalars = Head(*arguments[:5]), Scalars(0, *arguments[10:])
    with torch.autocast(head.hidden.device.type, enabled=False):
        return sweep_chunks(head, *arguments[5:10], scalars)  # type: ignore[call-arg]


def _fake(*arguments: Any) -> list[Tensor]:
    (hidden, weight, _, target, _), (wanted, dtype) = arguments[:5], arguments[6:8]
    wide = torch.promote_types(dtype, torch.float32)
    sums = ((hidden.shape, dtype), (weight.shape, wide), (weight.shape[:1], wide))
    outputs = [
        (target.shape, wide),
        ((), wide),
        *[x for x, w in zip(sums, wanted, strict=True) if w],
    ]
    return [hidden.new_empty(shape, dtype=kind) for shape, kind in outputs]


library.impl("sweep_chunks", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fused_ce::sweep_chunks", _fake, lib=library)
