"""The operators themselves: their registration, their bounds, class offsets and launch shapes."""

import ctypes
import mmap
from itertools import pairwise
from unittest import mock

import pytest
import torch

from fused_ce._kernels import operators
from fused_ce._kernels.arguments import (
    TOKEN_STATS,
    Inputs,
    Options,
)
from fused_ce._kernels.backends import BACKENDS

from ..support import backends
from ..support.backends import KERNELS, off_the_gpu
from ..support.oracle import (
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
from ..support.ranks import local_statistics
from ..support.token_losses import check_divergence, check_token_stats


def opcheck(operator, call):
    """Checks the operator on the arguments that a wrapper gives it."""
    with mock.patch.object(operator, "default", wraps=operator.default) as spy:
        call()
    torch.library.opcheck(operator.overloads.default, spy.call_args.args)


@pytest.mark.parametrize(
    "variant", backends.params(["cpu", "cuda", "triton-interpreted", "triton-gpu", "torch"])
)
def test_opcheck(variant):
    with backends.forced(variant) as backend:
        name, x = backend.name, make_logits((4, 70), device=backend.device)
        inputs, one = Inputs(x, make_target(x)), x.new_ones(())
        call = (name, inputs, Options())
        stats = operators.forward(*call).stats
        saved, into = {"stats": stats, "upstream": one}, {"gradient": torch.zeros_like(x)}
        message = {"stats": stats, "target": inputs.target, "header": [0, 0, 70, 70, 1]}
        messages = operators.pack(name, **message)[None]
        for operator, run in (
            ("forward", lambda: operators.forward(*call, reduction="mean")),
            ("forward", lambda: operators.forward(*call, dtype=torch.bfloat16)),
            ("two_pass", lambda: operators.two_pass(*call, reduction="mean", guess=one)),
            ("forward", lambda: operators.forward(name, inputs, Options(TOKEN_STATS))),
            ("forward_into", lambda: operators.forward_into(*call, upstream=one, **into)),
            ("backward", lambda: operators.backward(*call, **saved)),
            ("backward_into", lambda: operators.backward(*call, **saved, out=into["gradient"])),
            ("merge", lambda: operators.merge(*call, messages=messages, reduction="mean")),
        ):
            opcheck(getattr(BACKENDS[name].operators, operator), run)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"logits": torch.zeros(4, 14)[:, ::2]}, "adjacent in memory"),
        ({"logits": torch.zeros(4, 7).double()}, "float32, bfloat16 and float16"),
        ({"target": torch.zeros(3).long()}, "target must be 4 contiguous int64"),
        ({"weight": torch.ones(6)}, "weight must be 7 contiguous float32"),
        ({"sample_weight": torch.ones(3)}, "sample_weight must be 4 contiguous float32"),
        ({"out": torch.zeros(4, 6)}, "gradient must have the logits' shape"),
        ({"stats": torch.zeros(3, 4)}, "stats must be 16"),
    ],
)
def test_a_direct_call_cannot_reach_out_of_bounds(wrong, words):
    x = torch.zeros(4, 7)
    given = {"logits": x, "out": x, "stats": torch.zeros(4, 4), "upstream": x[0, 0]} | wrong
    rest = {name: given.pop(name) for name in ("out", "stats", "upstream")}
    with backends.forced("cpu"), pytest.raises(RuntimeError, match=words):
        operators.backward("cpu", Inputs(**given), Options(), **rest)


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
        for extras in ({"target": make_target(x, -1)}, {"soft_target": soft, "weight": weight}):
            tensors = {"logits": x, **extras}.items()
            guarded = Inputs(**{name: beside_a_guard_page(t, after) for name, t in tensors})
            call, one = (kernel.name, guarded, Options()), torch.ones(())
            stats = operators.forward(*call).stats
            # At the other end of its pages, the gradient is aligned unlike the logits.
            for gradient in (beside_a_guard_page(x, after), beside_a_guard_page(x, not after)):
                operators.forward_into(*call, upstream=one, gradient=gradient)
                written = gradient.clone()
                operators.backward(*call, stats=stats, upstream=one, out=gradient)
                torch.testing.assert_close(gradient, written)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cuts", [[0, 3, 4, 10], [0, 150, 301]])
@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("extras", [{}, {"label_smoothing": 0.1, "softcap": 9.0, "z_loss": 0.01}])
def test_shards_with_class_offsets_add_up_to_the_whole(backend, dtype, cuts, planes, extras):
    x = make_logits((6, cuts[-1]), dtype, backend.device)
    x = x.T.contiguous().T if planes else x
    target, weight = make_target(x), make_weight(cuts[-1], x).float()
    whole, name = Options(total_classes=cuts[-1], **extras), backend.name
    inputs = Inputs(x, target, weight=weight)
    shards = [
        (slice(a, b), inputs._replace(logits=x[:, a:b]), whole._replace(class_offset=a))
        for a, b in pairwise(cuts)
    ]
    messages = torch.stack([local_statistics(name, *shard).view(-1) for _, *shard in shards])
    losses, stats, *_ = operators.merge(name, inputs, whole, messages=messages)
    gradient, one = torch.empty_like(x), torch.ones((), device=x.device)
    for at, *shard in shards:
        operators.backward(name, *shard, stats=stats, upstream=one, out=gradient[:, at])
    x64 = wide(x).requires_grad_()
    expected = composed(x64, wide(target), wide(weight), reduction="none", **extras)
    assert_loss(losses, expected)
    tolerance = 1e-5 + torch.finfo(dtype).eps
    assert_relative_norm(gradient, torch.autograd.grad(expected.sum(), x64)[0], tolerance)


@pytest.mark.parametrize(
    "variant", backends.params(["cuda_host-narrow", "cuda_host-wide-reversed", "cuda"])
)
@pytest.mark.parametrize("threads", [2**n for n in range(11)])
def test_every_launch_shape_that_tuning_may_choose(variant, threads):
    with backends.forced(variant) as backend:
        x = make_logits((3, 40009), DTYPES[threads % 3], backend.device)
        set_table = getattr(torch.ops.fused_ce, f"{backend.name}_set_launch_table")
        try:
            for shared_kib in (0, 16, 224):
                set_table(x.get_device(), threads % 3, [2**63 - 1, *[threads] * 3, shared_kib])
                check(x, make_target(x), expected_grad=1.0)
            check(x, make_target(x), label_smoothing=0.1, expected_grad=1.0)
            check(x.clone(), make_target(x), inplace_backward=True)
            check_token_stats(x, make_target(x))
            check_divergence(x, x.flip(1))
        finally:
            set_table(x.get_device(), threads % 3, [])
