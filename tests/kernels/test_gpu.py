"""What only a real GPU can show."""

import subprocess
import sys

import pytest
import torch

import fused_ce

from ..support import backends
from ..support.oracle import check, make_logits, make_target


@pytest.fixture(params=backends.params(backends.GPU))
def gpu(request):
    with backends.forced(request.param) as chosen:
        yield chosen


def weight_for(x):
    return torch.arange(300.0 * x.shape[1], device=x.device).sin().view(300, -1) / 16


def head(x, target):
    return fused_ce.linear_cross_entropy(x, weight_for(x), target.clamp(max=299), chunk_size=4)


def head_stats(x, target):
    stats = fused_ce.linear_token_stats(x, weight_for(x), target.clamp(max=299), chunk_size=64)
    return (stats.log_prob + stats.entropy).mean()


def two_heads(x, target):
    teacher = x.detach().flip(1), weight_for(x)
    return fused_ce.linear_kl_div(x, weight_for(x), *teacher, beta=0.5, mask=target >= 0)


CALLS = {
    "plain": fused_ce.cross_entropy,
    "two-pass": lambda x, t: fused_ce.cross_entropy(x, t, expected_grad=1.0),
    "wrong guess": lambda x, t: fused_ce.cross_entropy(x, t, expected_grad=2.0, denominator=3),
    "token": lambda x, t: fused_ce.token_stats(x, t).log_prob.sum(),
    "divergence": lambda x, t: fused_ce.kl_div_with_logits(x, x.detach().flip(1)),
    "masked Jensen-Shannon": lambda x, t: fused_ce.kl_div_with_logits(
        x, x.flip(1), beta=0.5, mask=t >= 0
    ),
    "K targets": lambda x, t: fused_ce.token_stats(x, torch.stack([t, t], 1)).log_prob.sum(),
    "sample_weight": lambda x, t: fused_ce.cross_entropy(x, t, sample_weight=1.0 + t % 3),
    "linear": head,
    "linear_token_stats": head_stats,
    "linear_kl_div": two_heads,
}


def step(call, x, target):
    x = x.detach().requires_grad_()
    loss = call(x, target)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("call", CALLS)
def test_the_calls_below_work_without_a_gpu_too(call):
    x = make_logits((9, 1000))
    target = make_target(x)
    with fused_ce.use_backend("torch"):
        expected = step(CALLS[call], x, target)
    torch.testing.assert_close(step(CALLS[call], x, target), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", [(9, 50257), (600, 1000)])
def test_a_captured_graph_replays_with_other_targets(gpu, call, shape):
    """Capture also fails if the host ever waits for the device."""
    x = make_logits(shape, device="cuda")
    target = make_target(x)
    step(CALLS[call], x, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(CALLS[call], x, target)
    x.copy_(make_logits(shape))
    target[::2] = -100
    graph.replay()
    torch.testing.assert_close(captured, step(CALLS[call], x, target), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("call", CALLS)
def test_the_kernels_wait_for_a_slow_producer_on_their_stream(gpu, call):
    x = make_logits((64, 5000), device="cuda")
    target, late = make_target(x), torch.zeros_like(x)
    expected = step(CALLS[call], x, target)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        found = step(CALLS[call], late.copy_(x), target)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_tensors_on_a_device_that_is_not_current(gpu):
    x = make_logits((600, 50257), device="cuda:1")
    check(x, make_target(x), expected_grad=1.0)
    assert torch.cuda.current_device() == 0


@pytest.mark.xdist_group("large")
@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < 20 << 30,
    reason="needs a GPU with 20 GiB",
)
def test_more_than_two_billion_logits(gpu):
    x = torch.empty(16400, 131072, dtype=torch.bfloat16, device="cuda").normal_(0, 3)
    target = make_target(x)

    def call(x, target):
        return fused_ce.cross_entropy(x, target, reduction="sum")

    last, alone = step(call, x, target)[1][-8:], step(call, x[-8:].clone(), target[-8:])[1]
    torch.testing.assert_close(last, alone, rtol=2**-7, atol=0)


@pytest.mark.parametrize("variant", backends.params(backends.GPU))
@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_bad_label_trips_an_assertion(variant, bad):
    """In a process of its own, since the assertion ends the CUDA context."""
    backends.skip_unless_present(variant)
    program = f"""
import torch, fused_ce
x, target = torch.zeros(2, 3, device="cuda"), torch.tensor([0, {bad}], device="cuda")
with fused_ce.use_backend("{variant.removesuffix("-gpu")}"):
    print(fused_ce.cross_entropy(x, target).item())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "target out of bounds" in done.stdout + done.stderr
