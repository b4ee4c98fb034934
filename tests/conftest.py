import os

# Test workers share the cores, so idle threads must not spin. OpenMP reads this as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

# Triton reads this once, so a process either interprets its kernels or compiles them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FUSED_CE_BACKEND", None)

pytest.register_assert_rewrite("tests.support")

from .support import backends  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backends.params(backends.EVERY))
def backend(request):
    """Forces each backend in turn, the torch backend too."""
    with backends.forced(request.param) as chosen:
        yield chosen


@pytest.fixture(params=backends.params(backends.KERNELS))
def kernel(request):
    """Forces each backend that has kernels."""
    with backends.forced(request.param) as chosen:
        yield chosen


@pytest.fixture(params=backends.params(backends.REAL))
def real_kernel(request):
    """Forces each backend that runs at full speed, for large inputs."""
    with backends.forced(request.param) as chosen:
        yield chosen


@pytest.fixture(params=backends.params(["cpu", "cuda"]))
def device(request):
    """Forces nothing: the backend is the one that a user would get, and is named as the device."""
    backends.skip_unless_present(request.param)
    return request.param
