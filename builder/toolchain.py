"""Finds torch and nvcc, and runs programs."""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
TORCH_REQUIREMENT = "torch>=2.10"
_HAS_TORCH = (
    "from importlib.metadata import version;"
    "raise SystemExit([int(n) for n in version('torch').split('.')[:2]] < [2, 10])"
)
_COMPILER_WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"

Command = list[str]


class BuildError(Exception):
    """Says what went wrong and how to cure it."""


class Torch(NamedTuple):
    folder: str
    version: str
    cuda: str | None
    gencode: list[str]  # for TORCH_CUDA_ARCH_LIST or the visible GPUs; empty without either
    gencode_error: str | None = None


def run(command: Command, quiet: bool = False) -> str:
    if not quiet:
        print(shlex.join(command), flush=True)
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"{command[0]} could not be run ({error.strerror}). Install a C++20 compiler, such as "
            "g++ 10 or newer, or name one in CXX"
        ) from error
    output = done.stdout + done.stderr
    if done.returncode or not quiet:
        print(output, end="", flush=True)
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{output[-1500:]}\nFix that")
    return done.stdout


def python_with_torch() -> Command | None:
    """pip isolates a build through PYTHONPATH, so with -E Python sees the user's packages."""
    for python in ([sys.executable], [sys.executable, "-E"]):
        if subprocess.run([*python, "-c", _HAS_TORCH], capture_output=True).returncode == 0:
            return python
    return None


@functools.cache
def find_torch() -> Torch:
    if (python := python_with_torch()) is None:
        raise BuildError(f"the build found no torch. Install {TORCH_REQUIREMENT}")
    output = run([*python, str(ROOT / "builder/describe_torch.py")], quiet=True)
    return Torch(**json.loads(output.splitlines()[-1]))


def _system_nvcc() -> Path:
    """Where torch would look."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin/nvcc")
    return Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")


def find_nvcc(torch: Torch) -> Path:
    """The system's, else one from NVIDIA's wheels: installed beside torch, or fetched."""
    assert torch.cuda
    # Older wheels hold no nvcc.
    release = torch.cuda if int(torch.cuda.split(".")[0]) >= 13 else "13.0"
    in_wheels = f"nvidia/cu{release.split('.')[0]}/bin/nvcc"
    fetched = ROOT / f"build/cuda-toolkit-{release}"
    for nvcc in (_system_nvcc(), Path(torch.folder).parent / in_wheels, fetched / in_wheels):
        if nvcc.is_file():
            return nvcc
    # Not a build requirement, since pip ends the whole install if it cannot get one of those.
    requirement = f"{_COMPILER_WHEELS}=={release}.*"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--retries=1", "--only-binary=:all:"]
    try:
        run([*pip, "--upgrade", f"--target={fetched}", requirement])
    except BuildError as error:
        raise BuildError(
            "nvcc was not found, and pip could not fetch it. Install the CUDA toolkit, point "
            f"CUDA_HOME at it, or run `pip install '{requirement}'`"
        ) from error
    return fetched / in_wheels
