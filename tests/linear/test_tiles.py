"""Tiles of classes: their seams, and the memory and GEMMs of each plan."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fused_ce import linear_cross_entropy, linear_token_stats
from fused_ce._bench.measure import peak_bytes
from fused_ce._linear.cross_entropy import of_head
from fused_ce._linear.tiles import Pass

from ..support import gpu_policy
from ..support.heads import check_linear, check_stats, make_head, several
from ..support.oracle import (
    DTYPES,
    REDUCTIONS,
    assert_relative_norm,
    make_probabilities,
    make_weight,
    wide,
)

BFLOAT16 = torch.bfloat16
has_options = pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no linear loss"
)


@contextlib.contextmanager
def small_tiles(policy="cpu", size=2048):
    """Proves that some tile had only a part of the classes."""
    with (
        gpu_policy.policy(policy, tile_bytes=size, least_scratch_bytes=size),
        mock.patch.object(Pass, "compute", autospec=True, side_effect=Pass.compute) as compute,
    ):
        yield
    assert any(call.args[4].start for call in compute.call_args_list)


@pytest.mark.parametrize("policy", gpu_policy.POLICIES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [6, 12, 40])  # logits kept, kept in the gradient, computed again
@pytest.mark.parametrize("low_memory", [False, True])
def test_every_option_across_the_seams(policy, dtype, rows, low_memory):
    hidden, weight, bias, target = make_head((rows,), 8, 301, dtype)
    options = {"class_weight": make_weight(301, hidden), "label_smoothing": 0.1, "z_loss": 0.01}
    options |= {"softcap": 8.0, "logit_scale": 0.5, "low_memory": low_memory}
    with small_tiles(policy):
        for reduction in ("mean", "none"):
            check_linear(hidden, weight, bias, target, reduction=reduction, **options)
        check_stats(hidden, weight, bias, target, low_memory=low_memory)
        check_stats(hidden, weight, bias, several(target, 301), softcap=8.0, low_memory=low_memory)


def test_every_backend_across_the_seams(backend):
    hidden, weight, bias, target = make_head((6,), 8, 150, device=backend.device)
    with small_tiles():
        check_linear(hidden, weight, bias, target, low_memory=True, label_smoothing=0.1)
        check_stats(hidden, weight, bias, target, low_memory=True)
        with torch.no_grad():
            linear_cross_entropy(hidden.cpu(), weight.cpu(), target.cpu())


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("low_memory", [False, True])
def test_probability_targets(reduction, low_memory):
    hidden, weight, bias, _ = make_head((40,), 8, 301)
    target = make_probabilities(torch.empty(40, 301))
    options = {"class_weight": make_weight(301, hidden), "label_smoothing": 0.1, "chunk_size": 16}
    with gpu_policy.policy("cpu", tile_bytes=2048), gpu_policy.profiled() as seen:
        check_linear(
            hidden, weight, bias, target, reduction=reduction, low_memory=low_memory, **options
        )
    assert len(seen.gemms) > 9


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
def test_confident_rows_across_the_seams(dtype):
    target = torch.arange(8) * 41
    weight = torch.zeros(301, 8, dtype=dtype).index_copy(0, target, torch.eye(8, dtype=dtype))
    hidden = (30 * torch.eye(8, dtype=dtype)).requires_grad_()
    others = torch.full((8,), 300 * math.exp(-30))
    options = {"reduction": "none", "out_dtype": torch.float32, "low_memory": True}
    with small_tiles():
        for values in (
            linear_cross_entropy(hidden, weight, target, **options),
            -linear_token_stats(hidden, weight, target, low_memory=True).log_prob,
        ):
            assert_close(values, others, rtol=3e-5, atol=0)
            own = torch.autograd.grad(values.sum(), hidden)[0].diagonal().float()
            assert_close(own, -others, rtol=max(3e-5, torch.finfo(dtype).eps), atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [6, 12, 40])
def test_the_bits_depend_on_neither_the_run_nor_the_gradients(dtype, rows):
    hidden, weight, _, target = make_head((rows,), 8, 301, dtype)

    def step():
        stats = linear_token_stats(hidden, weight, target)
        return stats, torch.autograd.grad(stats.log_prob.sum(), (hidden, weight))

    with small_tiles():
        first, second = step(), step()
        frozen = linear_token_stats(hidden, weight.detach(), target)
        with torch.no_grad():
            evaluated = linear_token_stats(hidden, weight, target)
    assert_close((second, frozen, evaluated), (first, first[0], first[0]), rtol=0, atol=0)


def test_a_bad_target_in_any_tile_raises():
    hidden, weight, _, target = make_head((6,), 8, 301)
    with gpu_policy.policy("cpu", tile_bytes=2048):
        for loss in (linear_cross_entropy, linear_token_stats):
            with pytest.raises(IndexError, match="Target 301 is out of bounds"):
                loss(hidden, weight, target.index_fill(0, torch.tensor([4]), 301), low_memory=True)


TILE = 256 << 10
# rows, keywords, GEMMs, and the peak above the gradients, in logits
PLANS = {
    "by position": (1024, {"reduction": "none"}, 4, 0),
    "low_memory": (1024, {"low_memory": True}, 4, 0),
    "low_memory with few rows": (64, {"low_memory": True}, 4, 0),
    "a row for each feature": (128, {}, 3, 0),
    "two for each": (256, {}, 3, 0.5),
    "a fused head with few rows": (64, {"is_only_call": True}, 3, 0),
}


@pytest.mark.parametrize("policy", ["cpu", "gpu"])
@pytest.mark.parametrize("name", PLANS)
def test_a_plan_holds_the_gradients_and_one_tile(name, policy):
    rows, options, gemms, share = PLANS[name]
    hidden, weight, _, target = make_head((rows,), 128, 16384, BFLOAT16)

    def step():
        loss = of_head(hidden, weight, target % 16384, **options)
        torch.autograd.grad(loss.sum(), (hidden, weight))

    with gpu_policy.policy(policy, tile_bytes=TILE, least_scratch_bytes=TILE // 8):
        with FlopCounterMode(display=False) as counter:
            step()
        found = peak_bytes(step, hidden.device)
    # The hidden states' gradient is summed in float32. Temporaries may take a second tile.
    most = weight.nbytes + 3 * hidden.nbytes + share * rows * 16384 * 2 + 2 * TILE
    # The stand-in for a GPU's GEMM widens its operands.
    assert found <= most + (policy == "gpu") * 4 * TILE * max(1, 128 // rows)
    assert counter.get_total_flops() == gemms * 2 * rows * 128 * 16384


@pytest.mark.parametrize("loss", [linear_cross_entropy, linear_token_stats])
def test_evaluation_holds_one_tile(loss):
    hidden, weight, _, target = make_head((64,), 8, 400_000)
    with torch.no_grad():
        assert peak_bytes(lambda: loss(hidden, weight, target), hidden.device) <= 16 << 20


@has_options
@pytest.mark.filterwarnings("ignore:linear_cross_entropy")
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
def test_torchs_options_take_no_more_memory_than_in_torch(dtype, soft):
    hidden, weight, _, target = make_head((512,), 32, 8192, dtype)
    target = torch.rand(512, 8192, dtype=dtype) / 4096 if soft else target

    def peak(loss):
        options = torch.nn.LinearCrossEntropyOptions()
        step = lambda: torch.autograd.grad(  # noqa: E731
            loss(hidden, weight, target, options=options), (hidden, weight)
        )
        return peak_bytes(step, hidden.device)

    assert peak(linear_cross_entropy) <= 1.1 * peak(F.linear_cross_entropy)


@has_options
@pytest.mark.parametrize(("scale", "offset"), [(1, 256), (16, 0)])
def test_torchs_options_leave_the_logits_unrounded(scale, offset):
    hidden, weight, _, _ = make_head((64,), 16, 300, BFLOAT16)
    hidden, bias = hidden.detach() * scale, torch.full((300,), offset, dtype=BFLOAT16)
    logits = F.linear(wide(hidden), wide(weight), wide(bias))
    target = logits.topk(2).indices[:, 1]
    options = {"options": torch.nn.LinearCrossEntropyOptions(), "reduction": "none"}
    loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options)
    assert loss.dtype == BFLOAT16
    assert_relative_norm(loss, F.cross_entropy(logits, target, reduction="none"), 2**-8)


def test_a_narrow_head_is_not_cut_to_shreds():
    hidden, weight, _, target = make_head((4096,), 768, 9)
    with gpu_policy.profiled() as seen:
        linear_cross_entropy(
            hidden, weight, target.clamp(min=0).index_fill(0, target[:1], -100)
        ).backward()
    assert len(seen.gemms) <= 6


@pytest.mark.parametrize("rows", [6, 40])
def test_a_checkpoint_throws_no_gradient_away(rows):
    hidden, weight, _, target = make_head((rows,))
    with gpu_policy.profiled() as seen:
        checkpoint(linear_cross_entropy, hidden, weight, target, use_reentrant=False).backward()
    assert len(seen.gemms) == (4 if rows == 6 else 5)


@pytest.mark.parametrize("loss", [linear_cross_entropy, lambda *x: linear_token_stats(*x)[0].sum()])
def test_one_graph_serves_every_batch_size(loss):
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for number, rows in enumerate((40, 3, 300)):
        hidden, weight, _, target = make_head((rows,))
        for tensor in (hidden, target):
            torch._dynamo.mark_dynamic(tensor, 0, min=2, max=4096)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = torch.autograd.grad(compiled(hidden, weight, target), (hidden, weight))
        assert_close(found, torch.autograd.grad(loss(hidden, weight, target), (hidden, weight)))


@pytest.mark.as_users_route
@pytest.mark.parametrize("rows", [4, 600])
def test_sparse_features_at_any_size(rows):
    hidden, weight, _, target = make_head((rows,), 8, 500)
    sparse = hidden.detach().relu().to_sparse()
    found, expected = (linear_cross_entropy(x, weight, target) for x in (sparse, sparse.to_dense()))
    assert_close(*[(x, torch.autograd.grad(x, weight)) for x in (found, expected)])
