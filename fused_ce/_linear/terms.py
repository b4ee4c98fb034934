"""The losses that one block of rows takes from its logits, a tile at a time.

A tile is a shard on the same device: the kernels give its statistics, these are merged, and with
the whole rows' statistics the kernels give its gradient. A call may have several terms on the same
logits, as a divergence and a cross-entropy.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._device import policy_for
from .._kernels import operators
from .._kernels.arguments import (
    CROSS_ENTROPY,
    DIVERGENCE,
    TOKEN_STATS,
    Inputs,
    Options,
    gain_of,
    statistics_dtype,
    statistics_rows,
)
from .._logits import targets
from .._parallel import exchange
from . import gemm
from .call import Call, Results, Upstream, has_stats, is_fused


class Tile(NamedTuple):
    classes: slice
    logits: Tensor
    teacher: Tensor | None = None


class Term:
    """Of the rows in `span`. `call` and `upstream` hold packed rows."""

    def __init__(
        self, call: Call, options: Options, span: slice, upstream: Upstream, stats: Tensor | None
    ) -> None:
        self.call, self.options, self.span = call, options, span
        self.upstream = Upstream(*[x if x is None else x[span] for x in upstream])
        self.stats: Any = stats  # (statistics, rows), from `merge` or as forward saved them
        self.pieces: list[Any] = []  # one from each tile that has been read
        if call.target is None:  # the merge asks which rows are kept
            self.target = call.hidden.new_zeros(span.stop - span.start, dtype=torch.int64)
        else:
            self.target = call.target[span].contiguous()

    def placed(self, tile: Tile) -> Options:
        return self.options._replace(class_offset=self.options.class_offset + tile.classes.start)


class Loss(Term):
    """Cross-entropy, or a divergence, which has no merge and so gets whole rows."""

    def is_trained(self) -> bool:
        return self.upstream.dloss is not None

    def _times_share(self, x: Tensor) -> Tensor:
        mix = self.call.mix
        return x if mix is None else x * mix[int(self.options.task == CROSS_ENTROPY)]

    def _call(self, tile: Tile) -> tuple[str, Inputs, Options]:
        soft = tile.teacher if self.options.task == DIVERGENCE else None
        if self.call.probabilities is not None:
            soft = self.call.probabilities[self.span, tile.classes]
            soft = soft if soft.stride(1) == 1 else soft.new_empty(soft.shape).copy_(soft)
        target = None if self.call.target is None else self.target
        inputs = Inputs(tile.logits, target, soft, self.call.class_weight)
        return self.call.backend, inputs, self.placed(tile)

    def read(self, tile: Tile) -> None:
        if not tile.logits.numel():
            self.pieces.append(exchange.no_statistics(tile.logits, len(tile.logits)))
        elif not is_fused(self.call, self.options):
            self.value, stats, *_ = operators.forward(*self._call(tile))
            self.pieces.append(stats)

    def merge(self) -> None:
        def merged(messages: Tensor) -> Tensor:
            inputs = Inputs(messages, self.target, weight=self.call.class_weight)
            self.value, stats, *_ = operators.merge(
                self.call.backend, inputs, self.options, messages=messages
            )
            return stats

        if len(self.pieces) > 1:
            self.pieces = [merged(torch.stack(self.pieces).flatten(1))]
        if self.call.group is not None:
            self.pieces = [merged(exchange.gather(self.call.group, self.pieces[0].view(-1)))]
        self.stats = self.pieces[0] if self.pieces else None

    def results(self, others: Results) -> Results:
        loss = self._times_share(self.value)
        return others._replace(loss=loss if others.loss is None else others.loss + loss)

    def write_gradient(self, tile: Tile, out: Tensor) -> None:
        assert self.upstream.dloss is not None
        stats, upstream = self.stats, self._times_share(self.upstream.dloss).contiguous()
        if is_fused(self.call, self.options):
            self.value = operators.forward_into(*self._call(tile), upstream=upstream, gradient=out)
        else:
            operators.backward(*self._call(tile), stats, upstream, out)


class TokenStats(Term):
    """With the two other reports, which take more reads of each tile."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.target = self.target.view(len(self.target), -1)
        self.is_in_forward = self.stats is None
        self.totals: list[Tensor] = []
        self.of_the_top: list[list[targets.Piece]] = []

    def is_trained(self) -> bool:
        return any(x is not None for x in self.upstream[1:])

    def _kernel_suffices(self, tile: Tile) -> bool:
        has_whole_rows = tile.logits.shape[1] == self.options.total_classes
        return self.target.shape[1] == 1 and has_whole_rows and self.call.group is None

    def read(self, tile: Tile) -> None:
        backend, logits, options = self.call.backend, tile.logits, self.placed(tile)
        piece: Any
        if self._kernel_suffices(tile):
            piece = operators.forward(backend, Inputs(logits, self.target.view(-1)), options)
            self.found = targets.with_saved(piece.value, piece.stats, piece.prediction)
        else:
            if not self.pieces:
                self.logits = targets.no_logits(logits, self.target, options, 0)
            piece, self.logits = targets.read(backend, logits, self.target, options, self.logits)
            self.pieces.append(piece)
        if self.call.reports_log_collision:  # the top class's term is left out, to keep the digits
            top, unused = piece.prediction[:, None], logits[:, :1]
            both = (options, _doubled(options))
            self.of_the_top.append([targets.read(backend, logits, top, x, unused)[0] for x in both])
        if self.call.reports_mean_logit:
            step = policy_for(logits.device).block_elements // logits.shape[1]
            wide = statistics_dtype(logits.dtype)
            blocks = (logits[at].to(wide) for at in gemm.spans(len(logits), step))
            self.totals.append(torch.cat([targets.capped(x, options).sum(1) for x in blocks]))

    def merge(self) -> None:
        if self.pieces:
            whole, group = targets.merge(self.pieces, self.options), self.call.group
            self.found = targets.finish(whole, self.logits, self.target, self.options, group)
        self.stats = self.found.stats

    def results(self, others: Results) -> Results:
        options, value = self.options, self.found.value
        found = Results(others.loss, value[:-2].T, value[-2], value[-1], self.found.prediction)
        if self.totals:
            per_class = gain_of(options) / options.total_classes
            found = found._replace(mean_logit=torch.stack(self.totals).sum(0) * per_class)
        if self.of_the_top:  # doubling the logits squares each term of the sum
            both = zip(*self.of_the_top, strict=True)
            merged = map(targets.merge, map(list, both), (options, _doubled(options)))
            single, double = (each.stats[1].log1p() for each in merged)
            found = found._replace(log_collision=double - 2 * single)
        return found

    @functools.cached_property
    def _gradient(self) -> targets.Gradient:
        upstream, options = dense(self.upstream, self.target), self.options
        return targets.gradient(self.stats, upstream, self.target, options, options.total_classes)

    def write_gradient(self, tile: Tile, out: Tensor) -> None:
        backend, options, stats = self.call.backend, self.placed(tile), self.stats[:4]
        if self.is_in_forward:  # the targets' columns would be rounded before they cancel
            upstream = dense(self.upstream, self.target[:, :1])
            gradient = targets.Gradient(stats, upstream, out.new_zeros(()))
        elif self._kernel_suffices(tile):
            inputs = Inputs(tile.logits, self.target.view(-1))
            upstream = dense(self.upstream, self.target)
            operators.backward(backend, inputs, options, stats, upstream, out)
            return
        else:
            gradient = self._gradient
        targets.write_gradient(backend, tile.logits, self.target, options, gradient, out)


Block = list[Loss | TokenStats]  # the terms of one block of rows


def _doubled(options: Options) -> Options:
    return options._replace(logit_scale=2 * options.logit_scale, softcap=2 * options.softcap)


def dense(upstream: Upstream, target: Tensor) -> Tensor:
    """The gradients of token statistics, as K + 2 rows."""
    given, (positions, count) = upstream[1:], target.shape
    zero = next(x for x in given if x is not None).new_zeros(())
    pairs = zip(given, (count, 1, 1), strict=True)
    rows = [(zero.expand(positions, n) if x is None else x.view(-1, n)).T for x, n in pairs]
    return torch.cat(rows)


def _options_of_terms(call: Call, options: Options) -> list[tuple[Options, int]]:
    """Each with the number of statistics that it saves for a row."""
    plain = options._replace(task=CROSS_ENTROPY, label_smoothing=0.0, z_loss=0.0)
    size = 0 if is_fused(call, options) else statistics_rows(options.task)
    found = [] if options.task == TOKEN_STATS else [(options, size)]
    if call.mix is not None:  # the labels' cross-entropy takes no temperature
        scale, cap = (each * options.temperature for each in (plain.logit_scale, plain.softcap))
        found += [(plain._replace(logit_scale=scale, softcap=cap), 4)]
    if has_stats(call, options):
        found += [(plain._replace(task=TOKEN_STATS), 4 + count_targets(call))]
    return found


def count_targets(call: Call) -> int:
    return 1 if call.target is None or call.target.dim() == 1 else call.target.shape[1]


def allocate_stats(call: Call, options: Options) -> Tensor:
    count = sum(size for _, size in _options_of_terms(call, options))
    return call.hidden.new_empty((call.hidden.shape[0], count), dtype=statistics_dtype(call.dtype))


def terms_of(
    call: Call, options: Options, span: slice, upstream: Upstream, saved: Tensor | None = None
) -> Block:
    own, sizes = zip(*_options_of_terms(call, options), strict=True)
    stats = [None] * len(own) if saved is None else saved[span].T.contiguous().split(sizes)
    return [
        (TokenStats if each.task == TOKEN_STATS else Loss)(call, each, span, upstream, part)
        for each, part in zip(own, stats, strict=True)
    ]


def results_of(terms: Block) -> tuple[Results, Tensor | None]:
    """And the statistics to save, by row."""
    results = functools.reduce(lambda others, term: term.results(others), terms, Results())
    stats = [term.stats for term in terms if term.stats is not None]
    return results, (torch.cat(stats) if len(stats) > 1 else stats[0]).T if stats else None


def write_gradient(terms: Block, tile: Tile, out: Tensor) -> None:
    """The sum of the terms' gradients. `out` may be the logits, so it is written last."""
    if not out.numel():
        return
    *others, last = [term for term in terms if term.is_trained()]
    parts = [torch.empty_like(out) for _ in others]
    for term, part in zip((*others, last), (*parts, out), strict=True):
        term.write_gradient(tile, part)
    for part in parts:
        out += part
