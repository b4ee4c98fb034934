"""What the two loops share: computing the tiles that plan.py has cut, and finding kept ones."""

import functools

import torch
from torch import Tensor

from .._device import in_huge_pages
from .._kernels.arguments import TOKEN_STATS, Options, statistics_dtype
from .._kernels.checks import check_targets
from .._logits import targets
from . import plan
from .call import Call, Kept, Upstream, logits_dtype
from .products import Head, empty_logits
from .rows import Rows
from .terms import Tile


def length(span: slice) -> int:
    return span.stop - span.start


class Pass:
    """One pass over the kept rows. Its `call` has their targets, packed."""

    def __init__(self, call: Call, options: Options) -> None:
        self.options = options._replace(total_classes=options.total_classes or len(call.weight))
        self.rows = rows = Rows(call, self.options)
        self.grid = plan.grid_for(call, self.options, rows.count)
        self.all_classes = slice(0, self.grid.classes[-1].stop)
        self.head = Head(call.weight, call.bias, call.dtype, call.float32_bias)
        names = ("target", "exclude", "row_weight")
        self.call = call._replace(**{name: rows.pack(getattr(call, name)) for name in names})
        if self.call.exclude is not None:
            check_targets(self.call.exclude, -100, self.options.total_classes, "Class to exclude")

    def buffer(self, rows: list[slice], classes: list[slice], dtype: torch.dtype) -> Tensor:
        """For the largest of these tiles."""
        count, width = (max([0, *map(length, spans)]) for spans in (rows, classes))
        return in_huge_pages(empty_logits(count, width, self.call, dtype))

    @functools.cached_property
    def _teacher(self) -> tuple[Head, Tensor]:
        call = self.call
        assert call.teacher_weight is not None and call.teacher_dtype is not None
        head = Head(call.teacher_weight, call.teacher_bias, call.teacher_dtype)
        buffer = self.buffer(*self.grid[:2], logits_dtype(call, call.teacher_dtype))
        return head.tile(self.all_classes), buffer[:, self.all_classes]

    def compute(self, head: Head, hidden: Tensor, span: slice, classes: slice, out: Tensor) -> Tile:
        """`head` is the tile's own, and `hidden` the block's."""
        call, scratch = self.call, self.grid.scratch
        tile = Tile(classes, head.logits(hidden, out, scratch))
        if call.exclude is not None:
            self.exclude(tile, span)
        if call.teacher_hidden is None:
            return tile
        (teacher, buffer), states = self._teacher, self.rows.take(call.teacher_hidden, span)
        return tile._replace(teacher=teacher.logits(states, buffer[: len(out)], scratch))

    def exclude(self, tile: Tile, span: slice) -> None:
        if self.call.exclude is not None and tile.logits.numel():
            columns = self.call.exclude[span] - (self.options.class_offset + tile.classes.start)
            targets.write_columns(tile.logits, columns, tile.logits.new_full((), -torch.inf))

    def kept_logits(self, kept: Kept, span: slice, classes: slice) -> Tensor:
        """c rows of the weight's gradient have room for many rows of those c classes' logits."""
        assert kept.logits is not None
        under = 0 if kept.dweight is None else plan.rows_under_dweight(self.call, self.options)
        if kept.dweight is None or span.start >= under:
            return kept.logits[span.start - under : span.stop - under, classes]
        return kept.dweight[classes].view(kept.logits.dtype).view(under, length(classes))[span]

    def early_upstream(self) -> Upstream:
        """For a gradient that is taken in forward: that of the result, or of each logsumexp."""
        if self.options.task != TOKEN_STATS:
            return Upstream(self.call.row_weight)
        wide = statistics_dtype(self.call.dtype)
        return Upstream(dlogsumexp=self.call.hidden.new_ones(self.rows.count, dtype=wide))
