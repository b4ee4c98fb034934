"""Random heads, and each loss from hidden states held to whole logits in float64."""

import math

import torch
import torch.nn.functional as F

from fused_ce import linear_cross_entropy, linear_kl_div, linear_token_stats

from .oracle import (
    assert_relative_norm,
    composed,
    divergence64,
    make_target,
    make_upstream,
    token_stats64,
    transformed,
    wide,
)


def make_head(rows=(3, 5), features=8, classes=77, dtype=torch.float32, device="cpu"):
    """Hidden states, weight, bias and targets."""
    shapes = ((*rows, features), (classes, features), (classes,))
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    return *tensors, make_target(torch.empty(*rows, classes, device=device), -1)


def check_linear(hidden, weight, bias, target, *, precision=None, scale=1.0, **options):
    """16-bit logits and their gradients are rounded, as they are without fusion."""
    tolerance = max(2e-5, 3 * torch.finfo(precision or hidden.dtype).eps)
    inputs = [t for t in (hidden, weight, bias) if t is not None]
    inputs64 = [wide(t).requires_grad_() for t in inputs]
    options64 = {name: wide(value) for name, value in options.items()}
    options["weight"], class_weight = (
        options.pop("class_weight", None),
        options64.pop("class_weight", None),
    )
    loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options)
    expected = composed(F.linear(*inputs64), wide(target), class_weight, dim=-1, **options64)
    assert_relative_norm(loss, expected.detach(), tolerance)
    upstream = make_upstream(loss) * scale
    loss.backward(upstream)
    expected.backward(wide(upstream))
    for tensor, tensor64 in zip(inputs, inputs64, strict=True):
        if tensor.requires_grad:
            assert tensor.grad.dtype == tensor.dtype
            assert_relative_norm(tensor.grad, tensor64.grad, tolerance)
            tensor.grad = None
    return loss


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
