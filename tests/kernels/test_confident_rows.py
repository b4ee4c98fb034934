"""Rows whose target leads by so much that 1 - p rounds to 0. Every bound here is relative."""

import math
from itertools import pairwise

import pytest
import torch

import fused_ce
from fused_ce._kernels import operators, reference
from fused_ce._kernels.arguments import TOKEN_STATS, Inputs, Options

from ..support.oracle import assert_within, make_upstream, make_weight, transformed, wide
from ..support.ranks import local_statistics
from ..support.transforms import with_jit

# Of the target over all other classes together, in nats. At 55, the loss is 1e-24.
LEADS = [55.0, 40.0, 25.0, 17.0, 9.0, 3.0, 0.5, -0.5, -30.0]
# Short rows; a partial tile and whole ones, with kept exponentials; segments, and split rows.
CLASSES = [2, 10, 131, 1031, 20011]


def confident(classes, dtype=torch.float32, device="cpu", offset=0.0, leads=LEADS):
    """The targets run from the first column to the last, and a last position is ignored."""
    x = 2 * torch.randn(len(leads) + 1, classes)
    target = torch.linspace(0, classes - 1, len(leads)).round().long()
    rows = torch.arange(len(leads))
    x[rows, target] = -math.inf
    x[rows, target] = x[rows].logsumexp(1) + torch.tensor(leads)
    return (x + offset).to(device, dtype), torch.cat([target, torch.tensor([-100])]).to(device)


def losses64(z, target):
    """torch's own loss collapses at a lead of 37, even in float64."""
    column = target.clamp(min=0)[:, None]
    odds = (z - z.gather(1, column)).scatter(1, column, -math.inf).exp().sum(1)
    return odds.log1p().where(target >= 0, 0)


def assert_relative(actual, expected, tolerance=3e-5):
    assert_within(actual, expected.detach(), tolerance * expected.detach().abs() + 1e-30)


def check_confident(function, x, target, *, scale=1.0, reduced=False, **transform):
    """`function` gives the losses, times `scale`. Under a cap only they are held to the bound."""
    x64, x = wide(x).requires_grad_(), x.detach().requires_grad_()
    expected = losses64(transformed(x64, **transform), wide(target)) * scale
    expected, loss = expected.sum() if reduced else expected, function(x)
    capped = "softcap" in transform
    assert_relative(loss, expected, 1e-4 if capped else 3e-5)
    upstream = torch.ones_like(loss) if reduced else make_upstream(loss)
    (gradient,) = torch.autograd.grad(loss, x, upstream)
    assert_relative(
        gradient, *torch.autograd.grad(expected, x64, wide(upstream)), 1e-3 if capped else 3e-5
    )


def check_cross_entropy(x, target, weight=None, **keywords):
    def function(x):
        return fused_ce.cross_entropy(x, target, weight, reduction="none", **keywords)

    transform = {name: keywords[name] for name in ("logit_scale", "softcap") if name in keywords}
    scale = 1.0 if weight is None else wide(weight[target.clamp(min=0)])
    check_confident(function, x, target, scale=scale, **transform)


def check_log_prob(x, target, **transform):
    def function(x):
        return fused_ce.token_stats(x, target, **transform).log_prob

    check_confident(function, x, target, scale=-1.0, **transform)


def test_a_lead_of_25_over_zeros(backend):
    x = torch.zeros(1, 1000, device=backend.device)
    x[0, 7] = 25
    loss = fused_ce.cross_entropy(x.requires_grad_(), torch.tensor([7], device=x.device))
    loss.backward()
    assert loss.item() == pytest.approx(1.3874e-8, rel=3e-5, abs=0)
    assert x.grad[0, 7].item() == pytest.approx(-1.3874e-8, rel=3e-5, abs=0)


@pytest.mark.parametrize("classes", CLASSES)
def test_every_length_of_row(backend, classes):
    dtype = torch.bfloat16 if classes == 1031 else torch.float32
    x, target = confident(
        classes, dtype, backend.device, leads=LEADS[:: 4 if classes > 9999 else 1]
    )
    check_cross_entropy(x, target)
    check_log_prob(x, target)


def test_one_row_that_is_split_on_every_backend(backend):
    x, target = confident(20011, device=backend.device, leads=[3.0, 40.0, 3.0])
    check_cross_entropy(x[1:2], target[1:2])
    check_log_prob(x[1:2], target[1:2])


@pytest.mark.parametrize("classes", [3, 150])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_planes(backend, classes, dtype):
    x, target = confident(classes, dtype, backend.device, leads=LEADS[:7])
    check_cross_entropy(x.T.contiguous().T, target)
    check_log_prob(x.T.contiguous().T, target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_target_in_every_lane_of_a_tile(real_kernel, dtype):
    x = torch.randn(160, 700).to(real_kernel.device, dtype)
    target = torch.arange(500, 660, device=x.device)
    check_cross_entropy(x.scatter(1, target[:, None], 25.0), target, out_dtype=torch.float32)
    check_log_prob(x.scatter(1, target[:, None], 25.0), target)


@pytest.mark.parametrize("classes", [10, 1031])
@pytest.mark.parametrize("mode", [{"inplace_backward": True}, {"expected_grad": 1.0}], ids=str)
def test_in_place_and_two_pass(backend, classes, mode):
    x, target = confident(classes, device=backend.device, leads=[40.0, 41.0, 39.0])

    def function(x):
        return fused_ce.cross_entropy(x.clone(), target, reduction="sum", **mode)

    check_confident(function, x, target, reduced=True)


def test_class_weights_a_scale_and_a_large_offset(backend):
    x, target = confident(300, device=backend.device, offset=1e4)
    check_cross_entropy(2 * x, target, make_weight(300, x), logit_scale=0.5)
    check_log_prob(2 * x, target, logit_scale=0.5)


@pytest.mark.parametrize("classes", [10, 300])
def test_a_soft_cap(backend, classes):
    x, target = confident(classes, device=backend.device, offset=-20.0)
    check_cross_entropy(x, target, softcap=50.0)
    check_log_prob(x, target, softcap=30.0)


@pytest.mark.parametrize("classes", [5, 300])
def test_ties_infinities_and_nan(backend, classes):
    x = torch.full((6, classes), -math.inf, device=backend.device)
    alone, tied, ruled_out, nan, infinite, _ = x
    alone[3], tied[[1, 3]], ruled_out[1] = 7.0, 7.0, 7.0
    nan[1], nan[3], infinite[1], infinite[3] = 7.0, math.nan, 7.0, math.inf
    target = torch.full((6,), 3, device=x.device)
    stats = fused_ce.token_stats(x.requires_grad_(), target)
    assert stats.prediction.tolist() == [3, 1, 1, 3, 3, 0]
    expected = torch.tensor([0, math.log(2), math.inf, *[math.nan] * 3], dtype=torch.float64)
    for losses in (fused_ce.cross_entropy(x, target, reduction="none"), -stats.log_prob):
        assert_within(losses, expected, 1e-6 * expected)
        (gradient,) = torch.autograd.grad(losses, x, torch.ones_like(losses))
        assert gradient[:3, [1, 3]].tolist() == [[0, 0], [0.5, -0.5], [1, -1]]
        assert gradient[3:].isnan().all()


def test_the_gradients_of_all_token_statistics_together(backend):
    x, target = confident(131, device=backend.device, leads=LEADS[:6])
    x, target = x[:-1].requires_grad_(), target[:-1]
    x64, column = wide(x).requires_grad_(), wide(target)[:, None]
    loss = losses64(x64, column[:, 0])
    log_p = (x64 - x64.gather(1, column)).scatter(1, column, 0.0) - loss[:, None]
    entropy, logsumexp = -(log_p.exp() * log_p).sum(1), x64.logsumexp(1)
    # So small an upstream gradient of logsumexp does not hide the others.
    small = loss.detach().float()
    stats = fused_ce.token_stats(x, target)
    assert_relative(stats.entropy, entropy)
    (
        stats.log_prob - 0.3 * stats.entropy + 2 * small.to(x.device) * stats.logsumexp
    ).sum().backward()
    (-loss - 0.3 * entropy + 2 * small * logsumexp).sum().backward()
    assert_relative(x.grad.gather(1, target[:, None]), x64.grad.gather(1, column))


@pytest.mark.parametrize("cuts", [[0, 1, 4, 4, 10], [0, 150, 301]])
def test_shards(backend, cuts):
    x, target = confident(cuts[-1], device=backend.device)
    whole, name = Options(total_classes=cuts[-1]), backend.name
    shards = [
        (Inputs(x[:, a:b], target), whole._replace(class_offset=a)) for a, b in pairwise(cuts)
    ]
    messages = torch.stack([local_statistics(name, *shard).view(-1) for shard in shards])
    merged = operators.merge(name, Inputs(x, target), whole, messages=messages)
    saved = {"stats": merged.stats, "upstream": x.new_ones(())}
    parts = [
        operators.backward(name, *shard, **saved) for shard in shards if shard[0].logits.numel()
    ]
    x64 = wide(x).requires_grad_()
    expected = losses64(x64, wide(target))
    assert_relative(merged.value, expected)
    assert_relative(torch.cat(parts, 1), *torch.autograd.grad(expected.sum(), x64))


def whole_log_prob(x, target):
    """The confident class is the second of three targets."""
    several = torch.stack([torch.zeros_like(target), target, target], 1)
    _, log_prob, *_ = reference.forward(Inputs(x, several), Options(TOKEN_STATS), "none")
    return log_prob


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("route", ["cross-entropy", *with_jit("scripted"), "K targets"])
def test_second_derivatives_of_the_whole_torch_route(route, dtype):
    x, target = confident(50, dtype)
    module = fused_ce.CrossEntropyLoss(reduction="none", dim=-1)
    function = {
        "cross-entropy": lambda: torch.vmap(module),
        "scripted": lambda: torch.jit.script(module),
        "K targets": lambda: lambda x, target: -whole_log_prob(x, target),
    }[route]()
    # Along the target's logit, no two terms of the Hessian cancel.
    direction = torch.zeros_like(x).scatter(1, target.clamp(min=0)[:, None], 1.0)

    def derivatives(function, x):
        losses = function(x.requires_grad_(), target)
        (gradient,) = torch.autograd.grad(losses.sum(), x, create_graph=True)
        return losses, gradient, *torch.autograd.grad((gradient * direction).sum(), x)

    confident_rows = slice(LEADS.index(-30.0))
    for found, expected in zip(
        derivatives(function, x), derivatives(losses64, wide(x)), strict=True
    ):
        tolerance = 3e-5 if dtype == torch.float32 else 1e-12
        assert_relative(found[confident_rows], expected[confident_rows], tolerance)
