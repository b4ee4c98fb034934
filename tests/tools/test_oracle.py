"""What every other test relies on: the oracle is torch's own loss, and exact where that is not."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce import _oracle

from ..support.oracle import (
    REDUCTIONS,
    make_logits,
    make_probabilities,
    make_target,
    make_upstream,
    make_weight,
)

FP64 = torch.float64


def assert_same(ours, stock, x):
    """In the value, the gradient and a second derivative."""
    x, results = x.detach().requires_grad_(), []
    for function in (ours, stock):
        torch.manual_seed(0)
        value = function(x)
        (gradient,) = torch.autograd.grad(value, x, make_upstream(value), create_graph=True)
        results.append((value, gradient, *torch.autograd.grad(gradient.square().sum(), x)))
    assert_close(*results, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("shape", [(7,), (9, 7), (3, 7, 2, 4), (5, 1)])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_cross_entropy_is_torchs(shape, reduction):
    x, dim = make_logits(shape, FP64), min(1, len(shape) - 1)
    targets = [(make_target(x), -100), (make_probabilities(x, dim), -100)]
    targets += [(make_target(x, ignore_index=2), 2)]
    weights = (None, make_weight(shape[dim], x))
    for (target, ignored), weight, smoothing in itertools.product(targets, weights, (-1, 0, 0.2)):
        options = {"target": target, "weight": weight, "reduction": reduction}
        options |= {"ignore_index": ignored, "label_smoothing": smoothing}
        assert_same(
            lambda x, o=options: _oracle.cross_entropy(x, **o),
            lambda x, o=options: F.cross_entropy(x, **o),
            x,
        )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_rows_that_are_not_finite_are_as_in_torch(smoothing):
    x, target = make_logits((6, 5), FP64), torch.zeros(6).long()
    x[0, 1], x[1, 0], x[2, 1], x[3, 0], x[4] = -math.inf, -math.inf, math.nan, math.inf, -math.inf
    results = []
    for function in (_oracle.cross_entropy, F.cross_entropy):
        losses = function(x.requires_grad_(), target, reduction="none", label_smoothing=smoothing)
        results.append((losses, *torch.autograd.grad(losses.sum(), x)))
    assert_close(*results, equal_nan=True)


def test_token_statistics_and_divergences_are_torchs():
    x, teacher = make_logits((9, 7), FP64), make_logits((9, 7), FP64)
    target, options = make_target(x, ignore_index=None), {"logit_scale": 2.0, "softcap": 5.0}

    def stats(x):
        z = 5 * (2 * x / 5).tanh() / 0.7
        sampler = torch.distributions.Categorical(logits=z)
        return torch.stack([sampler.log_prob(target), sampler.entropy(), z.logsumexp(-1)])

    assert_same(
        lambda x: torch.stack(_oracle.token_stats(x, target, temperature=0.7, **options)[:3]),
        stats,
        x,
    )
    assert_same(
        lambda x: _oracle.kl_div_with_logits(x, teacher),
        lambda x: F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="batchmean"),
        x,
    )


@pytest.mark.parametrize("lead", [25.0, 60.0, 300.0])
def test_a_confident_row_keeps_its_loss_and_its_targets_gradient(lead):
    x, target = torch.zeros(1, 1001, dtype=FP64), torch.tensor([3])
    x[0, 3], odds = lead, 1000 * math.exp(-lead)
    x.requires_grad_()
    for loss in (_oracle.cross_entropy(x, target), -_oracle.token_stats(x, target).log_prob):
        (gradient,) = torch.autograd.grad(loss, x)
        assert loss.item() == pytest.approx(math.log1p(odds), rel=1e-12, abs=0)
        assert gradient[0, 3].item() == pytest.approx(-odds / (1 + odds), rel=1e-12, abs=0)
