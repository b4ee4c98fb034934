"""token_stats against composed torch operations in float64."""

import math

import pytest
import torch

from fused_ce import kl_div_with_logits, token_stats

from ..support.oracle import (
    DTYPES,
    make_logits,
    make_target,
    wide,
)
from ..support.token_losses import check_token_stats

SHAPES = [((9, 10), -1), ((2, 3, 517), -1), ((2, 40001), -1), ((2, 21, 37), 1), ((29,), 0)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_token_stats(backend, dtype, shape, dim):
    x = make_logits(shape, dtype, backend.device)
    check_token_stats(x, make_target(x, dim), dim)
    check_token_stats(x, make_target(x, dim), dim, logit_scale=0.6, softcap=7.0)


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_entropy_stays_finite_with_masked_classes(backend, shape, dim):
    x = make_logits(shape, device=backend.device)
    x.narrow(dim, 0, shape[dim] - 3).fill_(-math.inf)
    check_token_stats(x, torch.full_like(make_target(x, dim), shape[dim] - 1), dim)


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_the_prediction_is_the_first_maximum(backend, shape, dim):
    x = torch.randint(4, shape, device=backend.device).float()
    x.narrow(dim, 0, shape[dim] // 3).zero_()
    target = make_target(x, dim)
    assert torch.equal(token_stats(x, target, dim=dim).prediction, x.argmax(dim))
    # The cap rounds all of these to one value, but they are not equal.
    saturated = token_stats(1000 + x, target, dim=dim, softcap=2.0)
    assert torch.equal(saturated.prediction, x.argmax(dim))
    assert not token_stats(torch.full_like(x, -math.inf), target, dim=dim).prediction.any()


def test_an_ignored_nan_row_does_not_reach_the_gradient_of_log_prob(backend):
    x = make_logits((3, 20), device=backend.device)
    x[1] = math.nan
    stats = token_stats(x.requires_grad_(), torch.tensor([1, -100, 2], device=x.device))
    log_prob = stats.log_prob
    log_prob *= 2
    log_prob.sum().backward()
    assert log_prob[1] == 0
    assert not x.grad[1].any()
    assert x.grad.isfinite().all()


def test_float64_stays_float64_and_has_second_derivatives():
    x, teacher = (make_logits((3, 5), torch.float64).requires_grad_() for _ in range(2))
    target = make_target(x)
    assert kl_div_with_logits(x, teacher).dtype == token_stats(x, target).entropy.dtype == x.dtype
    assert torch.autograd.gradgradcheck(kl_div_with_logits, (x, teacher))
    assert torch.autograd.gradcheck(lambda x: token_stats(x, target, softcap=4.0)[:3], x)


def test_no_positions(device):
    x = torch.zeros(0, 5, device=device)
    assert token_stats(x, x[:, 0].long()).entropy.shape == (0,)
    assert kl_div_with_logits(x, x, reduction="sum") == 0


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_an_ignored_row_with_no_distribution_under_torch_func(fill, softcap):
    x, target = make_logits((3, 20)), torch.tensor([1, -100, 2])
    f = torch.func.grad(lambda x: token_stats(x, target, softcap=softcap).log_prob.sum())
    expected = f(x)
    x[1] = fill
    assert torch.equal(f(x), expected)


def test_the_temperature_comes_after_the_cap(backend):
    x = 10 * make_logits((5, 70), device=backend.device)
    target = make_target(x, ignore_index=None)
    found = token_stats(x, target, logit_scale=0.5, softcap=30.0, temperature=0.7)
    sampled = 30 * torch.tanh(wide(x) * 0.5 / 30) / 0.7
    expected = sampled.log_softmax(1).gather(1, wide(target)[:, None])[:, 0]
    torch.testing.assert_close(wide(found.log_prob), expected, rtol=1e-4, atol=1e-5)
