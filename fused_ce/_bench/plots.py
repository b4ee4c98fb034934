"""A run's two pictures: every case, and a handful for a first look. They need matplotlib."""

import itertools
import re
from pathlib import Path

from .measure import Record
from .report import BASELINES, Run, step_ms

# Each is the first case whose "suite: name" matches, on a CPU or on a GPU.
_HIGHLIGHTS = {
    "A small batch": r"loss: 128×10 ",
    "Image classes": r"loss: \d{5,}×1000 ",
    "Segmentation": r"layouts: .* contiguous",
    "Language model": r"loss: \d{3,}×128256 ",
    "Distillation": r"language: .* KL",
    "Head and loss": r"linear: ",
}
_BARS = {
    "eager": ("torch", "#c3c7cc"),
    "compiled": ("torch.compile", "#7d8590"),
    "fused": ("fused_ce", "#0969da"),
}


def _draw_every_case(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = [case for case in run["cases"] if step_ms(case, *BASELINES)]
    points: dict[str, list[tuple[float, int]]] = {}
    for row, case in enumerate(cases):
        for name in case["results"]:
            if name not in BASELINES and (step := step_ms(case, name)):
                points.setdefault(name, []).append(((step_ms(case, *BASELINES) or 0) / step, row))
    figure = Figure((12, 2 + 0.3 * len(cases)), layout="constrained")
    axes = figure.subplots()
    # There are more contenders than colours, so the others differ in shape too.
    shapes = itertools.cycle("x+1|2")
    for name, pairs in points.items():
        marker = "o" if name.startswith("fused") else next(shapes)
        axes.scatter(*zip(*pairs, strict=True), label=name, marker=marker)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(cases)), [f"{case['suite']}: {case['name']}" for case in cases])
    axes.set_ylim(len(cases), -1)
    axes.grid(alpha=0.3)
    axes.set(
        xlabel="speed-up over eager torch, forward plus backward",
        title=run["environment"]["hardware"],
    )
    if points:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)


def highlights(run: Run) -> dict[str, Record]:
    """By title, those of the chosen cases that this run has timed in all three ways."""
    timed = [case for case in run["cases"] if all(step_ms(case, name) for name in _BARS)]
    found = {
        title: [case for case in timed if re.match(pattern, f"{case['suite']}: {case['name']}")]
        for title, pattern in _HIGHLIGHTS.items()
    }
    return {title: cases[0] for title, cases in found.items() if cases}


def _draw_highlights(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = highlights(run)
    figure = Figure((8.5, 1 + 0.72 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for row, case in enumerate(cases.values()):
        times = {name: step_ms(case, name) or 0 for name in _BARS}
        for place, (name, (legend, colour)) in enumerate(_BARS.items()):
            length, ours = times[name] / max(times.values()), name == "fused"
            bar = axes.barh(row + 0.26 * (place - 1), length, 0.24, color=colour)
            bar.set_label(None if row else legend)
            text = f"{float(f'{times[name]:.3g}'):g} ms"
            text += f", {times['eager'] / times[name]:.1f}× torch's speed" * ours
            weight = "bold" if ours else "normal"
            axes.bar_label(bar, [text], padding=4, fontsize=9, fontweight=weight)
    names = [f"{title}\n{' '.join(case['name'].split()[:2])}" for title, case in cases.items()]
    axes.set_yticks(range(len(cases)), names)
    axes.set(xticks=[], xlim=(0, 1.3), ylim=(len(cases) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    figure.suptitle("Time for forward plus backward: shorter is better")
    figure.supxlabel(run["environment"]["hardware"], fontsize=9)
    figure.savefig(path, dpi=110)


def draw(run: Run, beside: Path) -> list[Path]:
    """Returns the pictures. A run with none of the highlights gets only the first."""
    files = [beside.with_suffix(".png")]
    _draw_every_case(run, files[0])
    if highlights(run):
        files.append(beside.with_name(f"{beside.stem}-highlights.png"))
        _draw_highlights(run, files[1])
    return files
