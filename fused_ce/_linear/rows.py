"""The positions that the GEMMs work on."""

from typing import Any

import torch
from torch import Tensor

from .._device import policy_for
from .._kernels.arguments import Options
from . import gemm
from .call import Call, kept_positions
from .plan import classes_of_a_rank

# Packing a row costs about as much as multiplying it by this many classes.
_CLASSES_PER_COPY = 8


def _by_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (like.dim() - 1))


class Rows:
    """The kept positions, packed together if that pays. A `span` is a slice of them.

    The host waits once for their count. A CUDA graph cannot wait, so there the ignored positions
    follow the kept ones.
    """

    def __init__(self, call: Call, options: Options) -> None:
        self.count = len(call.hidden)
        self.order: Tensor | None = None  # each row's position; None if that is its own place
        self.idle: Tensor | None = None  # by row: those that are multiplied though ignored
        self.may_hold_nan = False  # of those, which a gradient of 0 would not keep out of a sum
        if call.target is None:
            return
        kept, positions = kept_positions(call.target, options), self.count

        def pays(count: Any) -> Any:
            skipped = (positions - count) * classes_of_a_rank(call, options)
            return skipped >= _CLASSES_PER_COPY * positions

        if policy_for(kept.device).is_capturing():
            self._kept, self._in_front = kept, kept | ~pays(kept.sum())
            self.order = self._in_front.to(torch.uint8).argsort(descending=True, stable=True)
            self.idle, self.may_hold_nan = ~kept[self.order], True
        elif len(order := kept.nonzero().view(-1)) < positions:
            self._kept = self._in_front = kept
            if pays(len(order)):
                self.order, self.count = order, len(order)
            else:
                self.idle = ~kept
                is_read = call.needs_dweight
                self.may_hold_nan = is_read and not call.hidden[self.idle].sum().isfinite()

    def take(self, tensor: Tensor, span: slice) -> Tensor:
        return tensor[span] if self.order is None else tensor.index_select(0, self.order[span])

    def pack(self, tensor: Tensor | None) -> Any:
        """For the small tensors. Whatever number reaches an ignored position takes no part."""
        if tensor is None:
            return None
        packed = self.take(tensor, slice(None))
        if self.idle is None or not packed.is_floating_point():
            return packed
        return packed.masked_fill(_by_row(self.idle, packed), 0)

    def put(self, tensor: Tensor, span: slice, values: Tensor) -> None:
        """Results, in a tensor that starts with those of a skipped position."""
        if self.idle is not None:
            values = values.where(_by_row(~self.idle[span], values), self.take(tensor, span))
        if self.order is None:
            tensor[span] = values
        else:
            tensor.index_copy_(0, self.order[span], values)

    def unpack(self, tensor: Tensor, scratch: int) -> None:
        """Moves each row to its position, in place. No row comes after its position."""
        if self.order is None:
            return
        row_of = self._in_front.cumsum(0).sub_(1).clamp_(min=0)
        for at in reversed(gemm.spans(len(tensor), scratch // max(1, tensor[:1].nbytes))):
            tensor[at] = tensor.index_select(0, row_of[at])
        tensor.masked_fill_(~self._kept[:, None], 0)
