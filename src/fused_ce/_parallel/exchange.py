"""Merges the statistics of a vocabulary that is split over ranks, and makes the ranks agree."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels import blocks as unfused
from .._kernels.choice import needs_plain_torch
from .._kernels.operators import OPERATORS, Scalars
from .._options import check_integer, statistics_dtype

# A rank that fails tells the others which of these to raise.
_ERRORS = (IndexError, ValueError, TypeError, RuntimeError)
_HEADER = ("error", "start", "columns", "size", "options", "targets")


class Shard(NamedTuple):
    group: Any
    start: int
    columns: int  # without the padding
    size: int


def make_shard(group: Any, vocab_start: int, vocab_size: int, width: int) -> Shard:
    check_integer("vocab_start", vocab_start, 0)
    check_integer("vocab_size", vocab_size, 1)
    start, size = int(vocab_start), int(vocab_size)
    return Shard(group, start, max(0, min(width, size - start)), size)


def gather(group: Any, local: Tensor) -> Tensor:
    """A 1-D tensor from every rank, one in each row."""
    everyone = local.new_empty(dist.get_world_size(group) * local.numel())
    dist.all_gather_into_tensor(everyone, local, group)
    return everyone.view(-1, local.numel())


def _header(device: torch.device, *numbers: int | Tensor) -> Tensor:
    # Filled on the device, since a copy from the host would wait for the stream.
    parts = [n if isinstance(n, Tensor) else torch.full((), n, device=device) for n in numbers]
    return torch.stack(parts)


def _fingerprint(numbers: tuple[float, ...]) -> int:
    # Arithmetic, because Dynamo in torch 2.11 cannot trace hash().
    result, prime = 0, 1_000_000_007  # small, so that compiled int64 arithmetic cannot overflow
    for number in numbers:
        for part in number.as_integer_ratio():
            result = (result * 1_000_003 + part % prime) % prime
    return result


def describe(shard: Shard, target: Tensor, options: tuple[float, ...]) -> Tensor:
    """What the ranks must agree on."""
    odd = torch.arange(1, 2 * target.numel() + 1, 2, device=target.device)
    checksum = (target.view(-1) * odd * odd).sum()
    return _header(target.device, 0, *shard[1:], _fingerprint(options), checksum)


def pack(header: Tensor, stats: Tensor) -> Tensor:
    return torch.cat([header.view(stats.dtype), stats.view(-1)])


@contextlib.contextmanager
def failing_together(group: Any, like: Tensor, positions: int) -> Iterator[None]:
    """If the body raises, first joins the gather that the other ranks are heading for."""
    try:
        yield
    except Exception as error:
        code = 1 + next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), 3)
        stats = torch.zeros(4 * positions, dtype=statistics_dtype(like), device=like.device)
        gather(group, pack(_header(like.device, code, *[0] * (len(_HEADER) - 1)), stats))
        raise


def exchange(shard: Shard, header: Tensor, stats: Tensor) -> Tensor:
    """One gather. Returns every rank's statistics, once it has checked that the ranks agree."""
    everyone = gather(shard.group, pack(header, stats))
    length = len(_HEADER) * 8 // stats.element_size()
    error, start, columns, *common = everyone[:, :length].contiguous().view(torch.int64).unbind(1)
    # Shards tile the vocabulary if each starts where the columns of those before it end.
    before = ((start[None] < start[:, None]) * columns).sum(1)
    twins = ((start[None] == start[:, None]) & (columns > 0)).sum(1)
    tiled = ((columns == 0) | ((before == start) & (twins == 1))).all()
    checks = [
        ((common[0] == common[0][0]).all(), "every rank must pass the same vocab_size"),
        ((common[1] == common[1][0]).all(), "every rank must pass the same options"),
        ((common[2] == common[2][0]).all(), "every rank must pass the same target"),
        (tiled & (columns.sum() == shard.size), "the shards must cover [0, vocab_size) just once"),
    ]
    if not stats.is_cpu or torch.compiler.is_compiling():
        passed = torch.stack([(error == 0).all(), *[ok for ok, _ in checks]]).all()
        torch._assert_async(
            passed, "a rank failed, or the ranks' shards, options or targets differ"
        )
    else:
        for rank, code in enumerate(error.tolist()):
            if code:
                raise _ERRORS[code - 1](f"rank {rank} of the group rejected its arguments")
        for ok, message in checks:
            if not ok:
                raise ValueError(message)
    return everyone[:, length:].unflatten(1, stats.shape)


def local_statistics(
    backend: str, logits: Tensor, target: Tensor, weight: Tensor | None, s: Scalars
) -> Tensor:
    stats = logits.new_empty(4, target.numel(), dtype=statistics_dtype(logits))
    if logits.numel() == 0:
        stats.zero_()
        stats[0] = torch.finfo(stats.dtype).min
    else:
        unused = torch.empty_like(stats[0])
        OPERATORS[backend].forward(
            logits, target, None, weight, None, None, None, stats, unused, None, None, *s
        )
    return stats


def merge(everyone: Tensor, target: Tensor, s: Scalars) -> tuple[Tensor, Tensor]:
    """The whole rows' statistics and losses. Every rank does the same sums in the same order."""
    tops, totals, masses, gaps = everyone.unbind(1)
    top = tops.amax(0)
    d = (tops - top).clamp(min=torch.finfo(top.dtype).min)
    total = (totals * (s.gain() * d).exp()).sum(0)
    stats = torch.stack([top, total, masses.sum(0), (gaps - masses * d).sum(0)])
    return stats, unfused.loss_from(stats, target.view(-1) != s.ignore_index, s)


def check_supported(tensors: tuple[Tensor | None, ...], denominator: Any) -> None:
    if obstacle := needs_plain_torch(*tensors):
        raise RuntimeError(
            f"the vocabulary-parallel losses need plain tensors and autograd: {obstacle}"
        )
    if getattr(denominator, "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError("the vocabulary-parallel losses give no gradient for the denominator")


def refuse_higher_order() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("the vocabulary-parallel losses do not support create_graph=True")
