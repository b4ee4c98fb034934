"""The layouts of logits, and seeded inputs in them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_LONGEST_LEAD = 50  # nats; the loss is then 2e-22


class Layout(NamedTuple):
    name: str
    stored: tuple[int, ...]
    view: Callable[[Tensor], Tensor] = lambda stored: stored
    dim: int = -1
    features: int = 0  # this and the next are for losses from hidden states
    chunk_size: int | None = None


def layouts(multiprocessors: int, few_rows: bool = False) -> list[Layout]:
    """Between them, they take each way to share a row or a plane among threads."""
    fewer = 8 if few_rows else 1
    return [
        Layout("few long rows", (16 if multiprocessors > 1 else 3, 50257)),
        Layout("odd rows", (67, 1003)),
        Layout("short odd rows", (1500, 10)),
        Layout("short rows", (700, 24)),
        Layout("many long rows", (4 * multiprocessors // fewer + 1, 20000)),
        Layout("many positions", (70000 // fewer + 1, 3)),
        Layout("misaligned", (33 * 2048 + 1,), lambda stored: stored[1:].view(33, 2048)),
        Layout("sliced classes", (40, 1024), lambda stored: stored[:, :1001]),
        Layout("sliced time", (3, 20, 520), lambda stored: stored[:, :-1]),
        Layout("stepped classes", (20, 600), lambda stored: stored[:, ::2]),
        Layout("transposed", (300, 70), lambda stored: stored.T),
        Layout("planes", (2, 21, 32, 32), dim=1),
        Layout("odd planes", (2, 21, 17, 19), dim=1),
        Layout("many small planes", (2, 3000, 8), dim=1),
        Layout("channels last", (2, 17, 19, 21), lambda stored: stored.permute(0, 3, 1, 2), dim=1),
    ]


class Inputs:
    """Two with the same arguments make the same numbers, so that one can be in float64."""

    def __init__(
        self, layout: Layout, dtype: torch.dtype, device: torch.device, wide: bool, confident: bool
    ) -> None:
        self.layout, self.dtype, self.device, self.wide = layout, dtype, device, wide
        self.confident = confident  # each row's target leads all other classes together
        self.generator = torch.Generator(device).manual_seed(0)
        self.leaves: list[Tensor] = []
        self.dim, self.features, self.chunk_size = layout.dim, layout.features, layout.chunk_size
        shape = layout.view(torch.empty(layout.stored, device="meta")).movedim(self.dim, -1).shape
        self.positions, self.classes = shape[:-1], shape[-1]
        self.count = math.prod(self.positions)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device=self.device)

    def _stored(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        rounded = values.to(dtype or self.dtype)
        return rounded.double() if self.wide else rounded

    def _leaf(self, tensor: Tensor) -> Tensor:
        self.leaves.append(tensor.requires_grad_())
        return tensor

    def logits(self, requires_grad: bool = True, target: Tensor | None = None) -> Tensor:
        values = 3 * torch.randn(self.layout.stored, generator=self.generator, device=self.device)
        if self.confident and target is not None:
            rows = self.layout.view(values).movedim(self.dim, -1)
            raised = rows.logsumexp(-1) + _LONGEST_LEAD * self._uniform(*self.positions)
            rows.scatter_(
                -1, target.view(*self.positions, -1)[..., -1:].clamp(min=0), raised[..., None]
            )
        logits = self.layout.view(self._stored(values)).detach()
        return self._leaf(logits) if requires_grad else logits

    def probabilities(self, dtype: torch.dtype | None = None) -> Tensor:
        values = self._uniform(*self.layout.stored) * (2 / self.classes)
        return self.layout.view(self._stored(values, dtype))

    def mask(self, *more: int) -> Tensor:
        mask = self._uniform(*self.positions, *more) < 0.75
        mask.view(-1)[:1] = mask.view(-1)[-1:] = True
        return mask

    def target(self, *more: int) -> Tensor:
        """Some are ignored, and the first and last class are among the others."""
        target = self._integers(0, self.classes, *self.positions, *more)
        target.view(-1)[:1], target.view(-1)[-1:] = 0, self.classes - 1
        if self.confident and self.layout.features:
            target.fill_(self.classes // 3)
        if self.confident and more:  # a second kept target's gradient would hide the first one's
            target[..., :-1] = -100
        return target.where(self.mask(*more), -100)

    def class_weight(self) -> Tensor:
        return self._stored(0.25 + 2 * self._uniform(self.classes))

    def sample_weight(self) -> Tensor:
        return self._stored(0.25 + 2 * self._uniform(*self.positions))

    def head(self, requires_grad: bool = True, frozen: bool = False) -> tuple[Tensor, Tensor]:
        """Hidden states and a weight, on a grid so coarse that every dtype holds the logits."""
        hidden = self._stored(self._integers(-2, 3, *self.positions, self.features))
        weight = self._stored(self._integers(-3, 4, self.classes, self.features) / 4)
        if not requires_grad:
            return hidden, weight
        return self._leaf(hidden), weight if frozen else self._leaf(weight)

    def bias(self) -> Tensor | None:
        """It puts a confident head's one target about 20 nats ahead."""
        is_target = torch.arange(self.classes, device=self.device) == self.classes // 3
        return self._stored(32 * is_target) if self.confident else None

    def upstream(self, output: Tensor) -> Tensor:
        """That of a reduced loss undoes a mean, which would underflow float16."""
        if output.dim() == 0:
            return torch.full_like(output, self.count)
        signs = 2 * self._integers(0, 2, *output.shape) - 1
        return (signs * (0.5 + self._uniform(*output.shape))).to(output.dtype)
