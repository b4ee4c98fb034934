"""Finds torch, and runs programs."""

import functools
import json
import os
import shlex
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

Command = list[str]


class BuildError(Exception):
    """Says what went wrong and how to cure it."""


class Torch(NamedTuple):
    folder: str
    version: str
    cuda: str | None
    gencode: list[str]  # for TORCH_CUDA_ARCH_LIST or the visible GPUs; empty without either
    gencode_error: str | None = None


def from_environment(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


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
        raise BuildError(f"{Path(command[0]).name} failed:\n{output[-1500:].strip()}\nFix that")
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
