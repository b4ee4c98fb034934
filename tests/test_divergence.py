"""kl_div_with_logits against composed torch operations in float64."""

import math

import pytest
import torch

from fused_ce import kl_div_with_logits

from .oracle import (
    DTYPES,
    REDUCTIONS,
    assert_gradient,
    assert_loss,
    assert_relative_norm,
    make_logits,
    make_upstream,
    wide,
)

SHAPES = [((9, 10), -1), ((2, 3, 517), -1), ((2, 40001), -1), ((2, 21, 37), 1), ((29,), 0)]


def divergence64(student, teacher, dim=-1, temperature=1.0, reduction="mean"):
    log_p, log_q = (
        (student / temperature).log_softmax(dim),
        (teacher / temperature).log_softmax(dim),
    )
    each = (log_q.exp() * torch.where(log_q.isneginf(), 0, log_q - log_p)).sum(dim)
    return each if reduction == "none" else getattr(each, reduction)()


def check_divergence(student, teacher, **options):
    x, x64 = student.detach().requires_grad_(), wide(student).requires_grad_()
    loss, expected = (
        kl_div_with_logits(x, teacher, **options),
        divergence64(x64, wide(teacher), **options),
    )
    assert loss.dtype == torch.float32
    assert_loss(loss, expected)
    upstream = make_upstream(loss)
    (gradient,) = torch.autograd.grad(loss, x, upstream)
    (gradient64,) = torch.autograd.grad(expected, x64, wide(upstream))
    assert_gradient(gradient, gradient64, 1.5 / options.get("temperature", 1.0))
    assert_relative_norm(gradient, gradient64, 2e-5 + torch.finfo(x.dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_divergence(backend, dtype, shape, dim):
    student = make_logits(shape, dtype, backend.device)
    for reduction, teacher_dtype, temperature in zip(
        REDUCTIONS, DTYPES, [1, 2.0, 0.7], strict=True
    ):
        teacher = make_logits(shape, teacher_dtype, backend.device)
        check_divergence(student, teacher, dim=dim, temperature=temperature, reduction=reduction)


@pytest.mark.parametrize("shape", [(8, 12), (4, 32000)])
@pytest.mark.parametrize("offset", [0.0, 50.0])
def test_divergence_of_nearly_equal_distributions(backend, shape, offset):
    teacher = make_logits(shape, device=backend.device)
    student = teacher + offset + 3e-3 * torch.randn_like(teacher)
    # About 4e-6: the difference of two float32 entropies would have no correct digit.
    expected = divergence64(wide(student), wide(teacher))
    assert kl_div_with_logits(student, teacher).item() == pytest.approx(expected.item(), rel=2e-3)
    assert not kl_div_with_logits(teacher, teacher, reduction="none").any()


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_classes_that_the_teacher_rules_out_add_nothing(backend, shape, dim):
    student, teacher = (make_logits(shape, device=backend.device) for _ in range(2))
    teacher.narrow(dim, 0, shape[dim] - 3).fill_(-math.inf)
    student.narrow(dim, 1, 2).fill_(-math.inf)
    check_divergence(student, teacher, dim=dim)
    assert kl_div_with_logits(teacher, student, dim=dim) == math.inf


@pytest.mark.parametrize("student_learns", [True, False])
def test_a_teacher_that_requires_grad_gets_it(backend, student_learns):
    student = make_logits((5, 70), device=backend.device).requires_grad_(student_learns)
    teacher = make_logits((70, 5), device=backend.device).T.requires_grad_()
    kl_div_with_logits(student, teacher, temperature=2.0).backward()
    student64, teacher64 = wide(student).requires_grad_(), wide(teacher).requires_grad_()
    divergence64(student64, teacher64, temperature=2.0).backward()
    assert_relative_norm(teacher.grad, teacher64.grad, 1e-5)
    if student_learns:
        assert_relative_norm(student.grad, student64.grad, 1e-5)


def test_a_teacher_computed_from_the_student_is_counted_once(backend):
    x = make_logits((3, 9), device=backend.device).requires_grad_()
    ours, stock = (
        torch.autograd.grad(f(x, x.sin()), x, create_graph=True)
        for f in (kl_div_with_logits, divergence64)
    )
    torch.testing.assert_close(ours, stock)
