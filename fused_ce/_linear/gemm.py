"""Matrix products that are summed in at least float32, by the fastest way that the device has."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from .._device import policy_for

# Tiles of this size make an efficient GEMM on a CPU. Larger ones only leave its cache.
_TILE_ELEMENTS = 1 << 22
# With so few rows, a CPU's dot products in 16 bits take less time than widening the weight does.
_FEW_ROWS = 4
# From this many times the alignment, padding adds at most 3% to a row.
_LEAST_ALIGNED_BLOCKS = 32
_FLOAT16_SHORTCUTS = ("allow_fp16_accumulation", "allow_fp16_reduced_precision_reduction")
_flag_lock = threading.Lock()


def spans(size: int, step: int) -> list[slice]:
    """Cuts `size` into pieces of at most `step`, at round numbers. Nothing is one empty piece."""
    if step >= size:
        return [slice(0, size)]
    step = max(1, step) if step < 64 else step // 64 * 64
    return [slice(begin, min(size, begin + step)) for begin in range(0, size, step)]


def _alignment(classes: int, device: torch.device, dtype: torch.dtype) -> int:
    alignment = policy_for(device).gemm_alignment(dtype)
    return alignment if classes >= alignment * _LEAST_ALIGNED_BLOCKS else 1


def padded_width(classes: int, device: torch.device, dtype: torch.dtype) -> int:
    """The stride at which rows of logits stay aligned."""
    alignment = _alignment(classes, device, dtype)
    return -(-classes // alignment) * alignment


def class_spans(classes: int, device: torch.device, dtype: torch.dtype) -> list[slice]:
    """The odd last classes, if any, and the aligned ones. That way the weight needs no padding."""
    aligned = classes - classes % _alignment(classes, device, dtype)
    return [slice(aligned, classes)] * (aligned < classes) + [slice(0, aligned)]


def class_tiles(classes: int, width: int, device: torch.device, dtype: torch.dtype) -> list[slice]:
    """Of at most this width. If there are several, the odd last classes have one of their own."""
    *odd, aligned = class_spans(classes, device, dtype)
    return [slice(0, classes)] if width >= classes else spans(aligned.stop, width) + odd


def is_rounded(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is copied for a GEMM in `dtype`. A narrower one is widened in tiles instead."""
    return weight.dtype != dtype and not (weight.itemsize == 2 and dtype == torch.float32)


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether operands in this dtype are best multiplied as they are."""
    return dtype.itemsize > 2 or policy_for(device).has_native_gemm(dtype)


@contextlib.contextmanager
def _float32_accumulation() -> Iterator[None]:
    """Scaled sums would overflow float16, and torch refuses a float32 result beside one flag."""
    flags = torch.backends.cuda.matmul
    with _flag_lock:
        allowed = [name for name in _FLOAT16_SHORTCUTS if getattr(flags, name)]
        try:
            for name in allowed:
                setattr(flags, name, False)
            yield
        finally:
            for name in allowed:
                setattr(flags, name, True)


def multiply(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scratch: int,
    *,
    start: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    may_round: bool = False,
) -> None:
    """out = start + alpha * a @ b, with temporaries of at most `scratch` bytes.

    `start` is a row or `out` itself, and `alpha` may be a column. With `may_round`, a product of
    bfloat16 operands may be rounded to bfloat16 on its way to a float32 `out`.
    """
    if a.dtype != b.dtype:
        return _multiply_in_tiles(a, b, out, scratch, start, alpha)
    native, is_number = is_native(a.device, a.dtype), not isinstance(alpha, Tensor)
    if is_number and out.dtype == a.dtype:
        if native or (len(a) <= _FEW_ROWS and a.stride(1) == b.stride(0) == 1):
            return _one_gemm(a, b, out, start, float(alpha))
    elif native:
        mixed = a.dtype.itemsize == 2 and policy_for(a.device).has_mixed_gemm(a.device, a.dtype)
        # torch may give a lone row to cuBLASLt as a bias, which it cannot add in float32.
        if mixed and is_number and out.dtype == torch.float32 and (start is None or len(out) > 1):
            return _one_gemm(a, b, out, start, float(alpha))
        if mixed or a.dtype.itemsize > 2 or (may_round and a.dtype == torch.bfloat16):
            dtype = torch.float32 if mixed else a.dtype
            return _multiply_in_tiles(a, b, out, scratch, start, alpha, dtype)
    return _multiply_in_tiles(a, b, out, scratch, start, alpha)


def _one_gemm(a: Tensor, b: Tensor, out: Tensor, start: Tensor | None, alpha: float) -> None:
    if out.dtype != a.dtype:
        if start is not None and start is not out:
            out.copy_(start)
        with _float32_accumulation():
            beta = int(start is not None)
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    elif start is None and alpha == 1:
        torch.mm(a, b, out=out)
    else:
        addend, beta = (out, 0) if start is None else (start, 1)
        scaled = a.dtype == torch.float16 and alpha != 1
        with _float32_accumulation() if scaled else contextlib.nullcontext():
            torch.addmm(addend, a, b, beta=beta, alpha=alpha, out=out)


def _tile_elements(scratch: int, device: torch.device) -> int:
    return min(max(scratch // 4, 4096), max(_TILE_ELEMENTS, policy_for(device).block_elements))


def _halved(size: int) -> int:
    return -(-size // 128) * 64 if size > 64 else -(-size // 2)


def _multiply_in_tiles(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scratch: int,
    start: Tensor | None,
    alpha: float | Tensor,
    dtype: torch.dtype | None = None,
) -> None:
    """For a GEMM that gives its product in `dtype`, and cannot finish it. With none, the operands
    are widened, in tiles that are near to cubes: those have the most work for what is copied."""
    m, n, k = whole = [len(a), b.shape[1], len(b)]
    # A CPU widens a 16-bit product to add it.
    while (2 * m * n if dtype else m * k + k * n + m * n) > _tile_elements(scratch, a.device):
        if not dtype and k > max(m, n):
            k = _halved(k)
        else:
            m, n = (_halved(m), n) if m >= n else (m, _halved(n))
    row_spans, column_spans, inner_spans = map(spans, whole, (m, n, k))
    for rows, columns in itertools.product(row_spans, column_spans):
        product = torch.empty_like(out[rows, columns], dtype=dtype or torch.float32)
        for inner in inner_spans:
            left, right = (x if dtype else x.float() for x in (a[rows, inner], b[inner, columns]))
            _one_gemm(left, right, product, product if inner.start else None, 1.0)
            del left, right  # before the next are made
        if isinstance(alpha, Tensor) or alpha != 1:
            factor = alpha[rows] if isinstance(alpha, Tensor) and alpha.dim() else alpha
            product = product.to(torch.promote_types(product.dtype, torch.float32)).mul_(factor)
        if start is out:
            out[rows, columns].add_(product)
        else:
            out[rows, columns] = product if start is None else product.add_(start[columns])
        del product
