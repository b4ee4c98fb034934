"""A run's JSON, and the table made from it."""

import datetime
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._kernels import native
from .machine import Machine, hardware
from .measure import Record

FORMAT = 1
BASELINES = ("eager", "loss_parallel")
Run = dict[str, Any]
_CHECKOUT = Path(__file__).parents[2]


def _commit() -> str:
    if not (_CHECKOUT / ".git").exists() or not shutil.which("git"):
        return "unknown"
    describe = ["git", "-C", str(_CHECKOUT), "describe", "--always", "--dirty"]
    return subprocess.run(describe, capture_output=True, text=True).stdout.strip() or "unknown"


def environment(machine: Machine) -> Record:
    backend = machine.backend
    return {
        "hardware": hardware(machine.device),
        "backend": f"cpu ({native.instruction_set()})" if backend == "cpu" else backend,
        "fused_ce": __version__,
        "commit": _commit(),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "torch_huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "date": datetime.date.today().isoformat(),
    }


def save(run: Run, path: Path) -> None:
    text = json.dumps({"format": FORMAT, **run}, indent=1, ensure_ascii=False)
    samples_on_one_line = re.sub(r"\[[\d\s.,e-]+\]", lambda m: json.dumps(json.loads(m[0])), text)
    path.write_text(samples_on_one_line + "\n", encoding="utf-8")


def load(path: Path) -> Run:
    run = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise ValueError(f"{path} is not a benchmark result of format {FORMAT}")
    return run


def earlier_cases(path: Path, now: Record) -> list[Record]:
    """An earlier run's cases, which must be comparable with those of this one."""
    if not path.exists():
        return []
    run = load(path)
    for key in ("hardware", "backend", "torch", "torch_huge_pages"):
        if (then := run["environment"][key]) != now[key]:
            raise ValueError(f"{path} was measured with {key} {then}, and this run has {now[key]}")
    return run["cases"]


def step_ms(case: Record, *names: str) -> float | None:
    """The median step of the first of these contenders that was timed."""
    for name in names:
        if samples := case["results"].get(name, {}).get("step_ms"):
            return statistics.median(samples)
    return None


def _best_peer_ms(case: Record) -> float | None:
    """The fastest loss that is not ours, compiled torch included. A floor has no error."""
    peers = [
        name
        for name, result in case["results"].items()
        if not name.startswith(("fused", *BASELINES)) and result.get("error") is not None
    ]
    return min(filter(None, (step_ms(case, name) for name in peers)), default=None)


def _cells(case: Record, name: str, copy_rate: float) -> dict[str, str]:
    """The figures that a result has, by column."""
    result = case["results"][name]
    cells = {"peak MiB": f"{result['peak_bytes'] / 2**20:.1f}"}

    def add_time(column: str, ms: float, passes: int) -> None:
        cells[f"{column} ms"] = f"{ms:.4g}"
        if case["logits_bytes"]:
            others = min(2, max(1, passes - 1)) * case["other_bytes"]
            rate = (passes * case["logits_bytes"] + others) / ms * 1000
            cells[f"{column} GB/s"] = f"{rate / 1e9:.1f}"
            cells[f"{column} of copy"] = f"{rate / copy_rate:.0%}"

    for key, column, passes in (("forward", "fwd", 1), ("step", "step", result["passes"])):
        if samples := result.get(f"{key}_ms"):
            add_time(column, statistics.median(samples), passes)
        if busy := result.get(f"{key}_kernel_ms"):
            add_time(f"{column}-kernels", busy, passes)
    if samples := result.get("step_ms"):
        step = statistics.median(samples)
        if len(samples) > 1:
            cells["step spread"] = f"{(max(samples) - min(samples)) / step:.0%}"
        cells["step tokens/s"] = f"{case['positions'] / step * 1000:.3g}"
        if baseline := step_ms(case, *BASELINES):
            cells["speed-up"] = f"{baseline / step:.2f}×"
        if name.startswith("fused") and (peer := _best_peer_ms(case)):
            cells["speed-up over peers"] = f"{peer / step:.2f}×"
        if name.startswith("fused ") and (default := step_ms(case, "fused")):
            cells["speed-up over fused"] = f"{default / step:.2f}×"
        if floor := step_ms(case, case.get("floor", "")):
            cells["over floor"] = f"{step / floor:.2f}×"
    if samples := result.get("wall_ms"):  # in older runs, whose step left out the host
        cells["wall ms"] = f"{statistics.median(samples):.4g}"
    return cells


_COLUMNS = (
    *("fwd ms", "fwd GB/s", "fwd of copy"),
    *("step ms", "step spread", "step GB/s", "step of copy", "step tokens/s"),
    *("peak MiB", "speed-up", "speed-up over peers", "speed-up over fused"),
    *("over floor", "wall ms"),
    *("fwd-kernels ms", "fwd-kernels of copy", "step-kernels ms", "step-kernels of copy"),
)


def _case_table(case: Record, copy_rate: float) -> list[str]:
    good = [name for name, result in case["results"].items() if result["status"] == "ok"]
    rows = {name: _cells(case, name, copy_rate) for name in good}
    columns = [column for column in _COLUMNS if any(column in row for row in rows.values())]
    # A heading has two lines: its first word, and the rest.
    tops = {column: column.partition(" ")[0] for column in columns}
    bottoms = {column: column.partition(" ")[2] for column in columns}
    widths = {column: max(8, len(tops[column]), len(bottoms[column])) for column in columns}

    def line(name: str, cells: dict[str, str]) -> str:
        padded = (cells.get(column, "").rjust(widths[column]) for column in columns)
        return f"  {name:18}{' '.join(padded)}".rstrip()

    launches = {None: "", False: ", built-in launch table", True: ", tuned"}[case.get("tuned")]
    lines = ["", f"{case['suite']}: {case['name']}{launches}", line("", tops), line("", bottoms)]
    for name, result in case["results"].items():
        lines.append(line(name, rows[name]) if name in rows else f"  {name:18}{result['status']}")
    return lines


def table(run: Run) -> str:
    copy_rate = run["copy_bytes_per_second"]
    lines = [", ".join(f"{key}: {value}" for key, value in run["environment"].items())]
    lines.append(f"Copy bandwidth: {copy_rate / 1e9:.1f} GB/s. A step is forward plus backward.")
    for case in run["cases"]:
        lines += _case_table(case, copy_rate)
    return "\n".join(lines)
