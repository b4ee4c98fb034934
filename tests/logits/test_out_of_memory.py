"""Running out of memory looks as it does in torch, so that batch-size finders carry on."""

from unittest import mock

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size

import fused_ce
from fused_ce._kernels import choice, native, operators
from fused_ce._kernels.arguments import Inputs, Options

from ..support.backends import skip_unless_cuda_can_be_built

# Expanded, so that only the gradient is too large for any machine.
ROW = torch.empty(1 << 26)
HUGE, STATS = ROW.expand(1 << 20, -1), torch.empty(4, 1 << 20)


def backward_operator():
    inputs = Inputs(HUGE, soft_target=HUGE)
    return operators.backward("cpu", inputs, Options(), stats=STATS, upstream=torch.ones(()))


def test_torchs_own_error_is_raised():
    assert choice.why_missing("cpu", ROW.device) is None
    with pytest.raises(RuntimeError) as stock:
        torch.empty(HUGE.nbytes, dtype=torch.uint8)
    with pytest.raises(stock.type) as ours:
        backward_operator()
    assert str(ours.value).splitlines()[0] == str(stock.value).splitlines()[0]


def test_a_compiled_graph_gives_torchs_words():
    assert choice.why_missing("cpu", ROW.device) is None
    with pytest.raises(RuntimeError) as ours:
        torch.compile(backward_operator, backend="aot_eager", fullgraph=True)()
    assert should_reduce_batch_size(ours.value)


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_step_raises_out_of_memory_even_if_the_shortage_has_passed(name):
    error = RuntimeError("CUDA out of memory. fused_ce tried to allocate 64 bytes.")
    operator = getattr(choice.BACKENDS["cpu"].operators, name)
    x = torch.zeros(4, 4, requires_grad=True)
    with (
        mock.patch.object(operator, "default", side_effect=error),
        pytest.raises(torch.OutOfMemoryError) as ours,
    ):
        fused_ce.cross_entropy(x, torch.arange(4)).backward()
    assert should_reduce_batch_size(ours.value)


def test_a_full_gpu_does_not_lose_the_backend(monkeypatch):
    skip_unless_cuda_can_be_built()
    assert native.load("cuda") is None
    loading = mock.Mock(side_effect=[RuntimeError("fused_ce: out of memory"), None])
    monkeypatch.setattr(torch.ops.fused_ce, "cuda_require_code", loading)
    monkeypatch.setattr(native.tuning, "load", mock.Mock())
    monkeypatch.setattr(choice.self_check, "why_wrong", mock.Mock(return_value=None))
    with pytest.raises(torch.OutOfMemoryError):
        choice.why_missing("cuda", torch.device("cuda", 99))
    assert choice.why_missing("cuda", torch.device("cuda", 99)) is None
