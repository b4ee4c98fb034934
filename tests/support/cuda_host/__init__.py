"""Builds the CUDA kernels' own source for the host, and adds it as the backend "cuda_host"."""

import contextlib
import functools
from pathlib import Path

import filelock
import torch

from builder import libraries, ninja
from builder.toolchain import ROOT, Torch
from fused_ce._kernels import backends

HERE = Path(__file__).parent.relative_to(ROOT)
FAULTS = ["shuffle", "exp", "store", "float16 rounding", "slices", "shared memory", "launch"]


def build():
    """Returns the library."""
    installed = Torch(torch.__path__[0], torch.__version__, None, [])
    # This folder comes first, for its intrinsics. A fortified longjmp refuses to change stacks.
    compiler = [*libraries.cxx("-O1"), f"-I{HERE}", *libraries.headers(installed)]
    compiler.append("-U_FORTIFY_SOURCE")
    objects = {
        element: [*compiler, f"-DFUSED_CE_ELEMENT={element}", "-xc++", "csrc/cuda/kernels.cu"]
        for element in libraries.CUDA_ELEMENTS
    }
    objects["binding"] = [*compiler, f"{HERE}/binding.cpp"]
    linked, versions = libraries.libraries(installed), libraries.versions(installed)
    (ROOT / "build").mkdir(exist_ok=True)
    with filelock.FileLock(ROOT / "build/cuda_host.lock"):
        return ninja.build("cuda_host", objects, libraries.cxx(), linked, versions)


@functools.cache
def load():
    library = build()
    backends.register("cuda_host", lambda device: None)
    torch.ops.load_library(str(library))


@contextlib.contextmanager
def planted(fault):
    torch.ops.fused_ce.cuda_host_plant(1 + FAULTS.index(fault))
    try:
        yield
    finally:
        torch.ops.fused_ce.cuda_host_plant(0)
