"""Prints the fields of `toolchain.Torch`. A script, as pip hides the user's torch from a build."""

import json
import os

import torch


def gencode_flags() -> list[str]:
    if not (os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.is_available()):
        return []
    # No public function reads TORCH_CUDA_ARCH_LIST, with its names such as "Hopper".
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    return _get_cuda_arch_flags()


if __name__ == "__main__":
    found = {"folder": torch.__path__[0], "version": torch.__version__, "cuda": torch.version.cuda}
    try:
        print(json.dumps({**found, "gencode": gencode_flags()}))
    except Exception as error:  # costs only the CUDA library
        print(json.dumps({**found, "gencode": [], "gencode_error": str(error)}))
