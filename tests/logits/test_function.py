"""FusedCrossEntropyFunction as an autograd function, and the module's `expected_grad="auto"`."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce import CrossEntropyLoss, FusedCrossEntropyFunction, cross_entropy

from ..support.oracle import check, make_logits, make_probabilities, make_target, make_weight
from ..support.transforms import HAS_JIT


class Doubled(FusedCrossEntropyFunction):
    @staticmethod
    def backward(ctx, upstream):
        gradients = FusedCrossEntropyFunction.backward(ctx, upstream)
        return tuple(None if gradient is None else 2 * gradient for gradient in gradients)


class Smoothed(FusedCrossEntropyFunction):
    @staticmethod
    def forward(ctx, input, target, amount=0.1):
        return FusedCrossEntropyFunction.forward(ctx, input, target, label_smoothing=amount)


def test_forward_takes_what_the_loss_takes():
    def defaults(function):
        parameters = inspect.signature(function).parameters
        return [(name, p.default) for name, p in parameters.items() if name != "ctx"]

    assert defaults(FusedCrossEntropyFunction.forward) == defaults(cross_entropy)


def test_apply_runs_the_classs_own_forward(device):
    x, forward = make_logits((4, 5), device=device), FusedCrossEntropyFunction.forward
    with mock.patch.object(FusedCrossEntropyFunction, "forward", wraps=forward) as spy:
        check(x, make_target(x), loss_function=FusedCrossEntropyFunction.apply)
    assert spy.call_count == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "softcap": 4.0},
        {"dim": -1, "expected_grad": 1.0},
        {"dim": 0, "inplace_backward": True, "denominator": 3},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_subclasss_backward_is_called(device, dtype, options):
    x = make_logits((3, 5, 4), dtype, device).requires_grad_()
    target = make_target(x, options.get("dim"))
    results = []
    for f, factor in ((Doubled.apply, 1), (cross_entropy, 2)):
        loss = f(x * 1, target, **options)
        loss *= factor
        results.append((loss / factor, torch.autograd.grad(loss.sum(), x)))
    assert_close(*results)


def test_a_subclass_where_the_loss_goes_to_torch_operations(device):
    x = make_logits((3, 5), device=device)
    inputs = [t.requires_grad_() for t in (x, make_probabilities(x), make_weight(5, x))]
    found = torch.autograd.grad(Doubled.apply(*inputs), inputs)
    assert_close(found, torch.autograd.grad(2 * F.cross_entropy(*inputs), inputs))


def test_a_subclass_with_arguments_of_its_own_and_second_derivatives(device):
    x = make_logits((2, 4, 3), device=device)
    target = make_target(x)
    ours = torch.autograd.functional.hessian(lambda x: Smoothed.apply(x, target, amount=0.3), x)
    stock = torch.func.hessian(lambda x: F.cross_entropy(x, target, label_smoothing=0.3))(x)
    assert_close(ours, stock)


def test_a_subclasss_backward_is_called_under_the_compiler():
    torch.compiler.reset()
    x = make_logits((3, 5)).requires_grad_()
    target = make_target(x)
    loss = torch.compile(lambda x: Doubled.apply(x, target), backend="aot_eager")(x)
    expected = torch.autograd.grad(2 * F.cross_entropy(x, target), x)
    assert_close(torch.autograd.grad(loss, x), expected)


def test_the_class_itself_works_under_torch_func():
    x = make_logits((3, 5))
    target = make_target(x)
    ours, stock = (
        torch.func.grad(f)(x, target) for f in (FusedCrossEntropyFunction.apply, F.cross_entropy)
    )
    assert_close(ours, stock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_expects_the_last_upstream_gradient(kernel, dtype):
    module, start = (
        CrossEntropyLoss(expected_grad="auto"),
        make_logits((5, 70), dtype, kernel.device),
    )
    target = make_target(start)

    def step(f, factor, spoil):
        """Spoilt logits show that backward did not read them."""
        x = start.clone().requires_grad_()
        loss = f(x, target)
        loss *= factor
        if spoil:
            x.data.fill_(torch.nan)
        return torch.autograd.grad(loss, x)[0]

    for factor, expected in ((1, True), (1 / 3, False), (1 / 3, True), (512, False), (512, True)):
        assert_close(step(module, factor, expected), step(cross_entropy, factor, False))
    assert not module.state_dict()
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)).half()):
        assert_close(step(twin, 512, True), step(cross_entropy, 512, False))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_auto_with_the_rest_of_torch():
    module, x = CrossEntropyLoss(expected_grad="auto"), make_logits((5, 7)).requires_grad_()
    target = make_target(x)
    expected = F.cross_entropy(x, target)
    with torch.inference_mode():
        assert_close(module(x, target), expected)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    scripted = [torch.jit.script(module)] if HAS_JIT else []
    for f in (*scripted, torch.fx.symbolic_trace(module), compiled, module):
        assert_close(f(x, target, None), expected)
    jacobian = torch.autograd.functional.jacobian(lambda x: module(x, target), x, vectorize=True)
    assert_close(jacobian, torch.autograd.grad(expected, x)[0])
    assert repr(module) == "CrossEntropyLoss(expected_grad=auto)"
    with pytest.raises(TypeError, match="for CrossEntropyLoss alone"):
        cross_entropy(x, target, expected_grad="auto")


@pytest.mark.parametrize("guess", ["auto", 1.0])
def test_a_guess_is_unused_without_a_reduction(kernel, guess):
    module, x = CrossEntropyLoss(expected_grad=guess), make_logits((5, 7), device=kernel.device)
    module.reduction = "none"  # as Opacus does
    check(x, make_target(x), loss_function=lambda x, t, _, **k: module(x, t), reduction="none")


def test_backward_on_torch_operations_keeps_forwards_autocast(device):
    x = make_logits((4, 5), torch.float16, device)
    inputs = [x.requires_grad_(), make_probabilities(x.detach()).div(64).requires_grad_()]
    results = []
    for f in (FusedCrossEntropyFunction.apply, F.cross_entropy):
        with torch.autocast(device, torch.float16):
            loss = f(*inputs)
        results.append(torch.autograd.grad(loss * 65536, inputs)[0])
    assert results[0].isfinite().all()
    assert_close(*results, rtol=4e-3, atol=0.1)
