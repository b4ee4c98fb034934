"""Finds an nvcc that can build for this machine's GPUs, driver and C++ compiler."""

import ctypes
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from .toolchain import ROOT, BuildError, Command, Torch, from_environment, run

MAIN_ARCHITECTURES = ["75", "80", "90", "100", "120"]
_WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"
_FIRST_WHEELS = 13  # older ones hold no nvcc
_OLDEST_GPU_OF_WHEELS = 75


def driver_release() -> int | None:
    """The newest major release of CUDA that this machine's driver runs, if it has a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value // 1000


def _torch_release(torch: Torch) -> int:
    assert torch.cuda
    return int(torch.cuda.split(".")[0])


def _require_driver(release: int, torch: Torch) -> None:
    """A driver too old for torch itself does not count: that build is for another machine."""
    driver = driver_release()
    if driver and _torch_release(torch) <= driver < release:
        raise BuildError(f"this machine's driver runs CUDA {driver}, not {release}")


def _system_nvcc() -> list[Path]:
    """Where torch would look."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return [Path(home, "bin/nvcc")]
    return [Path(path) for path in (shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc") if path]


def _fetch(requirement: str, folder: Path) -> None:
    """Not a build requirement, since pip ends the whole install if it cannot get one of those."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--retries=1", "--only-binary=:all:"]
    try:
        run([*pip, "--upgrade", f"--target={folder}", requirement])
    except BuildError as error:
        raise BuildError(f"pip could not fetch '{requirement}'") from error


def _candidates(torch: Torch) -> Iterator[Path]:
    """The system's, then those of NVIDIA's wheels: installed beside torch, or fetched."""
    release = max(_torch_release(torch), _FIRST_WHEELS)
    version = torch.cuda if release == _torch_release(torch) else f"{release}.0"
    in_wheels, fetched = f"nvidia/cu{release}/bin/nvcc", ROOT / f"build/cuda-toolkit-{version}"
    yield from filter(Path.is_file, [*_system_nvcc(), Path(torch.folder).parent / in_wheels])
    if not (fetched / in_wheels).is_file():
        _require_driver(release, torch)
        gpus = map(int, re.findall(r"arch=compute_(\d+)", " ".join(torch.gencode)))
        if min(gpus, default=_OLDEST_GPU_OF_WHEELS) < _OLDEST_GPU_OF_WHEELS:
            raise BuildError(f"CUDA {release} has dropped this GPU")
        _fetch(f"{_WHEELS}=={version}.*", fetched)
    yield fetched / in_wheels


def _host_compiler() -> list[str]:
    """nvcc takes a bare program, and CXX may hold a launcher before it and flags after it."""
    programs = list(itertools.takewhile(lambda word: word[0] != "-", from_environment("CXX")))
    return ["-ccbin", programs[-1]] if programs else []


def _main_architectures(nvcc: Path) -> list[str]:
    known = run([str(nvcc), "--list-gpu-code"], quiet=True).split()
    usable = [number for number in MAIN_ARCHITECTURES if f"sm_{number}" in known]
    codes = [*((n, f"sm_{n}") for n in usable), (usable[-1], f"compute_{usable[-1]}")]
    return [f"-gencode=arch=compute_{number},code={code}" for number, code in codes]


def _tried(nvcc: Path, torch: Torch) -> Command:
    about = run([str(nvcc), "--version"], quiet=True)
    if not (release := re.search(r"release (\d+)", about)):
        raise BuildError("it names no release of CUDA")
    _require_driver(int(release[1]), torch)
    command = [str(nvcc), *_host_compiler(), "-std=c++17"]
    # CUDA's headers refuse a C++ compiler that they do not support.
    run([*command, "-E", "-x", "cu", os.devnull], quiet=True)
    command += torch.gencode or _main_architectures(nvcc)
    run([*command, "--dryrun", "-c", "-x", "cu", os.devnull], quiet=True)
    return command


def find_nvcc(torch: Torch) -> Command:
    """The first that will do, with the flags for its C++ compiler and the GPUs."""
    causes = []
    try:
        for nvcc in _candidates(torch):
            try:
                return _tried(nvcc, torch)
            except BuildError as error:
                causes.append(f"{nvcc}: {error}")
                print(f"fused_ce: passing over {causes[-1]}", flush=True)
    except BuildError as error:
        causes.append(f"NVIDIA's wheels: {error}")
    raise BuildError(
        "no usable nvcc was found.\n"
        + "".join(f"{cause}\n" for cause in causes)
        + "Install a CUDA toolkit that suits the GPU and its driver, and point CUDA_HOME at it"
    )
