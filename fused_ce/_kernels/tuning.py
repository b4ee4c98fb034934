"""The CUDA kernels' launch tables: the built-in one, and those that `fused-ce tune` saves.

Every function that takes a backend needs that backend's library loaded.
"""

import functools
import json
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

FORMAT = 1
# In the operators' order, which is that of csrc/cuda/launch_table.h.
COLUMNS = (
    "max_row_bytes",
    "forward_threads",
    "backward_threads",
    "two_pass_threads",
    "two_pass_shared_kib",
)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ANY_BYTES = 2**63 - 1

Row = dict[str, int]
Table = list[Row]


class Loaded(NamedTuple):
    tables: dict[str, Table]  # by dtype
    source: Path | None = None  # None for the built-in table
    refusal: str | None = None  # why a saved table is ignored


def has_table(backend: str) -> bool:
    return hasattr(torch.ops.fused_ce, f"{backend}_default_launch_table")


def default_table(backend: str) -> Table:
    flat = getattr(torch.ops.fused_ce, f"{backend}_default_launch_table")()
    rows = (flat[start : start + len(COLUMNS)] for start in range(0, len(flat), len(COLUMNS)))
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def set_table(backend: str, device: torch.device, dtype: str, table: Table) -> None:
    """An empty table restores the built-in one. The library refuses an invalid one."""
    index = device.index if device.type == "cuda" else -1
    flat = [row[column] for row in table for column in COLUMNS]
    operator = getattr(torch.ops.fused_ce, f"{backend}_set_launch_table")
    operator(index, list(DTYPES).index(dtype), flat)


def gpu_model(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "host"


def path(device: torch.device) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    model = re.sub("[^a-z0-9]+", "-", gpu_model(device).lower())
    return cache / "fused_ce" / f"launch-{model}.json"


def save(device: torch.device, tables: dict[str, Table]) -> None:
    """In one step, so that a job that starts meanwhile reads a whole table."""
    text = json.dumps({"format": FORMAT, "gpu": gpu_model(device), "tables": tables}, indent=1)
    file = path(device)
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(f".{os.getpid()}.part")
    unfinished.write_text(text + "\n")
    unfinished.replace(file)


def _parse(text: str, model: str) -> dict[str, Table]:
    saved = json.loads(text)
    if saved["format"] != FORMAT:
        raise ValueError(f"it has format {saved['format']}, and this version reads {FORMAT}")
    if saved["gpu"] != model:
        raise ValueError(f"it was measured on {saved['gpu']}, not on {model}")
    tables = {dtype: saved["tables"][dtype] for dtype in DTYPES}
    for table in tables.values():
        if not table or any(set(row) != set(COLUMNS) for row in table):
            raise ValueError(f"its rows do not have the columns {', '.join(COLUMNS)}")
    return tables


@functools.cache
def load(backend: str, device: torch.device) -> Loaded:
    """Puts this GPU model's saved tables in force, if it has sound ones."""
    built_in, file = dict.fromkeys(DTYPES, default_table(backend)), path(device)
    if not os.path.exists(file):
        return Loaded(built_in)
    try:
        tables = _parse(file.read_text(), gpu_model(device))
        for dtype, table in tables.items():
            set_table(backend, device, dtype, table)
    except Exception as error:  # whatever the file holds, training goes on
        for dtype in DTYPES:
            set_table(backend, device, dtype, [])
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        refusal = f"{file} is ignored ({cause}). Delete it, or run `fused-ce tune`."
        warnings.warn(f"fused_ce is using its built-in launch table. {refusal}", stacklevel=1)
        return Loaded(built_in, refusal=refusal)
    return Loaded(tables, source=file)
