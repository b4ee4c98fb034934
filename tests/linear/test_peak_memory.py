"""The linear losses never need more memory than F.linear followed by a loss that works in place."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import fused_ce
from fused_ce._bench.measure import peak_bytes
from fused_ce._linear import gemm

from ..support import gpu_policy

FLOAT32, BFLOAT16, FLOAT16, AUTOCAST = torch.float32, torch.bfloat16, torch.float16, "autocast"
# Rows, features and classes, around each change of plan.
SHAPES = [
    (32, 256, 8191),
    (256, 128, 8191),
    (272, 128, 8191),
    (1024, 32, 4099),
    (512, 512, 500),
    (8192, 512, 10),
]


def make_tensors(shape, dtype, frozen=False):
    rows, features, classes = shape
    dtype = FLOAT32 if dtype == AUTOCAST else dtype
    hidden = torch.randn(rows, features, dtype=dtype, requires_grad=True)
    weight = torch.randn(classes, features, dtype=dtype).requires_grad_(not frozen)
    target = torch.randint(classes, (rows,))
    target[::16] = -100
    return hidden, weight, target


def peak(loss_of, hidden, weight, autocast, calls=1):
    def step():
        with torch.autocast("cpu", BFLOAT16, enabled=autocast):
            total = sum(loss_of() for _ in range(calls))
        torch.autograd.grad(total, [x for x in (hidden, weight) if x.requires_grad])

    return peak_bytes(step, hidden.device)


class Unmultiplied(torch.utils._python_dispatch.TorchDispatchMode):
    """Only the memory counts here, and stock 16-bit GEMMs are very slow on some CPUs."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            return args[0].new_zeros(len(args[0]), args[1].shape[1])
        return function(*args, **kwargs or {})


def whole_logits_peak(hidden, weight, target, autocast, calls=1):
    def loss():
        return fused_ce.cross_entropy(F.linear(hidden, weight), target, inplace_backward=True)

    # oneDNN's own GEMMs have a workspace, which stock needs too.
    is_native = gemm.is_native(hidden.device, BFLOAT16 if autocast else hidden.dtype)
    with contextlib.nullcontext() if is_native else Unmultiplied():
        return peak(loss, hidden, weight, autocast, calls)


LOSSES = {
    "mean": fused_ce.linear_cross_entropy,
    "none": lambda *x: fused_ce.linear_cross_entropy(*x, reduction="none").sum(),
    "log_prob": lambda *x: fused_ce.linear_token_stats(*x).log_prob.sum(),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT16, AUTOCAST])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_peak_is_never_above_that_of_whole_logits(shape, dtype, frozen):
    hidden, weight, target = tensors = make_tensors(shape, dtype, frozen)
    most = whole_logits_peak(*tensors, dtype == AUTOCAST)
    if dtype == AUTOCAST and frozen and len(weight) <= weight.shape[1]:
        most += hidden.nbytes // 2  # the manual's exception
    for name, loss in LOSSES.items():
        found = peak(lambda f=loss: f(hidden, weight, target), hidden, weight, dtype == AUTOCAST)
        # No temporary is cut smaller than 256 KiB, and each row has some statistics.
        assert found <= most + max(most // 10, (512 << 10) + 64 * len(hidden)), name


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, AUTOCAST])
@pytest.mark.parametrize("shape", [(4, 128, 16000), (160, 32, 4099)])
def test_many_calls_before_one_backward(shape, dtype):
    hidden, weight, target = tensors = make_tensors(shape, dtype)
    most = whole_logits_peak(*tensors, dtype == AUTOCAST, calls=8)
    for name, loss in LOSSES.items():
        found = peak(lambda f=loss: f(hidden, weight, target), hidden, weight, dtype == AUTOCAST, 8)
        assert found <= 1.1 * most, name


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("shape", SHAPES[:4])
def test_a_divergence_needs_no_more_than_both_sides_logits(shape, dtype):
    hidden, weight, _ = make_tensors(shape, dtype)
    teacher = (hidden.detach(), weight.detach())
    most = 2 * len(hidden) * len(weight) * dtype.itemsize + hidden.nbytes + weight.nbytes
    with gpu_policy.policy("cpu"):  # in whose GEMMs all the workspace is ours
        found = peak(
            lambda: fused_ce.linear_kl_div(hidden, weight, *teacher), hidden, weight, False
        )
    assert found <= 1.1 * most


def test_chunk_size_bounds_the_logits_of_a_few_rows():
    hidden, weight, target = make_tensors((128, 128, 8191), FLOAT32)
    chunk = 8 * len(weight) * 4
    for reduction in ("mean", "none"):

        def loss(reduction=reduction):
            options = {"chunk_size": 8, "reduction": reduction}
            return fused_ce.linear_cross_entropy(hidden, weight, target, **options).sum()

        assert peak(loss, hidden, weight, False) <= weight.nbytes + 2 * chunk


@pytest.mark.parametrize("rows", [8, 160])
def test_an_odd_vocabulary_costs_no_copy_of_the_weight(rows):
    hidden, weight, target = make_tensors((rows, 64, 8191), FLOAT32, frozen=True)
    with gpu_policy.policy("gpu"):
        found = peak(lambda: LOSSES["mean"](hidden, weight, target), hidden, weight, False)
    assert found <= 1.1 * rows * len(weight) * 4
