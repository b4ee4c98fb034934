"""The torch backend: the operators in plain torch operations, on blocks that stay in cache.

Like the kernels, it keeps no temporary of the logits' size. docs/mathematics.md has the formulas.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._device import policy_for
from . import reference
from .arguments import (
    DIVERGENCE,
    TOKEN_STATS,
    Inputs,
    Options,
    Results,
    Upstream,
    gain_of,
    header_length,
)
from .checks import assert_ranks_agree, check_targets

Block = tuple[slice, slice]


def _rank_three(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


def _blocks(logits: Tensor) -> Iterator[Block]:
    outer, inner, classes = logits.shape
    least = 1 if logits.stride(-1) == 1 else 16  # adjacent positions share cache lines
    elements = policy_for(logits.device).block_elements * 4 // max(4, logits.element_size())
    rows = max(least, elements // classes)
    planes = max(1, rows // inner)
    for i in range(0, outer, planes):
        for j in range(0, inner, rows):
            yield slice(i, i + planes), slice(j, j + rows)


def _walk(logits: Tensor, dtype: torch.dtype) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Each block, its logits, and scratch memory, which is reused so that it stays in cache."""
    scratch = torch.empty_like(logits[next(_blocks(logits))], dtype=dtype)
    for at in _blocks(logits):
        x = logits[at]
        yield at, x, scratch if x.shape == scratch.shape else scratch[: x.shape[0], : x.shape[1]]


class _Labels(NamedTuple):
    """One of each for every position."""

    kept: Tensor
    here: Tensor  # whether an index target is among these columns
    column: Tensor  # its column, or else 0
    mass: Tensor  # its share of a, or else 0


def _read_labels(inputs: Inputs, options: Options, dtype: torch.dtype) -> _Labels:
    logits, target = _rank_three(inputs.logits), inputs.target
    shape = (*logits.shape[:-1], 1)
    if target is None:
        zero = logits.new_zeros(shape, dtype=dtype)
        return _Labels(zero == 0, zero != 0, zero.long(), zero)
    target = target.view(shape)
    kept, column = target != options.ignore_index, target - options.class_offset
    here = kept & (column >= 0) & (column < logits.shape[-1])
    mass = here.to(dtype) * (1 - options.label_smoothing)
    if inputs.weight is not None:
        mass = torch.where(here, mass * inputs.weight[target * here], 0)
    return _Labels(kept, here, column * here, mass)


def _dense_mass(inputs: Inputs, options: Options, at: Block, like: Tensor) -> Tensor | None:
    """a, without the index target's share. None if that leaves nothing."""
    classes, smoothing = like.shape[-1], options.label_smoothing
    uniform = smoothing / (options.total_classes or classes)
    if inputs.soft_target is not None:
        a = _rank_three(inputs.soft_target)[at].to(like.dtype)
        a = a * (1 - smoothing) + uniform if smoothing else a
    elif smoothing:
        a = like.new_full((classes,), uniform)
    else:
        return None
    return a if inputs.weight is None else a * inputs.weight[options.class_offset :][:classes]


def _read(x: Tensor, scale: float, softcap: float, scratch: Tensor) -> Tensor:
    """u: the logits themselves where they will do, or else the scratch."""
    u = x if x.dtype == scratch.dtype else scratch.copy_(x)
    return torch.mul(u, scale / softcap, out=scratch).tanh_() if softcap else u


def _exp_(d: Tensor, gain: float) -> Tensor:
    if policy_for(d.device).slow_exp:
        return d.mul_(gain * math.log2(math.e)).exp2_()
    return (d if gain == 1 else d.mul_(gain)).exp_()


def _row_max(u: Tensor) -> Tensor:
    return u.amax(-1, keepdim=True).clamp_(min=torch.finfo(u.dtype).min)


def log_of_sum(excess: Tensor) -> Tensor:
    """Of 1 + excess. A row of only -inf has a sum of 0, and no distribution."""
    return torch.where(excess > -1, excess, torch.nan).log1p()


def _loss(stats: Tensor, options: Options) -> Tensor:
    top, excess, mass, gap = stats
    gain, log_sum = gain_of(options), log_of_sum(excess)
    loss = mass * log_sum + gain * gap
    return loss + options.z_loss * (gain * top + log_sum).square() if options.z_loss else loss


def _write_losses(losses: Tensor, inputs: Inputs, options: Options, out: Results) -> None:
    target, factors, divisor = inputs.target, inputs.sample_weight, inputs.denominator
    if factors is not None:
        losses = losses * factors.view(-1)
    if target is not None:
        kept = target.view(-1) != options.ignore_index
        losses = torch.where(kept, losses, 0)
        out.stats.masked_fill_(~kept, 0)
    if (own := out.mean_divisor) is not None:
        if target is not None:
            own.copy_(reference.mean_divisor(target, inputs.weight, factors, options.ignore_index))
        else:
            own.fill_(len(losses) if factors is None else factors.sum())
        divisor = own
    out.value.copy_(reference.reduce(losses, "none" if out.value.dim() else "sum", divisor))


class _Side(NamedTuple):
    """One distribution of a divergence, in a block."""

    top: Tensor
    total: Tensor
    log_p: Tensor


def _sides(inputs: Inputs, options: Options, at: Block, dtype: torch.dtype) -> tuple[_Side, _Side]:
    def side(x: Tensor, scale: float, softcap: float) -> _Side:
        x = _rank_three(x)[at]
        scratch = torch.empty_like(x, dtype=dtype)
        u = _read(x, scale, softcap, scratch)
        top = _row_max(u)
        d = torch.sub(u, top, out=scratch)
        total = d.mul_(softcap or scale).exp().sum(-1, keepdim=True)
        return _Side(top, total, d.sub_(log_of_sum(total - 1)))

    assert inputs.soft_target is not None
    student = side(inputs.logits, options.logit_scale, options.softcap)
    return student, side(inputs.soft_target, options.teacher_scale, options.teacher_softcap)


def _divergence_forward(inputs: Inputs, options: Options, out: Results) -> None:
    logits = _rank_three(inputs.logits)
    stats = out.stats.view(6, *logits.shape[:-1], 1)
    losses = stats.new_empty(logits.shape[:-1].numel())
    for at in _blocks(logits):
        s, t = _sides(inputs, options, at, stats.dtype)
        loss, *parts = reference.divergence_parts(s.log_p, t.log_p, options)
        losses.view(logits.shape[:-1])[at] = loss
        rows = (s.top, s.total, parts[0][..., None], t.top, t.total, parts[1][..., None])
        stats[:, at[0], at[1]] = torch.stack(rows)
    _write_losses(losses, inputs, options, out)


def forward(inputs: Inputs, options: Options, out: Results, upstream: Upstream | None) -> None:
    if options.task == DIVERGENCE:
        return _divergence_forward(inputs, options, out)
    logits, dtype, gain = _rank_three(inputs.logits), out.stats.dtype, gain_of(options)
    if inputs.target is not None:
        check_targets(
            inputs.target, options.ignore_index, options.total_classes or logits.shape[-1]
        )
    labels = _read_labels(inputs, options, dtype)
    top, excess, mass, gap = out.stats.zero_().view(4, *labels.kept.shape)
    at_target, token = torch.empty_like(top), options.task == TOKEN_STATS
    entropy_sum = mass  # the row that token statistics keep there
    minus_one = torch.full_like(top, -1)
    for at, x, scratch in _walk(logits, dtype):
        u = _read(x, options.logit_scale, options.softcap, scratch)
        top[at] = row_max = _row_max(u)
        d = torch.sub(u, row_max, out=scratch)
        at_target[at] = d.gather(-1, labels.column[at])
        if (a := _dense_mass(inputs, options, at, d)) is not None:
            mass[at], gap[at] = a.sum(-1, keepdim=True), -(a * d).sum(-1, keepdim=True)
        finite = d.clamp(min=torch.finfo(dtype).min) if token else None
        e = _exp_(d, gain)
        if finite is not None:
            entropy_sum[at] = -finite.mul_(e).sum(-1, keepdim=True)
        # Taking the 1 from the target's term, before the sum, leaves just the others' if it leads.
        excess[at] = e.scatter_add_(-1, labels.column[at], minus_one[at]).sum(-1, keepdim=True)

    if out.prediction is not None:
        log_sum = log_of_sum(excess)
        log_prob = torch.where(labels.kept, gain * at_target - log_sum, 0)
        fields = (log_prob, log_sum + gain * entropy_sum / (1 + excess), gain * top + log_sum)
        out.value.copy_(torch.stack(fields).view(3, -1))
        out.prediction.copy_(logits.argmax(-1).reshape(-1))
        return
    mass += labels.mass
    gap -= torch.where(labels.here, labels.mass * at_target, 0)
    _write_losses(_loss(out.stats, options), inputs, options, out)
    if upstream is not None and out.gradient is not None:
        if out.mean_divisor is not None:
            inputs = inputs._replace(denominator=out.mean_divisor)
        backward(inputs, options, out.stats, upstream, out.gradient)


def _divergence_gradient(
    inputs: Inputs, options: Options, at: Block, from_mixture: Tensor
) -> Tensor:
    s, t = _sides(inputs, options, at, from_mixture.dtype)
    if options.beta == 0:
        return s.log_p.exp_().sub_(t.log_p.exp_())
    r = reference.log_ratio_to_mixture(s.log_p, t.log_p, options.one_minus_beta, options.beta)
    p = s.log_p.exp_()
    if options.one_minus_beta == 0:  # a certain class's log-ratio is the divergence, however large
        p.masked_fill_(p > 1 - 2 * torch.finfo(p.dtype).eps, 0)
    return r.add_(from_mixture).mul_(p).mul_(-(options.one_minus_beta or 1.0))


def _softmax_and_target(own: Tensor, others: Tensor, excess: Tensor) -> tuple[Tensor, ...]:
    """The factor of e, and two parts to add in the target's column in turn.

    At a confident target, that factor and `own` nearly cancel. So where they are close, `own` is
    split in two: the factor itself, which cancels exactly, and their difference.
    """
    of_exp, difference = (own + others) / (1 + excess), (others - own * excess) / (1 + excess)
    close = difference.abs() < 0.5 * own.abs()
    return of_exp, -torch.where(close, of_exp, own), torch.where(close, difference, 0)


def backward(
    inputs: Inputs, options: Options, stats: Tensor, upstream: Upstream, gradient: Tensor
) -> None:
    """Ignores an expected upstream gradient, since only the host could act on it."""
    logits, gradient = _rank_three(inputs.logits), _rank_three(gradient)
    dtype, gain, task = stats.dtype, gain_of(options), options.task
    labels = _read_labels(inputs, options, dtype)
    shape, active = labels.kept.shape, labels.kept
    # The third row is the mass, the entropy sum, or the student's divergence from the mixture.
    top, excess, third, *_ = stats.view(-1, *shape)
    g = torch.as_tensor(upstream.given, dtype=dtype, device=stats.device)
    if upstream.saved_guess is not None:
        g = upstream.saved_guess.copy_(g).to(dtype)
    if upstream.seen is not None:
        upstream.seen.copy_(g)
    g = g * options.logit_scale / (1 if inputs.denominator is None else inputs.denominator)
    if task == TOKEN_STATS:
        of_log_prob, of_entropy, of_logsumexp = g.view(3, *shape)
        active = active | (of_entropy != 0) | (of_logsumexp != 0)
        g = torch.where(labels.kept, -of_log_prob, 0)
        of_entropy = -gain * of_entropy / (1 + excess)
        others = of_logsumexp + of_entropy * third
    else:
        g = g.view(shape) if g.dim() else g.expand(shape)
        if (factors := inputs.sample_weight) is not None:
            # If every sample weight is 0, so is the mean's divisor, and g is infinite.
            g = torch.where(factors.view(shape) != 0, g * factors.view(shape), 0)
        z_term = 2 * options.z_loss * (gain * top + log_of_sum(excess)) if options.z_loss else 0
        others = g * (third - labels.mass + z_term)
    of_exp, *of_target = _softmax_and_target(g * labels.mass, others, excess)

    # A divergence reads the logits again, and the gradient may lie over them.
    direct = gradient.dtype == dtype and task != DIVERGENCE
    for at, x, scratch in _walk(logits, dtype):
        scratch = gradient[at] if direct else scratch
        u = _read(x, options.logit_scale, options.softcap, scratch)
        slope = 1 - u.square() if options.softcap else None
        if task == DIVERGENCE:
            out = _divergence_gradient(inputs, options, at, third[at]).mul_(g[at])
        elif task == TOKEN_STATS:
            d = torch.sub(u, top[at], out=scratch)
            finite = d.clamp(min=torch.finfo(dtype).min)
            e = _exp_(d, gain)
            out = finite.mul_(e).mul_(of_entropy[at]).addcmul_(e, of_exp[at])
        else:
            out = _exp_(torch.sub(u, top[at], out=scratch), gain).mul_(of_exp[at])
            if (a := _dense_mass(inputs, options, at, out)) is not None:
                out.addcmul_(a, g[at], value=-1)
        if task != DIVERGENCE and inputs.target is not None:
            for part in of_target:
                out.scatter_add_(-1, labels.column[at], part[at])
        gradient[at] = out if slope is None else out.mul_(slope)  # free, if it is there already
    if policy_for(gradient.device).asynchronous:
        gradient.masked_fill_(~active, 0)
    else:  # touches only those rows
        gradient[(~active[..., 0]).nonzero(as_tuple=True)] = 0


def pack(stats: Tensor, target: Tensor, header: list[int], message: Tensor) -> None:
    odd = torch.arange(1, 2 * target.numel() + 1, 2, device=target.device)
    # Filled on the device, since a copy from the host would wait for the stream.
    words = [*(odd.new_full((), word) for word in header), (target.view(-1) * odd * odd).sum()]
    torch.cat([torch.stack(words).view(stats.dtype), stats.view(-1)], out=message)


def merge_excesses(tops: Tensor, excesses: Tensor, options: Options) -> tuple[Tensor, ...]:
    """From a row for each piece: the maximum, each piece's distance and factor, and the excess."""
    top, leader = tops.max(0)
    d = (tops - top).clamp(min=torch.finfo(top.dtype).min)
    factors = (gain_of(options) * d).exp()
    # The whole row's excess leaves out only the term of the leader's maximum.
    peaks = torch.ones_like(tops).scatter_(0, leader[None], 0)
    return top, d, factors, ((excesses + peaks) * factors).sum(0)


def merge(inputs: Inputs, options: Options, out: Results) -> None:
    """Every rank does the same sums in the same order."""
    messages = inputs.logits
    if messages.shape[1] > out.stats.numel():
        assert_ranks_agree(messages)
        messages = messages[:, header_length(messages.dtype) :]
    tops, excesses, masses, gaps = messages.unflatten(1, out.stats.shape).unbind(1)
    top, d, _, excess = merge_excesses(tops, excesses, options)
    torch.stack([top, excess, masses.sum(0), (gaps - masses * d).sum(0)], out=out.stats)
    _write_losses(_loss(out.stats, options), inputs, options, out)
