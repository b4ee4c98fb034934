"""Runs the commands as a user does, each in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FUSED_CE = (sys.executable, "-m", "fused_ce")
ON_HOST = (sys.executable, "-m", "tests.support.on_host")


def run(*command, cwd=ROOT, **variables):
    """With no GPU in sight, so that a test means the same on every machine."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    environment |= {name: str(value) for name, value in variables.items()}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, **output)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout
