"""A run's JSON, and the table and plot made from it."""

import datetime
import json
import os
import platform
import re
import statistics
import subprocess
from pathlib import Path
from typing import Any

import torch

import fused_ce
from fused_ce._kernels import native

FORMAT = 1
Run = dict[str, Any]


def environment(device: torch.device) -> dict[str, Any]:
    probe = torch.zeros(1, 2, device=device)
    backend = fused_ce.explain(probe, probe[:, 0].long()).backend
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        hardware = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    describe = subprocess.getstatusoutput("git describe --always --dirty")
    return {
        "hardware": hardware,
        "backend": f"cpu ({native.instruction_set()})" if backend == "cpu" else backend,
        "fused_ce": fused_ce.__version__,
        "commit": "unknown" if describe[0] else describe[1],
        "torch": torch.__version__,
        "python": platform.python_version(),
        "torch_huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "date": datetime.date.today().isoformat(),
    }


def save(run: Run, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format": FORMAT, **run}, indent=1, ensure_ascii=False)
    samples_on_one_line = re.sub(r"\[[\d\s.,e-]+\]", lambda m: json.dumps(json.loads(m[0])), text)
    path.write_text(samples_on_one_line + "\n", encoding="utf-8")


def load(path: Path) -> Run:
    run = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise ValueError(f"{path} is not a benchmark result of format {FORMAT}")
    return run


def _baseline(case: dict[str, Any]) -> float | None:
    for name in ("eager", "loss_parallel"):
        if samples := case["results"].get(name, {}).get("step_ms"):
            return statistics.median(samples)
    return None


def _row(case: dict[str, Any], result: dict[str, Any], copy_rate: float) -> list[str]:
    def bandwidth(passes: int, ms: float) -> list[str]:
        moved = passes * case["logits_bytes"] + min(2, max(1, passes - 1)) * case["other_bytes"]
        rate = moved / ms * 1000
        return [f"{rate / 1e9:.1f}", f"{rate / copy_rate:.0%}"] if moved else ["", ""]

    cells = ["", "", ""]
    if "forward_ms" in result:
        forward = statistics.median(result["forward_ms"])
        cells = [f"{forward:.4g}", *bandwidth(1, forward)]
    samples, baseline = result["step_ms"], _baseline(case)
    step = statistics.median(samples)
    cells += [f"{step:.4g}", f"{(max(samples) - min(samples)) / step:.0%}"]
    cells += [*bandwidth(result["passes"], step), f"{case['positions'] / step * 1000:.3g}"]
    return [
        *cells,
        f"{result['peak_bytes'] / 2**20:.1f}",
        f"{baseline / step:.2f}×" if baseline else "",
        *([f"{statistics.median(result['wall_ms']):.4g}"] if "wall_ms" in result else []),
    ]


def table(run: Run) -> str:
    copy_rate = run["copy_bytes_per_second"]
    lines = [", ".join(f"{key}: {value}" for key, value in run["environment"].items())]
    lines.append(f"Copy bandwidth: {copy_rate / 1e9:.1f} GB/s. A step is forward plus backward.")
    header = "fwd ms|GB/s|of copy|step ms|spread|GB/s|of copy|tokens/s|peak MiB|speed-up".split("|")  # noqa: SIM905
    if any("wall_ms" in result for case in run["cases"] for result in case["results"].values()):
        header.append("wall ms")
    for case in run["cases"]:
        lines += [
            "",
            f"{case['suite']}: {case['name']}",
            " " * 20 + "".join(f"{h:>9}" for h in header),
        ]
        for name, result in case["results"].items():
            ok = result["status"] == "ok"
            text = (
                "".join(f"{c:>9}" for c in _row(case, result, copy_rate))
                if ok
                else result["status"]
            )
            lines.append(f"  {name:18}{text}")
    return "\n".join(lines)


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = [case for case in run["cases"] if _baseline(case)]
    points: dict[str, list[tuple[float, int]]] = {}
    for row, case in enumerate(cases):
        for name, result in case["results"].items():
            if result["status"] == "ok" and name not in ("eager", "loss_parallel"):
                speedup = (_baseline(case) or 0) / statistics.median(result["step_ms"])
                points.setdefault(name, []).append((speedup, row))
    figure = Figure((11, 2 + 0.3 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for name, pairs in points.items():
        axes.scatter(*zip(*pairs, strict=True), label=name, marker="o" if "fused" in name else "x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set(
        xlabel="speed-up over eager torch, forward plus backward",
        title=run["environment"]["hardware"],
    )
    if points:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)
