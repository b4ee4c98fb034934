"""The Python layer's branches for a GPU, run on CPU tensors."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fused_ce
from fused_ce import _device

from ..support import backends, gpu_policy
from ..support.gpu_policy import launches, profiled
from ..support.heads import check_kl, check_linear, check_stats, make_head, make_pair, several
from ..support.oracle import DTYPES, check, make_logits, make_target


@pytest.fixture(params=gpu_policy.POLICIES[1:-1])
def policy(request):
    with gpu_policy.policy(request.param):
        yield request.param


@pytest.mark.parametrize("variant", ["cuda_host-narrow", "torch"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_linear_loss(policy, variant, dtype):
    with backends.forced(variant):
        hidden, weight, bias, target = make_head(dtype=dtype)
        check_linear(hidden, weight, bias, target, chunk_size=4)
        check_linear(hidden, weight, None, target, reduction="none", logits_dtype=torch.float32)
        check_stats(hidden, weight, bias, several(target), chunk_size=9, logits_dtype=torch.float32)
        check_stats(hidden, weight.detach(), bias.detach(), target, uses=[0])
        student, teacher, mask = make_pair(dtype)
        check_kl(student, teacher, mask=mask, beta=0.5, chunk_size=9)


def test_padding_and_ignored_rows_take_no_part(policy):
    hidden, weight, bias, target = make_head()
    bias.data[1::2], target = -torch.inf, torch.where(target > 0, target // 2 * 2, target)

    def step(states):
        loss = fused_ce.linear_cross_entropy(states, weight, target, linear_bias=bias)
        return loss, torch.autograd.grad(loss, (hidden, weight, bias))

    found = step(hidden.masked_fill(target[..., None] == -100, torch.nan))
    stock = torch.nn.functional.cross_entropy((hidden @ weight.T + bias).mT, target)
    assert_close(found, (stock, torch.autograd.grad(stock, (hidden, weight, bias))))


def test_gemms_are_aligned_and_skip_ignored_rows_at_one_wait(policy):
    hidden, weight, _, target = make_head((300,), 64, 2051)
    target[100:] = -100
    with profiled() as seen:
        fused_ce.linear_cross_entropy(hidden, weight, target).backward()
    rows = 300 if "capturing" in policy else int((target >= 0).sum())
    assert seen.gemms == [
        *([[rows, 64], [64, classes]] for classes in (3, 2048)),
        *([[rows, classes], [classes, 64]] for classes in (3, 2048)),
        *([[classes, rows], [rows, 64]] for classes in (3, 2048)),
    ]
    assert seen.waits == ("capturing" not in policy)


@pytest.mark.parametrize("name", ["gpu", "gpu capturing"])
@pytest.mark.parametrize("dtype", [*DTYPES, "autocast"])
def test_with_few_rows_only_its_gemm_touches_the_weights_gradient(name, dtype):
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == "autocast")
    hidden, weight, _, target = make_head(
        (6,), dtype=torch.float32 if dtype == "autocast" else dtype
    )
    with gpu_policy.policy(name), autocast:
        losses = [
            fused_ce.linear_cross_entropy(hidden.detach(), weight, target) / 3,
            fused_ce.linear_token_stats(hidden.detach(), weight, target).log_prob.sum(),
            fused_ce.linear_kl_div(hidden.detach(), weight, hidden.flip(0), weight),
        ]
        for loss in losses:
            with launches() as ran:
                torch.autograd.grad(loss, weight)
            passes = [op for op, shapes in ran if list(weight.shape) in shapes]
            # A CUDA graph cannot read float16's scale, so there it is applied to the product.
            expected = 3 if dtype == torch.float16 and "capturing" in name else 1
            assert len(passes) == expected and "mm" in passes[0]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("rows", [12, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_token_statistics_take_few_launches(dtype, rows, frozen):
    hidden, weight, _, target = make_head((rows,), 8, 2051, dtype)
    leaves = [hidden] if frozen else [hidden, weight]
    upstream = torch.ones(rows)
    with gpu_policy.policy("gpu"), launches() as ran:
        stats = fused_ce.linear_token_stats(hidden, weight.requires_grad_(not frozen), target)
        fields = [stats.log_prob] if frozen else [stats.log_prob, stats.entropy]
        torch.autograd.grad(fields, leaves, [upstream] * len(fields))
    assert 10 < len(ran) <= (66 if frozen else 50), [name for name, _ in ran]


def test_nothing_waits_under_capture():
    hidden, weight, _, target = make_head()
    module = fused_ce.CrossEntropyLoss(dim=-1, expected_grad="auto")
    with gpu_policy.policy("gpu capturing"), profiled() as seen:
        stats = fused_ce.linear_token_stats(hidden, weight.detach(), several(target))
        loss = fused_ce.linear_kl_div(hidden, weight, hidden.flip(0), weight, mask=target > 0)
        (stats.log_prob.sum() + loss + module(hidden @ weight.T, target)).backward()
    assert seen.waits == 0


def test_float16_accumulation_is_set_aside_and_restored(request):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(flags, "allow_fp16_accumulation", False))
    flags.allow_fp16_accumulation = True
    with gpu_policy.policy("gpu"):
        check_linear(*make_head(dtype=torch.float16))
    assert flags.allow_fp16_accumulation and flags.allow_fp16_reduced_precision_reduction


@pytest.mark.parametrize(
    ("hip", "blas", "capability", "dtype", "has"),
    [
        (None, "Cublas", (9, 0), torch.bfloat16, True),
        (None, "Cublas", (7, 5), torch.bfloat16, False),
        (None, "Cublas", (7, 5), torch.float16, True),
        ("6.4", "Cublaslt", (9, 4), torch.bfloat16, True),
        ("6.4", "Ck", (9, 4), torch.float16, False),
    ],
)
def test_where_a_gemm_can_give_float32(monkeypatch, hip, blas, capability, dtype, has):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    library = mock.Mock(return_value=getattr(torch._C._BlasBackend, blas))
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", library)
    device = torch.device("cuda", 0)
    assert _device.policy_for(device).has_mixed_gemm(device, dtype) == has


def test_the_torch_backend_asserts_and_never_waits():
    x = make_logits((6, 9))
    with gpu_policy.policy("gpu"), backends.forced("torch"):
        check(x, make_target(x), label_smoothing=0.1)
        with profiled() as seen:
            fused_ce.cross_entropy(x.requires_grad_(), make_target(x)).backward()
        with pytest.raises(RuntimeError, match="a target is out of bounds"):
            fused_ce.cross_entropy(x, make_target(x) + 9)
    assert seen.waits == 0
