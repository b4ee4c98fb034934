"""Gives CPU tensors another device's policy, so that the Python which only it would reach runs."""

import contextlib
import re
from unittest import mock

import torch

from fused_ce import _device

from .backends import rerouted

POLICIES = ["cpu", "gpu", "gpu capturing", "gpu without mixed GEMM", "native cpu"]


def _mixed_addmm(self, a, b, out_dtype, *, beta=1, alpha=1, out):
    """As on a GPU, where torch refuses it under this flag."""
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation
    assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
    assert a.dtype == b.dtype != out_dtype == out.dtype == self.dtype
    assert not beta or len(out) > 1  # torch may take a lone row for a 16-bit bias
    return out.copy_(alpha * (a.float() @ b.float()) + (self if beta else 0))


@contextlib.contextmanager
def policy(name, **changes):
    """A "native cpu" multiplies in 16 bits, and "cpu" does not, whatever this machine can do."""
    if "gpu" in name:
        chosen = _device.POLICIES["cuda"]._replace(
            is_capturing=lambda: "capturing" in name,
            has_mixed_gemm=lambda device, dtype: "without" not in name,
        )
    else:
        chosen = _device.POLICIES["cpu"]
    changes = {"few_elements": _device.POLICIES["cpu"].few_elements} | changes
    with (
        rerouted(mock.patch.dict(_device.POLICIES, cpu=chosen._replace(**changes))),
        mock.patch.object(_device, "_onednn_multiplies", lambda dtype: "native" in name),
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


# These only describe or allocate memory, or wrap an operation that is counted.
_FREE = re.compile(
    r"aten::(_?(new_)?empty.*|as_strided|view.*|_unsafe_view|_?reshape.*|slice|select|narrow|split.*"
    r"|unbind|(un)?squeeze|expand.*|permute|t|transpose|numpy_T|alias|detach_?|resolve_.*|resize_"
    r"|result_type|lift_fresh|to|contiguous|flatten|set_|is_nonzero|set_data|_has_compatible.*)"
)


@contextlib.contextmanager
def launches():
    """Collects the operations that would each be one launch or copy on a GPU, with their shapes."""
    found = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield found

    def is_launch(event):
        is_kernel = re.match(r"fused_ce\w*::(?!linear_)", event.name)
        return is_kernel or (event.name.startswith("aten::") and not _FREE.fullmatch(event.name))

    for event in profile.function_events:
        parent = event.cpu_parent
        while parent is not None and not is_launch(parent):
            parent = parent.cpu_parent
        if is_launch(event) and parent is None:
            found.append((event.name, event.input_shapes))
