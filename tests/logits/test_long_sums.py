"""The error must not grow with the number of classes, even where one lane sums them all."""

import contextlib
import math

import pytest
import torch

from fused_ce import cross_entropy, kl_div_with_logits, token_stats

from ..support.oracle import assert_loss, check, divergence64, token_stats64, wide

CLASSES = 50257


@pytest.fixture(params=["rows", "planes"])
def laid_out(request, backend):
    """Makes two positions from one row of logits. CUDA's threads get the longest runs they can."""

    def make(row):
        x = row.to(backend.device).repeat(2, 1)
        return x if request.param == "rows" else x.T.contiguous().T

    with contextlib.ExitStack() as stack:
        if backend.name.startswith("cuda"):
            set_table = getattr(torch.ops.fused_ce, f"{backend.name}_set_launch_table")
            device = torch.empty(0, device=backend.device).get_device()
            set_table(device, 0, [2**63 - 1, 1, 1, 1, 0])
            stack.callback(set_table, device, 0, [])
        yield make


def spike(height):
    """Every later term is the same, so its rounding errors all lean one way."""
    row = torch.zeros(CLASSES)
    row[0] = height
    return row


def ramp(height):
    """The maximum rises at every step, by the same amount."""
    return torch.linspace(0, height, CLASSES)


@pytest.mark.parametrize("row", [spike(10.3), ramp(0.7)], ids=["spike", "ramp"])
def test_cross_entropy_and_entropy(laid_out, row):
    x = laid_out(row)
    target = torch.zeros(2, dtype=torch.int64, device=x.device)
    check(x, target, label_smoothing=0.1)
    check(x, target, expected_grad=1.0)
    expected = token_stats64(wide(x), wide(target))
    for field, field64 in zip(token_stats(x, target), expected, strict=False):
        assert_loss(field, field64)


@pytest.mark.parametrize("beta", [0.0, 0.4])
@pytest.mark.parametrize(
    "rows",
    [(spike(10.3), spike(10.1)), (spike(10.3), spike(3.0)), (ramp(0.7), ramp(0.9))],
    ids=["close", "far", "ramps"],
)
def test_divergences(laid_out, rows, beta):
    pair = [laid_out(row) for row in rows]
    assert_loss(kl_div_with_logits(*pair, beta=beta), divergence64(*map(wide, pair), beta=beta))


def test_an_infinite_term_early_in_a_sum_stays_infinite(laid_out):
    finite = torch.linspace(0, 5, 4500)
    x = laid_out(finite.index_fill(0, torch.tensor([3, 700]), -math.inf))
    target = torch.zeros(2, dtype=torch.int64, device=x.device)
    assert cross_entropy(x, target, label_smoothing=0.1) == math.inf
    assert kl_div_with_logits(x, laid_out(finite)) == math.inf
    assert kl_div_with_logits(laid_out(finite), x, beta=1.0) == math.inf
