"""Kinds of input that have broken other cross-entropy kernels."""

import math

import pytest
import torch

from fused_ce import cross_entropy

from ..support.backends import EVERY, off_the_gpu
from ..support.oracle import DTYPES, assert_loss, check, composed, make_logits, make_target, wide

INF, NAN = math.inf, math.nan


def loss_and_gradient(x, target, upstream=None, **options):
    x = x.detach().requires_grad_()
    loss = cross_entropy(x, torch.as_tensor(target, device=x.device), **options)
    upstream = torch.ones_like(loss) if upstream is None else upstream
    return loss.detach(), torch.autograd.grad(loss, x, upstream)[0]


@pytest.mark.parametrize("by", ["rows", "classes"])
def test_offsets_past_32_bits(kernel, by):
    # The pages between the rows are never touched, so they take no memory on the CPU.
    storage = torch.empty(2**31 + 2**11, dtype=torch.bfloat16, device=kernel.device)
    x = storage.as_strided((3, 517), (2**30 + 1, 1))
    x = x if by == "rows" else x.T
    x.copy_(make_logits(x.shape))
    check(x, make_target(x), reduction="none")
    check(x, make_target(x), inplace_backward=True)


def test_more_classes_than_32_bits_can_index_are_refused(kernel):
    x = torch.empty(1, 2**30 + 1, dtype=torch.bfloat16, device=kernel.device)
    with pytest.raises(RuntimeError, match=r"from 1 to 2\^30"):
        cross_entropy(x, torch.zeros(1, dtype=torch.int64, device=kernel.device))


@pytest.mark.parametrize("column", [0, 35000, 70000])
@pytest.mark.parametrize("guess", [None, 1.0])
def test_all_classes_masked_but_the_target(backend, column, guess):
    x = torch.full((1, 70001), -INF, device=backend.device)
    x[0, column] = 2.5
    loss, gradient = loss_and_gradient(x, [column], expected_grad=guess)
    assert loss == 0
    assert not gradient.any()


SHAPES = [(4, 5), (4, 300), (4, 5, 3)]


@pytest.mark.parametrize("fill", [-INF, INF, NAN])
@pytest.mark.parametrize("shape", SHAPES)
def test_an_ignored_position_may_hold_anything(backend, fill, shape):
    x = make_logits(shape, device=backend.device)
    target = make_target(x)
    ignored = (target == -100).unsqueeze(1)
    for options in ({"expected_grad": 1.0}, {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9}):
        clean = loss_and_gradient(x, target, **options)
        loss, gradient = loss_and_gradient(x.masked_fill(ignored, fill), target, **options)
        assert loss == clean[0]
        assert torch.equal(gradient, clean[1])
        assert not gradient.masked_select(ignored).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("poison", ["nan", "inf", "only -inf"])
def test_a_poisoned_row_gives_nan_in_that_row_alone(backend, poison, shape, dtype):
    x = make_logits(shape, dtype, backend.device)
    if poison == "only -inf":
        x[2] = -INF
    else:
        x[2, 3] = float(poison)
    target = torch.ones_like(make_target(x))
    loss, gradient = check(x, target, reduction="none")
    assert loss[2].isnan().all()
    assert gradient[2].isnan().all()
    check(x, target, expected_grad=1.0)


@pytest.mark.parametrize("shape", SHAPES)
def test_minus_infinity_off_the_target_and_on_it(backend, shape):
    x = make_logits(shape, device=backend.device)
    x[:, 0] = x[:, 3] = -INF
    target = torch.ones_like(make_target(x))
    assert check(x, target)[0].isfinite()
    assert check(x, target, label_smoothing=0.1)[0] == INF
    assert check(x, target + 2)[0] == INF


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_classes_masked_with_the_lowest_number(backend, dtype):
    x = make_logits((3, 700), dtype, backend.device)
    x[:, :600] = torch.finfo(dtype).min
    check(x, torch.tensor([600, 650, 699], device=x.device))


@pytest.mark.parametrize("guess", [None, 1.0])
def test_every_position_ignored(backend, guess):
    x, target = make_logits((4, 9), device=backend.device), [-100] * 4
    options = {"label_smoothing": 0.1, "z_loss": 0.1, "expected_grad": guess}
    loss, gradient = loss_and_gradient(x, target, **options)
    assert loss.isnan()
    assert torch.equal(gradient, torch.zeros_like(x))
    assert loss_and_gradient(x, target, reduction="sum", **options)[0] == 0


def test_logits_with_a_large_common_offset(backend):
    x = torch.full((2, 3), -1e7, device=backend.device)
    loss, gradient = check(x, torch.tensor([0, 2], device=x.device))
    assert loss.item() == pytest.approx(math.log(3), rel=1e-6)
    assert gradient.sum(1).abs().max() < 1e-7
    x = make_logits((3, 2000), device=backend.device) + 1e5
    check(x, make_target(x), label_smoothing=0.3)


@pytest.mark.parametrize(("rows", "dtype"), [(70000, torch.float16), (20_000_000, torch.float32)])
def test_sums_over_very_many_rows(real_kernel, rows, dtype):
    x = torch.zeros(rows, 8, dtype=dtype, device=real_kernel.device)
    loss = cross_entropy(x, torch.zeros(rows, dtype=torch.int64, device=x.device))
    assert_loss(loss, torch.tensor(8.0).double().log())


def test_float16_sums_do_not_overflow(backend):
    x = torch.tensor([[0.0, 200.0]], dtype=torch.float16, device=backend.device).repeat(400, 1)
    assert cross_entropy(x, torch.zeros(400, dtype=torch.int64, device=x.device)) == 200


def test_weights_smoothing_and_ignoring_together(backend):
    x, weight = torch.zeros(3, 3, device=backend.device), torch.tensor([1.0, 2, 5])
    loss, _ = loss_and_gradient(x, [2, -100, 0], weight=weight.to(x), label_smoothing=0.3)
    assert loss.item() == pytest.approx(1.06199, abs=1e-5)


def test_each_kind_of_target_has_its_own_denominator(backend):
    x, weight = torch.zeros(2, 3, device=backend.device), torch.tensor([1.0, 2, 5])
    indices, one_hot = [2, 0], [[0.0, 0, 1], [1, 0, 0]]
    for target, divisor in ((indices, 6), (one_hot, 2)):
        loss, _ = loss_and_gradient(x, target, weight=weight.to(x))
        assert loss.item() == pytest.approx(6 * math.log(3) / divisor, rel=1e-6)


@off_the_gpu("backend", EVERY)  # there it ends the CUDA context, so test_gpu.py covers it
@pytest.mark.parametrize("bad", [3, -1, 2**32])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"expected_grad": 1.0}])
def test_a_bad_label_is_an_error(backend, bad, options):
    error, words = IndexError, f"Target {bad} is out of bounds"
    if backend.name == "cuda_host":
        error, words = RuntimeError, "device-side assert"
    with pytest.raises(error, match=words):
        loss_and_gradient(torch.zeros(2, 3), [0, bad], weight=torch.ones(3), **options)


def test_logits_that_feed_two_losses_stay_intact(backend):
    source = make_logits((5, 40), device=backend.device).requires_grad_()
    first, second = make_target(source), make_target(source)
    logits = source.tanh()
    before = logits.detach().clone()
    (cross_entropy(logits, first, expected_grad=1.0) + cross_entropy(logits, second)).backward()
    assert torch.equal(logits, before)
    x = wide(source).requires_grad_()
    (composed(x.tanh(), wide(first)) + composed(x.tanh(), wide(second))).backward()
    torch.testing.assert_close(wide(source.grad), x.grad, rtol=1e-4, atol=1e-7)


def test_each_row_has_its_own_upstream_gradient(backend):
    x = make_logits((4, 50), device=backend.device)
    upstream = torch.tensor([0.0, 9, 1, 9, 2, 9, -3, 9], device=x.device)[::2]
    unit = loss_and_gradient(x, [1, 2, 3, 4], reduction="sum")[1]
    gradient = loss_and_gradient(x, [1, 2, 3, 4], upstream, reduction="none")[1]
    torch.testing.assert_close(gradient, unit * upstream[:, None], rtol=1e-5, atol=0)


@pytest.mark.parametrize("guess", [None, 1.0, 65536.0])
def test_the_loss_scale_comes_before_rounding(backend, guess):
    x = torch.zeros(4, 32000, dtype=torch.float16, device=backend.device)
    upstream = torch.tensor(65536.0, device=x.device)
    options = {"out_dtype": torch.float32, "denominator": 4096, "expected_grad": guess}
    gradient = loss_and_gradient(x, [0] * 4, upstream, **options)[1]
    torch.testing.assert_close(gradient[:, 1:], torch.full_like(x[:, 1:], 5e-4), rtol=1e-3, atol=0)


@pytest.mark.parametrize("shape", [*SHAPES, (4, 20011)])
def test_every_output_is_written(backend, shape, monkeypatch):
    # In this mode torch fills fresh tensors with NaN.
    x = make_logits(shape, device=backend.device)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1, device=x.device).isnan()
        check(x, make_target(x), reduction="none")
        check(x, make_target(x), expected_grad=1.0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape", [(8, 3, 256, 256), (3, 200000), (3001, 100)])
def test_results_have_the_same_bits_every_time_and_on_any_number_of_threads(real_kernel, shape):
    x = make_logits(shape, device=real_kernel.device)
    target, threads = make_target(x), torch.get_num_threads()
    first = loss_and_gradient(x, target)
    try:
        for run in range(50):
            torch.set_num_threads(1 + run % 4)
            again = loss_and_gradient(x, target)
            assert again[0] == first[0]
            assert torch.equal(again[1], first[1])
    finally:
        torch.set_num_threads(threads)


def test_a_nan_with_every_bit_set_survives_rounding(backend):
    """Rounding to bfloat16 by addition can carry such a NaN over into -0."""
    x = make_logits((2, 1000), torch.bfloat16, backend.device).requires_grad_()
    nan = torch.tensor(2**31 - 1, dtype=torch.int32, device=x.device).view(torch.float32)
    loss = cross_entropy(x, torch.tensor([1, 2], device=x.device), out_dtype=torch.float32)
    assert torch.autograd.grad(loss, x, nan)[0].isnan().all()
