"""A plan is worked out once, and never serves a call that differs from its own."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_ce
from fused_ce import cross_entropy
from fused_ce._kernels.backends import BACKENDS
from fused_ce._logits import route

from ..support.backends import operators_run
from ..support.oracle import make_logits, make_target

X = make_logits((4, 4))
T = make_target(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: cross_entropy(X, T),
        lambda n: cross_entropy(X.T, X.softmax(1), X[0].abs(), reduction="none"),
        lambda n: cross_entropy(X[None], T[None], dim=-1, denominator=n, expected_grad=1 / n),
        lambda n: fused_ce.token_stats(X, T),
        lambda n: fused_ce.kl_div_with_logits(X, X.T, denominator=n),
        lambda n: fused_ce.explain(X, T),
    ],
)
def test_the_second_call_looks_its_plan_up(call):
    route.forget_plans()
    with mock.patch.object(route, "choose_given", wraps=route.choose_given) as choose:
        for n in (1, 2, 3):
            call(n)
    assert choose.call_count == 1


def test_an_equal_value_of_another_type_is_still_refused():
    for name, good, bad in (("ignore_index", 1, True), ("logit_scale", 1, True), ("dim", 1, 1.0)):
        cross_entropy(X, T.clamp(min=0), **{name: good})
        with pytest.raises(TypeError, match=name):
            cross_entropy(X, T.clamp(min=0), **{name: bad})
    with pytest.raises(TypeError, match="softcap must be a number, not list"):
        cross_entropy(X, T, softcap=[1.0])


def test_options_in_tensors_are_read_at_each_call():
    index, smoothing, target = torch.tensor(0), torch.tensor(0.1), torch.arange(4)
    for _ in range(2):
        options = {"ignore_index": index.add_(1), "label_smoothing": smoothing.mul_(2)}
        assert_close(cross_entropy(X, target, **options), F.cross_entropy(X, target, **options))


def test_autocast_and_grad_mode_are_part_of_a_plan():
    x, soft = X.bfloat16(), X.softmax(1).requires_grad_()
    assert cross_entropy(x, T).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert cross_entropy(x, T).dtype == torch.float32
    with torch.no_grad():
        cross_entropy(X, soft)
    assert_close(*(torch.autograd.grad(f(X, soft), soft) for f in (cross_entropy, F.cross_entropy)))


@pytest.mark.parametrize("guess", [1.0, "auto"])
def test_only_large_logits_take_two_passes(device, guess):
    least = int(BACKENDS[device].least_two_pass_bytes)
    for rows, two_pass in ((least // 4096 - 1, False), (least // 4096, True)):
        x = make_logits((rows, 1024), device=device).requires_grad_()
        with operators_run() as ran:
            loss = fused_ce.CrossEntropyLoss(expected_grad=guess)(x, target := make_target(x))
        assert ran == [f"{device}_two_pass" if two_pass else f"{device}_forward"]
        with operators_run() as ran:
            assert_close(*[torch.autograd.grad(y, x) for y in (loss, F.cross_entropy(x, target))])
        assert ran == [f"{device}_backward"]
