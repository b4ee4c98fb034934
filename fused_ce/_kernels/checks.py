"""Checks on tensors' values, which the native kernels make for themselves."""

import torch
from torch import Tensor

from .._compat import assert_on_device
from .._device import policy_for
from .arguments import header_length


def check_targets(target: Tensor, ignore_index: int, classes: int, what: str = "Target") -> None:
    """Fails as torch does: at once on the CPU, and by an assertion on a GPU."""
    bad = (target != ignore_index) & ((target < 0) | (target >= classes))
    if policy_for(target.device).asynchronous or torch.compiler.is_compiling():
        assert_on_device(~bad.any(), f"a {what.lower()} is out of bounds")
    elif bad.any():
        raise IndexError(f"{what} {target[bad][0].item()} is out of bounds.")


def headers_of(messages: Tensor) -> Tensor:
    """(ranks, the words of HEADER)."""
    return messages[:, : header_length(messages.dtype)].view(torch.int64)


def agreement(headers: Tensor) -> dict[str, Tensor]:
    """Whether each rule holds, by what to say if it does not."""
    error, start, columns, size, options, targets = headers.unbind(1)
    # Shards tile the vocabulary if each starts where the columns of those before it end.
    before = ((start[None] < start[:, None]) * columns).sum(1)
    twins = ((start[None] == start[:, None]) & (columns > 0)).sum(1)
    tiled = ((columns == 0) | ((before == start) & (twins == 1))).all()
    return {
        "a rank rejected its arguments": (error == 0).all(),
        "every rank must pass the same vocab_size": (size == size[0]).all(),
        "every rank must pass the same options": (options == options[0]).all(),
        "every rank must pass the same target, weights and denominator": (
            targets == targets[0]
        ).all(),
        "the shards must cover [0, vocab_size) just once": tiled & (columns.sum() == size[0]),
    }


def assert_ranks_agree(messages: Tensor) -> None:
    passed = torch.stack(list(agreement(headers_of(messages)).values())).all()
    assert_on_device(passed, "a rank failed, or the ranks' shards, options or targets differ")
