"""What each loss allocates, counted by torch's allocator."""

import os
import re
from pathlib import Path

import pytest
import torch

import fused_ce
from fused_ce._bench.measure import peak_bytes
from fused_ce.integrations.transformers import causal_lm_loss

from ..support.oracle import make_logits, make_target

ROWS, CLASSES = 256, 4099
PER_ROW = 256 * ROWS + 16384  # the constant covers a GPU allocator's rounding

CALLS = {
    "plain": lambda x, t, other: fused_ce.cross_entropy(x, t),
    "options": lambda x, t, other: fused_ce.cross_entropy(
        x, t, label_smoothing=0.1, softcap=30, z_loss=0.1, out_dtype=torch.float32
    ),
    "probabilities": lambda x, t, other: fused_ce.cross_entropy(x, other),
    "planes": lambda x, t, other: fused_ce.cross_entropy(x.view(4, CLASSES, -1), t.view(4, -1)),
    "hook": lambda x, t, other: causal_lm_loss(x.view(4, -1, CLASSES), t.view(4, -1)),
    "token": lambda x, t, other: fused_ce.token_stats(x, t).entropy.sum(),
    "divergence": lambda x, t, other: fused_ce.kl_div_with_logits(x, other),
}


def peak(action, tensor):
    action()  # cuBLAS and Triton allocate on first use
    return peak_bytes(action, tensor.device)


@pytest.mark.parametrize("name", CALLS)
def test_forward_needs_a_little_per_row_and_backward_adds_the_gradient(device, name):
    x = make_logits((ROWS, CLASSES), torch.bfloat16, device).requires_grad_()
    inputs = (x, make_target(x), torch.rand_like(x))
    slices = 32 * 32 * ROWS * (device == "cuda")
    assert peak(lambda: CALLS[name](*inputs), x) <= PER_ROW + slices
    step = peak(lambda: torch.autograd.grad(CALLS[name](*inputs), x), x)
    assert x.nbytes <= step <= x.nbytes + PER_ROW + (1 << 20) * (device == "cuda")


def test_the_hints(device):
    x = make_logits((ROWS, CLASSES), torch.float32, device).requires_grad_()
    target, slack = make_target(x), PER_ROW + (1 << 20) * (device == "cuda")

    def step(**hint):
        return lambda: torch.autograd.grad(fused_ce.cross_entropy(x, target, **hint), x)

    assert peak(step(expected_grad=1.0), x) <= x.nbytes + slack
    assert peak(step(inplace_backward=True), x) <= slack
    with torch.no_grad():
        assert peak(lambda: fused_ce.cross_entropy(x, target, expected_grad=1.0), x) <= slack


@pytest.mark.parametrize("rows", [ROWS, 10 * ROWS])
def test_the_linear_loss_holds_its_gradients_and_one_chunk(device, rows):
    hidden = torch.randn(rows, 16, device=device, requires_grad=True)
    weight = torch.randn(CLASSES, 16, device=device, requires_grad=True)
    target = torch.randint(CLASSES, (rows,), device=device)

    def step():
        loss = fused_ce.linear_cross_entropy(hidden, weight, target, chunk_size=64)
        torch.autograd.grad(loss, (hidden, weight))

    chunk = 64 * CLASSES * 4
    assert chunk < peak(step, hidden) <= 1.1 * chunk + weight.nbytes + 2 * hidden.nbytes


def asks_for_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    return "hg" in flags.split()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no THP")
@pytest.mark.skipif(os.environ.get("THP_MEM_ALLOC_ENABLE") == "1", reason="torch asks for them")
def test_a_large_weight_gradient_on_the_cpu_asks_for_huge_pages():
    hidden, weight = torch.randn(8, 256), torch.randn(40000, 256, requires_grad=True)
    fused_ce.linear_cross_entropy(hidden, weight, torch.arange(8)).backward()
    assert asks_for_huge_pages(weight.grad)
