"""`python -m tests.support.on_host ...`: the commands, on the host build of the CUDA source.

As on a GPU, the library is not loaded until something asks whether the backend can run.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from bench import gpu_check, sweep
from fused_ce import _cli, _device
from fused_ce._kernels import backends, tuning

from . import cuda_host, triton_interpreter
from .commands import ON_HOST, ROOT


def why_missing(device):
    with mock.patch.object(backends, "register"):  # main has
        cuda_host.load()
    tuning.load("cuda_host", device)


def main(command, *arguments):
    backends.register("cuda_host", why_missing)
    # The Python layer takes a GPU's branches, except those that need CUDA itself.
    cpu, gpu = _device.POLICIES["cpu"], _device.POLICIES["cuda"]
    _device.POLICIES["cpu"] = gpu._replace(
        is_capturing=cpu.is_capturing, has_mixed_gemm=cpu.has_mixed_gemm
    )
    if command == "gpu_check":
        return gpu_check.main(ROOT, [*arguments, "--backend=cuda_host"], ON_HOST)
    if command == "sweep":
        header, *flags = arguments
        return sweep.main(Path(header), [*flags, "--backend=cuda_host"])
    named = any(argument.startswith("--backend") for argument in arguments)
    return _cli.main([command, *arguments, *([] if named else ["--backend=cuda_host"])])


if __name__ == "__main__":
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    with triton_interpreter.adjusted() if interprets else nullcontext():
        sys.exit(main(*sys.argv[1:] or ["status"]))
