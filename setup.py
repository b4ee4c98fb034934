"""Builds the CPU and CUDA libraries. A library that cannot be built leaves a note saying why.

Neither uses Python's C API, and both use only torch's stable ABI, so one build serves every
Python from 3.10 and every torch from 2.10.
"""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from torch.utils import cpp_extension

TORCH = Path(torch.__file__).parent
CXX = os.environ.get("CXX", "c++").split()
CXX_FLAGS = [
    *("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-ffp-contract=fast", "-Wno-psabi", "-Icsrc", "-isystem", str(TORCH / "include")),
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_BUILDS = {
    "avx2": AVX2,
    "avx512": [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}
MAIN_ARCHITECTURES = ["7.5", "8.0", "9.0", "10.0", "12.0"]

Command = list[str]


class BuildError(Exception):
    """Says what went wrong and how to cure it."""


def run(command: Command) -> str:
    print(" ".join(command), flush=True)
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        raise BuildError(
            f"{command[0]} could not be run ({error.strerror}). Install a C++20 compiler, such as "
            "g++ 10 or newer, or name one in CXX"
        ) from error
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stdout[-1500:]}\nFix that")
    return done.stdout


def cpu_commands() -> tuple[list[Command], Command]:
    """The compile commands, and the linker's flags."""
    builds = {"baseline": [], **(X86_BUILDS if platform.machine() == "x86_64" else {})}
    kernels = [
        [*CXX, *CXX_FLAGS, *flags, f"-DFUSED_CE_ENTRY={name}_kernels", "csrc/cpu/kernels.cpp"]
        for name, flags in builds.items()
    ]
    return [[*CXX, *CXX_FLAGS, "csrc/cpu/binding.cpp"], *kernels], []


def architecture_flags(nvcc: str) -> list[str]:
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        known = run([nvcc, "--list-gpu-code"]).split()
        usable = [name for name in MAIN_ARCHITECTURES if f"sm_{name.replace('.', '')}" in known]
        os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(usable) + "+PTX"
    try:
        return cpp_extension._get_cuda_arch_flags()
    except ValueError as error:
        raise BuildError(f"{error}. Correct TORCH_CUDA_ARCH_LIST") from error


def cuda_commands() -> tuple[list[Command], Command]:
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} has no CUDA. Install a CUDA build of torch")
    nvcc = str(Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc"))
    if not os.path.isfile(nvcc):
        raise BuildError("nvcc was not found. Install the CUDA toolkit, or point CUDA_HOME at it")
    flags = ["-std=c++17", "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags += architecture_flags(nvcc)
    kernels = [
        [nvcc, *flags, f"-DFUSED_CE_ELEMENT={element}", "csrc/cuda/kernels.cu"]
        for element in ("float", "BFloat16", "Half")
    ]
    binding = [*CXX, *CXX_FLAGS, "-DUSE_CUDA", "csrc/cuda/binding.cpp"]
    # nvcc links its runtime statically, so the toolkit need not be the one torch was built with.
    return [binding, *kernels], [nvcc, "-ltorch_cuda", "-Xlinker=--exclude-libs=ALL"]


class BuildLibraries(build_ext):
    def build_extension(self, extension: Extension) -> None:
        name = extension.name.rpartition("_")[2]
        library = Path(self.get_ext_fullpath(extension.name))
        note = library.with_name(f"_{name}.missing")
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)
        note.unlink(missing_ok=True)
        try:
            self.build_library(name, library)
        except BuildError as error:
            if os.environ.get(f"FUSED_CE_REQUIRE_{name.upper()}") == "1":
                sys.exit(f"fused_ce: the {name} library is required, but {error}.")
            print(f"fused_ce: going on without the {name} library: {error}.", file=sys.stderr)
            note.write_text(f"{error}, then reinstall fused_ce.")

    def build_library(self, name: str, library: Path) -> None:
        commands, linker = cuda_commands() if name == "cuda" else cpu_commands()
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        objects = [f"{self.build_temp}/{name}{i}.o" for i in range(len(commands))]
        jobs = [[*command, "-c", "-o", out] for command, out in zip(commands, objects, strict=True)]
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", len(jobs)))) as pool:
            list(pool.map(run, jobs))
        program = linker[:1] or CXX
        libraries = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", *linker[1:]]
        run([*program, "-shared", *objects, *libraries, "-o", str(library)])

    def copy_extensions_to_source(self) -> None:
        """For editable installs: brings the notes along, and clears what an older build left."""
        for extension in self.extensions:
            stem = extension.name.rpartition(".")[2]
            for old in Path("src/fused_ce").glob(f"{stem}.*"):
                old.unlink()
            for new in Path(self.build_lib, "fused_ce").glob(f"{stem}.*"):
                self.copy_file(str(new), "src/fused_ce")


setup(
    ext_modules=[
        Extension(f"fused_ce._{name}", [], optional=True, py_limited_api=True)
        for name in ("cpu", "cuda")
    ],
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
