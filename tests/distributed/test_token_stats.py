"""Sharded token statistics, against the unsharded float64 result."""

import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fused_ce
from fused_ce import _oracle, distributed
from fused_ce.distributed import (
    vocab_parallel_linear_cross_entropy,
    vocab_parallel_linear_token_stats,
    vocab_parallel_token_stats,
)

from ..support import gpu_policy
from ..support.backends import operators_run
from ..support.oracle import assert_loss, make_logits, make_target, make_upstream, wide
from ..support.ranks import SPLITS, assert_same_bits_everywhere, collectives, my_share
from ..support.wrappers import WRAPPERS

pytestmark = pytest.mark.xdist_group("distributed")
TRANSFORM = {"logit_scale": 0.7, "softcap": 9.0, "temperature": 0.8}


def targets(size, shape=(2, 5)):
    """One for each position, and then three, with repeats and ignored entries."""
    one = make_target(torch.empty(*shape, size), -1)
    return one, torch.stack([one, one.roll(1, -1).where(one >= 0, -100), one], -1)


def assert_stats(found, expected, ours, exact, cuts, tolerance=2e-5):
    """`cuts` take this rank's part of each exact gradient."""
    for field, right in zip(found[:3], expected[:3], strict=True):
        assert_loss(field, right)
    assert torch.equal(found.prediction, expected[3])
    for field in found:
        assert_same_bits_everywhere(field)
    upstream = [make_upstream(field) for field in found[:3]]
    gradients = torch.autograd.grad(found[:3], ours, upstream)
    rights = torch.autograd.grad(expected[:3], exact, [wide(each) for each in upstream])
    for gradient, right, cut in zip(gradients, rights, cuts, strict=True):
        assert_close(wide(gradient), right[cut], rtol=tolerance, atol=tolerance * right.abs().max())
    return gradients


def on_logits(split, backend, dtype):
    size, width, mine, where = my_share(split)
    whole = make_logits((2, 5, width), dtype)
    whole[..., size:] = torch.nan
    for target, options in itertools.product(targets(size), [{}, TRANSFORM]):
        x, x64 = whole[..., mine].clone().requires_grad_(), wide(whole).requires_grad_()
        with fused_ce.use_backend(backend), operators_run() as ran:
            found = vocab_parallel_token_stats(x, target, **where, **options)
        assert ran.count(f"{backend}_forward") == (mine.start < min(size, mine.stop))
        expected = _oracle.token_stats(x64[..., :size], target, **options)
        tolerance = 2e-5 + torch.finfo(dtype).eps
        assert_stats(found, expected, [x], [x64], [(..., mine)], tolerance)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.bfloat16), ("torch", torch.float64)],
)
def test_from_logits(ranks, split, backend, dtype):
    ranks(on_logits, split, backend, dtype)


def on_linear(split, frozen, policy):
    size, width, mine, where = my_share(split)
    hidden, weight, bias = torch.randn(2, 5, 8), torch.randn(width, 8), torch.randn(width)
    for target, options in itertools.product(targets(size), [{}, TRANSFORM]):
        ours = [x.clone().requires_grad_() for x in (hidden, weight[mine], bias[mine])]
        exact = [wide(x).requires_grad_() for x in (hidden, weight, bias)]
        head = [x.detach() if frozen else x for x in ours[1:]]
        with gpu_policy.policy(policy):
            found = vocab_parallel_linear_token_stats(
                ours[0], head[0], target, linear_bias=head[1], chunk_size=4, **where, **options
            )
            expected = _oracle.linear_token_stats(
                exact[0], exact[1][:size], target, linear_bias=exact[2][:size], **options
            )
            count, cuts = 1 if frozen else 3, [..., mine, mine]
            gradients = assert_stats(found, expected, ours[:count], exact[:count], cuts[:count])
        assert_same_bits_everywhere(gradients[0])


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("frozen", "policy"), [(False, "cpu"), (True, "cpu"), (False, "gpu")])
def test_from_hidden_states(ranks, split, frozen, policy):
    ranks(on_linear, split, frozen, policy)


def on_return_stats(split):
    size, width, mine, where = my_share(split)
    # On a grid, so that float32 holds the logits exactly, and bfloat16 does not.
    hidden, weight = (torch.randint(-40, 41, shape) / 32 for shape in ((2, 5, 8), (width, 8)))
    target, _ = targets(size)
    loss, stats = vocab_parallel_linear_cross_entropy(
        hidden.bfloat16().requires_grad_(), weight[mine].bfloat16(), target, return_stats=True,
        logits_dtype=torch.float32, low_memory=True, **where,
    )  # fmt: skip
    exact = wide(hidden), wide(weight)[:size], target
    assert_loss(loss, _oracle.linear_cross_entropy(*exact))
    for field, right in zip(stats, _oracle.linear_token_stats(*exact), strict=True):
        assert not field.requires_grad
        assert_loss(field, right.double())
        assert_same_bits_everywhere(field)


@pytest.mark.parametrize("split", SPLITS)
def test_the_linear_loss_returns_them_from_float32_logits(ranks, split):
    ranks(on_return_stats, split)


def from_logits_and_hidden_states(whole, target):
    """Each gives this rank's statistics and the leaf; the second's head is the identity."""
    _, _, mine, where = my_share("even")
    x = whole[:, mine].clone().requires_grad_()
    yield vocab_parallel_token_stats(x, target, **where), x, lambda gradient: gradient
    weight = whole.T[mine].clone().requires_grad_()
    found = vocab_parallel_linear_token_stats(torch.eye(len(whole)), weight, target, **where)
    yield found, weight, lambda gradient: gradient.T


def on_confident_rows():
    mine = my_share("even")[2]
    whole, best = make_logits((6, 10)) + 1000, torch.tensor([0, 4, 5, 9, 2, 7])
    whole[range(6), best] += torch.tensor([50.0, 40, 30, 20, 15, 55])
    x64 = wide(whole).requires_grad_()
    for target in (best, torch.stack([best, best], 1)):
        expected = _oracle.token_stats(x64, target)[0]
        (right,) = torch.autograd.grad(expected.sum(), x64)
        for found, leaf, by_row in from_logits_and_hidden_states(whole, target):
            assert_close(wide(found.log_prob), expected, rtol=3e-5, atol=0)
            gradient = by_row(torch.autograd.grad(found.log_prob.sum(), leaf)[0])
            assert_close(wide(gradient), right[:, mine], rtol=3e-5, atol=1e-30)


def test_confident_rows_with_a_large_offset(ranks):
    ranks(on_confident_rows)


def on_masked_shards():
    """A grammar or a top-k filter may rule out every class of a shard, a target's among them."""
    _, _, mine, where = my_share("even")
    mask = torch.zeros(10).masked_fill(torch.arange(10) < 5, -torch.inf)
    hidden, weight = torch.randn(4, 1), torch.randn(10, 1)
    target = torch.tensor([[5, 9], [7, 0], [6, -100], [1, 2]])

    def loss(stats):
        return stats[0].where(stats[0].isfinite(), 0).sum() + stats[1].sum() + stats[2].sum()

    w64 = wide(weight).requires_grad_()
    expected = _oracle.token_stats(wide(hidden) @ w64.T + wide(mask), target)
    (right,) = torch.autograd.grad(loss(expected), w64)
    for function in (
        lambda w: vocab_parallel_token_stats(hidden @ w.T + mask[mine], target, **where),
        lambda w: vocab_parallel_linear_token_stats(
            hidden, w, target, linear_bias=mask[mine], **where
        ),
    ):
        found = function(leaf := weight[mine].clone().requires_grad_())
        assert_close([wide(x) for x in found], list(expected), rtol=1e-5, atol=1e-5)
        assert_close(
            wide(torch.autograd.grad(loss(found), leaf)[0]), right[mine], rtol=0, atol=2e-5
        )

    many = hidden.repeat(8, 1).requires_grad_()  # so that a frozen head takes its shortcut
    h64, target = wide(many).requires_grad_(), target.repeat(8, 1)
    expected = _oracle.token_stats(h64 @ wide(weight).T + wide(mask), target)[0]
    found = vocab_parallel_linear_token_stats(
        many, weight[mine], target, linear_bias=mask[mine], **where
    ).log_prob
    found.where(found.isfinite(), 0).sum().backward()
    expected.where(expected.isfinite(), 0).sum().backward()
    assert_close(wide(many.grad), h64.grad, rtol=0, atol=2e-5)


def test_a_shard_that_is_ruled_out(ranks):
    ranks(on_masked_shards)


def on_odd_rows():
    _, _, mine, where = my_share("even")
    whole, target = make_logits((3, 10)), torch.tensor([1, -100, 2])
    whole[0, [3, 8]], whole[1, 9] = 50, torch.nan
    x = whole[:, mine].clone().requires_grad_()
    found = vocab_parallel_token_stats(x, target, **where)
    assert found.prediction.tolist() == whole.argmax(1).tolist()
    assert found.entropy.isnan().tolist() == [False, True, False]
    assert not torch.autograd.grad(found.log_prob.sum(), x)[0][1].any()
    assert vocab_parallel_token_stats(x[:0], target[:0], **where).entropy.shape == (0,)
    assert_close(vocab_parallel_token_stats(x.T, target, dim=0, **where), found, equal_nan=True)


def test_ties_nan_and_no_positions(ranks):
    ranks(on_odd_rows)


def on_autograd_features():
    _, _, mine, where = my_share("even")
    hidden, weight = torch.randn(2, 5, 8), torch.randn(10, 8, requires_grad=True)
    _, target = targets(10)

    def total(stats):
        return (stats[0].sum() + stats[1][target[..., 0] >= 0].sum()).square()

    (expected,) = torch.autograd.grad(
        total(fused_ce.token_stats(hidden @ weight.T, target)), weight
    )
    for f in (
        lambda w: vocab_parallel_token_stats(hidden @ w.T, target, **where),
        lambda w: vocab_parallel_linear_token_stats(hidden, w, target, **where),
    ):
        compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
        compiling = {"compiled": lambda _, w, compiled=compiled: total(compiled(w))}
        for name, wrapper in (WRAPPERS | compiling).items():
            local = torch.nn.Parameter(weight.detach()[mine])
            wrapper(lambda w, f=f: total(f(w)), local).backward()
            assert_close(local.grad, expected[mine], rtol=1e-4, atol=1e-3, msg=name)


def test_checkpointing_hooks_and_the_compiler(ranks):
    ranks(on_autograd_features)


def on_mistake(change, error, words):
    _, _, mine, where = my_share("even")
    hidden, weight = torch.randn(4, 8), torch.randn(10, 8)
    good = {"target": torch.tensor([0, 1, 2, 9]), **where}
    bad = good | change if dist.get_rank() == 1 else good
    for call in (
        lambda given: vocab_parallel_token_stats(hidden @ weight[mine].T, **given),
        lambda given: vocab_parallel_linear_token_stats(hidden, weight[mine], **given),
    ):
        with pytest.raises(error, match=f"{words}|rank 1 of the group"):
            call(bad)
        # The ranks are still in step.
        assert_close(call(good), fused_ce.token_stats(hidden @ weight.T, good["target"]))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": torch.tensor([0, 1, 2, 10])}, IndexError, "Target 10"),
        ({"target": torch.tensor([0, 1, 2])}, ValueError, "shape"),
        ({"target": torch.tensor([0, 1, 2, 8])}, ValueError, "same target"),
        ({"target": torch.zeros(4, 2).long()}, ValueError, "same options"),
        ({"temperature": 0.0}, ValueError, "temperature"),
        ({"temperature": 0.5}, ValueError, "same options"),
        ({"vocab_start": 0}, ValueError, "just once"),
    ],
)
def test_one_ranks_mistake_raises_on_every_rank(ranks, change, error, words):
    ranks(on_mistake, change, error, words)


def on_dtensor(classes):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = make_logits((2, 5, classes)).requires_grad_()
    _, target = targets(classes)
    x = distribute_tensor(whole.detach(), mesh, [Shard(2)]).requires_grad_()
    found, forward = collectives(lambda: fused_ce.token_stats(x, target, **TRANSFORM))
    loss = found.log_prob.sum() + found.entropy.sum()
    (grad,), backward = collectives(lambda: torch.autograd.grad(loss, x))
    # The arguments, four numbers for each position, and one for each target.
    assert (forward, backward) == (["gloo:all_gather"] * 2 + ["gloo:all_reduce"], [])
    expected = fused_ce.token_stats(whole, target, **TRANSFORM)
    assert_close([field.full_tensor() for field in found], list(expected))
    (right,) = torch.autograd.grad(expected.log_prob.sum() + expected.entropy.sum(), whole)
    assert grad.placements == (Shard(2),)
    assert_close(grad.full_tensor(), right)


@pytest.mark.parametrize("classes", [11, 2])
def test_dtensors(ranks, classes):
    ranks(on_dtensor, classes)


@pytest.mark.parametrize("name", distributed.__all__)
def test_a_sharded_form_takes_every_keyword(name):
    sharded, whole = getattr(distributed, name), getattr(fused_ce, name[len("vocab_parallel_") :])
    assert set(inspect.signature(whole).parameters) <= set(inspect.signature(sharded).parameters)


def on_different_backends():
    size, _, mine, where = my_share("even")
    hidden, weight, (target, _) = torch.randn(2, 5, 8), torch.randn(size, 8), targets(size)
    with fused_ce.use_backend("cpu" if dist.get_rank() else "torch"):
        from_logits = vocab_parallel_token_stats(hidden @ weight[mine].T, target, **where)
        from_states = vocab_parallel_linear_token_stats(hidden, weight[mine], target, **where)
    expected = _oracle.linear_token_stats(wide(hidden), wide(weight), target)
    for found in (from_logits, from_states):
        assert_loss(found.log_prob, expected.log_prob)


def test_one_rank_may_have_fallen_back(ranks):
    ranks(on_different_backends)
