"""`linear_top_k`, against a stable sort of whole logits in float64."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from fused_ce import _oracle, linear_token_stats, linear_top_k
from fused_ce._bench.measure import peak_bytes

from ..support import gpu_policy
from ..support.keywords import keywords_of
from ..support.oracle import DTYPES, assert_loss, make_target, wide

CLASSES = 301


def make_head(dtype=torch.float32, device="cpu", rows=(3, 5), classes=CLASSES):
    """On a grid, so that every dtype holds the logits, and most of them are tied."""
    hidden = torch.randint(-2, 3, (*rows, 8)).to(device, dtype)
    weight = (torch.randint(-3, 4, (classes, 8)) / 2).to(device, dtype)
    return hidden, weight, make_target(torch.empty(*rows, classes, device=device), -1)


def check(hidden, weight, k, function=linear_top_k, **options):
    found = function(hidden, weight, k, **options)
    wider = {name: wide(value) for name, value in options.items()}
    expected = _oracle.linear_top_k(wide(hidden), wide(weight), k, **wider)
    assert_close((found.classes, found.rank), (expected.classes, expected.rank), check_device=False)
    assert found.log_prob.dtype == torch.promote_types(hidden.dtype, torch.float32)
    assert not found.log_prob.requires_grad
    assert_loss(found.log_prob, expected.log_prob)
    return found


def small_tiles(policy="cpu"):
    return gpu_policy.policy(policy, tile_bytes=4096, least_scratch_bytes=4096)


@pytest.mark.parametrize("policy", gpu_policy.POLICIES)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("k", [1, 7, 100, CLASSES])
def test_ties_ranks_and_excluded_classes_across_tiles(policy, dtype, k):
    hidden, weight, target = make_head(dtype)
    exclude = torch.randint(CLASSES, (3, 5, 40)).index_fill(-1, torch.tensor([3]), -100)
    exclude[..., 0] = target
    with small_tiles(policy):
        check(hidden, weight.requires_grad_(), k)
        found = check(hidden, weight, k, target=target, exclude=exclude)
    is_among = (found.classes == target[..., None]).any(-1)
    assert torch.equal((found.rank < k)[target >= 0], is_among[target >= 0])


def test_every_backend(backend):
    hidden, weight, target = make_head(device=backend.device, classes=150)
    with small_tiles():
        check(hidden, weight, 4, target=target)


VALUES = {
    "target": torch.arange(15).view(3, 5).int(),
    "exclude": torch.arange(0, 300, 2).expand(3, 5, -1).int(),
    "linear_bias": torch.arange(CLASSES) % 5.0,
    "ignore_index": 0,
    "logit_scale": 0.5,
    "softcap": 3.0,
    "temperature": 2.0,
    "vocab_size": 100,
}


@pytest.mark.parametrize("keyword", sorted({*keywords_of(linear_top_k)} - {"logits_dtype"}))
def test_a_keyword_has_its_effect(keyword):
    hidden, weight, _ = make_head()
    usual = {"target": torch.arange(15).view(3, 5).flip(0)}
    found = check(hidden, weight, 5, **usual | {keyword: VALUES[keyword]})
    assert not all(map(torch.equal, found, linear_top_k(hidden, weight, 5, **usual)))


def test_float32_logits_break_the_ties_of_rounding():
    hidden, weight = torch.ones(1, 2).bfloat16(), torch.tensor([[256, 0], [256, 0.5]]).bfloat16()
    assert linear_top_k(hidden, weight, 1).classes.item() == 0
    assert linear_top_k(hidden, weight, 1, logits_dtype=torch.float32).classes.item() == 1


def test_classes_at_minus_infinity_are_still_classes():
    bias = torch.tensor([-torch.inf, 1, -torch.inf, 0, -torch.inf])
    found = linear_top_k(
        torch.zeros(1), torch.zeros(5, 1), 5, target=torch.tensor(2), linear_bias=bias
    )
    assert (found.classes.tolist(), found.rank.item()) == ([1, 3, 0, 2, 4], 3)
    assert_close(found.log_prob, bias.log_softmax(0)[found.classes])


@pytest.mark.parametrize("rows", [1, 4, 5, 8, 260])
def test_equal_rows_of_the_weight_stay_equal_beside_a_target(rows):
    hidden, weight = torch.randn(rows, 64), torch.randn(1, 64).repeat(1024, 1)
    target = torch.randint(1024, (rows,))
    found = linear_top_k(hidden, weight, 3, target=target)
    assert torch.equal(found.rank, target) and (found.classes == torch.arange(3)).all()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_a_model_that_has_diverged_scores_no_hit(dtype):
    hidden, weight = torch.full((8,), torch.nan, dtype=dtype), torch.randn(100, 8, dtype=dtype)
    found = linear_top_k(hidden, weight, 3, target=torch.tensor(50))
    assert found.rank == 50 and found.classes.tolist() == [0, 1, 2] and found.log_prob.isnan().all()


def test_where_no_class_is_left():
    hidden, weight, _ = make_head(rows=(2,), classes=4)
    exclude = torch.tensor([[0, 1, 2, 3], [1, 1, 3, -100]])
    found = linear_top_k(hidden, weight, 3, exclude=exclude)
    assert found.classes.sort().values.tolist() == [[-100] * 3, [-100, 0, 2]]
    assert found.log_prob[0].tolist() == [0] * 3 and found.log_prob[1, 2] == 0
    assert_close(found.log_prob[1, :2].exp().sum(), torch.tensor(1.0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rank_and_the_statistics_agree_with_the_classes_on_any_numbers(dtype):
    hidden, weight = torch.randn(70, 48).to(dtype), torch.randn(900, 48).to(dtype)
    with gpu_policy.policy("cpu", tile_bytes=1 << 16):
        first = linear_top_k(hidden, weight, 20)
        places = torch.arange(70) % 20
        again = linear_top_k(hidden, weight, 20, target=first.classes[range(70), places])
        stats = linear_token_stats(hidden, weight, first.classes)
    assert torch.equal(
        again.classes.gather(1, again.rank[:, None])[:, 0], first.classes[range(70), places]
    )
    assert_close(first.log_prob, stats.log_prob, rtol=1e-5, atol=1e-5)


def test_a_confident_row_keeps_its_digits():
    hidden, weight = 30 * torch.eye(2), torch.zeros(CLASSES, 2)
    weight[[5, 290]] = torch.eye(2)
    with gpu_policy.policy("cpu", tile_bytes=512):
        found = linear_top_k(hidden, weight, 2).log_prob[:, 0]
    assert_close(found, -300 * torch.full((2,), -30.0).exp(), rtol=3e-5, atol=0)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
def test_no_positions_or_one(rows):
    hidden, target = torch.ones(*rows, 8), torch.zeros(rows, dtype=torch.int64)
    check(hidden, make_head()[1], 3, target=target)


@pytest.mark.parametrize("mode", ["autocast", "compiled", "vmap"])
def test_modes(mode):
    hidden, weight, target = make_head()
    torch.compiler.reset()

    def mapped(hidden, weight, k, target):
        return torch.vmap(lambda x, t: linear_top_k(x, weight, k, target=t))(hidden, target)

    compiled = torch.compile(linear_top_k, fullgraph=True, backend="aot_eager")
    function = {"compiled": compiled, "vmap": mapped}.get(mode, linear_top_k)
    with torch.autocast("cpu") if mode == "autocast" else contextlib.nullcontext():
        check(hidden, weight, 5, function, target=target)


def test_one_gemm_one_tile_and_no_wait_for_each():
    hidden, weight, target = make_head(rows=(64,), classes=200_000)
    assert (
        peak_bytes(lambda: linear_top_k(hidden, weight, 10, target=target), hidden.device)
        < 20 << 20
    )
    with gpu_policy.policy("gpu", tile_bytes=1 << 22), gpu_policy.profiled() as seen:
        linear_top_k(hidden, weight, 10, target=target, exclude=target[:, None].flip(0))
    assert len(seen.gemms) > 5 and seen.waits <= 1
    assert sum(b[1] for _, b in seen.gemms) <= 200_000 + 64


@pytest.mark.parametrize(
    ("k", "options", "error", "words"),
    [
        (0, {}, ValueError, "k must be from 1"),
        (101, {"vocab_size": 100}, ValueError, "number of classes, 100"),
        (2.0, {}, TypeError, "k must be an integer"),
        (2, {"target": torch.full((3, 5), CLASSES)}, IndexError, "Target 301 is out"),
        (2, {"target": torch.full((3, 5), 100), "vocab_size": 100}, IndexError, "Target 100"),
        (2, {"target": torch.zeros(3).long()}, ValueError, "must have the shape"),
        (2, {"exclude": torch.full((3, 5, 1), -1)}, IndexError, "exclude -1 is out"),
        (2, {"exclude": torch.zeros(3, 2).long()}, ValueError, "exclude must have the shape"),
        (2, {"exclude": torch.zeros(3, 5, 1).long(), "softcap": 5.0}, ValueError, "softcap"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_input(dtype, k, options, error, words):
    hidden, weight, _ = make_head(dtype)
    with pytest.raises(error, match=words):
        linear_top_k(hidden, weight, k, **options)
