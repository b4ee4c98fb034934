"""Token statistics and divergences from hidden states, against whole logits in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce import kl_div_with_logits, linear_cross_entropy, linear_kl_div, linear_token_stats

from .gpu_policy import profiled
from .oracle import (
    DTYPES,
    assert_relative_norm,
    composed,
    divergence64,
    make_upstream,
    token_stats64,
    transformed,
    wide,
)
from .test_linear import make_head

TRANSFORM = {"logit_scale": 0.5, "softcap": 8.0}


def several(target, classes=77, count=4):
    """With a repeat, an ignored entry beside kept ones, and the ignored positions still ignored."""
    found = torch.randint(classes, (*target.shape, count), device=target.device)
    found[..., 0], found[..., 2], found[..., -1] = target, target, -100
    return found.masked_fill(target[..., None] == -100, -100)


def assert_gradients(tensors, tensors64, tolerance):
    for tensor, tensor64 in zip(tensors, tensors64, strict=True):
        assert (tensor.grad is not None) == tensor.requires_grad
        if tensor.requires_grad:
            assert tensor.grad.dtype == tensor.dtype
            assert_relative_norm(tensor.grad, tensor64.grad, tolerance)
            tensor.grad = None


def check_stats(hidden, weight, bias, target, uses=(0, 1, 2), precision=None, scale=1.0, **options):
    """`uses` are the fields that get an upstream gradient."""
    tolerance = max(2e-5, 3 * torch.finfo(precision or hidden.dtype).eps)
    inputs64 = [wide(t).requires_grad_() for t in (hidden, weight, bias)]
    transform = {name: options[name] for name in TRANSFORM if name in options}
    kept = (wide(target) != -100).view(*hidden.shape[:-1], -1).any(-1)
    logits = F.linear(*inputs64)
    log_prob, *rest = token_stats64(logits, wide(target), **transform)
    expected = [log_prob, *(field * kept for field in rest)]
    *fields, prediction = linear_token_stats(hidden, weight, target, linear_bias=bias, **options)
    for field, field64 in zip(fields, expected, strict=True):
        assert field.dtype == torch.promote_types(hidden.dtype, torch.float32)
        assert_relative_norm(field, field64.detach(), tolerance)
        assert not field.cpu()[~kept].any()
    assert torch.equal(prediction.cpu() >= 0, kept) and prediction.min() >= -1
    chosen = logits.gather(-1, prediction.cpu().clamp(min=0)[..., None])[..., 0]
    assert_relative_norm(chosen[kept], logits.amax(-1)[kept].detach(), tolerance)
    upstream = [make_upstream(fields[i]) * scale for i in uses]
    # What reaches an ignored position takes no part.
    poisoned = [
        u.masked_fill(fields[i] == 0, math.nan) for i, u in zip(uses, upstream, strict=True)
    ]
    torch.autograd.backward([fields[i] for i in uses], poisoned)
    torch.autograd.backward([expected[i] for i in uses], [wide(u) for u in upstream])
    assert_gradients((hidden, weight, bias), inputs64, tolerance)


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
    weight = torch.randn(50, 64, device=device).bfloat16()
    target = torch.arange(6, device=device)
    hidden = (weight[target] / 4).requires_grad_()
    options = {"uses": [0], "logits_dtype": torch.float32}
    check_stats(hidden, weight, torch.zeros_like(weight[:, 0]), target, **options)


@pytest.mark.parametrize(
    ("learners", "field", "gemms"),
    [
        (3, "log_prob", 4),
        (3, "entropy", 4),
        (1, "log_prob", 2),
        (1, "entropy", 4),
        (0, "entropy", 1),
    ],
)
@pytest.mark.parametrize("targets", [lambda t: t, several])
def test_the_gemms_of_token_stats(learners, field, gemms, targets):
    *tensors, target = make_head((20,))
    hidden, weight, bias = (t.requires_grad_(i < learners) for i, t in enumerate(tensors))
    with profiled() as seen:
        stats = linear_token_stats(hidden, weight, targets(target), linear_bias=bias)
        if learners:
            getattr(stats, field).sum().backward()
    assert len(seen.gemms) == gemms
    assert all(15 in a for a, _ in seen.gemms)  # five of the twenty rows are ignored


def make_pair(dtype=torch.float32, device="cpu", teacher_dtype=None):
    """Two heads of different widths, and a mask."""
    *student, target = make_head(dtype=dtype, device=device)
    *teacher, _ = make_head(features=5, dtype=teacher_dtype or dtype, device=device)
    return student, teacher, target != -100


def check_kl(student, teacher, precision=None, scale=1.0, **options):
    epsilons = [torch.finfo(precision or head[0].dtype).eps for head in (student, teacher)]
    tolerance = max(2e-5, 3 * max(epsilons))
    student64 = [wide(t).requires_grad_() for t in student]
    biases = {"linear_bias": student[2], "target_bias": teacher[2]}
    loss = linear_kl_div(*student[:2], *teacher[:2], **biases, **options)
    options = {k: v.cpu() if torch.is_tensor(v) else v for k, v in options.items()}
    logits = [
        transformed(F.linear(*head), *(options.pop(prefix + k, d) for k, d in _DEFAULTS.items()))
        for head, prefix in ((student64, ""), (map(wide, teacher), "target_"))
    ]
    options = {k: v for k, v in options.items() if k not in ("chunk_size", "logits_dtype")}
    expected = divergence64(*logits, **options)
    assert loss.dtype == torch.promote_types(student[0].dtype, torch.float32)
    assert_relative_norm(loss, expected.detach(), tolerance)
    upstream = make_upstream(loss) * scale
    loss.backward(upstream)
    expected.backward(wide(upstream))
    assert_gradients(student, student64, tolerance)
    assert all(tensor.grad is None for tensor in teacher)


_DEFAULTS = {"logit_scale": 1.0, "softcap": None}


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
        (lambda: linear_kl_div(H, W, H, W[:4]), ValueError, "target_weight has 4 classes"),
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
