"""The linear loss against a float64 linear layer and loss."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_ce
from fused_ce import linear_cross_entropy

from ..support.backends import operators_run
from ..support.gpu_policy import profiled
from ..support.heads import check_linear, make_head
from ..support.oracle import (
    DTYPES,
    REDUCTIONS,
    assert_relative_norm,
    composed,
    make_probabilities,
    make_weight,
    wide,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_options(backend, dtype, reduction):
    hidden, weight, bias, target = make_head(dtype=dtype, device=backend.device)
    assert check_linear(hidden, weight, None, target, reduction=reduction).dtype == dtype
    options = {"class_weight": make_weight(77, hidden), "label_smoothing": 0.1, "chunk_size": 6}
    options |= {"logit_scale": 0.5, "softcap": 8.0, "z_loss": 0.01, "out_dtype": torch.float32}
    options |= {"denominator": 5} if reduction == "mean" else {}
    target = target.masked_fill(target == -100, 3)
    check_linear(hidden, weight, bias, target, reduction=reduction, ignore_index=3, **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sample_weights_cost_no_gemm(backend, dtype, reduction):
    hidden, weight, bias, target = make_head(dtype=dtype, device=backend.device)
    factors = (3 * torch.rand_like(target.float())).masked_fill(target == -100, torch.nan)
    options = {"class_weight": make_weight(77, hidden), "z_loss": 0.01, "reduction": reduction}
    check_linear(hidden, weight, bias, target, sample_weight=factors, **options)
    with profiled() as seen:
        linear_cross_entropy(
            hidden.float(), weight.float(), target, sample_weight=factors
        ).backward()
    assert len(seen.gemms) == 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_reaches_an_ignored_position_takes_no_part(backend, dtype):
    hidden, weight, _, target = make_head(dtype=dtype, device=backend.device)
    target[1] = -100
    inputs64 = [wide(t).requires_grad_() for t in (hidden, weight)]
    for losses, kept in (
        (linear_cross_entropy(hidden, weight, target, reduction="none"), target >= 0),
        (composed(F.linear(*inputs64), wide(target), dim=-1, reduction="none"), wide(target) >= 0),
    ):
        (losses.sum(1) / kept.sum(1)).nanmean().backward()
    for tensor, tensor64 in zip((hidden, weight), inputs64, strict=True):
        assert_relative_norm(tensor.grad, tensor64.grad, max(2e-5, 3 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_weights_in_the_hundreds(backend, reduction):
    hidden, weight, _, target = make_head(dtype=torch.float16, device=backend.device)
    hidden, weight = (t.detach().requires_grad_() for t in (hidden / 400, weight * 400))
    check_linear(hidden, weight, None, target, reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.as_users_route
def test_a_small_call_leaves_out_the_loop_whatever_it_holds(device, reduction):
    hidden, weight, bias, target = make_head(device=device)
    options = {"class_weight": make_weight(77, hidden), "label_smoothing": 0.1, "z_loss": 0.01}
    options |= {"logit_scale": 0.5, "softcap": 8.0, "reduction": reduction}
    options |= {"sample_weight": torch.rand_like(target.float()), "out_dtype": torch.float64}
    for labels, more, loops in (
        (target % 77, {}, False),
        (target % 77, {"chunk_size": 20}, True),
        (target, {}, False),
        (target, {"low_memory": True}, True),
    ):
        with operators_run() as ran:
            check_linear(hidden, weight, bias, labels, **options, **more)
        assert ("linear_forward" in ran) == loops and f"{device}_forward" in "".join(ran)


def test_a_real_vocabulary(real_kernel):
    check_linear(*make_head((70,), 16, 50257, device=real_kernel.device), chunk_size=32)


def test_float64_and_one_unbatched_row():
    *tensors, target = make_head(dtype=torch.float64, classes=6)
    for reduction in ("mean", "none"):
        options = {"reduction": reduction, "label_smoothing": 0.2, "z_loss": 0.1, "softcap": 4.0}

        def f(x, w, b, options=options):
            return linear_cross_entropy(x, w, target, linear_bias=b, chunk_size=4, **options)

        assert torch.autograd.gradcheck(f, tensors, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(f, tensors, fast_mode=True)
    check_linear(*make_head(()), reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", list(itertools.product([False, True], repeat=3)))
def test_exactly_the_gradients_and_gemms_asked_for(reduction, trained):
    *tensors, target = make_head((20,))
    hidden, weight, bias = (
        t.requires_grad_(flag) for t, flag in zip(tensors, trained, strict=True)
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, reduction=reduction)
        if any(trained):
            loss.sum().backward()
    assert [t.grad is not None for t in tensors] == list(trained)
    gemms = [e for e in profile.events() if e.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    assert len(gemms) == 1 + sum(trained[:2]) + (reduction == "none" and any(trained[1:]))
    # Five of the twenty rows are ignored, and take no part.
    assert all(any(15 in shape for shape in e.input_shapes) for e in gemms)
    for tensor in tensors:
        tensor.grad = None
    if any(trained):
        check_linear(hidden, weight, bias, target, reduction=reduction)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_costs_one_gemm(mode):
    hidden, weight, _, target = make_head()
    with torch.profiler.profile() as profile, mode():
        loss = linear_cross_entropy(hidden, weight, target)
    assert sum("mm" in event.name for event in profile.events()) == 1
    assert_close(loss, composed(hidden @ weight.T, target, dim=-1).detach())


@pytest.mark.parametrize("rows", [6, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_row_kept(device, rows, dtype):
    hidden, weight, bias, target = make_head((6,), dtype=dtype, device=device)
    loss = linear_cross_entropy(hidden[:rows], weight, target[:rows] * 0 - 100, linear_bias=bias)
    loss.backward()
    assert loss.isnan()
    assert not any(t.grad.any() for t in (hidden, weight, bias))


def test_an_ignored_row_may_hold_nan(backend):
    hidden, weight, _, target = make_head((8,), device=backend.device)
    results = []
    for states in (hidden, hidden.masked_fill(target[:, None] == -100, torch.nan)):
        loss = linear_cross_entropy(states, weight, target)
        results.append((loss, torch.autograd.grad(loss, (hidden, weight))))
    assert_close(*results, rtol=0, atol=0)


def test_the_weight_gradients_error_does_not_grow_with_the_chunks(device):
    hidden, weight, _, target = make_head((1024,), 8, 20, torch.bfloat16, device)
    weight64 = wide(weight).requires_grad_()
    composed(wide(hidden) @ weight64.T, wide(target)).backward()
    errors = []
    for chunk_size in (1024, 2):
        loss = linear_cross_entropy(hidden, weight, target, chunk_size=chunk_size)
        errors.append((wide(torch.autograd.grad(loss, weight)[0]) - weight64.grad).norm())
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_and_a_loss_scale(device, dtype, with_bias, reduction):
    hidden, weight, bias, target = make_head(device=device)
    with torch.autocast(device, dtype):
        options = {"precision": dtype, "scale": 65536.0, "reduction": reduction}
        loss = check_linear(hidden, weight, bias if with_bias else None, target, **options)
    assert loss.dtype == torch.float32


def test_small_float16_probabilities_reach_the_weight_gradient(device):
    hidden = torch.ones(64, 1, device=device)
    weight = torch.tensor([[0.0], [-18.0]], device=device, requires_grad=True)
    with torch.autocast(device, torch.float16):
        linear_cross_entropy(hidden, weight, hidden[:, 0].long() * 0).backward()
    assert weight.grad[1].item() == pytest.approx(1.523e-8, rel=2e-2)


def test_tied_weights_and_a_second_backward(device):
    _, weight, _, target = make_head(device=device)
    tokens = target.clamp(min=0).roll(1)
    loss = linear_cross_entropy(F.embedding(tokens, weight), weight, target)
    stock = composed(F.embedding(tokens, weight) @ weight.T, target, dim=-1)
    (unit,) = torch.autograd.grad(stock, weight)
    for factor in (2.0, -3.0):
        (gradient,) = torch.autograd.grad(loss * factor, weight, retain_graph=True)
        assert_close(gradient, unit * factor)


def test_second_derivatives_transforms_and_probabilities(device):
    hidden, weight, bias, target = make_head((4,), 3, 5, device=device)

    def ours(x):
        return linear_cross_entropy(x, weight, target)

    def stock(x):
        return composed(x @ weight.T, target)

    for hessian in (torch.autograd.functional.hessian, lambda f, x: torch.func.hessian(f)(x)):
        assert_close(hessian(ours, hidden), hessian(stock, hidden))
    check_linear(hidden, weight, bias, make_probabilities(torch.empty(4, 5, device=device)))


def test_the_module(device):
    hidden, _, _, target = make_head((9,), device=device)
    options = {
        "bias": True,
        "device": device,
        "weight": make_weight(77, hidden),
        "label_smoothing": 0.1,
    }
    ours = fused_ce.LinearCrossEntropyLoss(8, 77, **options)
    assert list(ours.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    expected = F.cross_entropy(ours.linear(hidden), target, ours.weight, label_smoothing=0.1)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(module(hidden, target), expected)
    if hasattr(torch.nn, "LinearCrossEntropyLoss"):
        stock = torch.nn.LinearCrossEntropyLoss(8, 77, **options)
        stock.load_state_dict(ours.state_dict())
        assert_close(stock(hidden, target), expected)
    assert_close(torch.export.export(ours, (hidden, target)).module()(hidden, target), expected)


H, W, B, T = torch.zeros(4, 3), torch.zeros(5, 3), torch.zeros(5), torch.tensor([0, 1, 2, 4])


@pytest.mark.parametrize(
    ("inputs", "options", "error", "words"),
    [
        ((H, W[:, :2], T), {}, RuntimeError, "in_features"),
        ((H, W.bfloat16(), T), {}, RuntimeError, "of one dtype"),
        ((H, W, T), {"linear_bias": B[:4]}, RuntimeError, "linear_bias shape"),
        ((H, W, T[:3]), {}, ValueError, "target must have the shape"),
        ((H, W, T.short()), {}, TypeError, "int64"),
        ((H, W, T + 1), {}, IndexError, "Target 5 is out of bounds"),
        ((H, W, T), {"weight": B[:4]}, RuntimeError, "all 5 classes"),
        ((H, W, T), {"chunk_size": 0}, ValueError, "chunk_size"),
        ((H, W, T), {"reduction": "all"}, ValueError, "reduction"),
        ((H, W, T), {"label_smoothing": 2.0}, RuntimeError, "label_smoothing"),
        ((H, W, H @ W.T), {"ignore_index": -100}, RuntimeError, "probabilities"),
    ],
)
def test_bad_arguments_are_named(inputs, options, error, words):
    with pytest.raises(error, match=words):
        linear_cross_entropy(*inputs, **options)
