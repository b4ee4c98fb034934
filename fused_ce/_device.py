"""All that the Python layer does differently by device. Tests give the CPU a GPU's policy."""

import ctypes
import functools
import mmap
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from . import _compat


class Policy(NamedTuple):
    # Reading a value makes the host wait, so checks are assertions on the device.
    asynchronous: bool
    # Every chunk of the linear losses reads the weight and its gradient again, so chunks are large.
    chunk_bytes: int
    # Of a tile of the linear losses: it should stay in a CPU's cache, and repay a GPU's launches.
    tile_bytes: int
    # Of a float32 temporary in plain torch operations: it should fit a CPU's cache, and fill a GPU.
    block_elements: int
    # Up to this many logits, the torch backend's many small operations cost more than they save.
    few_elements: int = 1 << 18
    # Whether a lazy copy is sound. On a GPU, `record_stream` would pass over its memory.
    copies_on_write: bool = False
    # torch's exp goes to MKL, which on AMD processors takes three times as long as exp2.
    slow_exp: bool = False
    # The linear losses cut no temporary smaller than this: each piece costs calls of its own.
    least_scratch_bytes: int = 32 << 20
    # Whether GEMMs in this 16-bit dtype are faster than in float32.
    has_native_gemm: Callable[[torch.dtype], bool] = lambda dtype: True
    # The fastest GEMMs in a dtype want rows whose length is a multiple of this.
    gemm_alignment: Callable[[torch.dtype], int] = lambda dtype: 1
    # Whether a graph is being captured, in which the host cannot wait at all.
    is_capturing: Callable[[], bool] = lambda: False
    # Whether a GEMM on this 16-bit dtype can give float32.
    has_mixed_gemm: Callable[[torch.device, torch.dtype], bool] = lambda device, dtype: False


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return model[1] if model else platform.machine()


# Values of ONEDNN_MAX_CPU_ISA that leave oneDNN without instructions that multiply bfloat16.
_WITHOUT_BFLOAT16 = re.compile(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?")
_WITH_AMX_FLOAT16 = re.compile(r"|ALL|DEFAULT|.*AMX_FP16|AVX10_2.*AMX.*")


@functools.cache
def _onednn_multiplies(dtype: torch.dtype) -> bool:
    """On x86, oneDNN also takes a dtype that it can only emulate, more slowly than float32."""
    if not _compat.onednn_takes(dtype):
        return False
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    if dtype == torch.bfloat16:
        return _compat.cpu_has("avx512_bf16") and not _WITHOUT_BFLOAT16.fullmatch(limit)
    return _compat.cpu_has("amx_fp16") and bool(_WITH_AMX_FLOAT16.fullmatch(limit))


def _cpu_has_native_gemm(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and _onednn_multiplies(dtype) and bool(torch.backends.mkldnn.enabled)


def _cuda_has_mixed_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    if torch.version.hip:
        return not str(torch.backends.cuda.preferred_blas_library()).endswith(".Ck")
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)


POLICIES = {
    "cpu": Policy(
        asynchronous=False,
        chunk_bytes=256 << 20,
        tile_bytes=8 << 20,
        block_elements=1 << 19,
        copies_on_write=True,
        slow_exp=cpu_name().startswith("AMD "),
        least_scratch_bytes=256 << 10,
        has_native_gemm=_cpu_has_native_gemm,
        gemm_alignment=lambda dtype: 64 if _cpu_has_native_gemm(dtype) else 1,
    ),
    "cuda": Policy(
        asynchronous=True,
        chunk_bytes=1 << 30,
        tile_bytes=128 << 20,
        block_elements=1 << 24,
        gemm_alignment=lambda dtype: 64,
        is_capturing=torch.cuda.is_current_stream_capturing,
        has_mixed_gemm=_cuda_has_mixed_gemm,
    ),
}
_OTHER = Policy(
    asynchronous=True, chunk_bytes=256 << 20, tile_bytes=128 << 20, block_elements=1 << 24
)


def policy_for(device: torch.device) -> Policy:
    return POLICIES.get(device.type, _OTHER)


def in_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Asks Linux for them: a large CPU tensor is slow to fault in 4 KiB at a time."""
    if fresh.is_cpu and fresh.nbytes >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(fresh.data_ptr() & -mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


def is_autocast(device: torch.device) -> bool:
    kind = device.type  # slow to read
    # Dynamo in torch 2.11 cannot trace is_autocast_available.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


def product_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take this tensor, here and now."""
    if (
        tensor.dtype != torch.float64
        and _compat.may_autocast(tensor)
        and is_autocast(tensor.device)
    ):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
