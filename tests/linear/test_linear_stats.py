"""Token statistics and divergences from hidden states, against whole logits in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce import kl_div_with_logits, linear_cross_entropy, linear_kl_div, linear_token_stats

from ..support.gpu_policy import profiled
from ..support.heads import (
    TRANSFORM,
    check_kl,
    check_stats,
    make_head,
    make_pair,
    several,
)
from ..support.oracle import (
    DTYPES,
    assert_relative_norm,
    composed,
    divergence64,
    wide,
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_token_stats(backend, dtype):
    hidden, weight, bias, target = make_head(dtype=dtype, device=backend.device)
    check_stats(hidden, weight, bias, target)
    check_stats(hidden, weight, bias, several(target), chunk_size=6, **TRANSFORM)
    frozen = (hidden, weight.detach(), bias.detach())
    check_stats(*frozen, target, uses=[0])
    check_stats(*frozen, several(target), uses=[0, 2], **TRANSFORM)
    check_stats(*frozen, target, uses=[0, 1])


def test_a_frozen_head_keeps_the_small_gradient_of_a_confident_token(device):
    """softmax @ weight, once rounded, would cancel against the target's row to no correct digit."""
    weight = torch.randn(600, 64, device=device).bfloat16()
    target = torch.arange(6, device=device)
    hidden = (weight[target] / 4).requires_grad_()
    options = {"uses": [0], "logits_dtype": torch.float32}
    check_stats(hidden, weight, torch.zeros_like(weight[:, 0]), target, **options)


@pytest.mark.parametrize(
    ("trained", "field", "gemms"),
    [
        (3, "log_prob", 4),
        (3, "entropy", 4),
        (1, "log_prob", 2),
        (1, "entropy", 4),
        (0, "entropy", 1),
    ],
)
@pytest.mark.parametrize("targets", [lambda t: t, several])
def test_the_gemms_of_token_stats(trained, field, gemms, targets):
    *tensors, target = make_head((20,))
    hidden, weight, bias = (t.requires_grad_(i < trained) for i, t in enumerate(tensors))
    with profiled() as seen:
        stats = linear_token_stats(hidden, weight, targets(target), linear_bias=bias)
        if trained:
            getattr(stats, field).sum().backward()
    assert len(seen.gemms) == gemms
    assert all(15 in a for a, _ in seen.gemms)  # five of the twenty rows are ignored


@pytest.mark.parametrize(
    ("beta", "dtype", "teacher_dtype"),
    [
        (0.0, torch.float32, torch.float32),
        (0.3, torch.float32, torch.float32),
        (1.0, torch.float32, torch.float32),
        (0.5, torch.bfloat16, torch.float32),
        (1.0, torch.float16, torch.float16),
        (0.0, torch.float32, torch.bfloat16),
    ],
)
def test_divergences(backend, beta, dtype, teacher_dtype):
    student, teacher, mask = make_pair(dtype, backend.device, teacher_dtype)
    check_kl(student, teacher, beta=beta)
    options = {"beta": beta, "mask": mask, "temperature": 1.5, "chunk_size": 6, **TRANSFORM}
    check_kl(student, teacher, reduction="none", target_softcap=4.0, **options)
    check_kl(student, teacher, denominator=5, target_logit_scale=0.7, **options)


@pytest.mark.parametrize(("reduction", "gemms"), [("mean", 4), ("sum", 4), ("none", 6)])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_the_gemms_of_a_divergence(reduction, gemms, beta):
    student, teacher, mask = make_pair()
    with profiled() as seen:
        options = {"mask": mask, "beta": beta, "reduction": reduction}
        linear_kl_div(*student[:2], *teacher[:2], **options).sum().backward()
    assert len(seen.gemms) == gemms
    assert all(mask.sum() in a for a, _ in seen.gemms)


def test_a_masked_position_may_hold_nan_and_all_may_be_masked(backend):
    (hidden, weight, _), (states, teacher_weight, _), mask = make_pair(device=backend.device)

    def step(fill, mask):
        inputs = [x.masked_fill(~mask[..., None], fill) for x in (hidden, states)]
        loss = linear_kl_div(inputs[0], weight, inputs[1], teacher_weight, mask=mask, beta=0.5)
        return loss, torch.autograd.grad(loss, (hidden, weight))

    assert_close(step(math.nan, mask), step(0.0, mask), rtol=0, atol=0)
    loss, gradients = step(math.nan, mask & False)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


def test_no_positions(device):
    hidden, weight, _, target = make_head((4,), device=device)
    for head in (weight, weight.detach()):
        stats = linear_token_stats(hidden[:0], head, target[:0])
        loss = linear_kl_div(hidden[:0], head, hidden[:0], head)
        (loss + stats.log_prob.sum()).backward()
        assert stats.entropy.shape == (0,) and loss.isnan()
    assert not hidden.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_loss_scale(device, dtype):
    student, teacher, mask = make_pair(device=device)
    target = several(torch.where(mask, 5, -100))
    options = {"precision": dtype, "scale": 65536.0}
    with torch.autocast(device, dtype):
        check_stats(*student, target, **options)
        check_stats(student[0], *(t.detach() for t in student[1:]), target, uses=[0], **options)
        check_kl(student, teacher, beta=1.0, mask=mask, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("plain_torch", [False, True])
def test_float32_logits_are_not_rounded(device, dtype, plain_torch):
    hidden, weight, bias, target = make_head(features=64, dtype=dtype, device=device)
    logits = F.linear(*map(wide, (hidden, weight, bias)))
    options = {"linear_bias": bias, "logits_dtype": torch.float32}

    def run(x):
        return (
            linear_cross_entropy(x, weight, target, reduction="none", **options),
            linear_token_stats(x, weight, target, **options).log_prob,
            linear_kl_div(x, weight, x.flip(0), weight, target_bias=bias, **options),
        )

    found = torch.func.jvp(run, (hidden,), (hidden,))[0] if plain_torch else run(hidden)
    losses = composed(logits, wide(target), dim=-1, reduction="none")
    expected = (losses, -losses, divergence64(logits, logits.flip(0)))
    for value, value64 in zip(found, expected, strict=True):
        assert value.dtype == torch.float32
        assert_relative_norm(value, value64, 1e-5)
    check_stats(hidden, weight, bias, target, logits_dtype=torch.float32)


def test_float64_and_higher_orders():
    *tensors, target = make_head((4,), 3, 6, torch.float64)
    teacher, targets = [t.detach().sin() for t in tensors[:2]], several(target, 6)
    for f in (
        lambda x, w, b: linear_token_stats(x, w, targets, linear_bias=b, **TRANSFORM)[:3],
        lambda x, w, b: linear_token_stats(x, teacher[1], targets).log_prob,
        lambda x, w, b: linear_kl_div(x, w, *teacher, linear_bias=b, beta=0.3, mask=target >= 0),
    ):
        assert torch.autograd.gradcheck(f, tensors, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(f, tensors, fast_mode=True)


H, W, T = torch.zeros(4, 3), torch.zeros(5, 3), torch.tensor([0, 1, 2, 4])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linear_token_stats(H, W, T[:3]), ValueError, "target must have the shape"),
        (lambda: linear_token_stats(H, W, T[:, None][:, :0]), ValueError, "at least one class"),
        (lambda: linear_token_stats(H, W, T.float()), TypeError, "class indices"),
        (lambda: linear_token_stats(H, W, T + 1), IndexError, "Target 5"),
        (lambda: linear_token_stats(H, W, torch.stack([T, -T], 1)), IndexError, "Target -1"),
        (lambda: linear_token_stats(H, W[None], T), ValueError, "2 dimensions"),
        (lambda: linear_token_stats(H, W[:0], T), ValueError, "no classes"),
        (lambda: linear_token_stats(H, W, T, softcap=0), ValueError, "softcap"),
        (lambda: linear_token_stats(H, W, T, logits_dtype=torch.half), ValueError, "logits_dtype"),
        (lambda: linear_token_stats(H, W, T, logits_dtype="float32"), TypeError, "logits_dtype"),
        (lambda: linear_kl_div(H, W, H[:3], W), ValueError, "target_input must have"),
        (lambda: linear_kl_div(H, W, H, W[:4]), ValueError, r"has 4 classes.*vocab_size=4"),
        (lambda: linear_cross_entropy(H, W, T, label_smoothing=None), TypeError, "label_smoothing"),
        (lambda: linear_cross_entropy(H, W, T, logit_scale=H[0, 0]), TypeError, "features"),
        (lambda: linear_token_stats(H, W, T, logit_scale=1e39), ValueError, "logit_scale"),
        (lambda: linear_token_stats(H, W, T, temperature=0), ValueError, "temperature"),
        (lambda: linear_kl_div(H, W, H[:, :2], W), RuntimeError, "target_input and target_weight"),
        (lambda: linear_kl_div(H, W, H, W, target_bias=H[0]), RuntimeError, "target_bias shape"),
        (lambda: linear_kl_div(H, W, H, W, target_softcap=-1), ValueError, "target_softcap"),
        (lambda: linear_kl_div(H, W, H, W, beta=1.5), ValueError, "beta"),
        (lambda: linear_kl_div(H, W, H, W, mask=T), TypeError, "mask must be a bool"),
        (lambda: kl_div_with_logits(H, H, mask=T[:3] > 0), ValueError, "mask must have the shape"),
        (lambda: kl_div_with_logits(H, H, beta=-0.1), ValueError, "beta"),
        (
            lambda: kl_div_with_logits(H, H, reduction="sum", denominator=2),
            ValueError,
            "denominator",
        ),
        (lambda: linear_cross_entropy(H, W, T, sample_weight=W), ValueError, "sample_weight"),
        (lambda: linear_cross_entropy(H, W, T, sample_weight=1.0), TypeError, "sample_weight"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
