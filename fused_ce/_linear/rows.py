"""The positions that the GEMMs work on."""

import torch
from torch import Tensor

from .._device import policy_for
from .._kernels.arguments import Options
from .arguments import LinearInputs, kept_positions


class Rows:
    """The kept positions, packed together. A `span` is a slice of them.

    The host waits once for their count. A CUDA graph cannot wait, so there the ignored positions
    follow the kept ones, as zeros.
    """

    def __init__(self, inputs: LinearInputs, options: Options) -> None:
        self.count = inputs.hidden.shape[0]
        self.order: Tensor | None = None  # None if that is every position, in its place
        self._ignored: Tensor | None = None
        if inputs.target is None:
            return
        kept = kept_positions(inputs.target, options)
        if policy_for(kept.device).is_capturing():
            self.order = kept.to(torch.uint8).argsort(descending=True, stable=True)
            self._ignored = ~kept[self.order]
        elif (order := kept.nonzero()).shape[0] < self.count:
            self.order, self.count = order.view(-1), order.shape[0]

    def _mask(self, span: slice, like: Tensor) -> Tensor:
        assert self._ignored is not None
        return self._ignored[span].view(-1, *[1] * (like.dim() - 1))

    def take(self, tensor: Tensor, span: slice) -> Tensor:
        if self.order is None:
            return tensor[span]
        taken = tensor.index_select(0, self.order[span])
        if self._ignored is not None and taken.is_floating_point():
            taken.masked_fill_(self._mask(span, taken), 0)
        return taken

    def put(self, tensor: Tensor, span: slice, values: Tensor) -> None:
        if self.order is None:
            tensor[span].copy_(values)
            return
        order, values = self.order[span], values.to(tensor.dtype)
        if self._ignored is not None:
            values = torch.where(self._mask(span, values), tensor[order], values)
        tensor.index_copy_(0, order, values)
