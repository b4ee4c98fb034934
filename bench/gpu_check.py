"""The whole GPU check, unattended, with the most valuable steps first.

A step that fails or hangs does not stop the rest. With no GPU this is a rehearsal.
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

from fused_ce._bench.command import USUAL_SUITES, positive

from . import ROOT

FUSED_CE = (sys.executable, "-m", "fused_ce")
_PATIENCE = 3  # a step is stopped after this many times its guess
# Triton takes a second for each of over a thousand variants, so tests by dtype run for one.
_TRITON_TESTS = "triton and not dtype0 and not dtype2"
_VERDICTS = {0: "ok", 124: "OUT OF TIME", 127: "MISSING", -9: "KILLED"}


class Step(NamedTuple):
    name: str
    guess: float  # seconds; it starts only if that many are left
    command: list[str]


def _sanitizer() -> str:
    """From the toolkit, or from NVIDIA's wheel `cuda-toolkit[sanitizer]`."""
    wheels = Path(torch.__file__).parent.parent.glob("nvidia/cu*/bin")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = os.pathsep.join(map(str, (*os.get_exec_path(), toolkit, *wheels)))
    return shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"


def steps(out: Path, fused_ce: tuple[str, ...], backend: str, shrink: int) -> list[Step]:
    python, gpu = sys.executable, torch.cuda.is_available()
    build = ["env", f"FUSED_CE_REQUIRE_CUDA={gpu:d}", python, "setup.py", "build_ext", "--inplace"]
    check = [*fused_ce, "check", f"--backend={backend}"]
    tune = [*fused_ce, "tune", f"--backend={backend}", f"--shrink={shrink}"]
    bench = [*fused_ce, "bench", "--rounds=5", f"--shrink={shrink}"]
    bench += ["--append", f"--out={out / 'bench.json'}"]
    if backend != "cuda":  # otherwise Triton is measured if the CUDA library could not be built
        bench.append(f"--backend={backend}")

    # Without torch's allocator cache, each tensor has bounds that memcheck can see.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", _sanitizer(), "--error-exitcode=1"]
    sanitizer += ["--kernel-name=kns=fused_ce", "--target-processes=application-only"]
    # torch asks CUDA questions whose answer is an error code, and those are no fault.
    sanitizer.append("--report-api-errors=no")
    sanitized = [*check, "--quick", "--few-rows", "--skip=sharded"]

    # A worker may hold 4 GiB.
    fit = torch.cuda.get_device_properties(0).total_memory >> 32 if gpu else 1
    pytest = [python, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    pytest.append(f"-n{max(1, min(fit, os.cpu_count() or 1))}")
    return [
        Step("build", 150, build),
        Step("status", 15, [*fused_ce]),
        Step("parity", 40, [*check, "--skip=sharded"]),
        Step("headline", 40, [*bench, "--suite=headline"]),
        Step("tests", 120, [*pytest, "-k", "not triton"]),
        Step("linear", 180, [*bench, "--suite=linear"]),
        *(
            Step(tool, 40, [*sanitizer, f"--tool={tool}", *sanitized])
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        Step("tune", 100, tune),
        Step("nccl", 20, [*check, "--match=sharded"]),
        Step("triton", 100, [*fused_ce, "check", "--backend=triton"]),
        *(Step(s, 180, [*bench, f"--suite={s}"]) for s in USUAL_SUITES if s != "linear"),
        Step("triton-tests", 180, [*pytest, "-k", _TRITON_TESTS]),
    ]


def _append(file: Path, line: str) -> None:
    with file.open("a", encoding="utf-8") as stream:
        print(line, file=stream)


def _run(step: Step, limit: float, root: Path, log: Path) -> int:
    _append(log, f"\n===== {step.name}: {' '.join(step.command)}")
    # The checkout's own package, which the build step has just given its libraries.
    path = os.pathsep.join(filter(None, (str(root), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    # An interrupt first, so that pytest and the benchmark still report what they have.
    command = ["timeout", "--signal=INT", "--kill-after=5", f"{limit:.1f}", *step.command]
    with log.open("a") as stream:
        return subprocess.call(command, cwd=root, env=environment, stdout=stream, stderr=stream)


def run_all(plan: list[Step], seconds: float, root: Path, out: Path) -> bool:
    """Adds to the summary and the log in `out`, so that several runs make one record."""
    out.mkdir(parents=True, exist_ok=True)
    log, deadline, passed, put_off = out / "log.txt", time.monotonic() + seconds, True, []

    def say(line: str) -> None:
        print(line, flush=True)
        _append(out / "summary.txt", line)

    for step in plan:
        began = time.monotonic()
        if step is not plan[0] and began + step.guess > deadline:
            put_off.append(step.name)
            continue
        # A step that was asked for alone may take all the time.
        limit = min(deadline - began, step.guess * _PATIENCE if len(plan) > 1 else seconds)
        code = _run(step, limit, root, log)
        last = log.read_text(errors="replace").strip().splitlines()[-1]
        verdict = _VERDICTS.get(code, "FAILED")
        say(f"{step.name:13}{verdict:12}{time.monotonic() - began:4.0f} s  {last[:120]}")
        passed &= code == 0
    if put_off:
        say(f"No time was left for some steps. Run again with --steps {' '.join(put_off)}")
    return passed


def main(
    root: Path, arguments: list[str] | None = None, fused_ce: tuple[str, ...] = FUSED_CE
) -> int:
    gpu = torch.cuda.is_available()
    names = [step.name for step in steps(root, fused_ce, "cuda", 1)]
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the folder for the summary, the log and the benchmark's results")
    add(
        "--steps", nargs="+", choices=names, metavar="STEP", help=f"only some of: {' '.join(names)}"
    )
    add("--seconds", type=positive, default=570, help="for the whole run; default: %(default)s")
    add("--shrink", type=positive, default=1 if gpu else 64, help="divide large sizes by this")
    add("--backend", default="cuda" if gpu else "cpu", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)

    out, rehearsal = options.out.resolve(), options.backend == "cpu"
    chosen = options.steps or (["build", "status", "parity", "headline"] if rehearsal else names)
    plan = [s for s in steps(out, fused_ce, options.backend, options.shrink) if s.name in chosen]
    passed = run_all(plan, options.seconds, root, out)
    if not gpu:
        print("torch sees no GPU, so this was a rehearsal and proves nothing about one.")
    return 0 if passed and not rehearsal else 1


if __name__ == "__main__":
    sys.exit(main(ROOT))
