"""The commands that build each library.

Neither uses Python's C API, and both use only torch's stable ABI, so one build serves every
Python from 3.10 and every torch from 2.10.
"""

import os
import shlex
from pathlib import Path

from .objects import compile_all
from .toolchain import BuildError, Command, Torch, find_nvcc, run

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_BUILDS = {
    "avx2": AVX2,
    "avx512": [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}
MAIN_ARCHITECTURES = ["75", "80", "90", "100", "120"]


def _cxx() -> Command:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _cxx_flags(torch_folder: str) -> list[str]:
    return [
        *("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
        *("-ffp-contract=fast", "-Wno-psabi", "-Icsrc", "-isystem", f"{torch_folder}/include"),
        "-DTORCH_TARGET_VERSION=0x020a000000000000",
    ]


def _link(linker: Command, objects: list[str], torch: Torch, out: Path, *flags: str) -> None:
    libraries = [f"-L{torch.folder}/lib", "-ltorch_cpu", *flags]
    run([*linker, "-shared", *objects, *libraries, "-o", str(out.resolve())])


def build_cpu(out: Path, torch: Torch) -> None:
    x86 = run([*_cxx(), "-dumpmachine"], quiet=True).startswith("x86_64")
    cxx = [*_cxx(), *_cxx_flags(torch.folder)]
    kernels = [
        [*cxx, *flags, f"-DFUSED_CE_ENTRY={name}_kernels", "csrc/cpu/kernels.cpp"]
        for name, flags in {"baseline": [], **(X86_BUILDS if x86 else {})}.items()
    ]
    objects = compile_all([*kernels, [*cxx, "csrc/cpu/binding.cpp"]], torch.version)
    _link(_cxx(), objects, torch, out)


def _main_architectures(nvcc: Path) -> list[str]:
    known = run([str(nvcc), "--list-gpu-code"], quiet=True).split()
    usable = [number for number in MAIN_ARCHITECTURES if f"sm_{number}" in known]
    codes = [*((n, f"sm_{n}") for n in usable), (usable[-1], f"compute_{usable[-1]}")]
    return [f"-gencode=arch=compute_{number},code={code}" for number, code in codes]


def build_cuda(out: Path, torch: Torch) -> None:
    if os.environ.get("FUSED_CE_SKIP_CUDA") == "1":
        raise BuildError("FUSED_CE_SKIP_CUDA was set. Unset it")
    if torch.cuda is None:
        raise BuildError(f"torch {torch.version} has no CUDA. Install a CUDA build of torch")
    if torch.gencode_error:
        raise BuildError(f"{torch.gencode_error}. Correct TORCH_CUDA_ARCH_LIST")
    # First, so that nothing is fetched for a machine that has no C++ compiler.
    binding = [*_cxx(), *_cxx_flags(torch.folder), "-DUSE_CUDA", "csrc/cuda/binding.cpp"]
    objects = compile_all([binding], torch.version)
    nvcc = find_nvcc(torch)
    flags = ["-std=c++17", "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags += torch.gencode or _main_architectures(nvcc)
    kernels = [
        [str(nvcc), *flags, f"-DFUSED_CE_ELEMENT={element}", "csrc/cuda/kernels.cu"]
        for element in ("float", "BFloat16", "Half")
    ]
    objects += compile_all(kernels, "")
    # nvcc links its runtime statically, so the toolkit need not be the one torch was built with.
    # It looks for that in lib64, which NVIDIA's wheels call lib.
    runtime = f"-L{nvcc.parent.parent}/lib"
    _link([str(nvcc)], objects, torch, out, "-ltorch_cuda", runtime, "-Xlinker=--exclude-libs=ALL")
