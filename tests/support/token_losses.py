"""Divergences and token statistics from logits, held to float64."""

import torch

from fused_ce import kl_div_with_logits, token_stats

from .oracle import (
    assert_gradient,
    assert_loss,
    assert_relative_norm,
    divergence64,
    make_upstream,
    token_stats64,
    wide,
)


def compare(ours, exact, pair, learners, row_scale):
    """Holds the value, and the gradients of the first `learners` of the pair, to float64."""
    pair = [x.detach().requires_grad_(i < learners) for i, x in enumerate(pair)]
    pair64 = [wide(x).requires_grad_() for x in pair]
    loss, expected = ours(*pair), exact(*pair64)
    assert loss.dtype == torch.float32
    assert_loss(loss, expected)
    upstream = make_upstream(loss)
    found = torch.autograd.grad(loss, pair[:learners], upstream)
    wanted = torch.autograd.grad(expected, pair64[:learners], wide(upstream))
    for x, gradient, gradient64 in zip(pair, found, wanted, strict=False):
        assert gradient.dtype == x.dtype
        assert_gradient(gradient, gradient64, row_scale)
        # Below float16's smallest number, an element may be lost whole.
        info = torch.finfo(x.dtype)
        floor = info.tiny * info.eps * x.numel() ** 0.5 / gradient64.norm()
        assert_relative_norm(gradient, gradient64, 2e-5 + info.eps + floor)
    return loss.detach(), found


def check_divergence(student, teacher, learners=1, **options):
    options64 = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    row_scale = 1.5 / options.get("temperature", 1.0)
    if options.get("beta") == 1:  # its gradient is a difference of terms as large as its value
        each = divergence64(wide(student), wide(teacher), **options64 | {"reduction": "none"})
        row_scale *= max(1, each.max().item())
    return compare(
        lambda *pair: kl_div_with_logits(*pair, **options),
        lambda *pair: divergence64(*pair, **options64),
        (student, teacher),
        learners,
        row_scale,
    )


def check_token_stats(logits, target, dim=-1, **options):
    x, x64 = logits.detach().requires_grad_(), wide(logits).requires_grad_()
    expected = token_stats64(x64, wide(target), dim, **options)
    *fields, prediction = token_stats(x, target, dim=dim, **options)
    assert torch.equal(prediction.cpu(), x64.argmax(dim))
    for field, field64 in zip(fields, expected, strict=True):
        assert field.dtype == torch.float32
        assert_loss(field, field64)
    upstream = [make_upstream(field) for field in fields]
    (gradient,) = torch.autograd.grad(fields, x, upstream)
    (gradient64,) = torch.autograd.grad(expected, x64, [wide(u) for u in upstream])
    # Three upstream gradients of at most 1.5 meet probabilities of at most 1.
    assert_gradient(gradient, gradient64, 4.5 * options.get("logit_scale", 1.0))
    assert_relative_norm(gradient, gradient64, 2e-5 + torch.finfo(x.dtype).eps)
