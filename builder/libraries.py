"""The commands that build each library.

Neither uses Python's C API, and both use only torch's stable ABI, so one build serves every
Python from 3.10 and every torch from 2.10.
"""

import os
import runpy
import shutil
from pathlib import Path

from . import ninja
from .nvcc import find_nvcc
from .toolchain import ROOT, BuildError, Command, Torch, from_environment, run

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_BUILDS = {
    "avx2": AVX2,
    "avx512": [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}
CUDA_ELEMENTS = ("float", "BFloat16", "Half")


def cxx(*defaults: str) -> Command:
    """CXXFLAGS override the defaults, but not the flags that right results depend on."""
    return [
        *(from_environment("CXX") or ["c++"]),
        *(*defaults, *from_environment("CXXFLAGS")),
        *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-fast-math"),
    ]


def headers(torch: Torch) -> list[str]:
    stable_abi = "-DTORCH_TARGET_VERSION=0x020a000000000000"
    return ["-Icsrc", "-isystem", f"{torch.folder}/include", stable_abi]


def libraries(torch: Torch) -> list[str]:
    return [f"-L{torch.folder}/lib", "-ltorch_cpu", *from_environment("LDFLAGS")]


def versions(torch: Torch) -> str:
    return torch.version + run([*cxx(), "--version"], quiet=True)


def _compiler(torch: Torch) -> Command:
    # Without -fno-tree-ter, GCC undoes the interleaving of csrc/cpu/wide.h. Clang ignores it.
    tuning = ["-ffp-contract=fast", "-fno-tree-ter", "-Wno-ignored-optimization-argument"]
    return [*cxx("-O3"), *tuning, "-Wno-psabi", *headers(torch)]


def _target() -> str:
    return run([*cxx(), "-dumpmachine"], quiet=True)


def _soname(library: str) -> str:
    """By this name, the loader tells whether a checkout's library is out of date."""
    sources = runpy.run_path(str(ROOT / "fused_ce/_kernels/sources.py"))
    flag = "-install_name" if "-apple-" in _target() else "-soname"
    return f"-Wl,{flag},{sources['soname'](ROOT / 'csrc', library)}"


def build_cpu(out: Path, torch: Torch) -> None:
    x86 = _target().startswith("x86_64")
    compiler = _compiler(torch)
    objects = {
        name: [*compiler, *flags, f"-DFUSED_CE_ENTRY={name}_kernels", "csrc/cpu/kernels.cpp"]
        for name, flags in {"baseline": [], **(X86_BUILDS if x86 else {})}.items()
    }
    objects["binding"] = [*compiler, "csrc/cpu/binding.cpp"]
    linked = [*libraries(torch), _soname("cpu")]
    shutil.copy(ninja.build("cpu", objects, cxx(), linked, versions(torch)), out)


def build_cuda(out: Path, torch: Torch) -> None:
    if os.environ.get("FUSED_CE_SKIP_CUDA") == "1":
        raise BuildError("FUSED_CE_SKIP_CUDA was set. Unset it")
    if torch.cuda is None:
        raise BuildError(f"torch {torch.version} has no CUDA. Install a CUDA build of torch")
    if torch.gencode_error:
        raise BuildError(f"{torch.gencode_error}. Correct TORCH_CUDA_ARCH_LIST")
    # First, so that nothing is fetched for a machine that has no C++ compiler.
    tools = versions(torch)
    nvcc = find_nvcc(torch)
    tools += run([nvcc[0], "--version"], quiet=True)
    compiler = [*nvcc, "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    objects = {
        element: [*compiler, f"-DFUSED_CE_ELEMENT={element}", "csrc/cuda/kernels.cu"]
        for element in CUDA_ELEMENTS
    }
    objects["binding"] = [*_compiler(torch), "-DUSE_CUDA", "csrc/cuda/binding.cpp"]
    # nvcc links its runtime statically, so the toolkit need not be the one torch was built with.
    # It looks for that in lib64, which NVIDIA's wheels call lib.
    linker = [*nvcc, "--forward-unknown-to-host-compiler", f"-L{Path(nvcc[0]).parents[1]}/lib"]
    linked = [*libraries(torch), "-ltorch_cuda", "-Wl,--exclude-libs=ALL", _soname("cuda")]
    shutil.copy(ninja.build("cuda", objects, linker, linked, tools), out)
