"""A backend checks itself at first use. The host build of the CUDA source stands in for a GPU."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fused_ce
from fused_ce._kernels import choice, self_check
from fused_ce._kernels.backends import BACKENDS

from ..support import backends, cuda_host
from ..support.gpu_policy import policy

CPU = torch.device("cpu")


def forget_answers():
    choice.why_missing.cache_clear()
    choice._search.cache_clear()


@pytest.fixture(autouse=True)
def launches():
    """Makes cuda_host the CPU's first choice, not yet used. Returns its count of launches."""
    cuda_host.load()
    torch.ops.fused_ce.cuda_host_configure(132, False)
    first = BACKENDS["cuda_host"]._replace(preferred_on=("cpu",))
    in_order = {"cuda_host": None, **BACKENDS} | {"cuda_host": first}
    with backends.rerouted(mock.patch.dict(BACKENDS, in_order, clear=True)):
        forget_answers()
        torch.ops.fused_ce.cuda_host_launches()
        yield torch.ops.fused_ce.cuda_host_launches
        forget_answers()


def backend_of_a_right_step(loss=fused_ce.cross_entropy):
    x, target = (3 * torch.randn(8, 50)).requires_grad_(), torch.randint(50, (8,))
    with backends.operators_run() as ran:
        found = torch.autograd.grad(loss(x, target), x)
    assert_close(found, torch.autograd.grad(F.cross_entropy(x, target), x))
    return ran[-1].removesuffix("_backward") if ran else "torch"


@pytest.mark.filterwarnings("error")
def test_cuda_host_passes_once_and_leaves_the_random_state(launches):
    state = torch.get_rng_state()
    assert fused_ce.explain(torch.zeros(2, 3), torch.tensor([0, 1])).backend == "cuda_host"
    assert torch.equal(state, torch.get_rng_state())
    assert launches() >= 3 * len(self_check.CASES)
    assert backend_of_a_right_step() == "cuda_host"
    assert launches() <= 3


@pytest.mark.parametrize("fault", cuda_host.FAULTS)
def test_a_fault_in_cuda_host_gives_one_warning_and_the_next_backend(fault):
    cause = "cannot run a kernel" if fault in ("launch", "shared memory") else "gave a wrong"
    with cuda_host.planted(fault), pytest.warns(UserWarning, match=cause) as warned:
        assert [backend_of_a_right_step() for _ in range(2)] == ["cpu", "cpu"]
        fused_ce.linear_cross_entropy(torch.ones(2, 3), torch.ones(4, 3), torch.tensor([0, 1]))
    assert sum("fused_ce" in str(each.message) for each in warned) == 1


def test_a_forced_cuda_host_that_is_wrong_raises():
    words = "cuda_host backend is forced, but it gave a wrong gradient for 300×24 .*float16"
    with cuda_host.planted("float16 rounding"), fused_ce.use_backend("cuda_host"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=words):
                backend_of_a_right_step()


def test_a_trap_in_cuda_host_names_the_way_out():
    """After a trap, a GPU fails every wait."""
    lost = mock.patch.object(
        self_check, "_wait_for", side_effect=[None, RuntimeError("CUDA error")]
    )
    with cuda_host.planted("launch"), lost, pytest.raises(RuntimeError, match="FUSED_CE_BACKEND"):
        backend_of_a_right_step()


def test_lack_of_memory_is_not_held_against_cuda_host():
    full = mock.patch.object(self_check, "_mismatch", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(torch.OutOfMemoryError):
        backend_of_a_right_step()
    assert backend_of_a_right_step() == "cuda_host"


@pytest.mark.parametrize(("fault", "backend"), [(None, "cuda_host"), ("store", "cpu")])
def test_the_first_call_on_cuda_host_may_be_compiled(fault, backend):
    torch.compiler.reset()
    compiled = torch.compile(fused_ce.cross_entropy, backend="aot_eager", fullgraph=True)
    with cuda_host.planted(fault) if fault else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert backend_of_a_right_step(compiled) == backend


class Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, *arguments, **keywords):
        raise AssertionError("the caller's mode saw the check")


@contextlib.contextmanager
def in_float16():
    torch.set_default_dtype(torch.float16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [FakeTensorMode, Refusing, torch.inference_mode, lambda: torch.device("meta"), in_float16],
)
def test_no_mode_of_the_callers_disturbs_cuda_hosts_check(mode, launches):
    with mode():
        assert choice.why_missing("cuda_host", CPU) is None
    assert launches()


def test_cuda_hosts_check_waits_for_the_end_of_a_capture(launches):
    is_capturing = mock.Mock(return_value=True)
    with policy("cpu", is_capturing=is_capturing):
        with pytest.warns(UserWarning, match="once before the capture"):
            assert backend_of_a_right_step() == "torch"
        with fused_ce.use_backend("cuda_host"), pytest.raises(RuntimeError, match="being captured"):
            backend_of_a_right_step()
        assert not launches()
        is_capturing.return_value = False
        assert backend_of_a_right_step() == "cuda_host"


def test_forcing_the_torch_backend_spares_cuda_host_its_check(launches):
    x, target = torch.zeros(2, 3), torch.tensor([0, 1])
    with fused_ce.use_backend("torch"):
        fused_ce.cross_entropy(x, target)
    assert not launches()
