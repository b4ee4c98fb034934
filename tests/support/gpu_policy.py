"""Gives CPU tensors a GPU's policy, so that the Python which only a GPU would reach runs here."""

import contextlib
from unittest import mock

import torch

from fused_ce import _device

POLICIES = ["cpu", "gpu", "gpu capturing", "gpu without mixed GEMM"]


def _mixed_addmm(self, a, b, out_dtype, *, beta=1, alpha=1, out):
    """As on a GPU, where torch refuses it under this flag."""
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation
    assert a.dtype == b.dtype != out_dtype == out.dtype == self.dtype
    return out.copy_(a.float() @ b.float() + (self if beta else 0))


@contextlib.contextmanager
def policy(name):
    if name == "cpu":
        yield
        return
    like_a_gpu = _device.POLICIES["cuda"]._replace(
        is_capturing=lambda: "capturing" in name,
        has_mixed_gemm=lambda device, dtype: "without" not in name,
    )
    with (
        mock.patch.dict(_device.POLICIES, cpu=like_a_gpu),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("addmm.dtype_out", _mixed_addmm, "CPU")
        yield


@contextlib.contextmanager
def profiled():
    """Collects the GEMMs, each as its operands' shapes, and counts the host's waits."""
    found = mock.Mock(gemms=[], waits=0)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield found
    names = ("aten::mm", "aten::addmm", "aten::addmm_")
    for event in profile.function_events:
        inside_gemm = event.cpu_parent is not None and event.cpu_parent.name in names
        if event.name in names and not inside_gemm:
            shapes = [shape for shape in event.input_shapes if shape]
            found.gemms.append(shapes[:2] if event.name == "aten::mm" else shapes[1:3])
        ours = event.cpu_parent is None or not event.cpu_parent.name.startswith("aten::")
        found.waits += ours and event.name in ("aten::nonzero", "aten::item", "aten::is_nonzero")
