"""Which losses are run in which layouts and dtypes."""

import itertools
from typing import NamedTuple

import torch

from ..._kernels import tuning
from ..backends import Backend
from . import losses
from .inputs import Layout, layouts

# Between them, they take each plan of the linear losses, and each form of GEMM.
_HEAD_LAYOUTS = [
    Layout("odd vocabulary", (61, 1003), features=16, chunk_size=24),
    Layout("aligned vocabulary", (64, 4096), features=16, chunk_size=24),
    Layout("few rows", (24, 2051), features=64),
    Layout("a row for each feature", (100, 4099), features=64),
    Layout("many rows", (300, 2051), features=64),
]


class Case(NamedTuple):
    loss: losses.Loss
    layout: Layout
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.loss.name}, {self.layout.name}, {self.dtype}"


def _multiprocessors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 1


def row_sizes(table: tuning.Table) -> list[int]:
    """The bytes of the longest row that each launch takes. The last has no bound."""
    bounds = [row["max_row_bytes"] for row in table[:-1]]
    return [*bounds, 2 * max(bounds, default=1 << 18)]


def launch_layout(
    row_bytes: int, dtype: str, device: torch.device, threads: int | None = None
) -> Layout:
    """Rows of about this size, with a head and a tail, and too many to be split over blocks.

    Given the `threads` that share a row, the rows are as few as that allows.
    """
    classes = max(2, row_bytes // tuning.DTYPES[dtype].itemsize - 1)
    # Short rows stay a whole number of vectors, or they would be staged whatever the table says.
    classes += classes < 32
    rows_each = min(2, 256 / threads) if threads else max(2, (1 << 16) // row_bytes)
    rows = int(_multiprocessors(device) * rows_each) + 1
    return Layout(f"launch for {row_bytes}-byte rows", (rows, classes))


def _combine(calls: list[losses.Loss], shapes: list[Layout], quick: bool) -> list[Case]:
    if not quick or not calls:
        return list(itertools.starmap(Case, itertools.product(calls, shapes, tuning.DTYPES)))
    cycle = itertools.cycle
    turns = zip(cycle(calls), cycle(shapes), cycle(tuning.DTYPES), strict=True)
    return list(itertools.starmap(Case, itertools.islice(turns, max(len(calls), len(shapes)))))


def _launches(backend: Backend, quick: bool, few_rows: bool) -> list[Case]:
    if not (loaded := backend.launch_tables()):
        return []
    calls = [losses.TWO_PASS, losses.PLAIN] if quick else losses.EACH_KERNEL
    cases = []
    for loss, (turn, (dtype, table)) in itertools.product(calls, enumerate(loaded.tables.items())):
        launches = list(zip(row_sizes(table), table, strict=True))
        for size, launch in launches[turn :: len(loaded.tables)] if quick else launches:
            threads = launch["two_pass_threads"] if few_rows else None
            cases.append(Case(loss, launch_layout(size, dtype, backend.device, threads), dtype))
    return cases


def plan(backend: Backend, quick: bool, few_rows: bool = False) -> list[Case]:
    """The sharded losses come last, since they need a process group."""
    from_logits = layouts(_multiprocessors(backend.device), few_rows)
    sharded = losses.SHARDED if hasattr(torch.distributed, "HashStore") else []  # not on Windows
    return [
        *_combine(losses.FROM_LOGITS, from_logits, quick),
        *_launches(backend, quick, few_rows),
        *_combine(losses.FROM_HIDDEN_STATES, _HEAD_LAYOUTS, quick),
        *_combine(sharded, _HEAD_LAYOUTS, quick),
    ]
