"""The sharded cross-entropy, against the unsharded float64 result."""

import copy
import functools
import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import fused_ce
from fused_ce.distributed import vocab_parallel_cross_entropy, vocab_parallel_linear_cross_entropy

from ..support import gpu_policy, keywords
from ..support.backends import operators_run
from ..support.heads import make_head
from ..support.oracle import (
    REDUCTIONS,
    assert_loss,
    assert_relative_norm,
    composed,
    make_logits,
    make_target,
    make_upstream,
    make_weight,
    wide,
)
from ..support.ranks import SPLITS, assert_same_bits_everywhere, collectives, my_share
from ..support.wrappers import WRAPPERS

pytestmark = pytest.mark.xdist_group("distributed")
EXTRAS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 9.0, "z_loss": 0.01}


def on_logits(split, backend, dtype):
    size, width, mine, where = my_share(split)
    whole = make_logits((2, 5, width), dtype)
    whole[..., size:] = torch.nan
    target, weight = make_target(whole[..., :size], -1), make_weight(size, whole)
    cases = itertools.product(REDUCTIONS, [{}, {"weight": weight, **EXTRAS}])
    for reduction, options in [*cases, ("mean", {"denominator": 3, "inplace_backward": True})]:
        x, x64 = whole[..., mine].clone().requires_grad_(), wide(whole).requires_grad_()
        with fused_ce.use_backend(backend), operators_run() as ran:
            loss = vocab_parallel_cross_entropy(x, target, reduction=reduction, **where, **options)
        assert ran.count(f"{backend}_forward") == (mine.start < min(size, mine.stop))
        assert f"{backend}_merge" in ran
        options64 = {name: wide(value) for name, value in options.items()}
        expected = composed(x64[..., :size], target, dim=-1, reduction=reduction, **options64)
        assert loss.dtype == dtype
        assert_loss(loss, expected)
        assert_same_bits_everywhere(loss)
        upstream = make_upstream(loss)
        loss.backward(upstream)
        expected.backward(wide(upstream))
        assert_close(
            wide(x.grad), x64.grad[..., mine], rtol=2e-5 + torch.finfo(dtype).eps, atol=1e-6
        )


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.bfloat16), ("torch", torch.float64)],
)
def test_sharded_logits(ranks, split, backend, dtype):
    ranks(on_logits, split, backend, dtype)


def on_hard_rows():
    _, _, mine, where = my_share("even")
    whole, target = torch.full((3, 10), -1e7), torch.tensor([0, 9, -100])
    whole[1, :9], whole[2] = -torch.inf, torch.nan
    x = whole[:, mine].clone().requires_grad_()
    loss = vocab_parallel_cross_entropy(x, target, reduction="none", **where)
    assert_loss(loss, torch.tensor([10.0, 1, 1]).double().log())
    nothing_kept = vocab_parallel_cross_entropy(x, target * 0 - 100, **where)
    (loss[1:].sum() + nothing_kept).backward()
    assert nothing_kept.isnan()
    assert not x.grad.any()
    assert vocab_parallel_cross_entropy(x[:0], target[:0], reduction="sum", **where) == 0
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(vocab_parallel_cross_entropy(x, target, **where), x, create_graph=True)


def test_offsets_masks_and_nothing_kept(ranks):
    ranks(on_hard_rows)


def on_counting():
    _, _, mine, where = my_share("even")
    hidden, weight, _, target = make_head((8,), classes=10)
    x = make_logits((8, 10))[:, mine].requires_grad_()
    loss, forward = collectives(lambda: vocab_parallel_cross_entropy(x, target, **where, **EXTRAS))
    assert (forward, collectives(loss.backward)[1]) == (["gloo:all_gather"], [])
    loss, forward = collectives(
        lambda: vocab_parallel_linear_cross_entropy(
            hidden, weight[mine], target, chunk_size=3, **where
        )
    )
    # One to compare arguments, and one for each block of three of the eight rows.
    assert forward == ["gloo:all_gather"] * 4
    assert collectives(loss.backward)[1] == ["gloo:all_reduce"]


def test_the_number_of_collectives(ranks):
    ranks(on_counting)


def on_linear(split, dtype):
    size, width, mine, where = my_share(split)
    hidden, weight, bias, _ = make_head(classes=width, dtype=dtype)
    target = make_target(torch.empty(3, 5, size), -1)
    options = {"weight": make_weight(size, hidden), "chunk_size": 4, **EXTRAS}
    for reduction, extras in itertools.product(REDUCTIONS, [{}, options]):
        local = [t.detach().clone().requires_grad_() for t in (hidden, weight[mine], bias[mine])]
        loss = vocab_parallel_linear_cross_entropy(
            *local[:2], target, linear_bias=local[2], reduction=reduction, **where, **extras
        )
        whole = [wide(t).requires_grad_() for t in (hidden, weight, bias)]
        extras = {name: wide(value) for name, value in extras.items()}
        expected = composed(
            F.linear(*whole)[..., :size], target, dim=-1, reduction=reduction, **extras
        )
        tolerance, upstream = max(2e-5, 3 * torch.finfo(dtype).eps), make_upstream(loss)
        assert_relative_norm(loss, expected.detach(), tolerance)
        assert_same_bits_everywhere(loss)
        loss.backward(upstream)
        expected.backward(wide(upstream))
        assert_same_bits_everywhere(local[0].grad)
        for ours, exact, at in zip(local, whole, (slice(None), mine, mine), strict=True):
            assert (wide(ours.grad) - exact.grad[at]).norm() <= tolerance * exact.grad.norm()


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sharded_head(ranks, split, dtype):
    ranks(on_linear, split, dtype)


def on_few_operations():
    _, _, mine, where = my_share("even")
    whole = make_logits((8, 10))
    x, target = whole[:, mine].clone().requires_grad_(), make_target(whole)
    with torch.autograd.profiler.profile() as profile:
        vocab_parallel_cross_entropy(x, target, **where, **EXTRAS)

    (thread,) = (e.thread for e in profile.function_events if e.name == "FusedLoss")

    def is_ours(event):
        """Called by our Python: not by another operation, a kernel, or gloo's own thread."""
        if event.cpu_parent is None:
            return event.thread == thread
        return event.cpu_parent.name in ("FusedLoss", "fused_ce::sharded_forward")

    names = [event.name for event in profile.function_events if is_ours(event)]
    assert 3 <= sum(name.startswith(("aten::", "fused_ce_cpu::")) for name in names) <= 10, names


def test_few_operations_surround_the_collective(ranks):
    ranks(on_few_operations)


def on_keywords():
    """As test_keywords.py, for the two sharded losses and for DTensor."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    size, rank = dist.get_world_size(), dist.get_rank()
    mesh, width, target = init_device_mesh("cpu", (size,)), 6 // size, keywords.TARGET
    where = {"vocab_start": rank * width, "vocab_size": 6}

    def mine(x, dim):
        """This rank's classes, such that every rank gets the whole gradient."""
        x = x.view_as(x)
        if x.requires_grad:
            x.register_hook(
                lambda gradient: dist.all_reduce(gradient := gradient.clone()) or gradient
            )
        return x.narrow(dim, rank * width, width)

    def logits(x, dim=-1, **options):
        return vocab_parallel_cross_entropy(mine(x, dim), target, dim=dim, **where, **options)

    def linear(x, linear_bias=None, **options):
        options["linear_bias"] = None if linear_bias is None else mine(linear_bias, 0)
        weight = mine(keywords.WEIGHT, 0)
        return vocab_parallel_linear_cross_entropy(x, weight, target, **where, **options)

    def dtensor(x, dim=1, **options):
        shard = DTensor.from_local(mine(x, dim), mesh, [Shard(dim)])
        return fused_ce.cross_entropy(shard, target, dim=dim, **options).to_local()

    for function, ours, stock in (
        (vocab_parallel_cross_entropy, logits, functools.partial(keywords.loss64, dim=-1)),
        (vocab_parallel_linear_cross_entropy, linear, keywords.linear64),
        (fused_ce.cross_entropy, dtensor, keywords.loss64),
    ):
        # Other tests here show the effects of these.
        elsewhere = {"group", "chunk_size", "inplace_backward", "expected_grad"}
        elsewhere |= {"logits_dtype", "return_stats", "options", "low_memory"}
        for keyword in sorted(set(keywords.keywords_of(function)) - elsewhere):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "size_average")
                keywords.assert_effect(ours, stock, keyword)

    for hint in (False, True):
        x = keywords.X[..., :width].clone().requires_grad_() * 1
        before = x.detach().clone()
        vocab_parallel_cross_entropy(x, target, inplace_backward=hint, **where).backward()
        assert torch.equal(x, before) != hint


def test_every_keyword_has_its_effect(ranks):
    ranks(on_keywords)


def on_autograd_features():
    _, _, mine, where = my_share("even")
    hidden, weight, _, target = make_head((8,), classes=10)
    expected = torch.autograd.grad(composed(hidden @ weight.T, target).square(), weight)[0][mine]
    for f in (
        lambda w: vocab_parallel_cross_entropy(
            hidden @ w.T, target, inplace_backward=True, **where
        ),
        lambda w: vocab_parallel_linear_cross_entropy(hidden, w, target, chunk_size=3, **where),
    ):
        compiled = {
            "compiled": lambda g, w: torch.compile(g, fullgraph=True, backend="aot_eager")(w)
        }
        for name, wrapper in (WRAPPERS | compiled).items():
            local = torch.nn.Parameter(weight.detach()[mine])
            wrapper(lambda w, f=f: f(w).square(), local).backward()
            assert_close(local.grad, expected, rtol=1e-4, atol=1e-5, msg=name)


def test_checkpointing_hooks_and_the_compiler(ranks):
    ranks(on_autograd_features)


def on_gpu_policy(name):
    _, _, mine, where = my_share("even")
    hidden, weight, _, target = make_head((4,), classes=10)
    with gpu_policy.policy(name):
        on_linear("padded", torch.float16)
        for call in (
            lambda t: vocab_parallel_cross_entropy(hidden @ weight[mine].T, t, **where),
            lambda t: vocab_parallel_linear_cross_entropy(hidden, weight[mine], t, **where),
        ):
            with pytest.raises(RuntimeError, match="differ"):
                call(target.roll(dist.get_rank()))


@pytest.mark.parametrize("name", ["gpu", "gpu capturing"])
def test_the_branches_for_a_gpu(ranks, name):
    ranks(on_gpu_policy, name)


def on_numpy_chunk_size():
    _, _, mine, where = my_share("even")
    hidden, weight, _, target = make_head((4,), classes=10)
    size = np.int64(3) if dist.get_rank() == 1 else 3
    loss = vocab_parallel_linear_cross_entropy(
        hidden, weight[mine], target, chunk_size=size, **where
    )
    assert_loss(loss, composed(wide(hidden) @ wide(weight).T, target))


def test_a_numpy_chunk_size_agrees_with_an_int(ranks):
    ranks(on_numpy_chunk_size)


def on_mistake(change, error, words):
    _, _, mine, where = my_share("even")
    hidden, weight, _, target = make_head((4,), classes=10)
    good = {"target": target, **where}
    bad = good | change if dist.get_rank() == 1 else good
    for call in (
        lambda given: vocab_parallel_cross_entropy(hidden @ weight[mine].T, **given),
        lambda given: vocab_parallel_linear_cross_entropy(hidden, weight[mine], **given),
    ):
        with pytest.raises(error, match=f"{words}|rank 1 of the group"):
            call(bad)
        # The ranks are still in step.
        assert_loss(call(good), composed(wide(hidden) @ wide(weight).T, target))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": torch.tensor([0, 1, 2, 10])}, IndexError, "Target 10"),
        ({"target": torch.tensor([0, 1, 2])}, ValueError, "shape"),
        ({"target": torch.tensor([1, 1, 1, 1])}, ValueError, "same target"),
        ({"target": None}, TypeError, "class indices"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"weight": torch.ones(5)}, RuntimeError, "all 10 classes"),
        ({"weight": torch.ones(10)}, ValueError, "same target, weights and denominator"),
        ({"sample_weight": torch.ones(4)}, ValueError, "same target, weights and denominator"),
        ({"denominator": 3}, ValueError, "same target, weights and denominator"),
        ({"label_smoothing": 0.1}, ValueError, "same options"),
        ({"z_loss": 1e-11}, ValueError, "same options"),
        ({"vocab_size": 11}, ValueError, "same vocab_size"),
        ({"vocab_start": 0}, ValueError, "just once"),
    ],
)
def test_one_ranks_mistake_raises_on_every_rank(ranks, change, error, words):
    ranks(on_mistake, change, error, words)


def on_other_numbers():
    _, _, mine, where = my_share("even")
    hidden, weight, _, target = make_head((4,), classes=10)
    own = torch.tensor(1.0 + dist.get_rank())
    for given in (
        {"weight": own.expand(10)},
        {"sample_weight": own.expand(4)},
        {"denominator": own},
    ):
        with pytest.raises(ValueError, match="weights and denominator"):
            vocab_parallel_cross_entropy(hidden @ weight[mine].T, target, **where, **given)
        with pytest.raises(ValueError, match="weights and denominator"):
            vocab_parallel_linear_cross_entropy(hidden, weight[mine], target, **where, **given)


def test_ranks_with_other_weights_or_denominators_all_raise(ranks):
    ranks(on_other_numbers)


def on_changed_logits():
    _, _, mine, where = my_share("even")
    x = make_logits((4, 10)).requires_grad_()
    loss = vocab_parallel_cross_entropy(z := x[:, mine] * 1, target := make_target(x), **where)
    z.detach().numpy().fill(0)
    found, expected = (torch.autograd.grad(y, x)[0] for y in (loss, F.cross_entropy(x, target)))
    assert_close(found[:, mine], expected[:, mine])


def test_a_shard_may_change_before_backward(ranks):
    ranks(on_changed_logits)


def on_rows_and_classes():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    whole = make_logits((6, 12)).requires_grad_()
    target, size = make_target(whole), dist.get_world_size()
    for shape in ((1, size), (size, 1)):
        mesh = init_device_mesh("cpu", shape)
        x = distribute_tensor(whole.detach(), mesh, [Shard(0), Shard(1)]).requires_grad_()
        ids = distribute_tensor(target, mesh, [Shard(0), Replicate()])
        for loss in (
            lambda x, t: fused_ce.cross_entropy(x, t, z_loss=0.1),
            lambda x, t: fused_ce.cross_entropy(x, t, softcap=5.0, label_smoothing=0.1),
            lambda x, t: fused_ce.token_stats(x, t).log_prob.sum(),
            lambda x, t: fused_ce.kl_div_with_logits(x, x.detach().cos()),
        ):
            found, expected = loss(x, ids), loss(whole, target)
            assert_close(found.full_tensor(), expected)
            (gradient,) = torch.autograd.grad(found, x)
            assert_close(gradient.full_tensor(), torch.autograd.grad(expected, whole)[0])


def test_a_dtensor_that_is_split_by_rows_and_classes(ranks):
    ranks(on_rows_and_classes)


def on_subgroup():
    group = dist.new_group([0, dist.get_world_size() - 1])
    x = make_logits((4, 10))
    target = make_target(x)
    if (rank := dist.get_rank(group)) >= 0:
        # The later rank holds the earlier classes.
        where = {"vocab_start": 5 - 5 * rank, "vocab_size": 10, "group": group}
        loss = vocab_parallel_cross_entropy(x.chunk(2, 1)[1 - rank], target, **where)
        assert_loss(loss, composed(wide(x), target))

        def linear(hidden):
            weight = torch.eye(10).chunk(2)[1 - rank]
            return vocab_parallel_linear_cross_entropy(hidden, weight, target, **where)

        x.requires_grad_()
        for f in (linear, torch.compile(linear, fullgraph=True, backend="aot_eager")):
            assert_close(*(torch.autograd.grad(y, x) for y in (f(x), composed(x, target))))


def test_a_subgroup_with_shards_in_any_order(ranks):
    ranks(on_subgroup)


def on_dtensor(classes, compiled):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = make_logits((6, classes, 3)).requires_grad_()
    target, weight = make_target(whole), make_weight(classes, whole)
    expected = F.cross_entropy(whole, target, weight, label_smoothing=0.1)
    expected.backward()
    x = distribute_tensor(whole.detach(), mesh, [Shard(1)]).requires_grad_()
    assert fused_ce.explain(x, target).backend == "cpu"
    f = fused_ce.CrossEntropyLoss(weight, label_smoothing=0.1)
    f = torch.compile(f, fullgraph=True, backend="aot_eager") if compiled else f
    loss, forward = collectives(lambda: f(x, distribute_tensor(target, mesh, src_data_rank=None)))
    # Not backward(): torch 2.11 gathers by itself to store .grad on an unevenly sharded leaf.
    (grad,), backward = collectives(lambda: torch.autograd.grad(loss, x))
    assert (forward, backward) == (["gloo:all_gather"], [])
    assert grad.placements == (Shard(1),)
    assert_close((loss.full_tensor(), grad.full_tensor()), (expected, whole.grad))

    for placement in (Shard(0), Replicate()):
        inputs = [distribute_tensor(t.detach()[..., 0], mesh, [placement]) for t in (whole, target)]
        assert fused_ce.explain(*inputs).backend == "torch"
        ours, stock = (f(*inputs).full_tensor() for f in (fused_ce.cross_entropy, F.cross_entropy))
        assert_close(ours, stock, equal_nan=True)


@pytest.mark.parametrize(("classes", "compiled"), [(11, False), (2, False), (12, True)])
def test_dtensors(ranks, classes, compiled):
    ranks(on_dtensor, classes, compiled)


def on_wrappers():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    hidden, _, _, target = make_head((dist.get_world_size(), 4), classes=12)
    head = fused_ce.LinearCrossEntropyLoss(8, 12, reduction="sum")
    F.cross_entropy(head.linear(hidden).mT, target, reduction="sum").backward()
    expected, head.linear.weight.grad = head.linear.weight.grad / len(hidden), None
    mine = hidden[dist.get_rank()].detach(), target[dist.get_rank()]

    replica = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(head.linear))
    fused_ce.CrossEntropyLoss(reduction="sum")(replica(mine[0]), mine[1]).backward()
    assert_close(replica.module.weight.grad, expected)

    fully_shard(head, mesh=init_device_mesh("cpu", (len(hidden),)))
    with operators_run() as ran, pytest.raises(TypeError, match="linear_weight is a DTensor"):
        fused_ce.linear_cross_entropy(mine[0], head.linear.weight, mine[1])
    assert not ran
    head(*mine).backward()
    assert_close(head.linear.weight.grad.full_tensor(), expected)


def test_ddp_and_fsdp2(ranks):
    ranks(on_wrappers)
