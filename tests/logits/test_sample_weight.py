"""sample_weight in the kernels, against float64."""

import math

import pytest
import torch

from fused_ce import cross_entropy

from ..support.oracle import (
    REDUCTIONS,
    check,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
)

# Rows that are staged, short and long, and planes.
SHAPES = [(9, 10), (19, 100), (3, 17011), (2, 5, 24)]


def make_factors(x):
    factors = 3 * torch.rand(x[:, 0].shape, device=x.device)
    factors.view(-1)[2] = 0
    return factors


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_it_scales_each_loss_its_z_loss_and_its_share_of_the_mean(backend, shape, reduction):
    x = make_logits(shape, device=backend.device)
    options = {"sample_weight": make_factors(x), "reduction": reduction, "z_loss": 0.01}
    check(x, make_target(x), **options)
    check(x, make_target(x), make_weight(shape[1], x), label_smoothing=0.1, softcap=9, **options)
    check(x, make_probabilities(x), make_weight(shape[1], x), **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_with_the_gradient_written_in_forward_or_in_place(backend, shape):
    x = make_logits(shape, torch.bfloat16, backend.device)
    options = {"sample_weight": make_factors(x), "out_dtype": torch.float32}
    check(x, make_target(x), expected_grad=1.0, **options)
    check(x, make_target(x), expected_grad=1.0, denominator=5.0, label_smoothing=0.1, **options)
    check(x, make_target(x), inplace_backward=True, **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("guess", [None, 1.0])
def test_that_of_an_ignored_position_is_never_used(backend, shape, guess):
    x = make_logits(shape, device=backend.device).requires_grad_()
    target, factors = make_target(x), make_factors(x)
    results = []
    for given in (factors, factors.masked_fill(target == -100, math.nan)):
        loss = cross_entropy(x, target, sample_weight=given, expected_grad=guess)
        results.append((loss, *torch.autograd.grad(loss, x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_nan_at_a_kept_position_is_a_nan_loss_and_no_bad_target(backend):
    x = make_logits((4, 9), device=backend.device)
    factors = torch.tensor([math.nan, 1, 1, 1], device=x.device)
    for target in (make_target(x), make_probabilities(x)):
        assert cross_entropy(x, target, sample_weight=factors).isnan()


@pytest.mark.parametrize(
    "keywords", [{}, {"expected_grad": 1.0}, {"label_smoothing": 0.1}], ids=str
)
def test_a_mean_of_only_zero_weights_is_like_one_that_is_all_ignored(backend, keywords):
    x = make_logits((5, 37), device=backend.device).requires_grad_()
    loss = cross_entropy(x, make_target(x), sample_weight=x.new_zeros(5), **keywords)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, x)[0].any()


def test_class_weights_of_only_zero_give_what_torch_gives(backend):
    x = make_logits((5, 37), device=backend.device).requires_grad_()
    ours, stock = (
        torch.autograd.grad(function(x, make_target(x), x.new_zeros(37)), x)[0]
        for function in (cross_entropy, torch.nn.functional.cross_entropy)
    )
    assert stock.isnan().any()
    torch.testing.assert_close(ours, stock, equal_nan=True)
