"""The operators themselves: their registration, their bounds, class offsets and launch shapes."""

import ctypes
import mmap
from itertools import pairwise

import pytest
import torch

from fused_ce._kernels.operators import OPERATORS, Scalars
from fused_ce._parallel import exchange as _shards

from . import backends
from .backends import KERNELS, off_the_gpu
from .oracle import (
    DTYPES,
    assert_loss,
    assert_relative_norm,
    check,
    composed,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
    wide,
)
from .test_token_losses import check_divergence, check_token_stats


def arguments(x, other=None, weight=None, gradient=None):
    """For forward with its gradient, and for backward."""
    positions = x.numel() // x.shape[-1]
    target = None if other is not None else make_target(x, -1)
    one, gradient = (
        torch.ones((), device=x.device),
        torch.zeros_like(x) if gradient is None else gradient,
    )
    inputs = (x, target, other, weight, None, one, gradient, one.new_zeros(4, positions))
    return (*inputs, one.new_zeros(positions), None, None, *Scalars()), (*inputs, None, *Scalars())


@pytest.mark.parametrize(
    "variant", backends.params(["cpu", "cuda", "triton-interpreted", "triton-gpu"])
)
def test_opcheck(variant):
    operators = OPERATORS[variant.split("-")[0]]
    with backends.forced(variant) as backend:
        forward, backward = arguments(make_logits((4, 70), device=backend.device))
        torch.library.opcheck(operators.forward, forward)
        OPERATORS[backend.name].forward(*forward)
        torch.library.opcheck(operators.backward, backward)


def test_opcheck_of_the_linear_loop(device):
    hidden, weight = torch.randn(6, 4, device=device), torch.randn(9, 4, device=device)
    tensors = (hidden, weight, weight[:, 0], make_target(hidden), None, None)
    settings = ([True, True, True], torch.bfloat16, 4, device, -100, 0.1, 1.0, 0.0, 0.0)
    torch.library.opcheck(torch.ops.fused_ce.sweep_chunks.default, (*tensors, *settings))


@pytest.mark.parametrize(
    ("slot", "wrong", "words"),
    [
        (0, torch.zeros(4, 14)[:, ::2], "adjacent in memory"),
        (0, torch.zeros(4, 7).double(), "float32, bfloat16 and float16"),
        (1, torch.zeros(3).long(), "target must be 4 contiguous int64"),
        (3, torch.ones(6), "weight must be 7 contiguous float32"),
        (6, torch.zeros(4, 6), "gradient must have the logits' shape"),
        (7, torch.zeros(3, 4), "stats must be 16"),
    ],
)
def test_a_direct_call_cannot_reach_out_of_bounds(slot, wrong, words):
    with backends.forced("cpu"):
        forward = list(arguments(torch.zeros(4, 7))[0])
        forward[slot] = wrong
        with pytest.raises(RuntimeError, match=words):
            OPERATORS["cpu"].forward(*forward)


def beside_a_guard_page(tensor, after):
    """A copy that ends, or starts, where an unreadable page does."""
    size = tensor.numel() * tensor.element_size()
    pages = -(-size // mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (0, pages + 1):
        guard = ctypes.c_void_p(start + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    offset = (pages + 1) * mmap.PAGESIZE - size if after else mmap.PAGESIZE
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("after", [True, False])
@off_the_gpu("kernel", KERNELS)  # there, compute-sanitizer checks this
def test_no_access_strays_past_a_tensor(kernel, dtype, after):
    inputs = [make_logits((3, classes), dtype) for classes in (1, 7, 37, 131, 2053)]
    for x in [*inputs, make_logits((2, 5, 37), dtype).transpose(1, 2)]:
        soft, weight = make_probabilities(x, -1, torch.float32), make_weight(x.shape[-1], x).float()
        for extras in ([None, None], [soft, weight]):
            guarded = [None if t is None else beside_a_guard_page(t, after) for t in (x, *extras)]
            # At the other end of its pages, the gradient is aligned unlike the logits.
            for gradient in (beside_a_guard_page(x, after), beside_a_guard_page(x, not after)):
                forward, backward = arguments(*guarded, gradient)
                OPERATORS[kernel.name].forward(*forward)
                written = gradient.clone()
                OPERATORS[kernel.name].backward(*backward)
                torch.testing.assert_close(gradient, written)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cuts", [[0, 3, 4, 10], [0, 150, 301]])
@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("extras", [{}, {"label_smoothing": 0.1, "softcap": 9.0, "z_loss": 0.01}])
def test_shards_with_class_offsets_add_up_to_the_whole(backend, dtype, cuts, planes, extras):
    x = make_logits((6, cuts[-1]), dtype, backend.device)
    x = x.T.contiguous().T if planes else x
    target, weight = make_target(x), make_weight(cuts[-1], x).float()
    values = [extras.get(name, 0.0) for name in ("label_smoothing", "softcap", "z_loss")]
    whole = Scalars(0, -100, values[0], 1.0, *values[1:], 0, cuts[-1])
    shards = [(slice(a, b), whole._replace(class_offset=a)) for a, b in pairwise(cuts)]
    parts = [
        _shards.local_statistics(backend.name, x[:, at], target, weight, s) for at, s in shards
    ]
    stats, losses = _shards.merge(torch.stack(parts), target, whole)
    gradient, one = torch.empty_like(x), torch.ones((), device=x.device)
    for at, s in shards:
        OPERATORS[backend.name].backward(
            x[:, at], target, None, weight, None, one, gradient[:, at], stats, None, *s
        )
    x64 = wide(x).requires_grad_()
    expected = composed(x64, wide(target), wide(weight), reduction="none", **extras)
    assert_loss(losses, expected)
    tolerance = 1e-5 + torch.finfo(dtype).eps
    assert_relative_norm(gradient, torch.autograd.grad(expected.sum(), x64)[0], tolerance)


@pytest.mark.parametrize(
    "variant", backends.params(["cuda_host-narrow", "cuda_host-wide-reversed", "cuda"])
)
@pytest.mark.parametrize("threads", [2**n for n in range(11)])
def test_every_launch_shape_that_a_sweep_may_choose(variant, threads):
    with backends.forced(variant) as backend:
        force = getattr(torch.ops.fused_ce, f"{backend.name}_force_tuning")
        x = make_logits((3, 40009), DTYPES[threads % 3], backend.device)
        try:
            for shared_kib in (0, 16, 224):
                force(threads, shared_kib)
                check(x, make_target(x), expected_grad=1.0)
            check(x, make_target(x), label_smoothing=0.1, expected_grad=1.0)
            check(x.clone(), make_target(x), inplace_backward=True)
            check_token_stats(x, make_target(x))
            check_divergence(x, x.flip(1))
        finally:
            force(0, 0)
