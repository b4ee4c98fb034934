"""Inputs, the float64 answers, and the accuracy that the manual promises."""

import torch

import fused_ce
from fused_ce import _oracle

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REDUCTIONS = ["mean", "sum", "none"]
transformed = _oracle.transformed
composed = _oracle.cross_entropy
divergence64 = _oracle.kl_div_with_logits


def make_logits(shape, dtype=torch.float32, device="cpu"):
    return (3 * torch.randn(shape)).to(device, dtype)


def make_target(logits, dim=None, ignore_index=-100):
    """Indices with the first and last class among them, and every fourth position ignored."""
    dim = min(1, logits.dim() - 1) if dim is None else dim
    classes = logits.shape[dim]
    target = torch.randint(classes, logits.select(dim, 0).shape)
    flat = target.view(-1)
    flat[0], flat[-1] = 0, classes - 1
    if ignore_index is not None:
        flat[1::4] = ignore_index
    return target.to(logits.device)


def make_weight(classes, like):
    return (0.25 + 2 * torch.rand(classes)).to(like.device, like.dtype)


def make_probabilities(logits, dim=1, dtype=None):
    """They need not sum to 1, so they do not."""
    rows = torch.randn(logits.shape).mul(2).softmax(dim) * 1.25
    return torch.empty_like(logits, dtype=dtype).copy_(rows)


def make_upstream(loss):
    values = torch.rand(loss.shape) + 0.5
    values.view(-1)[2::3] *= -1
    return values.to(loss.device, loss.dtype)


def wide(tensor):
    """A float64 copy on the CPU, outside autograd."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bool:
        return tensor.clone()
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)


def token_stats64(*arguments, **options):
    """log_prob, entropy and logsumexp."""
    return _oracle.token_stats(*arguments, **options)[:3]


def last_place(expected, dtype):
    if dtype not in (torch.bfloat16, torch.float16):
        return 0
    info = torch.finfo(dtype)
    return info.eps * expected.abs().clamp(min=info.tiny).log2().floor().exp2()


def assert_within(actual, expected, bound):
    """Non-finite values must match exactly."""
    assert actual.shape == expected.shape
    bound = bound + last_place(expected, actual.dtype)
    rounded, actual = wide(expected.to(actual.dtype)), wide(actual)
    finite = rounded.isfinite()
    torch.testing.assert_close(actual[~finite], rounded[~finite], rtol=0, atol=0, equal_nan=True)
    excess = torch.where(finite, (actual - expected).abs() - bound, 0)
    worst = excess.nan_to_num(torch.inf).argmax() if excess.numel() else None
    assert (excess <= 0).all(), (
        f"at {worst.item()} of {tuple(actual.shape)}: {actual.flatten()[worst].item()!r}, "
        f"not {expected.flatten()[worst].item()!r}"
    )


def assert_loss(actual, expected):
    expected = expected.detach()
    assert_within(actual, expected, 1e-5 * expected.abs() + 1e-6)


def assert_gradient(actual, expected, row_scale):
    """`row_scale` is the size of the terms that cancel in each row."""
    assert_within(actual, expected, 2e-5 * expected.abs() + 1e-6 * row_scale)


def assert_relative_norm(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (wide(actual) - expected).norm() <= tolerance * expected.norm()


def _terms(x, target, weight, upstream, options):
    """The largest of softmax * sum(a) and a in each row, in the gradient's units; and a."""
    dim, scale = options.get("dim"), options.get("logit_scale", 1.0)
    dim = min(1, x.dim() - 1) if dim is None else dim
    z = transformed(x.detach(), scale, options.get("softcap")).movedim(dim, -1)
    classes, smoothing = z.shape[-1], max(0.0, options.get("label_smoothing", 0.0))
    weight = torch.ones(classes).double() if weight is None else weight
    if target.shape == x.shape:
        q, divisor = target.movedim(dim, -1), z.numel() / classes
    else:
        q = (target[..., None] == torch.arange(classes)).double()
        divisor = weight[target[target != options.get("ignore_index", -100)]].sum()
    if (factors := options.get("sample_weight")) is not None:
        soft, kept = target.shape == x.shape, target != options.get("ignore_index", -100)
        divisor = factors.sum() if soft else (factors[kept] * weight[target[kept]]).sum()
        upstream = upstream * factors
    if options.get("reduction", "mean") == "mean":
        upstream = upstream / (options.get("denominator") or divisor)
    a = ((1 - smoothing) * q + smoothing / classes) * weight
    mass = a.sum(-1) + 2 * options.get("z_loss", 0.0) * z.logsumexp(-1).abs().nan_to_num()
    largest = torch.maximum(z.softmax(-1).nan_to_num() * mass[..., None], a).amax(-1)
    row_scale = (largest * upstream.abs() * scale).nan_to_num(0, 0)
    return row_scale.unsqueeze(dim), a.movedim(-1, dim)


def check(logits, target, weight=None, *, loss_function=fused_ce.cross_entropy, **options):
    """Holds one call's loss and gradient to float64, and returns both."""
    x64, target64, weight64 = wide(logits).requires_grad_(), wide(target), wide(weight)
    options64 = {name: wide(value) for name, value in options.items()}
    x = logits.detach().requires_grad_()
    loss = loss_function(x, target, weight, **options)
    expected = composed(x64, target64, weight64, **options64)
    assert_loss(loss, expected)

    guess = options.get("expected_grad")
    upstream = (
        torch.ones_like(loss) if isinstance(guess, float) and guess == 1 else make_upstream(loss)
    )
    (gradient,) = torch.autograd.grad(loss, x, upstream)
    (gradient64,) = torch.autograd.grad(expected, x64, wide(upstream))
    assert gradient.dtype == logits.dtype
    row_scale, a = _terms(x64, target64, weight64, wide(upstream), options64)
    assert_gradient(gradient, gradient64, row_scale)

    # Most elements are far below the bound above, so those off the target get a check of their own.
    off = (a == 0) & gradient64.isfinite()
    floor = torch.finfo(logits.dtype).tiny * torch.finfo(logits.dtype).eps * off.sum().sqrt()
    tolerance = 2e-5 + torch.finfo(logits.dtype).eps
    assert (wide(gradient) - gradient64)[off].norm() <= tolerance * gradient64[off].norm() + floor
    if not options.get("inplace_backward"):
        torch.testing.assert_close(wide(logits), x64.detach(), rtol=0, atol=0, equal_nan=True)
    return loss.detach(), gradient
