"""The forward loop of the linear losses."""

import torch
from torch import Tensor

from .._device import in_huge_pages
from .._kernels.arguments import DIVERGENCE, TOKEN_STATS, Options, statistics_dtype
from .._saved import empty_sample, sample_of
from . import gemm, loss_scale, plan, terms
from .call import (
    Call,
    Gradients,
    Kept,
    Results,
    Upstream,
    has_stats,
    hidden_sum_dtype,
    logits_dtype,
    needs_gradients,
    sampled,
)
from .products import Sums, empty_logits
from .terms import Tile
from .tiles import Pass, length


def allocate(call: Call, options: Options) -> tuple[Results, Kept]:
    (positions, _), classes = call.hidden.shape, call.weight.shape[0]
    wide, sums, stats = statistics_dtype(call.dtype), call.keeps == "sums", has_stats(call, options)

    def empty(needed: bool, *shape: int, dtype: torch.dtype = wide) -> Tensor | None:
        return call.hidden.new_empty(shape, dtype=dtype) if needed else None

    results = Results(
        loss=empty(options.task != TOKEN_STATS, positions),
        log_prob=empty(stats, positions, terms.count_targets(call)),
        entropy=empty(stats, positions),
        logsumexp=empty(stats, positions),
        prediction=empty(stats, positions, dtype=torch.int64),
        mean_logit=empty(call.reports_mean_logit, positions),
        log_collision=empty(call.reports_log_collision, positions),
    )
    kept = Kept(
        stats=terms.allocate_stats(call, options),
        sample=empty_sample(*sampled(call)) if needs_gradients(call) else None,
        dhidden=empty(
            sums and call.needs_dhidden, *call.hidden.shape, dtype=hidden_sum_dtype(call)
        ),
        dweight=empty(sums and call.needs_dweight, *call.weight.shape),
        dbias=empty(sums and call.needs_dbias, classes),
    )
    if call.keeps == "overlay":
        positions = max(0, positions - plan.rows_under_dweight(call, options))
        kept = kept._replace(dweight=call.weight.new_empty(call.weight.shape))
    if call.keeps in ("logits", "overlay", "dlogits"):
        is_narrowed = call.keeps == "dlogits" and gemm.is_native(call.hidden.device, call.dtype)
        dtype = call.dtype if is_narrowed else logits_dtype(call)  # as the GEMMs will take them
        kept = kept._replace(logits=empty_logits(positions, classes, call, dtype))
    return results, kept


def run_forward(call: Call, options: Options) -> tuple[Results, Kept]:
    """For each block of rows, each tile's logits and statistics."""
    run, (results, kept) = Pass(call, options), allocate(call, options)
    call, options, rows, grid, head = run.call, run.options, run.rows, run.grid, run.head
    if kept.sample is not None:
        kept = kept._replace(sample=sample_of(*sampled(call)))
    for tensor in (kept.logits, kept.dweight):
        if tensor is not None:
            in_huge_pages(tensor)
    by_position = (*results, kept.stats)
    for tensor in by_position if rows.order is not None or rows.idle is not None else ():
        if tensor is not None and tensor.numel():
            tensor.fill_(-1 if tensor is results.prediction else 0)

    # If the gradient is taken here, a block's tiles lie side by side until they are merged.
    is_early, upstream, unit = call.keeps in ("dlogits", "sums"), Upstream(), None
    if is_early or options.task == DIVERGENCE:
        head = head.tile(run.all_classes)  # rounded just once
    if is_early:
        upstream, unit = loss_scale.in_units(call, options, run.early_upstream())
    if call.keeps == "sums":
        roomy = grid._replace(scratch=plan.scratch_bytes(call))
        sums = Sums(call, rows, roomy, unit, Gradients(*kept[3:]))
    buffer = None
    if kept.logits is None or kept.logits.dtype != logits_dtype(call):
        widths = [run.all_classes] if is_early else grid.classes
        buffer = run.buffer(grid.rows, widths, logits_dtype(call))

    def place(span: slice, classes: slice) -> Tensor:
        if buffer is None:
            return run.kept_logits(kept, span, classes)
        return buffer[: length(span), classes if is_early else slice(length(classes))]

    for span in grid.rows:
        block = terms.terms_of(call, options, span, upstream)
        hidden = rows.take(call.hidden, span).to(call.dtype)
        for classes in grid.classes:
            tile = run.compute(head.tile(classes), hidden, span, classes, place(span, classes))
            for term in block:
                term.read(tile)
        del hidden
        for term in block:
            term.merge()
        if is_early:
            chunk = Tile(run.all_classes, place(span, run.all_classes), tile.teacher)
            terms.write_gradient(block, chunk, chunk.logits)
            if call.keeps == "sums":
                sums.add(chunk.logits, span, run.all_classes, head.weight)
            elif buffer is not None:
                run.kept_logits(kept, span, run.all_classes).copy_(chunk.logits)
        found, stats = terms.results_of(block)
        for tensor, values in zip(by_position, (*found, stats), strict=True):
            if tensor is not None and values is not None:
                rows.put(tensor, span, values)

    if call.keeps == "sums":
        sums.finish()
    elif call.keeps == "dlogits" and kept.logits is not None and rows.order is not None:
        kept.logits[rows.count :].zero_()  # a CUDA graph of backward would read them
    return results, kept
