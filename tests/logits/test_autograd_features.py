"""Every loss and hint, crossed with the features that replay or hide what forward saves."""

import contextlib
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.testing import assert_close

import fused_ce
from fused_ce import cross_entropy

from ..support import backends
from ..support.backends import operators_run
from ..support.oracle import composed, divergence64, make_logits, make_target, token_stats64
from ..support.wrappers import WRAPPERS

SIZE = 8  # square, so that a transposed view takes the same targets


# How logits reach a loss: each takes the loss and a weight.
USES = {
    "fresh": lambda f, p: f(p * 2),
    "saved by their producer": lambda f, p: f(p.tanh()),
    "shared": lambda f, p: f(z := p * 2) + f(z.T),
    "also used elsewhere": lambda f, p: (z := p * 2).square().mean() + f(z),
    "the weight itself": lambda f, p: f(p),
    "a view of the weight": lambda f, p: f(p.T) + f(p[:SIZE]),
    "a slice": lambda f, p: f(torch.cat([p, p.sin()], 1).exp()[:, 3 : 3 + SIZE]),
}


def losses(device):
    """name: (ours, the same from torch), each a function of logits or hidden states."""
    like = make_logits((SIZE, SIZE), device=device)
    t, soft, factors = make_target(like), like.softmax(1), like[0].abs()
    several, kept = torch.stack([t, t.roll(1), t], 1), t >= 0
    extras = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "sample_weight": factors}
    found = {}
    for hint in ({}, {"inplace_backward": True}, {"expected_grad": 1.0}, {"expected_grad": 0.5}):
        for name, target, options in (("index", t, {}), ("extras", t, extras), ("soft", soft, {})):
            found[f"{name} {hint}"] = (
                functools.partial(cross_entropy, target=target, **options, **hint),
                functools.partial(composed, target=target, **options),
            )
    auto = fused_ce.CrossEntropyLoss(expected_grad="auto")
    found["auto"] = lambda x: auto(x, t), lambda x: composed(x, t)
    found["function"] = lambda x: fused_ce.FusedCrossEntropyFunction.apply(x, t), found["auto"][1]

    def total(fields):
        return fields[0].sum() + (fields[1] * kept).sum() - 0.3 * (fields[2] * kept).sum()

    for name, target in (("one", t), ("several", several * kept[:, None] - 100 * ~kept[:, None])):
        found[f"token_stats {name}"] = (
            lambda x, t=target: total(fused_ce.token_stats(x, t)),
            lambda x, t=target: total(token_stats64(x, t)),
        )
        found[f"linear_token_stats {name}"] = (
            lambda x, t=target: total(fused_ce.linear_token_stats(x, x.cos(), t, chunk_size=3)),
            lambda x, t=target: total(token_stats64(x @ x.cos().T, t)),
        )
        found[f"frozen linear_token_stats {name}"] = (
            lambda x, t=target: fused_ce.linear_token_stats(x, soft, t).log_prob.sum(),
            lambda x, t=target: token_stats64(x @ soft.T, t)[0].sum(),
        )
    for beta in (0.0, 0.3, 1.0):
        given = {"beta": beta, "mask": kept}
        found[f"divergence {beta}"] = (
            lambda x, o=given: fused_ce.kl_div_with_logits(x, x.flip(1).sin(), **o),
            lambda x, o=given: divergence64(x, x.flip(1).sin(), **o),
        )
        found[f"linear_kl_div {beta}"] = (
            lambda x, o=given: fused_ce.linear_kl_div(x, x.cos(), like, soft, chunk_size=3, **o),
            lambda x, o=given: divergence64(x @ x.cos().T, like @ soft.T, **o),
        )
    for how in ("mean", "none"):
        given = {"reduction": how, "sample_weight": factors}
        found[f"linear {how}"] = (
            lambda x, o=given: fused_ce.linear_cross_entropy(
                x, x.cos(), t, chunk_size=3, **o
            ).sum(),
            lambda x, o=given: composed(x @ x.cos().T, t, **o).sum(),
        )
    return found


def gradient_of(wrapper, use, f, start):
    weight = torch.nn.Parameter(start.clone())
    wrapper(lambda p: use(f, p), weight).backward()
    assert torch.equal(weight, start), "the weight was overwritten"
    return weight.grad


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("variant", backends.params(["cpu", "torch", "cuda", "triton-gpu"]))
def test_the_gradient_is_stocks_or_else_autograd_objects(variant, wrapper):
    with backends.forced(variant) as backend:
        start, chance = torch.randn(SIZE, SIZE, device=backend.device), random.Random(wrapper)
        for name, (ours, stock) in losses(backend.device).items():
            for use in USES if "inplace" in name else chance.sample(list(USES), 2):
                expected = gradient_of(WRAPPERS["plain"], USES[use], stock, start)
                try:
                    found = gradient_of(WRAPPERS[wrapper], USES[use], ours, start)
                except RuntimeError as error:
                    # Only the version check may stop a step, and only where it can see.
                    assert "modified by an inplace operation" in str(error), (name, use)
                    assert "inplace" in name and wrapper in ("plain", "reentrant"), (name, use)
                    assert "weight" not in use and use != "fresh", (name, use)
                    continue
                assert_close(found, expected, rtol=2e-4, atol=2e-5, msg=f"{name}, {use}")


def test_every_loss_under_allow_mutation_on_saved_tensors(device):
    start = torch.randn(SIZE, SIZE, device=device)
    for name, (ours, stock) in losses(device).items():
        expected = gradient_of(WRAPPERS["plain"], USES["fresh"], stock, start)
        weight = start.clone().requires_grad_()
        with allow_mutation_on_saved_tensors():
            loss = ours(z := weight * 2)
            z.detach().add_(z.detach().sin())
            loss.backward()
        assert_close(weight.grad, expected, rtol=2e-4, atol=2e-5, msg=name)


def test_in_place_spares_logits_that_their_producer_saved_through_hooks(kernel):
    source = make_logits((4, 9), device=kernel.device).requires_grad_()
    target = make_target(source)
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        logits = source.tanh()
    found = torch.autograd.grad(cross_entropy(logits, target, inplace_backward=True), source)
    assert_close(found, torch.autograd.grad(F.cross_entropy(source.tanh(), target), source))


@pytest.mark.parametrize("view", [lambda z: z, lambda z: z.view(2, 2, 9)[:, :-1]])
def test_in_place_does_overwrite_a_layers_output(kernel, view):
    source = make_logits((4, 9), device=kernel.device).requires_grad_()
    logits = view(source * 2)
    target, before = make_target(logits, -1), logits.detach().clone()
    (gradient,) = torch.autograd.grad(
        cross_entropy(logits, target, dim=-1, inplace_backward=True), logits
    )
    assert gradient.data_ptr() == logits.data_ptr()
    assert not torch.equal(logits, before)


def test_in_place_spares_a_view_of_a_leaf_that_is_no_parameter(kernel):
    weight = make_logits((12, 9), device=kernel.device).requires_grad_()
    before = weight.detach().clone()
    cross_entropy(weight[:8], make_target(weight[:8]), inplace_backward=True).backward()
    assert torch.equal(weight, before)


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant", "saves ours"])
@pytest.mark.parametrize(("during", "after"), [("torch", None), (None, "torch"), ("torch", "cpu")])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_replay_may_run_on_another_backend(wrapper, during, after, elsewhere):
    def forcing(name):
        return fused_ce.use_backend(name) if name else contextlib.nullcontext()

    def backward():
        with forcing(after), operators_run() as ran:
            loss.backward()
        return ran

    x = make_logits((SIZE, SIZE)).requires_grad_()
    target = make_target(x)
    with forcing(during):
        loss = WRAPPERS[wrapper](lambda x: cross_entropy(x * 2, target).square(), x)
    with ThreadPoolExecutor(1) as pool:
        ran = pool.submit(backward).result() if elsewhere else backward()
    # Only reentrant checkpointing makes a new graph, whose backend is the one then in force.
    assert f"{(after if wrapper == 'reentrant' else during) or 'cpu'}_backward" in ran
    assert_close(x.grad, torch.autograd.grad(F.cross_entropy(x * 2, target).square(), x)[0])


def test_use_backend_inside_a_checkpointed_function():
    def f(x):
        with fused_ce.use_backend("torch"):
            return cross_entropy(x * 2, target)

    x = make_logits((SIZE, SIZE)).requires_grad_()
    target = make_target(x)
    loss = WRAPPERS["reentrant"](f, x)
    with operators_run() as ran:
        loss.backward()
    assert ran == ["torch_forward", "torch_backward"]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_backend_that_is_forced_for_one_of_two_losses(wrapper):
    def both(loss, x):
        first = loss(x * 2, target)
        with fused_ce.use_backend("torch"):
            return (first + loss(x * 3, target)).square()

    x = make_logits((4, 16)).requires_grad_()
    target = make_target(x)
    with ThreadPoolExecutor(1) as pool:  # and another thread has used one
        pool.submit(both, cross_entropy, x).result()
    WRAPPERS[wrapper](functools.partial(both, cross_entropy), x).backward()
    assert_close(x.grad, torch.autograd.grad(both(F.cross_entropy, x), x)[0])


def test_a_backward_inside_use_backend_repeats_the_loss_on_that_backend(device):
    x = make_logits((4, 20), device=device).requires_grad_()
    target = make_target(x)
    with fused_ce.use_backend("torch"), operators_run() as ran:
        WRAPPERS["reentrant"](lambda x: cross_entropy(x * 2, target), x).backward()
    assert ran == ["torch_forward", "torch_forward", "torch_backward"]
