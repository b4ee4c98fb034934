"""What a step launches on a GPU, and the small work that the kernels do to keep it so few."""

import contextlib
from unittest import mock

import pytest
import torch

import fused_ce
from fused_ce._kernels import operators
from fused_ce._kernels.arguments import Inputs, Options

from ..support import backends, gpu_policy
from ..support.oracle import DTYPES, check, make_logits, make_target, make_weight

# Operations that only allocate, or that make a view.
WITHOUT_A_LAUNCH = {
    *("empty", "empty_like", "empty_strided", "new_empty", "to"),
    *("alias", "as_strided", "detach", "reshape", "transpose", "view"),
}


@contextlib.contextmanager
def counting(backend):
    """Gives a function that returns the launches so far. Triton's are counted, and not run."""
    if backend == "cuda_host":
        torch.ops.fused_ce.cuda_host_launches()
        yield torch.ops.fused_ce.cuda_host_launches
        return
    from fused_ce._kernels import triton

    with (
        mock.patch.object(triton, "_launch") as launch,
        mock.patch.object(triton, "check_targets"),  # stands in for a GPU's assertion
        mock.patch.object(triton.planning, "_multiprocessors", return_value=132),
    ):
        yield lambda: launch.call_count


@pytest.mark.parametrize("variant", ["cuda_host-wide", "triton-interpreted"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "keywords", "expected"),
    [
        ((9, 100), {}, 3),
        ((9, 100), {"reduction": "sum", "inplace_backward": True}, 3),
        ((9, 100), {"reduction": "none"}, 2),
        ((9, 100), {"expected_grad": 1.0}, 4),
        ((9, 100), {"expected_grad": torch.tensor(128.0)}, 4),
        ((9, 100), {"expected_grad": "auto"}, 4),
        ((9, 100), {"expected_grad": 1.0, "reduction": "sum"}, 3),
        # Rows that are split over blocks.
        ((2, 40000), {}, 3),
        ((2, 40000), {"expected_grad": 1.0}, 4),
    ],
    ids=str,
)
@gpu_policy.policy("cpu", copies_on_write=False)
def test_a_step_launches_its_kernels_and_nothing_else(variant, dtype, shape, keywords, expected):
    leaf, criterion = (
        make_logits(shape, dtype).requires_grad_(),
        fused_ce.CrossEntropyLoss(**keywords),
    )
    target = make_target(leaf)
    with backends.forced(variant) as backend:
        with counting(backend.name):
            upstream = torch.ones_like(criterion(leaf.clone(), target))
        x = leaf.clone()
        with counting(backend.name) as launches, torch.autograd.profiler.profile() as profile:
            loss = criterion(x, target)
            torch.autograd.grad(loss, x, upstream)
            assert launches() == expected
    names = {event.name for event in profile.function_events}
    assert {name[6:] for name in names if name.startswith("aten::")} <= WITHOUT_A_LAUNCH
    assert loss.dtype == dtype


@pytest.mark.parametrize("shape", [(1300, 3), (2, 20000)], ids=str)
def test_two_pass_counts_the_divisor_of_a_weighted_mean(kernel, shape):
    x = make_logits(shape, device=kernel.device)
    factors = torch.rand(len(x), device=x.device)
    check(x, make_target(x), make_weight(shape[1], x), sample_weight=factors, expected_grad=1.0)
    assert kernel.calls["two_pass"] == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_guess_is_rounded_as_the_real_gradient_will_be(backend, dtype, on_device):
    x = make_logits((3, 37), dtype, backend.device)
    call = (backend.name, Inputs(x, make_target(x)), Options())
    for number in (1 / 3, 257.0):  # the second is a tie in bfloat16
        guess = torch.tensor(number, device=x.device) if on_device else number
        found, expected = operators.two_pass(*call, reduction="sum", guess=guess, dtype=dtype)
        upstream = torch.tensor(number, dtype=dtype, device=x.device)
        assert torch.equal(expected, upstream)
        again = operators.backward(*call, stats=found.stats, upstream=upstream)
        torch.testing.assert_close(found.gradient, again)
