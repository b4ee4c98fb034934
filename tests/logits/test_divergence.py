"""kl_div_with_logits against composed torch operations in float64."""

import math

import pytest
import torch

from fused_ce import kl_div_with_logits
from fused_ce._kernels import operators
from fused_ce._kernels.arguments import DIVERGENCE, Inputs
from fused_ce._logits.divergence import divergence
from fused_ce._options import make_options

from ..support.oracle import (
    DTYPES,
    REDUCTIONS,
    assert_gradient,
    assert_relative_norm,
    divergence64,
    make_logits,
    transformed,
    wide,
)
from ..support.token_losses import check_divergence, compare

SHAPES = [((9, 10), -1), ((2, 3, 517), -1), ((2, 40001), -1), ((2, 21, 37), 1), ((29,), 0)]
# Rows that are staged, short and long, and planes.
SMALL = [((5, 10), -1), ((3, 100), -1), ((2, 2101), -1), ((2, 21, 24), 1)]
BETAS = [0.0, 0.3, 0.9, 1.0]


def make_pair(shape, device, dtypes=(torch.float32, torch.float32)):
    return [make_logits(shape, dtype, device) for dtype in dtypes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_divergence(backend, dtype, shape, dim):
    student = make_logits(shape, dtype, backend.device)
    for reduction, teacher_dtype, temperature in zip(
        REDUCTIONS, DTYPES, [1, 2.0, 0.7], strict=True
    ):
        teacher = make_logits(shape, teacher_dtype, backend.device)
        check_divergence(student, teacher, dim=dim, temperature=temperature, reduction=reduction)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(("shape", "dim"), [*SMALL, ((1, 20011), -1), ((1, 300, 5), 1)])
def test_each_beta_with_both_gradients(backend, beta, shape, dim):
    alike = torch.bfloat16, torch.bfloat16  # which the CPU kernel reads in pairs
    for reduction, dtypes in (("none", DTYPES[:2]), ("mean", DTYPES[:0:-1]), ("sum", alike)):
        pair = make_pair(shape, backend.device, dtypes)
        check_divergence(*pair, 2, dim=dim, beta=beta, reduction=reduction, temperature=1.5)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_teacher_cut_from_a_larger_vocabulary(kernel, beta, dtype):
    """Its rows are aligned differently from the student's, and large logits lie around them."""
    student, teacher = make_pair((3, 701), kernel.device, (dtype, dtype))
    padded = teacher.new_full((3, 720), 50)
    check_divergence(student, padded[:, 1:702].copy_(teacher), 2, beta=beta, reduction="none")


@pytest.mark.parametrize("beta", [1e-6, 1e-3, 1 - 1e-3, 1 - 1e-6])
def test_a_beta_near_either_end_keeps_its_relative_accuracy(kernel, beta):
    pair = make_pair((3, 700), kernel.device)
    loss, _ = check_divergence(*pair, 2, beta=beta, reduction="none")
    expected = divergence64(*map(wide, pair), beta=beta, reduction="none")
    torch.testing.assert_close(wide(loss), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("beta", [0.0, 0.7, 1.0])
@pytest.mark.parametrize(("shape", "dim"), SMALL[1:])
def test_each_side_has_its_own_scale_and_cap(backend, beta, shape, dim):
    pair, axis = make_pair(shape, backend.device), dim % len(shape)
    for own, other in (((0.7, 6.0), (1.3, None)), ((1.2, None), (0.6, None)), ((1, 900), (0.8, 5))):
        options = make_options(DIVERGENCE, beta=beta, logit_scale=own[0], softcap=own[1])
        options = options._replace(teacher_scale=other[0], teacher_softcap=other[1] or 0.0)

        def ours(student, teacher, options=options):
            return divergence(student, teacher, axis, options, "none", None, None)

        def exact(student, teacher, own=own, other=other):
            sides = transformed(student, *own), transformed(teacher, *other)
            return divergence64(*sides, dim, beta=beta, reduction="none")

        compare(ours, exact, pair, 2, 2.0 * (10 if beta == 1 else 1))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("shape", "dim"), SMALL)
def test_a_masked_position_takes_no_part_whatever_it_holds(backend, beta, shape, dim):
    student, teacher = make_pair(shape, backend.device)
    mask = torch.ones_like(student.select(dim, 0), dtype=torch.bool).contiguous()
    mask.view(-1)[1::3] = False
    masked = ~mask.unsqueeze(dim)
    pair = student.masked_fill(masked, math.nan), teacher.masked_fill(masked, -math.inf)
    for options in ({"reduction": "none"}, {}, {"denominator": 7.0}):
        _, gradients = check_divergence(*pair, 2, dim=dim, beta=beta, mask=mask, **options)
        assert not any(gradient.masked_select(masked).any() for gradient in gradients)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(("shape", "dim"), [SMALL[0], *SMALL[2:]])
def test_the_operators_save_both_halves_and_may_write_over_the_logits(kernel, beta, shape, dim):
    student, teacher = (x.movedim(dim, -1) for x in make_pair(shape, kernel.device))
    # Any value but ignore_index keeps a position, a class or not.
    target = torch.full((student[..., 0].numel(),), 10**6, device=student.device)
    target[1] = -100
    inputs, options = Inputs(student, target, teacher), make_options(DIVERGENCE, beta=beta)
    stats = operators.forward(kernel.name, inputs, options).stats
    expected = operators.forward("torch", inputs, options).stats
    torch.testing.assert_close(stats, expected, rtol=1e-5, atol=1e-6)
    assert not stats[:, 1].any()
    saved = {"stats": stats, "upstream": student.new_ones(())}
    gradient = operators.backward(kernel.name, inputs, options, **saved)
    operators.backward(kernel.name, inputs, options, out=student, **saved)
    torch.testing.assert_close(student, gradient, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("beta", [0.0, 0.5, 0.99, 1.0])
@pytest.mark.parametrize("shape", [(8, 12), (2, 17000), (2, 70, 9)])
@pytest.mark.parametrize("offset", [0.0, 50.0])
def test_divergence_of_nearly_equal_distributions(backend, beta, shape, offset):
    teacher, options = make_logits(shape, device=backend.device), {"beta": beta, "dim": 1}
    student = teacher + offset + 3e-3 * torch.randn_like(teacher)
    # At most 4e-6: the difference of two float32 entropies would have no correct digit.
    expected = divergence64(wide(student), wide(teacher), **options).item()
    assert kl_div_with_logits(student, teacher, **options).item() == pytest.approx(expected, 2e-3)
    narrow = (teacher + offset).bfloat16()
    for same in ((teacher, teacher.clone()), (narrow, narrow.float())):
        assert not kl_div_with_logits(*same, reduction="none", temperature=0.7, **options).any()


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_large_common_offsets(backend, beta):
    student, teacher = make_pair((3, 700), backend.device)
    check_divergence(student + 1e5, teacher - 3e4, 2, beta=beta, reduction="none")


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(("shape", "dim"), SMALL)
def test_classes_that_either_side_rules_out(backend, beta, fill, shape, dim):
    fewer, more = make_pair(shape, backend.device)
    fewer.narrow(dim, 0, shape[dim] - 3).fill_(fill)
    more.narrow(dim, 1, 2).fill_(fill)
    # The two must overlap: Jensen-Shannon is flat at its bound, which the next test covers.
    more.narrow(dim, -3, 3).copy_(more.amax(dim, keepdim=True))
    # KL is finite only from the side that allows fewer classes.
    pair, options = [fewer, more] if beta == 1 else [more, fewer], {"dim": dim, "beta": beta}
    _, gradients = check_divergence(*pair, 2, **options)
    assert not any(gradient.narrow(dim, 1, 2).any() for gradient in gradients)
    if beta in (0, 1) and fill == -math.inf:
        assert kl_div_with_logits(*reversed(pair), **options) == math.inf


@pytest.mark.parametrize("beta", [0.01, 0.5, 0.9])
def test_distributions_with_no_class_in_common_are_at_the_bound(backend, beta):
    student, teacher = make_pair((2, 600), backend.device)
    student[:, :300] = teacher[:, 300:] = -math.inf
    bound = -beta * math.log(beta) - (1 - beta) * math.log(1 - beta)
    loss = kl_div_with_logits(student.requires_grad_(), teacher.requires_grad_(), beta=beta)
    assert loss.item() == pytest.approx(bound, 1e-5)
    for gradient in torch.autograd.grad(loss, (student, teacher)):
        assert_gradient(gradient, torch.zeros_like(wide(gradient)), 0.5)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_with_no_distribution_gives_nan_in_that_row_alone(backend, beta, side, dtype):
    pair = make_pair((4, 600), backend.device, (dtype, dtype))
    pair[side][0, 5], pair[side][1, 5], pair[side][2] = math.nan, math.inf, -math.inf
    loss = kl_div_with_logits(pair[0].requires_grad_(), pair[1], beta=beta, reduction="none")
    assert loss.isnan().tolist() == [True, True, True, False]
    (gradient,) = torch.autograd.grad(loss.sum(), pair[0])
    assert gradient.isnan().any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_an_upstream_nan_with_every_bit_set_survives_rounding(backend, beta):
    pair = make_pair((2, 1000), backend.device, (torch.bfloat16, torch.bfloat16))
    loss = kl_div_with_logits(*(x.requires_grad_() for x in pair), beta=beta)
    nan = torch.tensor(2**31 - 1, dtype=torch.int32, device=loss.device).view(torch.float32)
    assert all(gradient.isnan().all() for gradient in torch.autograd.grad(loss, pair, nan))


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


@pytest.mark.parametrize("beta", [5.6e-17, 1e-60])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_beta_so_small_that_one_minus_it_is_one(backend, beta, create_graph):
    """Swapping the roles must not turn it into reverse KL."""
    sides = [make_logits((3, 37), device=backend.device).requires_grad_() for _ in range(2)]
    loss = kl_div_with_logits(*sides, beta=beta)
    for each in (loss, *torch.autograd.grad(loss, sides, create_graph=create_graph)):
        assert each.abs().max() < 1e-6


@pytest.mark.parametrize("lead", [20, 45, 80])
@pytest.mark.parametrize("masked", [-1e4, -1e9])
def test_reverse_kl_of_a_student_that_is_certain_of_a_masked_class(backend, lead, masked):
    student, teacher = torch.randn(2, 9, 40, device=backend.device)
    student[:, 3] += lead + 5
    teacher[:, 3] = masked

    def gradient(dtype):
        log_s = (x := student.to(dtype).requires_grad_()).log_softmax(1)
        loss = (log_s.exp() * (log_s - teacher.to(dtype).log_softmax(1))).sum()
        return torch.autograd.grad(loss, x)[0]

    exact, stock = gradient(torch.float64), gradient(torch.float32)
    loss = kl_div_with_logits(student.requires_grad_(), teacher, beta=1.0, reduction="sum")
    (found,) = torch.autograd.grad(loss, student)
    assert (found - exact).norm() <= 1.01 * (stock - exact).norm() + 1e-5 * exact.norm() + 1e-6
