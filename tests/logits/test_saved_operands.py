"""Changing an operand after the loss gives the stock gradient or an error, in every mode."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_ce

from ..support.oracle import make_logits, make_target
from ..support.wrappers import WRAPPERS, under

VERSION_ERROR = "modified by an inplace operation|has been mutated"


def compiled(backend):
    def run(f, x):
        torch.compiler.reset()
        return torch.compile(f, backend=backend, fullgraph=True)(x)

    return run


MODES = WRAPPERS | {
    "versionless hooks": under(lambda: saved_tensors_hooks(lambda t: t.data, lambda t: t)),
    "hooks that copy late": under(lambda: saved_tensors_hooks(lambda t: t.detach(), torch.clone)),
    "compiled": compiled("aot_eager"),
}


def operands(p):
    """Fresh tensors, so that each may be changed in place."""
    fixed, target = p.detach(), torch.arange(len(p), device=p.device)
    return {
        "x": p * 2,
        "head": p.cos() * 1,
        "bias": p[0] * 1,
        "t": target,
        "several": torch.stack([target, target.flip(0)], 1),
        "soft": fixed.softmax(1),
        "teacher": fixed.flip(0) * 2,
        "teacher_head": fixed.sin(),
        "weight": fixed[0].abs() + 0.5,
        "factors": fixed[1].abs() + 0.5,
        "count": fixed[0, 0].abs() + 3,
        "mask": target > 0,
    }


def change(tensor):
    if tensor.is_floating_point():
        tensor.div_(4)
    else:
        tensor.copy_(tensor.roll(1, 0))


def patched(x, t):
    return F.cross_entropy(x, t)


def weighted(x, t, weight, factors, count):
    return fused_ce.cross_entropy(x, t, weight, sample_weight=factors, denominator=count)


def linear(x, head, bias, t, weight, factors, **options):
    options |= {"linear_bias": bias, "weight": weight, "sample_weight": factors}
    return fused_ce.linear_cross_entropy(x, head, t, **options).sum()


def function(x, t, weight):
    return fused_ce.FusedCrossEntropyFunction.apply(x, t, weight)


def linear_stats(x, head, several):
    stats = fused_ce.linear_token_stats(x, head, several)
    return stats.log_prob.sum() + stats.entropy.sum()


# Each takes the operands that its parameters name.
LOSSES = {
    "plain": lambda x, t: fused_ce.cross_entropy(x, t),
    "a view": lambda x, t: fused_ce.cross_entropy(x[None, :-1], t[None, 1:], dim=-1),
    "weighted": weighted,
    "soft": lambda x, soft: fused_ce.cross_entropy(x, soft),
    "function": function,
    "token_stats": lambda x, several: fused_ce.token_stats(x, several).log_prob.sum(),
    "divergence": lambda x, teacher, mask: fused_ce.kl_div_with_logits(x, teacher, mask=mask),
    "linear": linear,
    "linear none": lambda x, head, bias, t, weight, factors: linear(
        x, head, bias, t, weight, factors, reduction="none"
    ),
    "linear_token_stats": linear_stats,
    "frozen head": lambda x, soft, t: fused_ce.linear_token_stats(x, soft, t).log_prob.sum(),
    "linear_kl_div": lambda x, head, teacher, teacher_head: fused_ce.linear_kl_div(
        x, head, teacher, teacher_head, reduction="none"
    ).sum(),
}


def names_of(loss):
    return loss.__code__.co_varnames[: loss.__code__.co_argcount]


def assert_right_or_refused(mode, loss, changed, start):
    names = names_of(loss)

    def step(p):
        given = operands(p)
        value = loss(*[given[name] for name in names])
        if changed:
            change(given[changed])
        return value.square()  # which saves a tensor, so that a replay goes past the change

    p = start.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(*map(operands(p).get, names)).square(), p)
    try:
        mode(step, p).backward()
    except RuntimeError as error:
        assert changed, error
        with pytest.raises(RuntimeError, match=VERSION_ERROR):
            raise
    else:
        assert_close(p.grad, expected, rtol=2e-4, atol=2e-5, msg=f"{names}, {changed}")


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_each_operand_is_changed_after_the_loss(device, mode, loss):
    names, start = names_of(LOSSES[loss]), torch.randn(6, 6, device=device)
    if mode == "compiled":  # which is slow
        names = ["x", random.Random(loss).choice(names[1:])]
    for changed in names if mode == "compiled" else (None, *names):
        assert_right_or_refused(MODES[mode], LOSSES[loss], changed, start)


@pytest.mark.parametrize("mode", [compiled("eager"), compiled("inductor"), WRAPPERS["checkpoint"]])
def test_the_logits_are_changed_after_a_patched_loss(mode):
    with fused_ce.patch_torch():
        assert_right_or_refused(mode, patched, "x", torch.randn(6, 6))


def test_the_logits_are_changed_after_a_compiled_function_returns_them():
    p = torch.randn(6, 6, requires_grad=True)
    loss, z = compiled("aot_eager")(lambda p: (LOSSES["plain"](z := p * 2, torch.arange(6)), z), p)
    z /= 4
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        loss.backward()


def test_a_replay_does_not_hide_a_change_from_dynamo():
    def step(p):
        return LOSSES["plain"](z := p * 2, torch.arange(6)), z

    p = torch.randn(6, 6, requires_grad=True)
    loss, z = compiled("eager")(lambda p: WRAPPERS["checkpoint"](step, p), p)
    z /= 4
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        loss.backward()


def test_a_replay_may_repeat_a_change_that_comes_before_the_loss():
    x = make_logits((6, 6)).requires_grad_()
    target = make_target(x)
    checkpoint(
        lambda x: fused_ce.cross_entropy(x * 2, target.clamp_(min=0)).square(),
        x,
        use_reentrant=False,
    ).backward()
    assert_close(x.grad, torch.autograd.grad(F.cross_entropy(x * 2, target).square(), x)[0])


@pytest.mark.parametrize("mode", ["checkpoint", "copying hooks"])
def test_the_check_holds_no_memory(mode):
    def step(x):
        z = x * 2
        memory.append(weakref.ref(z.untyped_storage()))
        return fused_ce.cross_entropy(z, target, expected_grad=1.0)

    memory, x = [], make_logits((6, 6)).requires_grad_()
    target = make_target(x)
    loss = MODES[mode](step, x)
    assert memory[0]() is None
    loss.backward()


@pytest.mark.parametrize("loss", ["weighted", "divergence", "linear_kl_div"])
@pytest.mark.parametrize("mode", ["plain", "checkpoint"])
def test_operands_from_inference_mode(device, mode, loss):
    p, names = torch.randn(6, 6, device=device, requires_grad=True), names_of(LOSSES[loss])
    with torch.inference_mode():
        inferred = {k: v for k, v in operands(p).items() if k not in ("x", "head")}

    def step(p, others):
        return LOSSES[loss](*map((operands(p) | others).get, names))

    MODES[mode](lambda p: step(p, inferred), p).backward()
    assert_close(p.grad, torch.autograd.grad(step(p, {}), p)[0])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", ["copying hooks", "offloading"])
def test_inference_mode_inside_hooks(device, mode, loss):
    def step(p):
        return LOSSES[loss](*map(operands(p).get, names_of(LOSSES[loss])))

    p = torch.randn(6, 6, device=device)
    assert_close(MODES[mode](torch.inference_mode()(step), p), step(p))


def test_a_dry_run_on_fake_tensors_under_hooks():
    x = make_logits((6, 6)).requires_grad_()
    target = make_target(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = MODES["aliasing hooks"](lambda x: fused_ce.cross_entropy(x, target), x)
        assert torch.autograd.grad(loss, x)[0].shape == x.shape
