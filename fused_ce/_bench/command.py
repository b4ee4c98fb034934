"""Times the fused losses against torch and its peers, and writes a table, JSON and plots.

A whole run takes about 20 minutes on two CPU cores; `--suite quick` takes seconds.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import torch

from .. import explain, use_backend
from .._kernels import tuning
from .._kernels.choice import why_missing
from . import linear_cases, logits_cases, parallel, plots, report, small_cases
from .machine import Machine, copy_bandwidth, default_device
from .measure import Case, run_case, trace_case

SUITES = {
    "quick": logits_cases.quick,
    "headline": logits_cases.headline,
    "loss": logits_cases.loss,
    "linear": linear_cases.linear,
    "evaluation": linear_cases.evaluation,
    "bfloat16": linear_cases.bfloat16,
    "small": small_cases.small,
    "layouts": logits_cases.layouts,
    "language": logits_cases.language,
    "policy": linear_cases.policy,
    "distillation": linear_cases.distillation,
    "trl": linear_cases.trl,
    "fallback": logits_cases.fallback,
    "scaling": logits_cases.scaling,
}
USUAL_SUITES = [name for name in SUITES if name not in ("quick", "headline")]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=[*SUITES, "parallel"], help="default: all but the first two")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    add("--backend", help="default: the one that a call would get")
    add("--match", default="", help="only cases whose name holds this, such as 1024x50257")
    add("--contender", nargs="+", help="only these, such as fused eager")
    add("--rounds", type=positive, default=9, help="samples of each contender")
    add("--shrink", type=positive, default=1, help="divide large sizes by this, to save memory")
    add("--out", type=Path, default=Path("out/bench.json"), help="the plots go beside it")
    add("--append", action="store_true", help="keep the cases in --out that are not run again")
    add("--show", type=Path, help="print a saved run's table, and measure nothing")
    add("--plot", type=Path, help="draw a saved run's plots beside it, and measure nothing")


def _machine(options: argparse.Namespace) -> Machine:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch sees no GPU")
    device = torch.device("cpu") if options.device == "cpu" else default_device()
    probe = torch.zeros(1, 2, device=device)
    backend = options.backend or explain(probe, probe[:, 0].long()).backend
    with use_backend(backend):
        if cause := why_missing(backend, device):
            raise ValueError(f"the {backend} backend is missing: {cause}")
    return Machine(device, backend, options.shrink)


def _cases(options: argparse.Namespace, machine: Machine) -> list[Case]:
    chosen = [SUITES[name] for name in options.suite or USUAL_SUITES if name != "parallel"]
    cases = [case for suite in chosen for case in suite(machine)]
    for case in cases if options.contender else []:
        case.contenders = {k: v for k, v in case.contenders.items() if k in options.contender}
    match = options.match.replace("×", "x")
    return [case for case in cases if case.contenders and match in case.name.replace("×", "x")]


def _measure(cases: list[Case], machine: Machine, run: report.Run, rounds: int, out: Path) -> None:
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.suite}: {case.name}", file=sys.stderr, flush=True)
        try:
            # Backward runs on autograd's threads, as it does for users who force no backend.
            with use_backend(machine.backend), torch.autograd.set_multithreading_enabled(True):
                record = run_case(case, machine, rounds)
        except torch.OutOfMemoryError:
            results = {name: {"status": "out of memory"} for name in case.contenders}
            record = {"suite": case.suite, "name": case.name, "results": results}
        if tuning.has_table(machine.backend):
            record["tuned"] = bool(tuning.load(machine.backend, machine.device).source)
        run["cases"].append(record)
        report.save(run, out)  # so that even a killed run is not lost
    if machine.gpu:  # last, because the profiler slows every later launch
        print("Tracing the kernels", file=sys.stderr, flush=True)
        for case, record in zip(cases, run["cases"][-len(cases) :], strict=False):
            with use_backend(machine.backend), contextlib.suppress(torch.OutOfMemoryError):
                trace_case(case, machine, record)
            report.save(run, out)


def _draw(saved: Path) -> bool:
    try:
        files = plots.draw(report.load(saved), saved)
    except ImportError as error:
        print(f"There is no plot ({error}): `pip install matplotlib`.")
        return False
    print(f"Drew {' and '.join(map(str, files))}")
    return True


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """Returns 1 if one of our own contenders fails."""
    try:
        if options.show:
            print(report.table(report.load(options.show)))
        if options.plot:
            return 0 if _draw(options.plot) else 1
        if options.show:
            return 0
        machine = _machine(options)
        cases = _cases(options, machine)
        everything = not (options.suite or options.match or options.contender or machine.gpu)
        on_two_ranks = everything or "parallel" in (options.suite or ())
        if not cases and not on_two_ranks:
            raise ValueError("no case and contender match")
        environment = report.environment(machine)
        earlier = report.earlier_cases(options.out, environment) if options.append else []
        options.out.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    again = {(case.suite, case.name) for case in cases}
    earlier = [case for case in earlier if (case["suite"], case["name"]) not in again]
    earlier = [case for case in earlier if not (on_two_ranks and case["suite"] == "parallel")]
    records, copy_rate = earlier.copy(), copy_bandwidth(machine)
    whole = {"environment": environment, "copy_bytes_per_second": copy_rate, "cases": records}
    try:
        _measure(cases, machine, whole, options.rounds, options.out)
        if on_two_ranks:
            records.append(parallel.run(options.rounds, options.shrink))
    finally:
        report.save(whole, options.out)
        new = records[len(earlier) :]
        print(report.table(whole | {"cases": new}))
        print(f"\nWrote {options.out}")
        _draw(options.out)
    ours = [r for case in new for name, r in case["results"].items() if name.startswith("fused")]
    return int(any(result["status"].startswith("failed") for result in ours))
