"""The suites: which losses, at which shapes."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ce
from fused_ce.integrations.transformers import causal_lm_loss

from .contenders import Contenders, Loss, linear_peers, loss_peers, ours, stock
from .measure import Case, Inputs

FP32, BF16 = torch.float32, torch.bfloat16
VOCABULARIES = (128256, 50257, 32000, 262144)
SHAPES = {
    "cpu": [
        *[(128, 10, FP32), (65536, 10, FP32), (256, 1000, FP32), (16384, 1000, FP32)],
        *[(8, 32000, FP32), (1024, 32000, BF16), (4, 50257, FP32), (1024, 50257, FP32)],
        *[(2, 128256, BF16), (512, 128256, BF16), (1, 262144, FP32), (256, 262144, BF16)],
    ],
    "cuda": [
        *[(8192, classes, BF16) for classes in VOCABULARIES],  # first, in case a run is cut short
        *[(32768, classes, BF16) for classes in (256, 1024, 4096)],
        *[(128, 10, FP32), (1 << 22, 10, FP32), (256, 1000, BF16), (1 << 18, 1000, BF16)],
        *[(8, classes, BF16) for classes in VOCABULARIES],
    ],
}


def label(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{'×'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"


def in_float64(function: Loss, inputs: Inputs, whole: int = -1) -> tuple[Tensor, Tensor]:
    """A mean over equal groups of rows, so that it fits in memory. Input `whole` is not split."""
    size = math.gcd(len(inputs[0]), 256)
    groups, total, first = (
        len(inputs[0]) // size,
        inputs[0].new_zeros((), dtype=torch.float64),
        None,
    )
    for group in range(groups):
        parts = [t if i == whole else t[group * size :][:size] for i, t in enumerate(inputs)]
        parts = [t.detach().double() if t.is_floating_point() else t for t in parts]
        loss = function(parts[0].requires_grad_(first is None), *parts[1:]) / groups
        first = torch.autograd.grad(loss, parts[0])[0] if first is None else first
        total += loss.detach()
    assert first is not None
    return total, first


def logits_case(
    suite: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    composed: Loss,
    contenders: Contenders,
    note: str = "",
    second: Callable[[Tensor], Tensor] | None = None,
    dim: int = 1,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Case:
    """`second` makes the second input from random logits; by default it holds class indices."""

    def make_inputs() -> Inputs:
        x = torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format).normal_(
            0, 3
        )
        indices = torch.randint(shape[dim], x.select(dim, 0).shape, device=device)
        return x.requires_grad_(), second(3 * torch.randn_like(x)) if second else indices

    name, positions = f"{label(shape, dtype)} {note}".strip(), math.prod(shape) // shape[dim]
    return Case(
        suite, name, positions, make_inputs, functools.partial(in_float64, composed), contenders
    )


def quick(device: torch.device) -> Iterator[Case]:
    """Needs no compiler, and takes seconds."""
    contenders = ours(fused_ce.cross_entropy, device, "two-pass")
    contenders["eager"] = stock(F.cross_entropy)["eager"]
    for shape in ((256, 1000), (256 if device.type == "cpu" else 8192, 50257)):
        yield logits_case("quick", shape, FP32, device, F.cross_entropy, contenders)


def loss(device: torch.device) -> Iterator[Case]:
    contenders = ours(fused_ce.cross_entropy, device, "two-pass", "in place", "torch backend")
    contenders |= stock(F.cross_entropy) | loss_peers(device)
    for rows, classes, dtype in SHAPES[device.type]:
        yield logits_case("loss", (rows, classes), dtype, device, F.cross_entropy, contenders)


def layouts(device: torch.device) -> Iterator[Case]:
    plain, cpu = F.cross_entropy, device.type == "cpu"
    contenders = ours(fused_ce.cross_entropy, device, "two-pass") | stock(plain)
    images = (4, 21, 256, 256) if cpu else (16, 21, 512, 512)
    case = functools.partial(
        logits_case, "layouts", dtype=FP32, device=device, composed=plain, contenders=contenders
    )
    yield case(images, note="contiguous")
    yield case(images, note="channels last", memory_format=torch.channels_last)
    yield case((1024 if cpu else 65536, 1000), note="soft targets", second=lambda z: z.softmax(1))


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, FP32))


def _causal(logits: Tensor, labels: Tensor) -> Tensor:
    """The steps of the stock loss function in transformers."""
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:]
    return F.cross_entropy(_wide(logits).flatten(0, 1), shifted.flatten())


def _policy(logits: Tensor, target: Tensor) -> Tensor:
    log_p = _wide(logits).log_softmax(-1)
    return F.nll_loss(log_p, target) + 0.1 * (log_p.exp() * log_p).sum(-1).mean()


def _fused_policy(logits: Tensor, target: Tensor) -> Tensor:
    stats = fused_ce.token_stats(logits, target)
    return -(stats.log_prob + 0.1 * stats.entropy).mean()


def _divergence(student: Tensor, teacher: Tensor) -> Tensor:
    log_p, log_q = _wide(student).log_softmax(-1), _wide(teacher).log_softmax(-1)
    return F.kl_div(log_p, log_q, reduction="batchmean", log_target=True)


def _capped(logits: Tensor, target: Tensor) -> Tensor:
    z = 30 * torch.tanh(_wide(logits) / 30)
    return F.cross_entropy(z, target, label_smoothing=0.1) + 1e-4 * z.logsumexp(-1).square().mean()


def language(device: torch.device) -> Iterator[Case]:
    rows, classes = 512 if device.type == "cpu" else 4096, 128256
    options = {"softcap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1, "out_dtype": FP32}
    capped = functools.partial(fused_ce.cross_entropy, **options)  # type: ignore[arg-type]
    for note, composed, contenders in (
        ("transformers hook", _causal, ours(causal_lm_loss, device, "two-pass")),
        ("token_stats", _policy, ours(_fused_policy, device)),
        ("KL", _divergence, ours(fused_ce.kl_div_with_logits, device)),
        ("soft cap, z-loss, smoothing", _capped, ours(capped, device, "in place")),
    ):
        shape = (4, rows // 4, classes) if composed is _causal else (rows, classes)
        second = torch.clone if composed is _divergence else None
        contenders |= stock(composed)
        yield logits_case("language", shape, BF16, device, composed, contenders, note, second, -1)


def _unfused(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def linear(device: torch.device) -> Iterator[Case]:
    cpu = device.type == "cpu"
    rows, features, classes, dtype = (2048, 768, 50257, FP32) if cpu else (8192, 4096, 128256, BF16)

    def case(rows: int, keep_every: int, contenders: Contenders) -> Case:
        def make_inputs() -> Inputs:
            hidden = torch.randn(rows, features, dtype=dtype, device=device)
            weight = torch.randn(classes, features, dtype=dtype, device=device) * (
                3 / features**0.5
            )
            target = torch.randint(classes, (rows,), device=device)
            target[torch.arange(rows, device=device) % keep_every > 0] = -100
            return hidden.requires_grad_(), weight.requires_grad_(), target

        name = label((rows, features, classes), dtype) + (" 75% ignored" if keep_every > 1 else "")
        expected = functools.partial(in_float64, _unfused, whole=1)
        return Case("linear", name, rows, make_inputs, expected, contenders, bound_by_memory=False)

    fused, eager = ours(fused_ce.linear_cross_entropy, device), {"eager": stock(_unfused)["eager"]}
    yield case(rows, 1, fused | stock(_unfused) | linear_peers(device))
    yield case(rows, 4, fused | eager)
    # For memory. Ten times the rows would not fit unfused on a small machine.
    yield case(10 * rows, 1, fused) if cpu else case(4 * rows, 1, fused | eager)


def scaling(device: torch.device) -> Iterator[Case]:
    """The smallest is already too large for the cache."""
    rows, contenders = (
        1024 if device.type == "cpu" else 8192,
        ours(fused_ce.cross_entropy, device, "two-pass"),
    )
    for shape in ((rows, 16384), (10 * rows, 16384), (rows, 163840)):
        yield logits_case("scaling", shape, FP32, device, F.cross_entropy, contenders)


SUITES = {suite.__name__: suite for suite in (quick, loss, linear, layouts, language, scaling)}
