"""The backward loop of the linear losses."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .._device import in_huge_pages, policy_for
from .._kernels.arguments import Options, statistics_dtype
from .._logits import targets
from .._saved import check_sample
from . import loss_scale, plan, terms
from .call import (
    Call,
    Gradients,
    Kept,
    Upstream,
    gradient_dtypes,
    kept_positions,
    logits_dtype,
    sampled,
)
from .products import Sums, scaled
from .terms import Tile
from .tiles import Pass, length


def allocate_gradients(call: Call, dtypes: tuple[torch.dtype, ...]) -> Gradients:
    needs = (call.needs_dhidden, call.needs_dweight, call.needs_dbias)
    shapes = (call.hidden.shape, call.weight.shape, call.weight.shape[:1])
    kinds, empty = zip(needs, shapes, dtypes, strict=True), call.hidden.new_empty
    return Gradients(*[empty(shape, dtype=dtype) if need else None for need, shape, dtype in kinds])


def run_backward(call: Call, options: Options, kept: Kept, upstream: Upstream) -> Gradients:
    """For each span of classes, each tile's gradient and its two GEMMs.

    It overwrites logits that are kept. An overlay becomes the weight's gradient, which is then not
    among the results. A loss's sums need no GEMM, and do not come here.
    """
    assert kept.stats is not None
    if kept.dhidden is not None and _is_zero(upstream.dentropy):
        return Gradients(_frozen_token_gradient(call, options, kept, upstream))
    if kept.logits is None and kept.sample is not None:
        check_sample(kept.sample, *sampled(call))
    run = Pass(call, options)
    call, options, rows, grid = run.call, run.options, run.rows, run.grid
    is_overlaid = kept.dweight is not None
    if kept.logits is not None:
        grid = plan.grid_for_kept_logits(call, grid)

    upstream = Upstream(*map(rows.pack, upstream))
    if call.keeps == "dlogits":  # forward has left out only the upstream gradient
        assert upstream.dloss is not None
        _, unit = loss_scale.in_units(call, options, run.early_upstream())
        unit, blocks = upstream.dloss[:, None] * (1 if unit is None else unit), []
    else:
        if upstream.dloss is not None and call.row_weight is not None:
            upstream = upstream._replace(dloss=upstream.dloss * call.row_weight)
        upstream, unit = loss_scale.in_units(call, options, upstream)
        stats, spans = rows.take(kept.stats, slice(None)), (run.grid if is_overlaid else grid).rows
        blocks = [terms.terms_of(call, options, span, upstream, stats) for span in spans]

    # What more than one tile adds to is summed in float32. Sums does that for a span of classes.
    dtypes, wide = gradient_dtypes(call), statistics_dtype(call.dtype)
    is_one_span = len(grid.classes) == 1
    of_hidden = dtypes[0] if is_one_span else wide
    of_weight = wide if is_one_span and len(grid.rows) > 1 else dtypes[1]
    fresh = call._replace(needs_dweight=call.needs_dweight and not is_overlaid)
    out = allocate_gradients(fresh, (of_hidden, of_weight, wide))
    if out.dweight is not None:
        in_huge_pages(out.dweight)
    sums = Sums(call, rows, grid, unit, out._replace(dweight=kept.dweight) if is_overlaid else out)
    (_add_computed if kept.logits is None else _add_kept)(run, kept, blocks, sums)
    sums.finish()
    del run, sums  # their buffers make room for the gradients
    return Gradients(*[scaled(x, None, dtype) for x, dtype in zip(out, dtypes, strict=True)])


def _add_computed(run: Pass, kept: Kept, blocks: list[terms.Block], sums: Sums) -> None:
    buffer = run.buffer(*run.grid[:2], logits_dtype(run.call))
    for classes in run.grid.classes:
        head = run.head.tile(classes)
        for span, block in zip(run.grid.rows, blocks, strict=True):
            out = buffer[: length(span), : length(classes)]
            tile = run.compute(head, run.rows.take(run.call.hidden, span), span, classes, out)
            terms.write_gradient(block, tile, out)
            sums.add(out, span, classes, head.weight)
        del head  # before the next is rounded


def _add_kept(run: Pass, kept: Kept, blocks: list[terms.Block], sums: Sums) -> None:
    """An overlay's gradient goes to a buffer, since the weight's is about to take its place."""
    call, grid = run.call, sums.grid
    buffer = None if kept.dweight is None else run.buffer(*grid[:2], logits_dtype(call))
    for span, classes in itertools.product(grid.rows, grid.classes):
        out = (
            run.kept_logits(kept, span, classes) if buffer is None else buffer[:, : length(classes)]
        )
        for block in blocks:
            at = block[0].span
            terms.write_gradient(block, Tile(classes, run.kept_logits(kept, at, classes)), out[at])
        head = run.head.tile(classes) if call.needs_dhidden else run.head
        sums.add(out, span, classes, head.weight)
        del head  # before the next is rounded


def _is_zero(upstream: Tensor | None) -> bool:
    """A compiled graph passes zeros for a result that it does not use."""
    if upstream is None:
        return True
    return not policy_for(upstream.device).is_capturing() and not upstream.any()


def _frozen_token_gradient(
    call: Call, options: Options, kept: Kept, upstream: Upstream
) -> Tensor | None:
    """That of log_prob and logsumexp: `softmax @ weight` off the targets, and the targets' rows."""
    target, weight, dtype = call.target, call.weight, gradient_dtypes(call)[0]
    assert target is not None and kept.stats is not None and kept.dhidden is not None
    if not weight.numel() or not target.numel():
        return torch.zeros_like(kept.dhidden, dtype=dtype)
    classes = options.total_classes or len(weight)
    dense = terms.dense(upstream, target).where(kept_positions(target, options), 0)
    found = targets.gradient(kept.stats.T, dense, target, options, classes)
    gradient = kept.dhidden * found.upstream[2, :, None]

    columns = targets.columns_of(target, options)
    inside = columns.clamp(0, min(len(weight), classes) - 1)
    values = found.at_targets.where(inside == columns, 0)
    if target.shape[1] == 1:
        rows, factor = weight.index_select(0, inside.view(-1)), values
    else:
        repeats = targets.sum_over_repeats((inside == columns).to(values.dtype), target, classes)
        values = values / repeats.clamp(min=1)
        # Scaled to at most 1, which a float16 weight's dtype can hold.
        factor = values.abs().sum(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
        shares = (values / factor).to(weight.dtype)
        rows = F.embedding_bag(inside, weight, mode="sum", per_sample_weights=shares)
    return scaled(gradient.addcmul_(rows, factor), None, dtype)
