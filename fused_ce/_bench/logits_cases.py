"""The suites of losses from logits."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ce

from .. import _oracle, cross_entropy
from ..integrations.transformers import causal_lm_loss
from . import composed, peers
from .contenders import (
    Contenders,
    Description,
    calling,
    eager,
    fresh_copy,
    on_backend,
    ours,
    policy_step,
    stock,
)
from .machine import Machine
from .measure import Case, Contender, Inputs, Loss, in_float64, label

FP32, BF16 = torch.float32, torch.bfloat16
_BETAS = {"KL": 0.0, "reverse KL": 1.0, "Jensen-Shannon": 0.5}
VOCABULARIES = (128256, 50257, 32000, 262144)
CPU_HEADLINE = [(1024, 50257, FP32), (512, 128256, BF16)]
GPU_HEADLINE = [(8192, classes, BF16) for classes in VOCABULARIES]
CPU_SHAPES = [
    *[(128, 10, FP32), (65536, 10, FP32), (256, 1000, FP32), (16384, 1000, FP32)],
    *[(8, 32000, FP32), (1024, 32000, BF16), (4, 50257, FP32), (1024, 50257, FP32)],
    *[(2, 128256, BF16), (512, 128256, BF16), (1, 262144, FP32), (256, 262144, BF16)],
]
GPU_SHAPES = [
    *GPU_HEADLINE,
    *[(32768, classes, BF16) for classes in (256, 1024, 4096)],
    *[(128, 10, FP32), (1 << 22, 10, FP32), (256, 1000, BF16), (1 << 18, 1000, BF16)],
    *[(8, classes, BF16) for classes in VOCABULARIES],
]


def logits_case(
    suite: str,
    machine: Machine,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    contenders: Contenders,
    *,
    exact: Loss = _oracle.cross_entropy,
    note: str = "",
    second: Callable[[Tensor], Tensor] | None = None,
    dim: int = 1,
    layout: Callable[[Tensor], Tensor] = Tensor.contiguous,
) -> Case:
    """`second` makes the second input from random logits; by default it holds class indices."""
    shape, device = machine.fit(*shape), machine.device

    def make_inputs() -> Inputs:
        x = layout(torch.empty(shape, dtype=dtype, device=device)).normal_(0, 3)
        indices = torch.randint(shape[dim], x.select(dim, 0).shape, device=device)
        return x.requires_grad_(), second(3 * torch.randn_like(x)) if second else indices

    positions, expected = math.prod(shape) // shape[dim], functools.partial(in_float64, exact)
    return Case(suite, label(shape, dtype, note), positions, make_inputs, expected, contenders)


def quick(machine: Machine) -> Iterator[Case]:
    """Needs no compiler, and takes seconds."""
    contenders = ours(cross_entropy, machine, two_pass=True) | eager(F.cross_entropy)
    for shape in ((256, 1000), (8192 if machine.gpu else 256, 50257)):
        yield logits_case("quick", machine, shape, FP32, contenders)


def headline(machine: Machine) -> Iterator[Case]:
    """The most telling cases of `loss`, without the contenders that are slow to compile."""
    contenders = ours(cross_entropy, machine, two_pass=True, triton=False)
    contenders |= fresh_copy() | eager(F.cross_entropy)
    contenders |= {
        name: peer for name, peer in peers.for_logits(machine).items() if name == "liger"
    }
    for rows, classes, dtype in GPU_HEADLINE if machine.gpu else CPU_HEADLINE:
        yield logits_case("headline", machine, (rows, classes), dtype, contenders)


def loss(machine: Machine) -> Iterator[Case]:
    contenders = ours(cross_entropy, machine, two_pass=True, in_place=True)
    contenders["fused torch"] = on_backend("torch", cross_entropy, machine.device)
    contenders |= stock(F.cross_entropy) | fresh_copy() | peers.for_logits(machine)
    for rows, classes, dtype in GPU_SHAPES if machine.gpu else CPU_SHAPES:
        yield logits_case("loss", machine, (rows, classes), dtype, contenders)


def layouts(machine: Machine) -> Iterator[Case]:
    contenders = ours(cross_entropy, machine, two_pass=True) | stock(F.cross_entropy)
    case = functools.partial(logits_case, "layouts", machine, contenders=contenders)
    images = (16, 21, 512, 512) if machine.gpu else (4, 21, 256, 256)
    if machine.gpu:
        yield case(images, BF16, note="contiguous")
    yield case(images, FP32, note="contiguous")
    last = functools.partial(Tensor.contiguous, memory_format=torch.channels_last)
    yield case(images, FP32, note="channels last", layout=last)
    soft = (65536 if machine.gpu else 1024, 1000)
    yield case(soft, FP32, note="soft targets", second=lambda z: z.softmax(1))


def _exact_causal(logits: Tensor, labels: Tensor) -> Tensor:
    return _oracle.cross_entropy(logits[:, :-1], labels[:, 1:], dim=-1)


def _plain_step(logits: Tensor, target: Tensor) -> None:
    torch.autograd.grad(cross_entropy(logits, target, out_dtype=FP32), logits)


def language(machine: Machine) -> Iterator[Case]:
    rows, classes = 4096 if machine.gpu else 512, 128256
    case = functools.partial(logits_case, "language", machine, dtype=BF16, dim=-1)

    contenders = ours(causal_lm_loss, machine, two_pass=True) | stock(composed.causal_lm_loss)
    batch = (4, rows // 4, classes)
    yield case(batch, contenders=contenders, exact=_exact_causal, note="transformers hook")

    def described(note: str, call: Description, others: Contenders, **modes: bool) -> Case:
        contenders = ours(call(fused_ce), machine, **modes) | (others or stock(call(composed)))
        second = torch.clone if note in _BETAS else None
        return case(
            (rows, classes), contenders=contenders, exact=call(_oracle), note=note, second=second
        )

    yield described("token_stats", policy_step("token_stats"), {})
    for note, beta in _BETAS.items():
        yield described(note, calling("kl_div_with_logits", beta=beta), {})
    capped = functools.partial(calling, "cross_entropy", softcap=30.0, out_dtype=FP32)
    plain = {"plain loss": Contender(lambda: _plain_step, is_floor=True)}
    yield described("soft cap", capped(), plain, two_pass=True)
    extras = capped(z_loss=1e-4, label_smoothing=0.1)
    yield described("soft cap, z-loss, smoothing", extras, {}, in_place=True)


def fallback(machine: Machine) -> Iterator[Case]:
    """The torch backend, which takes the calls that no kernel does."""
    contenders = {"fused torch": on_backend("torch", cross_entropy, machine.device)}
    contenders |= eager(F.cross_entropy)
    for dtype in (torch.float64, BF16):
        for classes in (8000, 32000):
            yield logits_case("fallback", machine, (512, classes), dtype, contenders)


def scaling(machine: Machine) -> Iterator[Case]:
    """The smallest is already too large for the cache."""
    rows, contenders = 8192 if machine.gpu else 1024, ours(cross_entropy, machine, two_pass=True)
    for shape in ((rows, 16384), (10 * rows, 16384), (rows, 163840)):
        yield logits_case("scaling", machine, shape, FP32, contenders)
