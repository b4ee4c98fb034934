"""The ranks' one message each: their statistics, and a header on which they must agree."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._autograd import needs_gradient, needs_plain_torch
from .._compat import group_named, replace
from .._device import policy_for
from .._kernels import operators
from .._kernels.arguments import (
    HEADER,
    REDUCTIONS,
    Inputs,
    Options,
    Results,
    real_classes,
    statistics_dtype,
)
from .._kernels.checks import agreement, assert_ranks_agree, check_targets, headers_of
from .._kernels.library import Operator
from .._kernels.schemas import FAKES
from .._options import check_integer

# A rank that fails tells the others which of these to raise.
_ERRORS = (IndexError, ValueError, TypeError, RuntimeError)
# The first is torch's newer name, which deprecates the second.
_all_gather: Any = getattr(dist, "all_gather_single", getattr(dist, "all_gather_into_tensor", None))


class Shard(NamedTuple):
    """Where this rank's classes lie in a vocabulary that is split over a group."""

    group: str
    vocab_start: int
    vocab_size: int


def shard_of(group: "dist.ProcessGroup | None", vocab_start: int, vocab_size: int) -> Shard:
    return Shard("" if group is None else group.group_name, vocab_start, vocab_size)


def place(shard: Shard | None, options: Options, *operands: object) -> Options:
    """The options for this rank. A sharded loss has no torch operations to fall back on."""
    if shard is None:
        return options
    if reason := needs_plain_torch(*operands):
        raise RuntimeError(
            f"the vocabulary-parallel losses need plain tensors and autograd: {reason}"
        )
    check_integer("vocab_start", shard.vocab_start, 0)
    check_integer("vocab_size", shard.vocab_size, 1)
    return replace(
        options, class_offset=int(shard.vocab_start), total_classes=int(shard.vocab_size)
    )


def check_denominator(denominator: object) -> None:
    if needs_gradient(denominator):
        raise ValueError("the vocabulary-parallel losses give no gradient for the denominator")


def refuse_higher_order() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("the vocabulary-parallel losses do not support create_graph=True")


def world_size(group: str) -> int:
    return dist.get_world_size(group_named(group))


def gather(group: str, local: Tensor) -> Tensor:
    """A 1-D tensor from every rank, one in each row."""
    everyone = local.new_empty(world_size(group) * local.numel())
    _all_gather(everyone, local, group_named(group))
    return everyone.view(-1, local.numel())


def failing_together(
    shard: Shard | None, like: Tensor, positions: int = 0
) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if shard is None else _together(shard.group, like, positions)


@contextlib.contextmanager
def _together(group: str, like: Tensor, positions: int) -> Iterator[None]:
    """If the body raises, first joins the gather that the other ranks are heading for."""
    try:
        yield
    except Exception as error:
        code = 1 + next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), 3)
        stats = like.new_zeros(4 * positions, dtype=statistics_dtype(like.dtype))
        header = [code] + [0] * (len(HEADER) - 2)
        no_target = like.new_zeros(0, dtype=torch.int64)
        gather(group, operators.pack("torch", stats=stats, target=no_target, header=header))
        raise


def _header(options: Options, columns: int, *terms: object) -> list[int]:
    shared = replace(options, class_offset=0, total_classes=0)
    fingerprint = zlib.crc32(repr((shared, terms)).encode())
    return [0, options.class_offset, columns, options.total_classes, fingerprint]


def _as_words(target: Tensor, *others: Tensor | None) -> Tensor:
    """All that the ranks must hold alike, for the header's checksum."""
    given = [
        x.float().view(torch.int32) if x.is_floating_point() else x for x in others if x is not None
    ]
    return torch.cat([x.reshape(-1) for x in (target, *given)]) if given else target


def _raise_if_ranks_differ(messages: Tensor) -> None:
    """Where the host can read the headers at no cost, it says just what is wrong."""
    headers = headers_of(messages)
    for rank, code in enumerate(headers[:, 0].tolist()):
        if code:
            raise _ERRORS[code - 1](f"rank {rank} of the group rejected its arguments")
    for message, holds in agreement(headers).items():
        if not holds:
            raise ValueError(message)


def no_statistics(like: Tensor, positions: int) -> Tensor:
    """Of a shard with no classes."""
    stats = like.new_zeros(4, positions, dtype=statistics_dtype(like.dtype))
    stats[0], stats[1] = torch.finfo(stats.dtype).min, -1
    return stats


def _sharded_forward(options: Options, *arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, reduction, backend, group = arguments
    inputs = Inputs(*tensors)
    logits, target = inputs.logits, inputs.target
    assert target is not None
    backend = backend if target.numel() else "torch"
    with _together(group, logits, target.numel()):
        if logits.numel():
            stats = operators.forward(backend, Inputs(*inputs[:4]), options).stats
        else:
            stats = no_statistics(logits, target.numel())
        header, words = (
            _header(options, logits.shape[-1], reduction),
            _as_words(target, *inputs[3:]),
        )
        message = operators.pack(backend, stats=stats, target=words, header=header)
    messages = gather(group, message)
    try:
        out = operators.merge(backend, inputs, options, messages=messages, reduction=reduction)
    except RuntimeError:
        if not policy_for(logits.device).asynchronous:
            _raise_if_ranks_differ(messages)
        raise
    return out.value, out.stats, out.mean_divisor


# As operators, the collectives are hidden from the compiler and from checkpointing.
_SHARDED_FORWARD = Operator(
    "sharded_forward(str options, Tensor logits, Tensor? target, Tensor? soft_target, "
    "Tensor? weight, Tensor? sample_weight, Tensor? denominator, str reduction, str backend, "
    "str group) -> (Tensor, Tensor, Tensor?)",
    run=_sharded_forward,
    fake=lambda *arguments: FAKES.forward(*arguments[:-3], REDUCTIONS.index(arguments[-3]), 0)[:3],
)


def sharded_forward(
    backend: str, inputs: Inputs, options: Options, reduction: str, group: str
) -> Results:
    """The whole rows' loss and statistics, from this rank's columns and one gather."""
    return Results(*_SHARDED_FORWARD(options, *inputs, reduction, backend, group))


def _compare_ranks(
    options: Options,
    target: Tensor,
    others: list[Tensor],
    columns: int,
    terms: list[int],
    group: str,
) -> Tensor:
    nothing = target.new_empty(0, dtype=torch.float32)
    with _together(group, nothing, 0):
        check_targets(target, options.ignore_index, options.total_classes)
        header = _header(options, columns, terms)
        message = operators.pack(
            "torch", stats=nothing, target=_as_words(target, *others), header=header
        )
    messages = gather(group, message)
    if policy_for(target.device).asynchronous:
        assert_ranks_agree(messages)
    else:
        _raise_if_ranks_differ(messages)
    return target.clone()


_COMPARE_RANKS = Operator(
    "compare_ranks(str options, Tensor target, Tensor[] others, SymInt columns, SymInt[] terms, "
    "str group) -> Tensor",
    run=_compare_ranks,
    fake=lambda options, target, *rest: torch.empty_like(target),
)


def agree(
    shard: Shard | None, options: Options, target: Tensor, width: int, *terms: int | Tensor | None
) -> Tensor:
    """Fails on every rank unless all agree, on `terms` too. Work on the returned target waits."""
    if shard is None:
        return target
    others = [x.detach() for x in terms if isinstance(x, Tensor)]
    shared = [*target.shape, *[x for x in terms if x is not None and not isinstance(x, Tensor)]]
    return _COMPARE_RANKS(
        options, target.contiguous(), others, real_classes(options, width), shared, shard.group
    )


sum_over_ranks = Operator(
    "sum_over_ranks(str options, Tensor(a!) own, str group) -> ()",
    run=lambda options, own, group: dist.all_reduce(own, group=group_named(group)),
    fake=lambda *arguments: None,
)
