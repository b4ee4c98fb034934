"""Compiles the Triton kernels for a GPU that is not there, from the launches of real calls.

Run as `python -m tests.triton_aot sm_90` in a process with no TRITON_INTERPRET. Prints JSON.
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fused_ce
from fused_ce._kernels import triton as backend

from .sass import disassemble

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


def logits(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def loss(x, target, *weight, **options):
    return fused_ce.cross_entropy(x, target, *weight, **options)


EXTRAS = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 0.1, "reduction": "none"}
CALLS = {
    "aligned": lambda: loss(logits(8, 32000), indices(8)),
    "odd": lambda: loss(logits(8, 50257), indices(8)),
    "two-pass": lambda: loss(logits(8, 50257), indices(8), expected_grad=1.0),
    "sliced": lambda: loss(logits(1, 50257, dtype=torch.float16), indices(1)),
    "extras": lambda: loss(logits(64, 1000), indices(64), torch.ones(1000).bfloat16(), **EXTRAS),
    "ten": lambda: loss(logits(640, 10, dtype=torch.float32), indices(640)),
    "short": lambda: loss(logits(640, 10, dtype=torch.float32), torch.zeros(640, 10)),
    "one": lambda: loss(logits(1, 1), indices(1), ignore_index=2**40),
    "planes": lambda: loss(logits(4, 21, 32, 32), indices(4, 32, 32)),
    "token": lambda: fused_ce.token_stats(logits(8, 50257), indices(8)).entropy,
    "divergence": lambda: fused_ce.kl_div_with_logits(logits(8, 50257), logits(8, 50257).detach()),
}


def compile_all(target):
    """Only the device is faked: Triton specialises each launch's arguments as it always does."""
    driver = mock.Mock(**{"get_current_target.return_value": target})
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "6.0" if target.backend == "hip" else None
    launch, compiled = backend._launch, []

    class WithoutRunning:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *a, **k: compiled.append(self.kernel.warmup(*a, grid=grid, **k))

    backend._launch = lambda kernel, *a, **k: launch(WithoutRunning(kernel), *a, **k)
    backend.INTERPRETED = True
    found = {}
    for name, call in CALLS.items():
        with fused_ce.use_backend("triton"):
            call().sum().backward()
        found[name] = [kernel for kernel in compiled if kernel.name == "loss_kernel"]
        compiled.clear()
    return found


def machine_code(kernel):
    return kernel.asm["amdgcn"] if "amdgcn" in kernel.asm else disassemble(kernel.asm["cubin"])


if __name__ == "__main__":
    kernels = compile_all(TARGETS[sys.argv[1]])
    json.dump({name: list(map(machine_code, each)) for name, each in kernels.items()}, sys.stdout)
