"""Products of 16-bit matrices with float32 results."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from .._device import policy_for

# Of an operand that is widened: large enough for an efficient GEMM.
_LEAST_BLOCK_ELEMENTS = 1 << 21
_flag_lock = threading.Lock()


@contextlib.contextmanager
def _float32_accumulation() -> Iterator[None]:
    """torch refuses a float32 result while float16 accumulation is allowed."""
    flags = torch.backends.cuda.matmul
    with _flag_lock:
        allowed, flags.allow_fp16_accumulation = flags.allow_fp16_accumulation, False
        try:
            yield
        finally:
            flags.allow_fp16_accumulation = allowed


def _spans(size: int, width: int, device: torch.device) -> list[slice]:
    elements = max(_LEAST_BLOCK_ELEMENTS, policy_for(device).block_elements)
    step = max(1, elements // max(1, width))
    return [slice(begin, begin + step) for begin in range(0, max(1, size), step)]


def multiply(a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """Writes or adds a @ b to `out`, with no rounding to a narrower dtype on the way."""
    if out.dtype == a.dtype:
        out.addmm_(a, b) if accumulate else torch.mm(a, b, out=out)
    elif policy_for(a.device).has_mixed_gemm(a.device, a.dtype):
        with _float32_accumulation():
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
    else:
        _multiply_widened(a, b, out, accumulate)


def _multiply_widened(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Cuts the longest dimension, which is the classes, so that the wide copies stay small."""
    (m, k), n, wide = a.shape, b.shape[1], out.dtype
    if k >= max(m, n):
        for i, at in enumerate(_spans(k, max(m, n), a.device)):
            multiply(a[:, at].to(wide), b[at].to(wide), out, accumulate or i > 0)
    elif m >= n:
        b = b.to(wide)
        for at in _spans(m, k, a.device):
            multiply(a[at].to(wide), b, out[at], accumulate)
    else:
        a = a.to(wide)
        for at in _spans(n, k, a.device):
            multiply(a, b[:, at].to(wide), out[:, at], accumulate)


def add_rows(matrix: Tensor, out: Tensor) -> None:
    """Adds the sum of the rows. In blocks, since a CPU widens all that it is about to sum."""
    for at in _spans(matrix.shape[1], len(matrix), matrix.device):
        out[at] += matrix[:, at].sum(0, dtype=out.dtype)
