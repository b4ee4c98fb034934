"""token_stats with K targets at each position."""

import math

import pytest
import torch

from fused_ce import token_stats

from ..support.heads import several
from ..support.oracle import (
    DTYPES,
    assert_gradient,
    assert_loss,
    assert_relative_norm,
    make_logits,
    make_target,
    make_upstream,
    token_stats64,
    wide,
)


def check_several(logits, target, dim=-1, uses=3, **options):
    x, x64 = logits.detach().requires_grad_(), wide(logits).requires_grad_()
    *fields, prediction = token_stats(x, target, dim=dim, **options)
    expected = token_stats64(x64, wide(target), dim, **options)
    assert torch.equal(prediction.cpu(), x64.argmax(dim))
    for field, field64 in zip(fields, expected, strict=True):
        assert_loss(field, field64)
    upstream = [make_upstream(field) for field in fields[:uses]]
    (gradient,) = torch.autograd.grad(fields[:uses], x, upstream)
    (gradient64,) = torch.autograd.grad(expected[:uses], x64, [wide(u) for u in upstream])
    # K + 2 upstream gradients of at most 1.5 meet probabilities of at most 1.
    assert_gradient(gradient, gradient64, 1.5 * (target.shape[-1] + 2))
    assert_relative_norm(gradient, gradient64, 2e-5 + torch.finfo(x.dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 517), -1), ((2, 21, 9), 1), ((29,), 0)])
def test_several_targets(backend, dtype, shape, dim):
    x = make_logits(shape, dtype, backend.device)
    target = several(make_target(x, dim), shape[dim], 5)
    check_several(x, target, dim)
    check_several(x, target, dim, logit_scale=0.6, softcap=7.0)
    check_several(x, target[..., :1], dim)


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}])
def test_a_confident_target_cancels_before_rounding(backend, options):
    x = make_logits((4, 300), torch.bfloat16, backend.device)
    x[:, 7] = 20
    target = torch.tensor([[7, -100], [7, 7], [-100, 7], [7, 0]], device=x.device)
    check_several(x, target, uses=1, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_targets_with_many_repeats(backend, dtype):
    x = make_logits((3, 40), dtype, backend.device)
    check_several(x, several(make_target(x), 40, 30), softcap=7.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_confident_target_among_others_keeps_its_digits(backend, dtype):
    x = torch.zeros(2, 300, dtype=dtype, device=backend.device)
    x[:, 7] = 30
    target = torch.tensor([[3, 7, -100, 7], [-100, 7, 9, 7]], device=x.device)
    log_prob = token_stats(x.requires_grad_(), target).log_prob[:, 1::2]
    (gradient,) = torch.autograd.grad(log_prob.sum(), x)
    others = torch.full((2, 2), 299 * math.exp(-30), dtype=torch.float64)
    assert_relative_norm(log_prob, -others, 3e-5)
    assert_relative_norm(gradient[:, 7], others.sum(1), max(3e-5, torch.finfo(dtype).eps))


def test_masked_classes_and_an_ignore_index_among_the_classes(backend):
    x = make_logits((3, 12), device=backend.device)
    x[:, 0] = -math.inf
    target = torch.tensor([[5, 3], [3, 3], [3, 11]], device=x.device)
    check_several(x, target, ignore_index=3)
    assert (token_stats(x, target * 0).log_prob == -math.inf).all()


def test_an_ignored_position_may_hold_nan_and_receive_it(backend):
    x = make_logits((2, 12), device=backend.device)
    x[0] = math.nan
    target = torch.tensor([[-100, -100], [4, -100]], device=x.device)
    log_prob = token_stats(x.requires_grad_(), target, softcap=9.0).log_prob
    log_prob.backward(torch.where(target >= 0, 1.0, math.nan))
    assert not log_prob[0].any() and not x.grad[0].any()
    assert x.grad.isfinite().all()


def test_second_derivatives():
    x = make_logits((3, 5), torch.float64).requires_grad_()
    target = several(make_target(x), 5)
    assert torch.autograd.gradcheck(lambda x: token_stats(x, target)[:3], x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: token_stats(x, target, softcap=4.0)[:3], x)


@pytest.mark.parametrize("bad", [5, -1])
def test_a_bad_target_among_them(bad):
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        token_stats(torch.zeros(1, 5), torch.tensor([[0, bad]]))
