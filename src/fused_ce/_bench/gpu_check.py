"""The whole GPU check, unattended, in under ten minutes: build, tests, sanitizers, benchmark.

A step that fails or runs out of time does not stop the rest. With no GPU this is a rehearsal.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.cpp_extension import CUDA_HOME

ROOT = Path(__file__).parents[3]
TOTAL_SECONDS = 570
SANITIZED = "cuda and (every_launch_shape or any_number_of_classes or many_positions or inplace)"
# Triton takes a second for each of over a thousand variants, so tests by dtype run for one.
TRITON = "triton and not dtype0 and not dtype2"


class Step(NamedTuple):
    name: str
    limit: float  # seconds; the last step gets what the others leave
    command: list[str]


def steps(out: Path) -> list[Step]:
    python, gpu = sys.executable, torch.cuda.is_available()
    pytest = [python, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    # A worker may hold 4 GiB.
    fit = torch.cuda.get_device_properties(0).total_memory >> 32 if gpu else 1
    workers = max(1, min(fit, os.cpu_count() or 1))
    tool = shutil.which("compute-sanitizer") or f"{CUDA_HOME}/bin/compute-sanitizer"
    # Without torch's allocator cache, each tensor has bounds that memcheck can see.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, "--error-exitcode=1"]
    sanitizer += ["--kernel-name", "kns=fused_ce", "--target-processes", "all"]
    sanitized = [*pytest, f"-n{workers}", "-k", SANITIZED]
    build = ["env", "FUSED_CE_REQUIRE_CUDA=1", python, "setup.py", "build_ext", "--inplace"]
    bench = [python, "-m", "bench", "--rounds=5", f"--out={out / 'bench.json'}"]
    return [
        Step("build", 100 if gpu else 400, build),
        Step("backends", 30, [python, "-m", "fused_ce"]),
        Step("cuda", 110, [*pytest, f"-n{workers}", "-k", "not triton"]),
        Step("triton", 110, [*pytest, f"-n{workers}", "-k", TRITON]),
        Step("memcheck", 45, [*sanitizer, "--tool=memcheck", *sanitized]),
        Step("racecheck", 45, [*sanitizer, "--tool=racecheck", *sanitized]),
        Step("benchmark", TOTAL_SECONDS, bench if gpu else [*bench, "--suite=quick"]),
    ]


def run_all(plan: list[Step], out: Path) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    deadline, lines, passed = time.monotonic() + TOTAL_SECONDS, [], True
    for name, limit, command in plan:
        began, log = time.monotonic(), out / f"{name}.log"
        allowed = max(1, min(limit, deadline - began))
        with log.open("w") as stream:
            # An interrupt first, so that pytest still names the tests that failed.
            limited = ["timeout", "--signal=INT", "--kill-after=5", f"{allowed:.0f}", *command]
            code = subprocess.call(limited, cwd=ROOT, stdout=stream, stderr=subprocess.STDOUT)
        verdict = {0: "ok", 124: "OUT OF TIME", -9: "KILLED"}.get(code, "FAILED")
        last = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]
        lines.append(f"{name:10}{verdict:12}{time.monotonic() - began:4.0f} s  {last[:120]}")
        print(lines[-1], flush=True)
        (out / "summary.txt").write_text("\n".join(lines) + "\n")
        passed &= code == 0
    return passed


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for logs and results")
    out = parser.parse_args().out.resolve()
    passed = run_all(steps(out), out)
    if not torch.cuda.is_available():
        print("torch sees no GPU, so this was a rehearsal and proves nothing about one.")
    return 0 if passed and torch.cuda.is_available() else 1


if __name__ == "__main__":
    sys.exit(main())
