"""Each loss in differentiable torch operations, for every use that has to see such operations.

TorchScript compiles the cross-entropy, so it keeps to that subset of Python.
"""

import math

import torch
from torch import Tensor

from .._compat import stock_cross_entropy, surely
from .arguments import CROSS_ENTROPY, TOKEN_STATS, Inputs, Options


def classes_second(tensor: Tensor, dim: int | None) -> Tensor:
    """Moves the classes to where torch expects them."""
    return tensor if dim is None else tensor.movedim(dim, min(1, tensor.dim() - 1))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _transform(x: Tensor, logit_scale: float, softcap: float) -> Tensor:
    if softcap > 0:
        return softcap * torch.tanh(x * (logit_scale / softcap))
    return x if logit_scale == 1.0 else x * logit_scale


def target_weights(target: Tensor, weight: Tensor, ignore_index: int) -> Tensor:
    """0 at an ignored position. A bad target is left for the loss to report."""
    weights = weight.index_select(0, target.flatten().clamp(0, weight.shape[0] - 1))
    return torch.where(target != ignore_index, weights.view(target.shape), 0.0)


def mean_divisor(
    target: Tensor, weight: Tensor | None, sample_weight: Tensor | None, ignore_index: int
) -> Tensor:
    """For int64 targets."""
    kept, shares = (target != ignore_index).flatten(), sample_weight
    if weight is not None:
        weights = target_weights(target, weight, ignore_index).flatten()
        shares = weights if shares is None else weights * shares.flatten()
    return kept.sum() if shares is None else torch.where(kept, shares.flatten(), 0.0).sum()


def reduce(losses: Tensor, reduction: str, divisor: Tensor | None) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if divisor is None else losses.sum() / divisor


def _index_cross_entropy(z: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """torch's loss, but with all its digits on confident rows, and so too its derivatives.

    A leading target is lowered to the level of the runner-up, where torch's loss is accurate. The
    other classes' odds against it are expm1 of that loss, and lowering only multiplied them.
    """
    column = target.clamp(0, z.shape[1] - 1).unsqueeze(1)  # torch's loss reports a bad target
    constant = z.detach()
    own = constant.gather(1, column)
    runner_up = constant.scatter(1, column, -math.inf).amax(1, keepdim=True)
    step = (runner_up - own).clamp(-750.0, 0.0)  # beyond that the odds underflow even in float64
    lowered = z.scatter_add(1, column, step)
    loss = stock_cross_entropy(lowered, target, ignore_index=ignore_index, reduction="none")
    step = (own + step - own).squeeze(1)  # as it was rounded
    leads = step < 0
    odds = torch.where(leads, loss, 0.0).expm1() * step.exp()
    return torch.where(leads, odds.log1p(), loss)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    options: Options,
    dim: int | None,
    reduction: str,
    weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    denominator: Tensor | None = None,
) -> Tensor:
    """The loss in at least float32."""
    soft, ignore_index = target.is_floating_point(), options.ignore_index
    x = _widen(classes_second(input, dim))
    target = _widen(classes_second(target, dim)) if soft else target.long()
    if weight is not None:
        weight = _widen(weight) if soft else weight.to(x.dtype)
    single = x.dim() == 1
    if single:
        x, target = x[None], target[None] if soft else target.reshape(1)

    kept = torch.ones_like(target.sum(1), dtype=torch.bool) if soft else target != ignore_index
    if not soft:
        x = torch.where(kept.unsqueeze(1), x, 0.0)
    z = _transform(x, options.logit_scale, options.softcap)
    is_empty = z.numel() == 0 if torch.jit.is_scripting() else surely(z.numel() == 0)
    if soft or options.label_smoothing > 0 or is_empty:
        loss = stock_cross_entropy(
            z,
            target,
            weight,
            ignore_index=ignore_index,
            reduction="none",
            label_smoothing=options.label_smoothing,
        )
    else:
        loss = _index_cross_entropy(z, target, ignore_index)
        if weight is not None:
            if weight.shape != z.shape[1:2]:
                raise RuntimeError("weight must have one entry for each class")
            loss = loss * target_weights(target, weight, ignore_index)
    if options.z_loss != 0.0:
        # Not logsumexp, whose gradient is lost when the logits share a large offset.
        top = z.detach().amax(1, keepdim=True)
        logsumexp = top.squeeze(1) + (z - top).exp().sum(1).log()
        loss = loss + torch.where(kept, options.z_loss * logsumexp.square(), 0.0)
    if sample_weight is not None:
        sample_weight = torch.where(kept, sample_weight.detach().to(loss.dtype), 0.0)
        # If every sample weight is 0, so is the mean's divisor, and its gradient is infinite.
        loss = torch.where(sample_weight != 0, loss, loss.detach()) * sample_weight

    if reduction == "mean" and denominator is None:
        if soft:
            denominator = kept.sum() if sample_weight is None else sample_weight.sum()
        else:
            denominator = mean_divisor(target, weight, sample_weight, ignore_index)
    return reduce(loss[0] if single else loss, reduction, denominator)


def token_stats(logits: Tensor, target: Tensor, options: Options) -> Tensor:
    """K rows of log-likelihoods, then entropy and logsumexp. Classes and targets come last."""
    x, kept = _widen(logits), target != options.ignore_index
    top, leader = x.detach().max(-1, keepdim=True)
    top = _transform(top, options.logit_scale, options.softcap)
    # An ignored position with no distribution would turn its upstream gradient of 0 into NaN.
    x = torch.where(kept.any(-1, keepdim=True) | top.isfinite(), x, x.detach())
    d = _transform(x, options.logit_scale, options.softcap) - top
    e = d.exp()
    # The likeliest class is kept apart, since it takes all its digits from what the others have.
    own, others = e.gather(-1, leader), e.scatter(-1, leader, 0.0).sum(-1, keepdim=True)
    log_sum = (own + others).log()
    log_p = (d - log_sum).scatter(-1, leader, -(others / own).log1p())
    entropy = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0.0)).sum(-1, keepdim=True)
    log_prob = torch.where(kept, log_p.gather(-1, torch.where(kept, target, 0)), 0.0)
    return torch.cat([log_prob, entropy, top + log_sum], -1).movedim(-1, 0)


def log_ratio_to_mixture(
    log_p: Tensor, log_q: Tensor, share_of_p: float, share_of_q: float
) -> Tensor:
    """log(m / p) for m = share_of_p * p + share_of_q * q, and 0 where p is 0."""
    r = (log_q - log_p).masked_fill(log_p.exp() == 0, 0.0)
    if share_of_p == 0:
        return r
    share_of_p, share_of_q = [
        max(share, torch.finfo(r.dtype).tiny) for share in (share_of_p, share_of_q)
    ]
    low, high = r.clamp(max=1.0), r.clamp(min=1.0)
    near = torch.log1p(share_of_q * torch.expm1(low.clamp(min=-1.0)))
    far = high + torch.log(share_of_q + share_of_p * torch.exp(-high))
    # log1p would cancel where little of p is in the mixture and q is far below it.
    below = torch.log(share_of_p + share_of_q * low.exp())
    return torch.where(r < -1, below, torch.where(r < 1, near, far))


def kl_to_mixture(log_p: Tensor, log_q: Tensor, share_of_p: float, share_of_q: float) -> Tensor:
    """KL(p ‖ m) along the last dimension, for the same m."""
    p, r = log_p.exp(), log_ratio_to_mixture(log_p, log_q, share_of_p, share_of_q)
    # m - p sums to 0. Adding it makes every term non-negative, so nothing cancels between terms.
    near = p * torch.expm1(r.clamp(max=1.0))
    difference = torch.where((r < 1) & (p != 0), near, share_of_q * (log_q.exp() - p))
    return (difference - p * r).sum(-1)


def divergence_parts(
    log_s: Tensor, log_t: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """The divergence, KL(S ‖ M) and KL(T ‖ M). At the ends, the part that is unused is 0."""
    beta, one_minus_beta = options.beta, options.one_minus_beta
    if beta == 0:
        of_teacher = kl_to_mixture(log_t, log_s, beta, one_minus_beta)
        return of_teacher, torch.zeros_like(of_teacher), of_teacher
    of_student = kl_to_mixture(log_s, log_t, one_minus_beta, beta)
    if one_minus_beta == 0:
        return of_student, of_student, torch.zeros_like(of_student)
    of_teacher = kl_to_mixture(log_t, log_s, beta, one_minus_beta)
    return beta * of_teacher + one_minus_beta * of_student, of_student, of_teacher


def divergence(student: Tensor, teacher: Tensor, kept: Tensor | None, options: Options) -> Tensor:
    """For each position. The classes come last."""
    dtype = torch.promote_types(torch.promote_types(student.dtype, teacher.dtype), torch.float32)

    def log_softmax(x: Tensor, scale: float, softcap: float) -> Tensor:
        x = x.to(dtype) if kept is None else torch.where(kept[..., None], x.to(dtype), 0.0)
        return _transform(x, scale, softcap).log_softmax(-1)

    log_s = log_softmax(student, options.logit_scale, options.softcap)
    log_t = log_softmax(teacher, options.teacher_scale, options.teacher_softcap)
    losses = divergence_parts(log_s, log_t, options)[0]
    return losses if kept is None else torch.where(kept, losses, 0.0)


def forward(inputs: Inputs, options: Options, reduction: str) -> Tensor:
    """The value that the forward operator gives. Token statistics may have K targets."""
    logits, target, denominator = inputs.logits, inputs.target, inputs.denominator
    positions = logits.shape[:-1]
    if options.task == TOKEN_STATS:
        assert target is not None
        count = target.shape[-1] if target.dim() > 1 else 1
        return token_stats(logits, target.reshape(*positions, count), options).flatten(1)
    if options.task == CROSS_ENTROPY:
        wanted = inputs.soft_target if target is None else target.reshape(positions)
        assert wanted is not None
        factors = inputs.sample_weight
        factors = None if factors is None else factors.reshape(positions)
        loss = cross_entropy(
            logits, wanted, options, -1, reduction, inputs.weight, factors, denominator
        )
    else:
        assert inputs.soft_target is not None
        kept = None if target is None else target.reshape(positions) != options.ignore_index
        loss = divergence(logits, inputs.soft_target, kept, options)
        if reduction == "mean" and denominator is None:
            denominator = loss.new_full((), math.prod(positions)) if kept is None else kept.sum()
        loss = reduce(loss, reduction, denominator)
    return loss.flatten() if reduction == "none" else loss
