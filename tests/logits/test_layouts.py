"""Any strides give the same answer, and the common ones need no copy."""

import pytest
import torch

import fused_ce
from fused_ce._layout import fold, folded_shape, overlaps_itself

from ..support.backends import off_the_gpu
from ..support.oracle import (
    check,
    composed,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
)

# name: (the shape allocated, the view taken of it, the class dimension)
NO_COPY = {
    "padded rows": ((5, 136), lambda x: x[:, :131], 1),
    "offset rows": ((5, 136), lambda x: x[:, 3:], 1),
    "every other row": ((10, 77), lambda x: x[::2], 1),
    "transposed": ((70, 9), lambda x: x.T, 1),
    "nchw": ((2, 21, 5, 9), lambda x: x, 1),
    "channels last": ((2, 5, 9, 21), lambda x: x.permute(0, 3, 1, 2), 1),
    "aligned planes": ((5, 21, 7, 8), lambda x: x, 1),
    "misaligned planes": ((385,), lambda x: x[1:].view(2, 3, 8, 8), 1),
    "the most staged planes": ((1, 176, 8), lambda x: x, 1),
    "some channels": ((2, 9, 4, 8), lambda x: x[:, 2:7], 1),
    "volume": ((2, 3, 2, 3, 5), lambda x: x, 1),
    "one pixel": ((4, 6, 1, 1), lambda x: x, 1),
    "tiny planes": ((150, 3, 2), lambda x: x, 1),
    "short causal slice": ((40, 3, 70), lambda x: x[:, :-1], -1),
    "one class": ((3, 1, 5), lambda x: x, 1),
    "batch, time, vocab": ((2, 5, 131), lambda x: x, -1),
    "causal slice": ((2, 5, 131), lambda x: x[:, :-1], -1),
    "time, batch, vocab": ((5, 2, 131), lambda x: x.transpose(0, 1), 2),
    "vocab second": ((2, 5, 131), lambda x: x.transpose(1, 2), 1),
    "classes first": ((6, 4, 5), lambda x: x, 0),
}
COPIED = {
    "stepped classes": ((5, 60), lambda x: x[:, ::2], 1),
    "expanded rows": ((1, 30), lambda x: x.expand(5, 30), 1),
    "expanded classes": ((5, 1), lambda x: x.expand(5, 30), 1),
    "cropped image": ((2, 4, 6, 7), lambda x: x[:, :, 1:5, 2:], 1),
    "batch innermost": ((4, 6, 3), lambda x: x.permute(2, 1, 0), 1),
    "sliding window": ((40,), lambda x: x.unfold(0, 30, 1), 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", NO_COPY | COPIED)
def test_any_layout(backend, layout, dtype):
    shape, view, dim = (NO_COPY | COPIED)[layout]
    x = view(make_logits(shape, dtype, backend.device))
    weight = make_weight(x.shape[dim], x)
    check(x, make_target(x, dim), weight, dim=dim, reduction="none")
    check(x, make_target(x, dim), dim=dim, expected_grad=1.0)
    soft = make_probabilities(x.contiguous(), dim, torch.float32)
    check(x, soft, weight, dim=dim, label_smoothing=0.1)
    check(x, make_target(x, dim), dim=dim, inplace_backward=True)


@pytest.mark.parametrize("layout", NO_COPY)
def test_common_layouts_are_read_where_they_lie(layout):
    shape, view, dim = NO_COPY[layout]
    x = view(torch.zeros(shape))
    folded = fold(x, dim % x.dim(), folded_shape(x.shape, x.stride(), dim % x.dim()))
    assert folded.data_ptr() == x.data_ptr()
    assert not overlaps_itself(folded)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_gradient_has_the_memory_format_of_the_input(kernel, memory_format):
    x = make_logits((2, 5, 4, 6), device=kernel.device).contiguous(memory_format=memory_format)
    assert check(x, make_target(x))[1].stride() == x.stride()


@off_the_gpu("kernel", ["cuda_host-narrow"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("guess", "passes"), [(None, 3), (1.0, 2)])
def test_cuda_moves_aligned_16_bit_planes_16_bytes_at_a_time(kernel, dtype, guess, passes):
    x = make_logits((5, 21, 7, 8), dtype)
    torch.ops.fused_ce.cuda_host_vector_accesses()
    check(x, make_target(x), expected_grad=guess, out_dtype=torch.float32)
    # Each vector is accessed once in global memory and once in shared.
    assert torch.ops.fused_ce.cuda_host_vector_accesses() == 2 * passes * x.nbytes // 16


def test_strided_and_expanded_targets_and_weights(backend):
    x = make_logits((4, 7, 6), device=backend.device)
    weight = make_weight(14, x)[::2]
    check(x, make_target(x.transpose(0, 2)).T, weight)
    check(x, make_target(x)[:1].expand(4, 6), weight[:1].expand(7))
    check(x, make_probabilities(x)[:1].expand(4, 7, 6), weight)
    rows = make_logits((4, 300), device=backend.device)
    check(rows, make_probabilities(rows)[:1].expand(4, 300))
    check(rows, make_probabilities(rows)[:, :1].expand(4, 300))


def test_overlapping_rows_are_never_overwritten(kernel):
    x = make_logits(60, device=kernel.device).unfold(0, 30, 5)
    before = x.clone()
    check(x, make_target(x), inplace_backward=True)
    assert torch.equal(x, before)


@pytest.mark.parametrize("soft", [False, True])
def test_a_small_batch_of_sequences_needs_no_view(backend, soft):
    x = make_logits((3, 5, 21), device=backend.device).requires_grad_()
    target = make_probabilities(x.detach(), -1) if soft else make_target(x, -1)
    check(x, target, make_weight(21, x), dim=-1)
    loss = fused_ce.cross_entropy(x, target, dim=-1)
    node = loss.grad_fn.next_functions[0][0]
    assert (node.next_functions[0][0] if "LazyClone" in node.name() else node).variable is x
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    expected = composed(x, target, dim=-1)
    (right,) = torch.autograd.grad(expected, x, create_graph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(g.square().sum(), x) for g in (gradient, right))
    )
