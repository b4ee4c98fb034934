"""The keywords that torch does not have."""

import pytest
import torch

from fused_ce import CrossEntropyLoss, cross_entropy

from ..support.oracle import (
    DTYPES,
    assert_loss,
    check,
    composed,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
    wide,
)

OPTIONS = [
    {"logit_scale": 0.3},
    {"softcap": 5.0},
    {"softcap": 30.0, "logit_scale": 2.0},
    {"softcap": 50.0},
    {"softcap": 1000.0},
    {"z_loss": 0.01, "reduction": "none"},
    {"denominator": 11},
    {"softcap": 4, "logit_scale": 1.5, "z_loss": 0.02, "label_smoothing": 0.1, "denominator": 2.5},
]


@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
@pytest.mark.parametrize("shape", [(6, 11), (3, 2051), (2, 7, 19)])
def test_options_with_each_kind_of_target(backend, options, shape):
    x = make_logits(shape, device=backend.device)
    check(x, make_target(x), **options)
    check(x, make_probabilities(x), make_weight(shape[1], x), **options)
    x = x.bfloat16()
    loss, _ = check(x, make_target(x), make_weight(shape[1], x), out_dtype=torch.float32, **options)
    assert loss.dtype == torch.float32


def test_the_module_passes_every_option_on(backend):
    def module(x, target, weight, **options):
        return CrossEntropyLoss(weight, **options)(x, target)

    x = make_logits((2, 4, 33), torch.float16, backend.device)
    options = OPTIONS[-1] | {"dim": -1, "out_dtype": torch.float32}
    for hint in ({"expected_grad": 1.0}, {"inplace_backward": True}):
        loss, _ = check(x, make_target(x, -1), loss_function=module, **options, **hint)
        assert loss.dtype == torch.float32


def test_micro_batches_add_up_to_the_whole_mean(backend):
    x = make_logits((3, 7, 12), device=backend.device)
    target = torch.randint(12, (3, 7), device=x.device)
    target[0, 1:] = target[2] = -100
    kept = (target != -100).sum()
    total = sum(cross_entropy(x[i], target[i], denominator=kept) for i in range(3))
    assert_loss(total, composed(wide(x), wide(target), dim=-1))


def test_a_denominator_that_requires_grad_gets_it(device):
    x = make_logits((5, 7), device=device)
    denominator = torch.tensor(4.0, device=device, requires_grad=True)
    loss = cross_entropy(x, make_target(x), denominator=denominator)
    torch.testing.assert_close(torch.autograd.grad(loss, denominator)[0], -loss.detach() / 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 10), (5, 1001), (3, 50257), (2, 21, 40)])
def test_inplace_backward_reuses_the_logits(kernel, dtype, shape):
    x = make_logits(shape, dtype, kernel.device)
    target, logits = make_target(x), x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(logits, target, inplace_backward=True), logits)
    assert gradient.data_ptr() == logits.data_ptr()

    def on_a_copy(x, *arguments, **options):
        return cross_entropy(x.clone(), *arguments, **options)

    check(x, target, loss_function=on_a_copy, inplace_backward=True)


def test_inplace_backward_makes_misuse_raise(kernel):
    source = make_logits((4, 9), device=kernel.device).requires_grad_()
    target = make_target(source)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(source.tanh(), target, inplace_backward=True).backward()
    loss = cross_entropy(source * 2, target, inplace_backward=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_backward_spares_a_parameter(kernel):
    x = torch.nn.Parameter(make_logits((4, 9), device=kernel.device))
    before = x.detach().clone()
    cross_entropy(x, make_target(x), inplace_backward=True).backward()
    assert torch.equal(x, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(9, 10), (5, 1001), (6, 9001), (3, 70001), (2, 21, 40)])
@pytest.mark.parametrize("guess", [1.0, 0.125], ids=["right", "wrong"])
def test_expected_grad_never_costs_accuracy(kernel, dtype, shape, guess):
    x = make_logits(shape, dtype, kernel.device)
    weight = make_weight(shape[1], x)
    check(x, make_target(x), weight, z_loss=0.01, logit_scale=0.7, expected_grad=guess)
    check(x, make_target(x), reduction="sum", label_smoothing=0.1, softcap=8, expected_grad=guess)
    check(x, make_probabilities(x), weight, expected_grad=guess)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_guess_means_that_backward_reads_no_logits(kernel, dtype):
    x = make_logits((5, 300), dtype, kernel.device).requires_grad_()
    target = make_target(x)
    (expected,) = torch.autograd.grad(cross_entropy(x, target) / 3, x)
    loss = cross_entropy(x, target, expected_grad=1 / 3) / 3
    x.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


def test_a_guess_tensor_may_change_before_backward(kernel):
    x = make_logits((5, 30), device=kernel.device).requires_grad_()
    target, scale = make_target(x), torch.tensor([1024.0], device=x.device)
    (expected,) = torch.autograd.grad(cross_entropy(x, target) * 512, x)
    loss = cross_entropy(x, target, expected_grad=scale)
    scale /= 2
    torch.testing.assert_close(torch.autograd.grad(loss * scale[0], x)[0], expected)


def test_a_second_backward_after_a_guess(kernel):
    x = make_logits((5, 30), device=kernel.device).requires_grad_()
    target = make_target(x)
    (unit,) = torch.autograd.grad(cross_entropy(x, target), x)
    for factors in ([1, 1, 2], [2, 1]):
        loss = cross_entropy(x, target, expected_grad=1.0)
        for factor in factors:
            (gradient,) = torch.autograd.grad(loss * factor, x, retain_graph=True)
            torch.testing.assert_close(gradient, unit * factor)
            gradient.zero_()


def test_expected_grad_when_a_hook_changes_the_saved_layout(kernel):
    x = make_logits((2, 5, 4, 4), device=kernel.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        check(x, make_target(x), expected_grad=1.0)
