"""Which losses are run in which layouts and dtypes."""

import itertools
from typing import NamedTuple

import torch

from ..._kernels import tuning
from ..backends import Backend
from . import losses
from .inputs import Layout, layouts

_HEAD_LAYOUTS = [Layout("odd vocabulary", (61, 1003)), Layout("aligned vocabulary", (64, 4096))]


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


def launch_layout(row_bytes: int, dtype: str, device: torch.device) -> Layout:
    """Rows of about this size, with a head and a tail, and too many to be split over blocks."""
    classes = max(2, row_bytes // tuning.DTYPES[dtype].itemsize - 1)
    # Short rows stay a whole number of vectors, or they would be staged whatever the table says.
    classes += classes < 32
    rows = _multiprocessors(device) * max(2, (1 << 16) // row_bytes) + 1
    return Layout(f"launch for {row_bytes}-byte rows", (rows, classes))


def _combine(calls: list[losses.Loss], shapes: list[Layout], quick: bool) -> list[Case]:
    if not quick:
        return list(itertools.starmap(Case, itertools.product(calls, shapes, tuning.DTYPES)))
    cycle = itertools.cycle
    turns = zip(cycle(calls), cycle(shapes), cycle(tuning.DTYPES), strict=True)
    return list(itertools.starmap(Case, itertools.islice(turns, max(len(calls), len(shapes)))))


def _launches(backend: Backend, quick: bool) -> list[Case]:
    if not (loaded := backend.launch_tables()):
        return []
    calls = [losses.TWO_PASS, losses.PLAIN] if quick else losses.EACH_KERNEL
    return [
        Case(loss, launch_layout(size, dtype, backend.device), dtype)
        for loss in calls
        for turn, (dtype, table) in enumerate(loaded.tables.items())
        for size in (row_sizes(table)[turn :: len(loaded.tables)] if quick else row_sizes(table))
    ]


def plan(backend: Backend, quick: bool) -> list[Case]:
    """The sharded losses come last, since they need a process group."""
    return [
        *_combine(losses.FROM_LOGITS, layouts(_multiprocessors(backend.device)), quick),
        *_launches(backend, quick),
        *_combine(losses.FROM_HIDDEN_STATES, _HEAD_LAYOUTS, quick),
        *_combine(losses.SHARDED * torch.distributed.is_available(), _HEAD_LAYOUTS, quick),
    ]
