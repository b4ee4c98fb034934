"""Times every launch shape of the CUDA kernels, and refills their launch table."""

import argparse
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import fused_ce

from .measure import seconds

TABLE = Path(__file__).parents[3] / "csrc/cuda/launch_table.h"
_ROW = re.compile(r"^    \{ *(\w+),.*\},$", re.MULTILINE)
# None, then the most that lets 28, 7, 4, 2 and 1 blocks share a Hopper multiprocessor.
SHARED_KIB = (0, 5, 28, 54, 110, 224)
LARGEST_ROW_BYTES = 1 << 19


class Trial(NamedTuple):
    seconds: float
    threads: int
    shared_kib: int


class Best(NamedTuple):
    forward: Trial
    backward: Trial
    from_cache: Trial  # two passes, the second from the L2 cache
    from_shared: Trial  # two passes, with as much of the row as fits in shared memory


def sweep_row(row_bytes: int, total_bytes: int, backend: str, device: torch.device) -> Best:
    shape = (total_bytes // row_bytes, row_bytes // 2)
    x = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 3).requires_grad_()
    target = torch.randint(shape[1], shape[:1], device=device)
    force = getattr(torch.ops.fused_ce, f"{backend}_force_tuning")
    one = torch.ones((), device=device)

    def loss(**hint: Any) -> torch.Tensor:
        with fused_ce.use_backend(backend):
            return fused_ce.cross_entropy(
                x, target, reduction="sum", out_dtype=torch.float32, **hint
            )

    def fastest(action: Callable[[], Any], sizes: tuple[int, ...] = (0,)) -> Trial:
        trials = []
        for threads in (2**n for n in range(11) if row_bytes / 4096 <= 2**n <= row_bytes / 16):
            for kib in sizes:
                force(threads, kib)
                action()
                time = statistics.median(seconds(action, 2, device) for _ in range(5))
                trials.append(Trial(time, threads, kib))
        force(0, 0)
        return min(trials)

    saved = loss()
    return Best(
        fastest(loss),
        fastest(lambda: torch.autograd.grad(saved, x, one, retain_graph=True)),
        fastest(lambda: loss(expected_grad=one)),
        fastest(lambda: loss(expected_grad=one), SHARED_KIB[1:]),
    )


def row_sizes(table: str) -> list[int]:
    return [int(bound) if bound.isdigit() else LARGEST_ROW_BYTES for bound in _ROW.findall(table)]


def refill(table: str, found: list[Best], hardware: str) -> str:
    rows = iter(found)

    def line(old: re.Match[str]) -> str:
        best = next(rows)
        two_pass = min(best.from_cache, best.from_shared)
        threads = "".join(f"{t.threads:5}," for t in (best.forward, best.backward, two_pass))
        return f"    {{{old[1]:>9},{threads}{two_pass.shared_kib:4}}},"

    return re.sub("Measured on: .*", f"Measured on: {hardware}.", _ROW.sub(line, table))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"replace {TABLE.name}")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    table, total = TABLE.read_text(), 1 << 29
    sizes = row_sizes(table)
    found = [sweep_row(size, total, "cuda", torch.device("cuda")) for size in tqdm(sizes)]

    print("The fastest launch of each pass: GB/s (threads per row, shared KiB)")
    print(f"{'row bytes':>9}" + "".join(f"{name:>20}" for name in Best._fields))
    for size, best in zip(sizes, found, strict=True):
        rates = [
            passes * total / t.seconds / 1e9 for passes, t in zip((1, 2, 2, 2), best, strict=True)
        ]
        cells = [f"{r:.0f} ({t.threads}, {t.shared_kib})" for r, t in zip(rates, best, strict=True)]
        print(f"{size:9}" + "".join(f"{cell:>20}" for cell in cells))
    table = refill(table, found, torch.cuda.get_device_name())
    if options.write:
        TABLE.write_text(table)
    print(f"Wrote {TABLE}; now rebuild." if options.write else table)


if __name__ == "__main__":
    main()
