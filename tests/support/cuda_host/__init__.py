"""Builds the CUDA kernels' own source for the host, and adds it as the backend "cuda_host"."""

import functools
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import torch

from fused_ce._kernels import choice

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
TORCH = Path(torch.__file__).parent


def _build(library):
    cxx = os.environ.get("CXX", "c++").split()
    flags = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += [f"-I{HERE}", f"-I{ROOT / 'csrc'}", "-isystem", TORCH / "include"]
    flags += ["-U_FORTIFY_SOURCE"]  # whose longjmp refuses to change stacks
    flags += ["-DTORCH_TARGET_VERSION=0x020a000000000000"]
    sources = {
        name: [f"-DFUSED_CE_ELEMENT={name}", "-xc++", ROOT / "csrc/cuda/kernels.cu"]
        for name in ("float", "BFloat16", "Half")
    } | {"binding": [HERE / "binding.cpp"]}
    objects = [library.with_name(f"{name}.o") for name in sources]
    commands = [
        [*cxx, *flags, *source, "-c", "-o", out]
        for source, out in zip(sources.values(), objects, strict=True)
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(subprocess.check_call, commands))
    link = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", library]
    subprocess.check_call([*cxx, "-shared", *objects, *link])


@functools.cache
def load():
    files = [*(ROOT / "csrc").glob("*.h"), *(ROOT / "csrc/cuda").iterdir(), *HERE.rglob("*.*")]
    sources = b"".join(path.read_bytes() for path in sorted(files) if path.suffix != ".pyc")
    library = ROOT / "build/cuda_host" / f"{hashlib.sha256(sources).hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_name("lock")):
        if not library.exists():
            _build(library)
    choice.register("cuda_host", lambda device: None)
    torch.ops.load_library(str(library))
