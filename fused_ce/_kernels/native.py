"""Loads the compiled CPU and CUDA libraries, and says why when it cannot."""

import functools
import os
from pathlib import Path

import torch

from . import sources, tuning

# In the order of Level in csrc/cpu/binding.cpp.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_PACKAGE = Path(__file__).parent.parent


@functools.cache
def load(name: str) -> str | None:
    """Returns None once the library is loaded, else the cause and the cure."""
    if name == "cuda" and torch.version.cuda is None:
        return f"this is a {'ROCm' if torch.version.hip else 'CPU-only'} build of torch."
    library, note = _PACKAGE / f"_{name}.abi3.so", _PACKAGE / f"_{name}.missing"
    if note.exists():
        return f"it was not built: {note.read_text()}"
    if not library.exists():
        return (
            f"{_PACKAGE} holds no {library.name}. If that is a source checkout, leave it or build "
            "there with `pip install -e .`; otherwise reinstall fused_ce."
        )
    if sources.is_outdated(library, name):
        return (
            f"{library} was built from other source than this checkout now holds. Run "
            "`pip install .` there again, or `python setup.py build_ext --inplace`."
        )
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        return (
            f"{library.name} does not load with torch {torch.__version__} "
            f"({error.__cause__ or error}). Reinstall with `pip install --no-build-isolation`."
        )
    if name == "cpu" and (limit := os.environ.get("FUSED_CE_CPU_ISA")):
        instruction_set(limit)
    return None


def instruction_set(limit: str | None = None) -> str:
    """The CPU build in use, after choosing the best that this machine has up to `limit`."""
    if limit is not None and limit not in INSTRUCTION_SETS:
        raise ValueError(f"FUSED_CE_CPU_ISA must be one of {INSTRUCTION_SETS}, not {limit!r}")
    level = -1 if limit is None else INSTRUCTION_SETS.index(limit)
    return INSTRUCTION_SETS[torch.ops.fused_ce.cpu_limit_level(level)]


def why_no_cuda(index: int) -> str | None:
    """None once the kernels are ready on that GPU, with its saved launch table if it has one."""
    if cause := load("cuda"):
        return cause
    try:
        torch.ops.fused_ce.cuda_require_code(index)
    except RuntimeError as error:
        if "out of memory" in str(error):  # it may pass, and an answer is kept for good
            raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"it cannot run on this GPU ({error}). Reinstall with TORCH_CUDA_ARCH_LIST="
            f"{major}.{minor}, and a CUDA toolkit that the driver supports."
        )
    tuning.load("cuda", torch.device("cuda", index))
    return None
